"""Per-channel numbers across a reshape, such as group norm's split of the channels into groups.

A coefficient or a partial sum has the rank of the array that it belongs to, and size 1 along the
axes over which it is constant.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax

from ampjax.core.graph import Value

Shape = tuple[int, ...]


@functools.lru_cache(1024)
def pieces(first: Shape, second: Shape) -> list[tuple[int, int, int]] | None:
    """The axes that two shapes can both be split into: each one's size, and its axis in either shape."""
    ends = [list(itertools.accumulate(shape, operator.mul)) for shape in (first, second)]
    found = []
    for start, end in itertools.pairwise(sorted({1, *ends[0], *ends[1]})):
        if end % start:
            return None
        a, b = (next(axis for axis, reach in enumerate(each) if reach >= end) for each in ends)
        found.append((end // start, a, b))
    return found


def touched(axes: Iterable[int], shape: Shape, frame: Shape) -> frozenset[int]:
    """The axes of `frame` that overlap some axes of `shape`."""
    axes = set(axes)
    return frozenset(b for _, a, b in pieces(shape, frame) or () if a in axes)


def long_axes(shape: Shape) -> frozenset[int]:
    return frozenset(axis for axis, size in enumerate(shape) if size != 1)


def reframed(x: jax.Array, shape: Shape, frame: Shape) -> jax.Array:
    """A coefficient of an array, as one of that array reshaped to `frame`."""
    if not x.ndim:
        return x
    split, varies = pieces(shape, frame) or [], touched(long_axes(x.shape), shape, frame)
    x = x.reshape([1 if x.shape[a] == 1 else size for size, a, _ in split])
    x = jnp.broadcast_to(x, [size if b in varies else 1 for size, _, b in split])
    return x.reshape([size if axis in varies else 1 for axis, size in enumerate(frame)])


def finished_sum(partial: jax.Array, frame: Shape, shape: Shape, axes: Shape) -> jax.Array:
    """The sum over `axes` of an array reshaped to `shape`, from its sum over some of them in `frame`."""
    if frame == shape:
        return lax.reduce_sum(partial, axes)
    split = pieces(shape, frame) or []
    partial = partial.reshape([1 if partial.shape[b] == 1 else size for size, _, b in split])
    total = lax.reduce_sum(partial, [i for i, (_, a, _) in enumerate(split) if a in axes])
    return total.reshape([size for axis, size in enumerate(shape) if axis not in axes])


def may_reshape(value: Value) -> bool:
    """Whether its sizes are known, and it is split over no explicit mesh axis."""
    return all(isinstance(n, int) and n for n in value.shape) and not any(value.aval.sharding.spec)


def count(frame: Shape, axes: Iterable[int]) -> int:
    return math.prod(frame[axis] for axis in axes)
