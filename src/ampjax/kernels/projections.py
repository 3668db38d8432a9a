"""A 1 x 1 convolution that is bound by memory, with the kernels before and after it as one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ampjax.core.fused import HalfProduct
from ampjax.core.graph import Graph, Macro, Node, Value
from ampjax.core.primitives import PRODUCTS
from ampjax.kernels.group import Group, Kind
from ampjax.kernels.swapping import graph_of, replace

ROWS, CHANNELS = 128, 64  # Each side is a multiple of one of these.
_MOST_FLOPS_PER_BYTE = 110  # An H100 does 260 at its peak, and this kernel will not come near that.


class Projection(NamedTuple):
    prologue: Group | None
    convolution: Node
    epilogue: Group


def half_product(node: Node) -> Any:
    """The `Product` of a matmul or convolution that a pass has narrowed."""
    return node.primitive.product if isinstance(node.primitive, HalfProduct) else node.params.get("product")


def as_product(node: Node) -> tuple[str | None, dict[str, Any]]:
    """The primitive and parameters of a matmul or convolution, whether or not a pass has narrowed it."""
    if half := half_product(node):
        return half.primitive.name, dict(half.params)
    return node.name if node.name in PRODUCTS else None, node.params


def summarised(group: Group) -> Node | None:
    """The convolution, if the group reads nothing else and finds statistics of each of its channels."""
    pixels = tuple(range(len(group.domain) - 1))
    if group.kind != Kind.COLUMNS or any(member.side != pixels for member in group.sides.values()):
        return None
    source = inputs[0].node if len(inputs := group.inputs) == 1 and group.is_full(inputs[0]) else None
    return source if source and _fits(source) else None


def _fits(node: Node) -> bool:
    name, params = as_product(node)
    if name != "conv_general_dilated" or "dimension_numbers" not in params:  # A macro may hide them.
        return False
    (x, weights), y = node.inputs, node.output
    image, kernel, result = params["dimension_numbers"]
    inputs, outputs = x.shape[-1], y.shape[-1]
    return (
        x.dtype == y.dtype == jnp.bfloat16
        and (image, image[1], x.shape[:-1]) == (result, len(image) - 1, y.shape[:-1])
        and {*params["window_strides"], *params["lhs_dilation"], *(weights.shape[i] for i in kernel[2:])}
        == {1}
        and params["feature_group_count"] == params["batch_group_count"] == 1
        and not np.any(params["padding"])
        and inputs % CHANNELS == outputs % CHANNELS == y.size // outputs % ROWS == 0
        and inputs * outputs <= _MOST_FLOPS_PER_BYTE * (inputs + outputs)
    )


def _is_prologue(group: Group, weights: Value) -> bool:
    """It reads one array, and vectors along its channels. The weights must not wait for its result."""
    while weights.node and len(weights.node.inputs) == 1 and weights.op != "kernel":
        weights = weights.node.inputs[0]
    whole = [value for value, axes in group.loads if axes != (len(group.domain) - 1,)]
    return (
        (group.kind, len(group.outputs), len(whole), weights.node) == (Kind.ELEMENTWISE, 1, 1, None)
        and group.is_full(whole[0])
        and whole[0].dtype == jnp.bfloat16
        and all(value.dtype != jnp.bool and value.dtype != jnp.int8 for value in group.inputs)
    )


def join(graph: Graph, kernels: Mapping[Node, Group], macro: Callable[[Projection, Graph], Macro]) -> None:
    """`kernels` are nodes of the graph. A macro is given the graph of the nodes that it replaces.

    Its inputs are those of the prologue, or else the convolution's, and the weights. It returns the
    prologue's result, if there is one, the convolution's, and the statistics.
    """
    replaced: dict[Node, list[Node]] = {}
    for after, epilogue in kernels.items():
        convolution = summarised(epilogue) if epilogue.sides.keys() == set(epilogue.outputs) else None
        if convolution is None or convolution in replaced:
            continue
        x, weights = convolution.inputs
        before = x.node if x.node in kernels and x.node not in replaced else None
        before = before if before and _is_prologue(kernels[before], weights) else None
        parts = [*filter(None, [before]), convolution, after]
        inputs = [*(before.inputs if before else [x]), weights]
        outputs = [value for part in parts for value in part.outputs]
        found = Projection(kernels[before] if before else None, convolution, epilogue)
        joined = Node(macro(found, graph_of(parts, inputs, outputs)), {}, inputs, after.origin, outputs)
        replaced |= {part: [] for part in parts} | {convolution: [joined]}
    replace(graph, replaced)
