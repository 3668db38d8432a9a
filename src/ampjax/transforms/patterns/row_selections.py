"""Slices and gathers that take whole rows, as a cut that other arrays with those rows can be given."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampjax.core.graph import Node, is_local
from ampjax.core.primitives import names

SELECTIONS = names("slice dynamic_slice gather")

Axes = tuple[int, ...]
Cut = Callable[[jax.Array, Axes], jax.Array]


class Selection(NamedTuple):
    """A cut array has the `rows` along the first of the `axes`, and size 1 along any other.

    From the node's other operands, `prepare` gives the cut, and what turns a cut operand into the result.
    """

    node: Node
    axes: Axes
    rows: int
    prepare: Callable[[Sequence[Any]], tuple[Cut, Callable[[jax.Array], jax.Array]]]


def selection_of(node: Node) -> Selection | None:
    whole, part = node.inputs[0].shape, node.output.shape
    if node.name != "gather":
        cut = tuple(axis for axis, n in enumerate(whole) if n != part[axis])
        if len(cut) != 1:
            return None
        return Selection(node, cut, part[cut[0]], functools.partial(_sliced, node, cut[0]))
    numbers, sizes = node.params["dimension_numbers"], tuple(node.params["slice_sizes"])
    partial = (axis for axis, n in enumerate(whole) if n != sizes[axis])
    count = (
        max((*partial, *numbers.collapsed_slice_dims, *numbers.operand_batching_dims), default=len(whole)) + 1
    )
    leading = len(part) - len(whole[count:])
    in_order = tuple(numbers.offset_dims[-len(whole[count:]) :]) == tuple(range(leading, len(part)))
    local = is_local(*(v.aval for v in node.inputs))
    if not (local and count < len(whole) and in_order):
        return None
    axes = tuple(axis for axis in range(count) if whole[axis] > 1)
    return Selection(node, axes, math.prod(part[:leading]), functools.partial(_gathered, node, count))


def _sliced(node: Node, axis: int, starts: Sequence[Any]) -> tuple[Cut, Any]:
    def cut(x: jax.Array, along: Axes) -> jax.Array:
        if node.name == "dynamic_slice":
            rows = node.output.shape[axis]
            return lax.dynamic_slice_in_dim(x, starts[axis], rows, *along, allow_negative_indices=False)
        bounds = node.params["start_indices"], node.params["limit_indices"], node.params["strides"]
        start, limit, stride = (bound[axis] if bound else 1 for bound in bounds)
        return lax.slice_in_dim(x, start, limit, stride, *along)

    return cut, lambda x: x


def _gathered(node: Node, count: int, indices: Sequence[Any]) -> tuple[Cut, Any]:
    """The same gather, of each row's number, says which rows it takes. The first `count` axes index them."""
    shape, params = node.inputs[0].shape, node.params
    ones = (1,) * len(shape[count:])
    numbers = jnp.arange(math.prod(shape[:count]), dtype=jnp.int32).reshape(*shape[:count], *ones)
    sizes = (*params["slice_sizes"][:count], *ones)
    gather = functools.partial(lax.gather, numbers, indices[0], params["dimension_numbers"], sizes)
    taken, outside = gather(mode="clip"), gather(mode="fill", fill_value=-1) < 0

    def cut(x: jax.Array, along: Axes) -> jax.Array:
        front = range(len(along))
        x = lax.collapse(jnp.moveaxis(x, along, front), 0, len(along))
        rows = jnp.take(x, taken.ravel(), 0, mode="clip")
        return jnp.moveaxis(lax.expand_dims(rows, front[1:]), front, along)

    def finish(x: jax.Array) -> jax.Array:
        x = x.reshape(node.output.shape)
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            return jnp.where(outside, np.asarray(params["fill_value"], x.dtype), x)
        # By default JAX clamps an index that is out of range, and drops its gradient.
        return (
            x if params["mode"] == lax.GatherScatterMode.CLIP else jnp.where(outside, lax.stop_gradient(x), x)
        )

    return cut, finish
