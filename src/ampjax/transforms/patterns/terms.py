"""Value numbering that ignores layout: two values share a term if one is a view of the other.

`vmap` orders the axes of a backward pass differently from the backward pass of a batched function,
so equations cannot be compared as they are written.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampjax.core.graph import Node, Value
from ampjax.core.keys import Identity, key_of
from ampjax.core.primitives import ELEMENTWISE, names

_REDUCTIONS = names("reduce_sum reduce_max reduce_min reduce_and reduce_or")
_MAY_REARRANGE = _REDUCTIONS | names(
    "transpose broadcast_in_dim reshape squeeze convert_element_type reduce_precision"
)
_LAYOUT_PARAMS = names("axes dimension_numbers sharding out_sharding weak_type")
_NUMBERS = int, float, np.ndarray, np.generic
_MOST_ADDENDS = 16  # Spelling out each partial sum of a long one would be quadratic.


class View(NamedTuple):
    """`axes[i]` is the axis of the term that a value's axis `i` runs along, or None if it is broadcast."""

    term: int
    axes: tuple[int | None, ...]


def source_axes(node: Node) -> tuple[int | None, ...] | None:
    """If `node` only rearranges or repeats its operand: the operand's axis behind each of its axes."""
    if node.name not in _MAY_REARRANGE or len(node.inputs) != 1:
        return None
    (x,), (y,), params = node.inputs, node.outputs, node.params
    long = [axis for axis, size in enumerate(x.shape) if size != 1]
    moved: dict[int, int]
    if node.name == "transpose":
        moved = dict(enumerate(params["permutation"]))
    elif node.name == "broadcast_in_dim":
        moved = {to: axis for axis, to in enumerate(params["broadcast_dimensions"])}
    elif _keeps_elements(node) and [x.shape[axis] for axis in long] == [n for n in y.shape if n != 1]:
        moved = dict(zip((axis for axis, size in enumerate(y.shape) if size != 1), long, strict=True))
    else:
        return None
    return tuple(int(moved[axis]) if moved.get(axis) in long else None for axis in range(len(y.shape)))


def _keeps_elements(node: Node) -> bool:
    (x,), (y,) = node.inputs, node.outputs
    if node.name == "reduce_precision":  # remat puts one that rounds nothing on each value that it saves.
        info = jnp.finfo(x.dtype)
        return node.params["exponent_bits"] >= info.nexp and node.params["mantissa_bits"] >= info.nmant
    if node.name == "reshape":
        return node.params["dimensions"] is None
    return x.dtype == y.dtype


def relayout(x: jax.Array, have: View, want: View, shape: Sequence[int]) -> jax.Array:
    """Turns one view of a term into another."""
    kept = [axis for axis in have.axes if axis is not None]
    if len(kept) < x.ndim:
        x = x[tuple(0 if axis is None else slice(None) for axis in have.axes)]
    x = lax.transpose(x, [kept.index(axis) for axis in want.axes if axis is not None])
    return lax.broadcast_in_dim(x, shape, [i for i, axis in enumerate(want.axes) if axis is not None])


class Terms:
    """The table of terms. Equal terms have equal values and equal derivatives."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._scalars: dict[int, np.ndarray] = {}
        self._addends: dict[int, list[tuple[int, dict[Any, Any]]]] = {}  # With the addend's axis for each.

    def named(self, key: Hashable, shape: Sequence[Any]) -> View:
        """The value of that shape which `key` stands for."""
        return View(self._number(key), _own_axes(tuple(shape)))

    def fresh(self, value: Value) -> View:
        return self.named(value, value.shape)

    def constant(self, value: Value) -> View:
        const = value.const
        if value.size == 1 and isinstance(const, _NUMBERS):
            return self._scalar(np.asarray(const, value.dtype), value.shape)
        return self.named(Identity(const), value.shape)

    def _scalar(self, number: np.ndarray, shape: Sequence[Any]) -> View:
        term = self._number((number.dtype, number.tobytes()))
        self._scalars[term] = number
        return View(term, (None,) * len(shape))

    def results(self, node: Node, views: Sequence[View]) -> list[View]:
        """What a node without effects or bodies gives when its operands are `views`."""
        if (axes := source_axes(node)) is not None:
            return [
                View(views[0].term, tuple(None if axis is None else views[0].axes[axis] for axis in axes))
            ]
        name, params = node.name, node.params
        if name == "convert_element_type" and views[0].term in self._scalars:  # Tracing may fold it, or not.
            number = self._scalars[views[0].term]
            if jnp.issubdtype(node.output.dtype, jnp.floating) and not np.iscomplexobj(number):
                with np.errstate(all="ignore"):
                    return [self._scalar(number.astype(node.output.dtype), node.output.shape)]
        if name == "slice" and all(axis is None for axis in views[0].axes):  # Of an array of one number.
            return [views[0]]
        if name == "add_any":
            return [self._sum(node, views)]
        if name in ELEMENTWISE or name == "pvary":
            labels = tuple([range(len(view.axes)) for view in views])
            return [self._indexed(node, views, labels, range(len(node.output.shape)))]
        if name in _REDUCTIONS:
            every = range(len(views[0].axes))
            return [self._reduced(node, views, [every], [a for a in every if a not in params["axes"]])]
        if name == "dot_general":
            lhs, rhs, kept = dot_labels(node)
            return [self._reduced(node, views, [lhs, rhs], kept)]
        if name == "iota" and not views:
            size = node.output.shape[params["dimension"]]
            along = (
                0 if size != 1 and i == params["dimension"] else None for i in range(len(params["shape"]))
            )
            return [View(self._number((name, node.output.dtype, size)), tuple(along))]
        key = (node.primitive, key_of(params), *views, *(v.shape for v in node.inputs))
        return [self.named((key, i), v.shape) for i, v in enumerate(node.outputs)]

    def _sum(self, node: Node, views: Sequence[View]) -> View:
        """A sum of cotangents, however it is bracketed: a `jit` sums its own before it returns them."""
        flat = []
        for view in views:
            parts = self._addends.get(view.term, ())
            flat += [View(term, tuple(map(along.get, view.axes))) for term, along in parts] or [view]
        every = range(len(node.output.shape))
        total = self._indexed(node, flat, (every,) * len(flat), every)
        if len(flat) < _MOST_ADDENDS:
            self._addends[total.term] = [(v.term, dict(zip(total.axes, v.axes, strict=True))) for v in flat]
        return total

    def _reduced(self, node: Node, views: Sequence[View], labels: Sequence[Any], kept: list[int]) -> View:
        sizes = zip(labels[0], node.inputs[0].shape, strict=True)
        reduced = math.prod(size for name, size in sizes if name not in kept)
        return self._indexed(node, views, tuple(map(tuple, labels)), tuple(kept), reduced)

    def _indexed(
        self, node: Node, views: Sequence[View], labels: tuple, kept: Sequence[int], reduced: int = 1
    ) -> View:
        """An op in einsum's notation, with its labels renumbered in the order of the terms' own axes."""
        if node.name in ("add_any", "dot_general"):
            views, labels = zip(
                *sorted(zip(views, labels, strict=True), key=lambda x: x[0].term), strict=True
            )
        terms, axes = zip(*views, strict=True)
        spelled, result_axes = _spelling(axes, labels, kept)
        params = {k: v for k, v in node.params.items() if v is not None and k not in _LAYOUT_PARAMS}
        if node.name == "pvary":  # Its axes are the mesh's.
            params = node.params
        key = (node.primitive, key_of(params) if params else (), reduced, terms, spelled)
        return View(self._number(key), result_axes)

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


@functools.lru_cache(4096)
def _own_axes(shape: tuple[Any, ...]) -> tuple[int | None, ...]:
    count = itertools.count()
    return tuple(None if size == 1 else next(count) for size in shape)


@functools.lru_cache(4096)
def _spelling(operands: tuple, labels: tuple, kept: Sequence[int]) -> tuple[Hashable, tuple[int | None, ...]]:
    """The renumbered labels of operands with these axes, and the axes of the result."""
    order: dict[int, int] = {}
    spelled = []
    for axes, own in zip(operands, labels, strict=True):
        along = sorted((axis, name) for axis, name in zip(axes, own, strict=True) if axis is not None)
        spelled.append(tuple(order.setdefault(name, len(order)) for _, name in along))
    survivors = {name: i for i, name in enumerate(name for name in order if name in kept)}
    return (*spelled, *(name in kept for name in order)), tuple(map(survivors.get, kept))


def dot_labels(dot: Node) -> tuple[list[int], list[int], list[int]]:
    """A `dot_general` as an einsum: a label for each axis of its two operands and of its result."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dot.params["dimension_numbers"]
    lhs = list(range(len(dot.inputs[0].shape)))
    shared = dict(zip((*rhs_summed, *rhs_batch), (*lhs_summed, *lhs_batch), strict=True))
    rhs = [int(shared.get(axis, len(lhs) + axis)) for axis in range(len(dot.inputs[1].shape))]
    free = [name for name in lhs + rhs if name not in shared.values()]
    return lhs, rhs, [*map(int, lhs_batch), *free]
