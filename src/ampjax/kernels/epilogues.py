"""A matmul with the group after it as one kernel, which works on the result while it is in registers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp

from ampjax.core.graph import Graph, Macro, Node, Value
from ampjax.kernels.group import Group
from ampjax.kernels.projections import as_product, half_product
from ampjax.kernels.swapping import graph_of, replace
from ampjax.kernels.vocabulary import FLOATS, flatten

TILE, STEP = 128, 64  # The result's sides are multiples of the first, and the contraction of the second.
MOST_ARRAYS = 4  # That the group reads beside the result, and that it writes: shared memory stages them.


class Epilogue(NamedTuple):
    matmul: Node
    group: Group
    stores_result: bool  # Whether anything else reads the matmul's result.

    @property
    def inputs(self) -> list[Value]:
        return [*self.matmul.inputs, *(v for v in self.group.inputs if v is not self.matmul.output)]


def matmuls_before(group: Group) -> list[Node]:
    """Those that the kernel can compute, among the sources of a group that reduces no row."""
    sources = [] if group.row else [value.node for value in group.inputs if group.is_full(value)]
    return [node for node in sources if node and _fits(node)]


def _fits(node: Node) -> bool:
    name, params = as_product(node)
    if name != "dot_general" or "dimension_numbers" not in params:  # A macro may hide them.
        return False
    half, (x, weights, *_) = half_product(node), node.inputs
    (summed, _), (batch, _) = params["dimension_numbers"]
    return (
        (half.is_plain_bfloat16 if half else x.dtype == weights.dtype == jnp.bfloat16)
        and (tuple(summed), tuple(batch), len(weights.shape)) == ((len(x.shape) - 1,), (), 2)
        and x.size > 0
        and x.shape[-1] % STEP == node.output.shape[-1] % TILE == x.size // x.shape[-1] % TILE == 0
    )


def _can_follow(found: Epilogue) -> bool:
    """It reads half arrays and vectors along the columns, and writes half arrays and sums of columns."""
    group, result = found.group, found.matmul.output
    *rows, columns = range(len(group.domain))
    others = [(value, axes) for value, axes in group.loads if value is not result]
    read = [value for value, axes in others if axes not in ((), (columns,))]
    written = [result] * found.stores_result + [v for v in group.outputs if v not in group.sides]
    return (
        all(group.is_full(value) and value.dtype == jnp.bfloat16 for value in (*read, *written))
        and all(value.dtype.name in FLOATS for value, _ in others)
        and all(member.side == tuple(rows) for member in group.sides.values())
        and max(len(read), len(written)) <= MOST_ARRAYS
        # Each is hundreds of instructions for every register, and takes many seconds to compile.
        and {"sin", "cos"}.isdisjoint(node.name for node in flatten(group.graph()).nodes)
    )


def join(
    graph: Graph, kernels: Mapping[Node, Group], macro: Callable[[Epilogue, Graph], Macro | None]
) -> None:
    """`kernels` are nodes of the graph. A macro is given the graph of the two nodes that it would replace.

    It takes the epilogue's `inputs`, and returns the matmul's result if that is stored, then the group's.
    """
    position, users = {node: i for i, node in enumerate(graph.nodes)}, graph.users()
    replaced: dict[Node, list[Node]] = {}
    for kernel, group in kernels.items():
        # The matmul is put off until the group's turn, so nothing may need it sooner.
        matmuls = [node for node in matmuls_before(group) if users[node.output][0] is kernel]
        if not matmuls:
            continue
        matmul = max(matmuls, key=position.__getitem__)
        found = Epilogue(matmul, group, len(users[matmul.output]) > 1 or matmul.output in graph.outputs)
        given = dict(zip(group.inputs, kernel.inputs, strict=True))
        inputs = [*matmul.inputs, *(given[value] for value in found.inputs[2:])]
        outputs = [matmul.output] * found.stores_result + kernel.outputs
        body = graph_of([matmul, kernel], inputs, outputs)
        if _can_follow(found) and (made := macro(found, body)):
            replaced |= {matmul: [], kernel: [Node(made, {}, inputs, kernel.origin, outputs)]}
    replace(graph, replaced)
