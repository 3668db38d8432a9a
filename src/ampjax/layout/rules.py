"""How each primitive works on permuted operands.

A rule labels the axes of a node's inputs and outputs, as in an einsum. Any one ordering of the labels gives
each of those values an order, and `remap` fits the node's parameters to these. Axes that share a label stay
together and in sequence. A primitive with no rule gets its operands as they were written.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from jax.sharding import NamedSharding

from ampjax.core.graph import Node
from ampjax.core.primitives import ELEMENTWISE, names
from ampjax.layout.orders import (
    Order,
    inverse,
    is_as_written,
    is_sharded,
    permute,
    permute_aval,
    permute_sharding,
)

Labels = Sequence[Hashable]
FIRST, LAST = "first", "last"  # Labels of axes that cannot move.

REDUCTIONS = names(
    "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin"
)
_WINDOW = "window_dimensions window_strides padding base_dilation window_dilation"


class Rule(NamedTuple):
    labels: Callable[[Node], Sequence[Labels] | None]  # Of the inputs, then the outputs. None declines.
    remap: Callable[[Node, Sequence[Order]], None]


def labels_of(node: Node) -> Sequence[Labels] | None:
    rule = _RULES.get(node.name)
    # A macro may bear a primitive's name without having its parameters.
    return rule.labels(node) if rule and hasattr(node.primitive, "bind") else None


def remap(node: Node, orders: Sequence[Order]) -> None:
    """Edits a node's parameters. Its values must still have the types that they were written with."""
    _RULES[node.name].remap(node, orders)
    permute_shardings(node, orders[-1])


def permute_shardings(node: Node, result: Order) -> None:
    for key in "sharding", "out_sharding", "dst_sharding":
        if isinstance(node.params.get(key), NamedSharding):
            node.params[key] = permute_sharding(node.params[key], result)


def _positions(axes: Iterable[int], order: Order) -> tuple[int, ...]:
    return tuple(sorted(order.index(axis) for axis in axes))


def _params(*, each: str = "", axis: str = "", of: int = 0) -> Callable[[Node, Sequence[Order]], None]:
    """Remaps parameters that have an item for `each` axis of value number `of`, or name `axis` numbers."""

    def edit(node: Node, orders: Sequence[Order]) -> None:
        params, order = node.params, orders[of]
        for key in each.split():
            if params.get(key) is not None:
                params[key] = permute(params[key], order)
        if axis in params:
            old: Any = params[axis]
            params[axis] = type(old)(_positions(old, order)) if hasattr(old, "__iter__") else order.index(old)

    return edit


def _aligned(node: Node) -> list[Labels]:
    return [range(len(value.shape)) for value in (*node.inputs, *node.outputs)]


def _aligned_if(allowed: Callable[[dict[str, Any]], bool]) -> Callable[[Node], list[Labels] | None]:
    return lambda node: _aligned(node) if allowed(node.params) else None


def _dropping(key: str) -> Callable[[Node], list[Labels]]:
    """For ops that lose, or for `stack` gain, the axes in a parameter."""

    def labels(node: Node) -> list[Labels]:
        axes = node.params[key] if isinstance(node.params[key], Iterable) else [node.params[key]]
        ranks = [len(value.shape) for value in (*node.inputs, *node.outputs)]
        kept = [axis for axis in range(max(ranks)) if axis not in axes]
        return [range(rank) if rank == max(ranks) else kept[:rank] for rank in ranks]

    return labels


def _selecting(node: Node) -> list[Labels]:
    """The first of equal maxima gets the gradient, so a window must be scanned in the same sequence."""
    labels = [axis if size == 1 else "window" for axis, size in enumerate(node.params["window_dimensions"])]
    return [labels[: len(value.shape)] for value in (*node.inputs, *node.outputs)]


def _remap_dynamic_slice(node: Node, orders: Sequence[Order]) -> None:
    rank = len(orders[0])
    node.inputs[-rank:] = permute(node.inputs[-rank:], orders[0])
    _params(each="slice_sizes")(node, orders)


def _broadcast(node: Node) -> list[Labels]:
    return [node.params["broadcast_dimensions"], range(len(node.output.shape))]


def _remap_broadcast(node: Node, orders: Sequence[Order]) -> None:
    _params(each="shape", axis="broadcast_dimensions", of=-1)(node, orders)


def _reshape(node: Node) -> list[Labels] | None:
    """A run of axes that is split or merged shares a label: the number of elements in earlier runs."""
    (operand,), result = node.inputs, node.output
    if not operand.size:
        return None
    read = node.params["dimensions"] or tuple(range(len(operand.shape)))
    shapes = permute(operand.shape, read), result.shape
    starts = [list(itertools.accumulate(shape, operator.mul, initial=1)) for shape in shapes]
    sides = []
    for side, shape in enumerate(shapes):
        labels: list[Hashable] = []
        run = 1
        for axis, size in enumerate(shape):
            start = starts[side][axis]
            run = start if start in starts[1 - side] else run
            labels.append(("unit", side, axis) if size == 1 else ("run", run))
        sides.append(labels)
    # An order cannot say that the axes of a run are read out of sequence.
    runs = [(label, axis) for label, axis in zip(sides[0], read, strict=True) if operand.shape[axis] != 1]
    if any(a == b and first > second for (a, first), (b, second) in itertools.pairwise(runs)):
        return None
    return [permute(sides[0], inverse(read)), sides[1]]


def _remap_reshape(node: Node, orders: Sequence[Order]) -> None:
    aval = node.output.aval
    node.params.update(new_sizes=permute_aval(aval, orders[-1]).shape, dimensions=None)
    if is_sharded(aval):
        node.params["sharding"] = aval.sharding


def _indexing(node: Node) -> list[Labels] | None:
    """Of a gather's operand, indices and result. A scatter's updates are shaped like that result."""
    window, collapsed, _, batched, batched_indices = node.params["dimension_numbers"]
    operand = range(len(node.inputs[0].shape))
    shared = dict(zip(batched_indices, batched, strict=True))
    free = [axis for axis in range(len(node.inputs[1].shape) - 1) if axis not in shared]
    if len(free) == len(collapsed) == 1:  # The indices take the place of the axis that they index.
        shared[free[0]] = collapsed[0]
    # One label for the rest, since the last of several writes to an element is the one that stays.
    indices = [shared.get(axis, "indices") for axis in range(len(node.inputs[1].shape) - 1)]
    windows, batches = (axis for axis in operand if axis not in (*collapsed, *batched)), iter(indices)
    slices = [next(windows if axis in window else batches) for axis in range(len(window) + len(indices))]
    return [operand, [*indices, LAST], slices, *([] if node.name == "gather" else [operand])]


def _remap_indexing(node: Node, orders: Sequence[Order]) -> None:
    operand, indices, slices = orders[:3]
    numbers = node.params["dimension_numbers"]
    window, collapsed, indexed, batched, batched_indices = numbers
    pairs = sorted(
        (operand.index(a), indices.index(b)) for a, b in zip(batched, batched_indices, strict=True)
    )
    node.params["dimension_numbers"] = type(numbers)(
        _positions(window, slices),
        _positions(collapsed, operand),
        tuple(map(operand.index, indexed)),
        tuple(axis for axis, _ in pairs),
        tuple(axis for _, axis in pairs),
    )
    node.params["indices_are_sorted"] &= is_as_written(indices) and len(indexed) == 1 and not batched
    _params(each="slice_sizes")(node, orders)


def _over_devices_only(params: dict[str, Any]) -> bool:
    return not any(isinstance(axis, int) for axis in params["axes"])


def _by_axis_name(params: dict[str, Any]) -> bool:
    return isinstance(params["sharding"], NamedSharding) and params["layout"] is None


_FAMILIES = {
    # Agnostic.
    " ".join(ELEMENTWISE): Rule(_aligned, _params()),
    "real imag complex conj nextafter shift_left shift_right_logical reshard": Rule(_aligned, _params()),
    "psum psum_invariant pmax pmin pvary": Rule(_aligned_if(_over_devices_only), _params()),
    # Heavily sensitive. Convolutions, where propagation starts, are in convolution.py.
    "reduce_window_sum": Rule(_aligned, _params(each=_WINDOW)),
    "reduce_window reduce_window_max reduce_window_min": Rule(_selecting, _params(each=_WINDOW)),
    "select_and_scatter_add select_and_gather_add": Rule(_selecting, _params(each=_WINDOW)),
    # Lightly sensitive. Transposes and matmuls take their operands in any order: see rewrite.py.
    " ".join(REDUCTIONS): Rule(_dropping("axes"), _params(axis="axes")),
    "squeeze": Rule(_dropping("dimensions"), _params(axis="dimensions")),
    "unstack": Rule(_dropping("axis"), _params(axis="axis")),
    "stack": Rule(_dropping("axis"), _params(axis="axis", of=-1)),
    "concatenate sort": Rule(_aligned, _params(axis="dimension")),
    "split cumsum cumprod cummax cummin cumlogsumexp top_k": Rule(_aligned, _params(axis="axis")),
    "rev": Rule(_aligned, _params(axis="dimensions")),
    "pad slice tile": Rule(_aligned, _params(each="padding_config start_indices limit_indices strides reps")),
    "iota": Rule(_aligned, _params(each="shape", axis="dimension")),
    "dynamic_slice dynamic_update_slice": Rule(_aligned, _remap_dynamic_slice),
    "broadcast_in_dim": Rule(_broadcast, _remap_broadcast),
    "reshape": Rule(_reshape, _remap_reshape),
    "gather scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max": Rule(
        _indexing, _remap_indexing
    ),
    "sharding_constraint": Rule(_aligned_if(_by_axis_name), _params(axis="unconstrained_dims")),
}
_RULES = {name: rule for family, rule in _FAMILIES.items() for name in family.split()}
