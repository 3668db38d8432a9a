"""Value numbering that ignores layout: two values share a term if one is a view of the other.

`vmap` orders the axes of a backward pass differently from the backward pass of a batched function,
so equations cannot be compared as they are written.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampjax.core.graph import Node, Value
from ampjax.core.primitives import ELEMENTWISE

_REDUCTIONS = frozenset({"reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"})
_PLACEMENT = frozenset({"sharding", "out_sharding", "weak_type"})
_MOST_ADDENDS = 16  # Spelling out each partial sum of a long one would be quadratic.


class View(NamedTuple):
    """`axes[i]` is the axis of the term that a value's axis `i` runs along, or None if it is broadcast."""

    term: int
    axes: tuple[int | None, ...]


def source_axes(node: Node) -> tuple[int | None, ...] | None:
    """If `node` only rearranges or repeats its operand: the operand's axis behind each of its axes."""
    if len(node.inputs) != 1 or len(node.outputs) != 1:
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
    return node.name == "squeeze" or (
        node.name in {"convert_element_type", *_REDUCTIONS} and x.dtype == y.dtype
    )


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
        count = itertools.count()
        return View(self._number(key), tuple(None if size == 1 else next(count) for size in shape))

    def fresh(self, value: Value) -> View:
        return self.named(value, value.shape)

    def constant(self, value: Value) -> View:
        const = value.const
        if value.size == 1 and isinstance(const, int | float | np.ndarray | np.generic):
            return self._scalar(np.asarray(const, value.dtype), value.shape)
        return self.named(_Identity(const), value.shape)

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
        if name == "add_any":
            return [self._sum(node, views)]
        if name in ELEMENTWISE or name == "pvary":
            labels = [range(len(view.axes)) for view in views]
            return [self._indexed(node, views, labels, range(len(node.output.shape)), ())]
        if name in _REDUCTIONS:
            every = range(len(views[0].axes))
            kept = [axis for axis in every if axis not in params["axes"]]
            return [self._indexed(node, views, [every], kept, ("axes",))]
        if name == "dot_general":
            lhs, rhs, kept = dot_labels(node)
            return [self._indexed(node, views, [lhs, rhs], kept, ("dimension_numbers",))]
        if name == "iota" and not views:
            size = node.output.shape[params["dimension"]]
            along = (
                0 if size != 1 and i == params["dimension"] else None for i in range(len(params["shape"]))
            )
            return [View(self._number((name, node.output.dtype, size)), tuple(along))]
        key = (node.primitive, _key(params), *views, *(v.shape for v in node.inputs))
        return [self.named((key, i), v.shape) for i, v in enumerate(node.outputs)]

    def _sum(self, node: Node, views: Sequence[View]) -> View:
        """A sum of cotangents, however it is bracketed: a `jit` sums its own before it returns them."""
        flat = []
        for view in views:
            parts = self._addends.get(view.term, ())
            flat += [View(term, tuple(map(along.get, view.axes))) for term, along in parts] or [view]
        every = range(len(node.output.shape))
        total = self._indexed(node, flat, [every] * len(flat), every, ())
        if len(flat) < _MOST_ADDENDS:
            self._addends[total.term] = [(v.term, dict(zip(total.axes, v.axes, strict=True))) for v in flat]
        return total

    def _indexed(
        self, node: Node, views: Sequence[View], labels: Sequence[Any], kept: Sequence[int], skip: tuple
    ) -> View:
        """An op in einsum's notation, with its labels renumbered in the order of the terms' own axes."""
        operands = list(zip(views, labels, strict=True))
        if node.name in ("add_any", "dot_general"):
            operands.sort(key=lambda operand: operand[0].term)
        order: dict[int, int] = {}
        spelled = []
        for view, names in operands:
            along = sorted(
                (axis, name) for axis, name in zip(view.axes, names, strict=True) if axis is not None
            )
            spelled.append((view.term, *(order.setdefault(name, len(order)) for _, name in along)))
        sizes = zip(labels[0], node.inputs[0].shape, strict=True)
        reduced = math.prod(size for name, size in sizes if name not in kept)
        params = _key({k: v for k, v in node.params.items() if k not in (*skip, *_PLACEMENT)})
        key = (node.primitive, params, reduced, *spelled, *(name in kept for name in order))
        survivors = {name: i for i, name in enumerate(name for name in order if name in kept)}
        return View(self._number(key), tuple(survivors.get(name) for name in kept))

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def dot_labels(dot: Node) -> tuple[list[int], list[int], list[int]]:
    """A `dot_general` as an einsum: a label for each axis of its two operands and of its result."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dot.params["dimension_numbers"]
    lhs = list(range(len(dot.inputs[0].shape)))
    shared = dict(zip((*rhs_summed, *rhs_batch), (*lhs_summed, *lhs_batch), strict=True))
    rhs = [int(shared.get(axis, len(lhs) + axis)) for axis in range(len(dot.inputs[1].shape))]
    free = [name for name in lhs + rhs if name not in shared.values()]
    return lhs, rhs, [*map(int, lhs_batch), *free]


class _Identity:
    """A key that compares by identity, and keeps its object alive so that the identity stays taken."""

    def __init__(self, target: Any):
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.target is other.target


def _key(param: Any) -> Hashable:
    if isinstance(param, dict):
        # A scatter's combiner is a few equations, and another object each time that JAX's cache misses.
        keys = sorted(param, key=str)
        return tuple((k, str(param[k]) if k == "update_jaxpr" else _key(param[k])) for k in keys)
    if isinstance(param, list | tuple):
        return tuple(map(_key, param))
    try:
        hash(param)
    except TypeError:
        return _Identity(param)
    return param
