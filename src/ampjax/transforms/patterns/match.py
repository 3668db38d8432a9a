"""What a pattern gives the engine.

A pattern recognises a forward computation and nothing else. It walks back from an anchor node through
`value.node.inputs` in a `Program`, where calls, loops and hoisting have been flattened away. The engine
then checks the policy, proves the backward pass, checks that the hidden values die, carries residuals
between scopes and records the decision.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from ampjax.core.graph import Node, Value
from ampjax.ops.fused import FusedOp
from ampjax.policy import Policy
from ampjax.transforms.patterns.program import Program


class Declined(Exception):
    """The region was recognised, and stays as written. The message is the reason that reports show."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Match:
    """A region: the nodes between `inputs` and `output`. Give exactly one of `op` and `rewrite`.

    Every path back from `output` must end at an input, a constant or a node without operands.
    """

    inputs: Sequence[Value]
    output: Value
    # The first intermediates that the swap is meant to remove. They, and all that the region computes
    # from them, must have no use outside the region and its backward pass.
    hidden: Sequence[Value]
    reason: str

    # From the dtype that the precision pass chose (None: as written) to an op from `inputs` to `output`.
    # Its residuals are a flat sequence of arrays whose types do not depend on that dtype.
    # If its functions are partials of hashable values, equal layers are traced once.
    # It runs after the `Program` has been emptied, so it may keep nodes and values but not ask about them.
    op: Callable[[Any], FusedOp] | None = None
    # Or plain JAX, spliced in as ordinary nodes.
    rewrite: Callable[..., Any] | None = None
    # Whether its own VJP replaces a proved backward pass. Otherwise one that reads `hidden` blocks the swap.
    pulls_back: bool = False
    # A value that is computed in every scope that `output` is. The new nodes take its line and name scopes.
    # Without one, they keep those under which `rewrite` binds them.
    written_at: Value | None = None

    # More results, in the scope of `output`, through which no proved backward pass flows: predictions,
    # metrics. They are the first residuals of `op`, which must give those that are floats a derivative.
    extras: Sequence[Value] = ()

    # The `stop_gradient` and custom derivative nodes that the pattern accounted for. Any other declines.
    trusted: frozenset[Node] = frozenset()

    # For `FusedProduct`. With no `operands`, the precision pass leaves the op alone.
    operands: tuple[int, ...] = ()  # The inputs that may arrive in half, and whose cotangents may leave so.
    weights: tuple[int, ...] = ()  # Those of them whose cotangents stay float32.
    half_output: bool = False  # Whether the same holds of the output and its cotangent.
    width: int = 0
    multiply_adds: int = 0


@dataclasses.dataclass(frozen=True)
class Pattern:
    """`match` is called on each node whose primitive is in `anchors`, where the policy fuses.

    It returns None if the node is not its pattern, and may raise `Declined`. It must look at a bounded
    number of nodes, and at `policy.fuse` to tell "wherever it pays" ("auto") from "always" (True).
    """

    name: str
    anchors: frozenset[str]
    match: Callable[[Program, Node, Policy], Match | None]
