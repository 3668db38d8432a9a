"""Undoes merged axes that only feed statistics, as in a group norm written with `x.reshape(n, groups, -1)`.

Channels and pixels in one axis cannot be stored channels last. Apart they can, and the sums are the same.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable

from jax import lax

from ampjax.core.graph import Graph, Node, Value
from ampjax.core.primitives import ELEMENTWISE, REDUCTIONS
from ampjax.layout.orders import is_sharded, reshape_aval
from ampjax.layout.rules import labels_of

_INSIDE = ELEMENTWISE | REDUCTIONS | {"broadcast_in_dim"}


def unmerge(graph: Graph, acts_on: Callable[[Node], bool]) -> None:
    users, edges = graph.users(), {*graph.inputs, *graph.outputs}
    seen: set[Value] = set()
    for node in graph.nodes:
        if node.primitive is lax.reshape_p and node.output not in seen and (sizes := _merged(node)):
            axes, nodes, closed = _region(node.output, users, edges)
            seen.update(axes)
            if closed and any(n.name in REDUCTIONS for n in nodes) and all(map(acts_on, nodes)):
                _split(axes, nodes, sizes)


def _merged(reshape: Node) -> list[int] | None:
    """The sizes of the pieces that went into the last axis of the result, if there are several."""
    shape, result = reshape.inputs[0].shape, reshape.output.shape
    if len(result) < 2 or not all(isinstance(size, int) and size for size in (*shape, *result)):
        return None
    cuts = {n for n in itertools.accumulate(reversed(shape), operator.mul) if n < result[-1]}
    sizes = [a // b for a, b in itertools.pairwise(sorted({1, *cuts, result[-1]}, reverse=True))]
    return sizes if len(sizes) > 1 and math.prod(sizes) == result[-1] else None


def _region(
    start: Value, users: dict[Value, list[Node]], edges: set[Value]
) -> tuple[dict[Value, int], set[Node], bool]:
    """Where each value has the last axis of `start`, their nodes, and whether only reshapes bound them."""
    axes, nodes, closed, pending = {start: len(start.shape) - 1}, set(), True, [start]
    while pending:
        value = pending.pop()
        closed &= value not in edges and value.node is not None and not is_sharded(value.aval)
        for node in filter(None, (value.node, *users[value])):
            if node in nodes:
                continue
            nodes.add(node)
            labels = labels_of(node) if node.name in _INSIDE else None
            if labels is None:
                closed &= node.primitive is lax.reshape_p and node.params["dimensions"] is None
                continue
            values = [*node.inputs, *node.outputs]
            label = labels[values.index(value)][axes[value]]
            for other, its_labels in zip(values, labels, strict=True):
                if label in its_labels:
                    if other not in axes:
                        pending.append(other)
                    closed &= axes.setdefault(other, its_labels.index(label)) == its_labels.index(label)
                else:
                    closed &= other not in axes
    # A value that a node has with and without the axis would need two shapes.
    for node in nodes:
        if node.name == "broadcast_in_dim" and node.inputs[0] in axes:
            closed &= node.params["broadcast_dimensions"][axes[node.inputs[0]]] == axes.get(node.output)
        elif node.name in REDUCTIONS and node.output in axes:
            closed &= axes.get(node.inputs[0]) not in node.params["axes"]
    return axes, nodes, closed and all(v.shape[a] in (1, start.shape[-1]) for v, a in axes.items())


def _split(axes: dict[Value, int], nodes: set[Node], sizes: list[int]) -> None:
    def renumbered(old: Iterable[int], split: int) -> tuple[int, ...]:
        extra = len(sizes) - 1
        return tuple(new for a in old for new in range(a + extra * (a > split), a + extra * (a >= split) + 1))

    for value, axis in axes.items():
        pieces = sizes if value.shape[axis] != 1 else [1] * len(sizes)
        value.aval = reshape_aval(value.aval, (*value.shape[:axis], *pieces, *value.shape[axis + 1 :]))
    for node in nodes:
        params = node.params
        if node.name in REDUCTIONS:
            params["axes"] = renumbered(params["axes"], axes[node.inputs[0]])
        elif node.name == "broadcast_in_dim":
            dimensions = renumbered(params["broadcast_dimensions"], axes[node.output])
            params.update(shape=node.output.shape, broadcast_dimensions=dimensions)
        elif node.name == "reshape":
            params["new_sizes"] = node.output.shape
        if node.output in axes:
            params.update(
                {key: node.output.aval.sharding for key in ("sharding", "out_sharding") if params.get(key)}
            )
