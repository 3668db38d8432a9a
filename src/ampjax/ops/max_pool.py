"""Max pooling that notes, in one byte, which element of each window won.

The gradient then gathers from the few windows that hold each element, inside the pass that needs it.
XLA's own pools again, stores an int32 index for each axis, and scatters. Both pick the first maximum.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import zero_from_primal

from ampjax.ops.fused import vary_alike
from ampjax.ops.lent_derivative import with_derivative_of

_NOWHERE, _NO_MATCH = np.int8(-1), np.int8(-2)
_LABELS = 128
_MOST_OVERLAPS = 9


class Window(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    @property
    def overlaps(self) -> list[int]:
        """Along each axis, the most windows that hold one element."""
        return [-(-size // stride) for size, stride in zip(self.sizes, self.strides, strict=True)]

    @property
    def is_small(self) -> bool:
        return math.prod(self.sizes) <= _LABELS // 2 and math.prod(self.overlaps) <= _MOST_OVERLAPS


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def max_pool(x: jax.Array, window: Window) -> jax.Array:
    return lax.reduce_window(x, np.array(-np.inf, x.dtype), lax.max, *window)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def with_winners(x: jax.Array, window: Window) -> tuple[jax.Array, jax.Array]:
    """The pooled array, and the label of each window's first maximum."""
    bits = np.dtype(f"uint{8 * x.dtype.itemsize}")  # XLA would store a half result in float32 first.

    def first_largest(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        first, second = a[0].view(x.dtype), b[0].view(x.dtype)
        earlier = (b[1] - a[1]) & np.int8(_LABELS - 1) < _LABELS // 2  # XLA may visit them in any order.
        better = (first > second) | ((first == second) & earlier)
        stays = (b[1] == _NOWHERE) | ((a[1] != _NOWHERE) & better)
        return lax.max(first, second).view(bits), lax.select(stays, a[1], b[1])

    labels = jnp.broadcast_to(_labels(x.shape, window), x.shape)
    start = np.array(-np.inf, x.dtype).view(bits), _NOWHERE
    pooled, winners = lax.reduce_window(
        tuple(vary_alike(x.view(bits), labels)), start, first_largest, *window
    )
    return with_derivative_of(lambda x: max_pool(x, window), pooled.view(x.dtype), x), winners


def _with_winners_jvp(window: Window, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    pooled, winners = with_winners(*primals, window)
    pick = jax.linear_transpose(lambda g: spread(g, winners, window, primals[0].shape), pooled)
    return (pooled, winners), (*pick(*tangents), zero_from_primal(winners, symbolic_zeros=True))


with_winners.defjvp(_with_winners_jvp, symbolic_zeros=True)
max_pool.defjvp(lambda window, x, dx: jax.jvp(lambda x: with_winners(x, window)[0], x, dx))


def spread(g: jax.Array, winners: jax.Array, window: Window, shape: Sequence[int]) -> jax.Array:
    """Gives the cotangent of each window to its winner, in an array of that shape."""
    terms = []
    for back in itertools.product(*map(range, window.overlaps)):
        # Element i lies in window (i + low padding) // stride - back, if that one reaches so far.
        labels = _labels(shape, window)
        for axis, (size, stride, (low, _)) in enumerate(zip(*window, strict=True)):
            if (reach := size - back[axis] * stride) < stride:
                labels = np.where((_indices(shape, axis) + low) % stride < reach, labels, _NO_MATCH)
        won = _repeated(winners, _NOWHERE, window, back, shape) == labels
        terms.append(jnp.where(won, _repeated(g, 0, window, back, shape), 0))
    return functools.reduce(jnp.add, terms)


def _indices(shape: Sequence[int], axis: int) -> np.ndarray:
    return np.arange(shape[axis]).reshape([n if i == axis else 1 for i, n in enumerate(shape)])


def _labels(shape: Sequence[int], window: Window) -> np.ndarray:
    """A number for each element. Within any window they count up by one, and wrap round."""
    label = np.zeros((1,) * len(shape), int)
    for axis, size in enumerate(window.sizes):
        label = label * size + _indices(shape, axis) if size > 1 else label
    return (label % _LABELS).astype(np.int8)


def _repeated(
    x: jax.Array, fill: Any, window: Window, back: Sequence[int], shape: Sequence[int]
) -> jax.Array:
    """`x[(i + low padding) // stride - back]` at each index i of `shape`, and `fill` beyond `x`."""
    pairs = list(zip(x.shape, window.strides, strict=True))
    x = lax.broadcast_in_dim(x, [n for pair in pairs for n in pair], range(0, 2 * x.ndim, 2))
    x = x.reshape([size * stride for size, stride in pairs])
    shifts = [
        n * stride - low for n, stride, (low, _) in zip(back, window.strides, window.padding, strict=True)
    ]
    widths = [
        (shift, want - have - shift, 0) for shift, want, have in zip(shifts, shape, x.shape, strict=True)
    ]
    return lax.pad(x, np.array(fill, x.dtype), widths)
