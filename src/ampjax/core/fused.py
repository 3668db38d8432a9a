"""What the precision pass needs to know about a fused op that a pattern put into a graph."""

from __future__ import annotations

import dataclasses
from typing import Any

from ampjax.core.graph import Macro, Node


@dataclasses.dataclass(frozen=True)
class FusedProduct(Macro):
    """A macro with matmuls inside. The precision pass treats it as one `dot_general`.

    It goes into the graph with `params["dtype"] = None` and computes as the user wrote it. If the
    pass sets that to a half dtype, `fn` rounds the operands of its matmuls to it, accumulates in
    float32, and scales float16 cotangents. Either way `fn` must accept each of its `operands` in
    float32 or already in that dtype; every other input arrives as it was traced. It may return
    its `results` in float32 or in that dtype, and the pass casts them to how they are stored.
    """

    operands: tuple[int, ...] = ()
    results: tuple[int, ...] = ()
    width: int = 0  # The narrowest contraction or output width among its matmuls.
    multiply_adds: int = 0
    forward: Node | None = None  # Of a pullback: the node whose dtype it must share.


@dataclasses.dataclass(frozen=True)
class HalfProduct(Macro):
    """A matmul or convolution that the precision pass has narrowed. Later passes can still tell which."""

    product: Any  # An `ops.product.Product`.

    @classmethod
    def of(cls, product: Any, dtype: Any) -> HalfProduct:
        return cls("half_product", lambda *args: [product(*args).astype(dtype)], product)
