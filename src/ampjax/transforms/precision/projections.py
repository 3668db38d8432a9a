"""On a GPU, a projection writes Q, K and V as attention reads them, with no pass in between.

XLA gives a matmul no epilogue, so a bias or a split between two library calls costs a copy of the
activations. Here the weight is split, and the bias becomes one more row of it, against a column of ones.
The weight's gradient then holds the bias's too.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ampjax.core import devices
from ampjax.core.fused import FusedProduct
from ampjax.core.graph import Graph, Node, Value
from ampjax.core.origin import Decision
from ampjax.core.primitives import MOVES
from ampjax.core.tracing import splice
from ampjax.transforms.precision.early_casts import stand_in
from ampjax.transforms.precision.plan import Plan
from ampjax.transforms.precision.program import is_inexact
from ampjax.transforms.precision.storage import BF16

_ADDED = 64  # Columns, so that rows stay aligned. Tensor cores sum this many at a time.
_NARROWEST = 256
_MOST_PARTS = 3
_FEWEST_ROWS_PER_INPUT = 4  # With fewer, copying the weight costs what copying the activations would.

Users = Mapping[Value, list[Node]]


@dataclasses.dataclass
class _Projection:
    """A matmul of activations, the operand at `side`, and what follows it as far as `result`."""

    dot: Node
    side: int
    summed: tuple[int, int]  # The contracted axis of the activations and of the weight.
    result: Value
    order: list[int]  # For each axis of `result`, the matmul's.
    bias: Value | None = None
    cuts: tuple[int, ...] = ()  # Where the weight's first output axis is split.
    # The transposes and reshapes before the split: a permutation, the new shape, and where that axis is.
    moves: Sequence[tuple[Any, tuple[int, ...], int]] = ()

    @property
    def x(self) -> Value:
        return self.dot.inputs[self.side]

    @property
    def weight(self) -> Value:
        return self.dot.inputs[1 - self.side]

    @property
    def features(self) -> range:
        """The axes of the matmul's result that come from the weight."""
        start = 0 if self.side else len(self.x.shape) - 1
        return range(start, start + len(self.weight.shape) - 1)

    def run(self, x: jax.Array, weight: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        summed = self.summed[1]
        if bias is not None:
            row = bias.transpose([self.order.index(axis) for axis in range(bias.ndim)])
            row = row.reshape([row.shape[axis] for axis in self.features])
            weight = _extended(weight, summed, jnp.expand_dims(row, summed))
        parts, axis = [], self.order.index(self.features[0])
        for part in jnp.split(weight, self.cuts, axis=int(summed == 0)):
            # XLA would merge matmuls that share an operand.
            own, half = lax.optimization_barrier((x, lax.stop_gradient(part).astype(x.dtype)))
            operands = own, stand_in(half, part)
            (y,) = self.dot.primitive.fn(*(operands[::-1] if self.side else operands))
            y = y.transpose(self.order)
            for order, shape, axis in self.moves:
                y = y.transpose(order) if order else y.reshape(*shape[:axis], -1, *shape[axis + 1 :])
            parts.append(y.astype(self.result.dtype))
        return jnp.concatenate(parts, axis)  # XLA cancels this against the split.


def _extended(array: jax.Array, axis: int, first: Any = 1) -> jax.Array:
    """`array`, then `first`, then zeros."""
    shape = [*array.shape[:axis], _ADDED, *array.shape[axis + 1 :]]
    added = jnp.where(lax.broadcasted_iota(int, shape, axis) == 0, first, 0)
    return jnp.concatenate([array, added.astype(array.dtype)], axis)


def fold_into_projections(plan: Plan, decisions: list[Decision]) -> None:
    """Edits the graph that `plan` has been applied to."""
    if devices.cuda_capability() is None:
        return
    for graph in plan.program.graphs:
        users = graph.users()
        found = [p for node in graph.nodes if (p := _match(node, plan, users, graph.outputs))]
        if found:
            _rewrite(graph, found, plan, users)
        for p in found:
            steps = [
                *["its bias is a row of its weight"] * bool(p.bias),
                *["its weight is split"] * bool(p.cuts),
            ]
            origin = plan.program.origin[p.dot]
            decisions.append(
                Decision("kernel", "dot_general", "feeds attention", " and ".join(steps), origin)
            )


def _match(dot: Node, plan: Plan, users: Users, outputs: Sequence[Value]) -> _Projection | None:
    if dot not in plan.plain_dots or dot in plan.program.backward or len(dot.inputs) != 2:
        return None
    summed, (batch, _) = plan.plain_dots[dot]
    side = int(dot.inputs[1].size > dot.inputs[0].size)
    if batch or len(summed[0]) != 1 or min(len(v.shape) for v in dot.inputs) < 2:
        return None
    order = list(range(len(dot.output.shape)))
    found = _Projection(dot, side, (summed[side][0], summed[1 - side][0]), dot.output, order)
    inputs = found.x.shape[found.summed[0]]
    if found.x.dtype != BF16 or not _NARROWEST <= inputs <= (found.x.size / _FEWEST_ROWS_PER_INPUT) ** 0.5:
        return None
    while len(users[found.result]) == 1 and found.result not in outputs:
        (node,) = users[found.result]
        if node.name == "transpose" and not found.bias:
            found.order = [found.order[axis] for axis in node.params["permutation"]]
        elif node.name == "add" and not found.bias and node not in plan.user.wide:
            found.bias = _bias(node, found)
            if not found.bias:
                return None
        elif node.name != "convert_element_type" or node.output.dtype not in (BF16, jnp.float32):
            break
        found.result = node.output
    _find_cuts(found, users, outputs)
    ends = [isinstance(node.primitive, FusedProduct) for node in _readers(found.result, users)]
    return found if any(ends) and (all(ends) if found.bias else found.cuts) else None


def _bias(add: Node, found: _Projection) -> Value | None:
    """The other operand of an addition, if it is the same for every row."""
    bias = add.inputs[add.inputs[0] is found.result]
    if bias.node and bias.op == "broadcast_and_cast":
        (bias,) = bias.node.inputs
    sizes = dict(zip(found.order, bias.shape, strict=False))
    same_rank = len(bias.shape) == len(found.order)
    return bias if same_rank and all(n == 1 or axis in found.features for axis, n in sizes.items()) else None


def _find_cuts(found: _Projection, users: Users, outputs: Sequence[Value]) -> None:
    """Follows the first output axis of the weight, as through reshape(batch, length, 3, -1), to a split."""
    value, axis, moves = found.result, found.order.index(found.features[0]), []
    while len(users[value]) == 1 and value not in outputs:
        (node,) = users[value]
        if node.name == "transpose":
            axis = node.params["permutation"].index(axis)
        elif not _keeps_leading_axes(node, axis):
            break
        value = node.output
        moves.append((node.params.get("permutation"), value.shape, axis))
    edges: set[int] = set()
    for node in users[value]:
        if node.name == "slice":
            edges.update((node.params["start_indices"][axis], node.params["limit_indices"][axis]))
        elif node.name == "split" and node.params["axis"] == axis:
            edges.update(itertools.accumulate(node.params["sizes"]))
        elif node.name == "unstack" and node.params["axis"] == axis:
            edges.update(range(value.shape[axis]))
        else:
            return
    whole, length = found.dot.output.shape[found.features[0]], value.shape[axis]
    cuts = [divmod(int(edge) * whole, length) for edge in sorted(edges - {0, length})]
    if 0 < len(cuts) < _MOST_PARTS and not any(rest for _, rest in cuts):
        found.result, found.moves, found.cuts = value, moves, tuple(cut for cut, _ in cuts)


def _keeps_leading_axes(node: Node, count: int) -> bool:
    if node.name != "reshape" or node.params["dimensions"] or len(node.output.shape) <= count:
        return False
    return node.output.shape[:count] == node.inputs[0].shape[:count]


def _readers(value: Value, users: Users) -> Iterator[Node]:
    """The nodes that compute with a value."""
    pending = [value]
    for value in pending:
        for node in users[value]:
            if node.name in MOVES or node.name == "convert_element_type":
                pending += node.outputs
            else:
                yield node


def _rewrite(graph: Graph, found: list[_Projection], plan: Plan, users: Users) -> None:
    new: dict[Value, Value] = {}
    with_ones: dict[tuple[Value, int], Value] = {}
    added: dict[Node | None, list[Node]] = defaultdict(list)
    for p in found:
        x, axis, nodes = p.x, p.summed[0], added[p.result.node]
        if p.bias and (x, axis) not in with_ones:
            (with_ones[x, axis],) = splice(functools.partial(_extended, axis=axis), [x], p.dot.origin, nodes)
        inputs = [with_ones[x, axis], p.weight, p.bias] if p.bias else [x, p.weight]
        (new[p.result],) = splice(p.run, inputs, p.dot.origin, nodes)

    # The weight's gradient reads the activations with their ones too, so that only those are stored.
    totals = {}
    for (x, axis), extended in with_ones.items():
        for dot in users[x]:
            if dot in plan.plain_dots and dot in plan.program.backward and len(dot.inputs) == 2:
                side = dot.inputs.index(x)
                summed, (batch, _) = plan.plain_dots[dot]
                if not batch and {*summed[side]} == {*range(len(x.shape))} - {axis}:
                    gradients, cotangent = functools.partial(_gradients, dot, side), dot.inputs[1 - side]
                    new[dot.output], total = splice(gradients, [extended, cotangent], dot.origin, added[dot])
                    totals[_sum_of(cotangent, summed[1 - side]), total.dtype] = total
    for node in graph.nodes:
        if node.name == "reduce_sum" and node in plan.program.backward and node not in plan.user.wide:
            key = _sum_of(node.inputs[0], node.params["axes"]), node.output.dtype
            new |= {node.output: totals[key]} if key in totals else {}

    graph.nodes = [n for node in graph.nodes for n in (node, *added.get(node, ()))]
    graph.substitute(new)
    graph.sort()
    graph.prune()


def _gradients(
    dot: Node, side: int, extended: jax.Array, cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Of the weight and of the bias."""
    (both,) = dot.primitive.fn(*((cotangent, extended) if side else (extended, cotangent)))
    axis = both.ndim - 1 if side else 0
    size = both.shape[axis] - _ADDED
    return lax.slice_in_dim(both, 0, size, axis=axis), lax.index_in_dim(both, size, axis, keepdims=False)


def _sum_of(value: Value, axes: Sequence[int]) -> tuple[Value, tuple[int, ...]]:
    """The array that is summed, seen through casts and transposes, and which of its axes are left."""
    kept = [axis for axis in range(len(value.shape)) if axis not in axes]
    while (
        value.node and value.op in ("convert_element_type", "transpose") and is_inexact(value.node.inputs[0])
    ):
        if value.op == "transpose":
            kept = [value.node.params["permutation"][axis] for axis in kept]
        value = value.node.inputs[0]
    return value, tuple(kept)
