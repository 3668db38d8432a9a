"""bfloat16 convolutions on a CPU, as matmuls or as sums of shifted copies.

XLA widens every convolution to float32, and runs a depthwise one slower than a dense one of its shape.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampjax.ops.cpu_dot import fence

_NARROWEST = 16
_WIDE = 256  # Output channels, from which a matmul repays copying each pixel once for each tap.
_MOST_TAPS = 49
_MOST_COPIED = 2**23
_LARGE = 2**14


class _Axis(NamedTuple):
    """Result `i` and tap `j` meet at index `i * stride + j * dilation` of the padded image."""

    results: int
    stride: int
    taps: int
    dilation: int

    @property
    def swapped(self) -> _Axis:
        """In a filter's gradient, the results are the filter's taps."""
        return _Axis(self.taps, self.dilation, self.results, self.stride)


def has_faster_form(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> bool:
    return _form(lhs, rhs, params) is not None


def convolve(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> jax.Array:
    """The float32 result of a convolution that `has_faster_form`."""
    (batch, channels, *pixels), (outputs, inputs, *window), out_spec = params["dimension_numbers"]
    form = _form(lhs, rhs, params)
    assert form
    widths = [(*ends, n - 1) for ends, n in zip(params["padding"], params["lhs_dilation"], strict=True)]
    is_gradient = form in (_dense_gradient, _depthwise_gradient)
    first, last = (channels, batch) if is_gradient else (batch, channels)
    image = lhs.transpose(first, *pixels, last)
    if form in (_depthwise, _depthwise_gradient):
        image = image.astype(jnp.float32)
    if any(map(any, widths)):
        image = fence(lax.pad(image, np.zeros((), image.dtype), [(0, 0, 0), *widths, (0, 0, 0)]))
    axes = _axes(lhs, rhs, params)
    if is_gradient:
        result = form(image, rhs.transpose(inputs, *window, outputs), [axis.swapped for axis in axes])
        result = jnp.moveaxis(result, -2, 0)
    else:
        result = form(image, rhs.transpose(*window, inputs, outputs), axes)
    return result.transpose(np.argsort((out_spec[0], *out_spec[2:], out_spec[1])))


def _axes(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> list[_Axis]:
    (_, _, *pixels), (_, _, *window), _ = params["dimension_numbers"]
    axes = []
    for i, (stride, dilation) in enumerate(zip(params["window_strides"], params["rhs_dilation"], strict=True)):
        length = (lhs.shape[pixels[i]] - 1) * params["lhs_dilation"][i] + 1 + sum(params["padding"][i])
        taps = rhs.shape[window[i]]
        axes.append(_Axis((length - (taps - 1) * dilation - 1) // stride + 1, stride, taps, dilation))
    return axes


def _form(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> Callable[..., jax.Array] | None:
    if not all(isinstance(x.size, int) and x.size and jax.typeof(x).sharding.mesh.empty for x in (lhs, rhs)):
        return None
    axes = _axes(lhs, rhs, params)
    if any(axis.results < 1 for axis in axes):
        return None
    taps, results = math.prod(a.taps for a in axes), math.prod(a.results for a in axes)
    batch, channels = (lhs.shape[axis] for axis in params["dimension_numbers"].lhs_spec[:2])
    outputs = rhs.shape[params["dimension_numbers"].rhs_spec[0]]
    large = lhs.size >= _LARGE
    if params["batch_group_count"] > 1:
        fits = params["batch_group_count"] == batch == outputs and results <= _MOST_TAPS
        return _depthwise_gradient if fits and large else None
    if params["feature_group_count"] > 1:
        fits = params["feature_group_count"] == channels == outputs and taps <= _MOST_TAPS
        return _depthwise if fits and large else None
    if max(params["lhs_dilation"], default=1) > 1 or outputs < _NARROWEST:
        return None
    if taps == 1 and channels >= _NARROWEST:
        return _dense
    if large and results < taps and _pays([a.swapped for a in axes], channels, batch, outputs):
        return _dense_gradient
    return _dense if large and _pays(axes, batch, channels, outputs) else None


def _pays(axes: Sequence[_Axis], batch: int, channels: int, outputs: int) -> bool:
    taps = math.prod(axis.taps for axis in axes)
    copied = batch * channels * taps * math.prod(axis.results for axis in axes)
    repays = taps <= _MOST_TAPS and outputs >= _WIDE and copied <= _MOST_COPIED
    return channels >= _NARROWEST and (_tiles(axes) or repays)


def _tiles(axes: Sequence[_Axis]) -> bool:
    """Whether the windows are patches, which hold each pixel at most once."""
    return all(a.taps == 1 for a in axes) or all(a.taps == a.stride and a.dilation == 1 for a in axes)


def _shifted(image: jax.Array, axes: Sequence[_Axis]) -> Iterator[jax.Array]:
    """What each tap reads."""
    for tap in itertools.product(*(range(axis.taps) for axis in axes)):
        starts = [j * axis.dilation for j, axis in zip(tap, axes, strict=True)]
        ends = [start + (a.results - 1) * a.stride + 1 for start, a in zip(starts, axes, strict=True)]
        strides = [axis.stride for axis in axes]
        yield lax.slice(image, (0, *starts, 0), (len(image), *ends, image.shape[-1]), (1, *strides, 1))


def _columns(image: jax.Array, axes: Sequence[_Axis]) -> jax.Array:
    """A row for each result, which holds its window."""
    if not _tiles(axes) or all(axis.taps == 1 for axis in axes):
        columns = jnp.concatenate(list(_shifted(image, axes)), -1)
    else:
        image = image[:, *(slice(axis.results * axis.taps) for axis in axes)]
        columns = image.reshape(len(image), *(n for a in axes for n in (a.results, a.taps)), -1)
        columns = columns.transpose(0, *range(1, 2 * len(axes), 2), *range(2, 2 * len(axes) + 1, 2), -1)
    return columns.reshape(len(image), *(axis.results for axis in axes), -1)


def _matmul(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    return fence(jnp.tensordot(fence(lhs), rhs, 1, preferred_element_type=jnp.float32))


def _dense(image: jax.Array, weights: jax.Array, axes: Sequence[_Axis]) -> jax.Array:
    return _matmul(_columns(image, axes), weights.reshape(-1, weights.shape[-1]))


def _dense_gradient(image: jax.Array, cotangent: jax.Array, axes: Sequence[_Axis]) -> jax.Array:
    columns, cotangent = (x.reshape(-1, x.shape[-1]) for x in (_columns(image, axes), cotangent))
    if columns.shape[1] <= cotangent.shape[1]:  # The left one is transposed in memory.
        result = _matmul(columns.T, fence(cotangent))
    else:
        result = _matmul(cotangent.T, fence(columns)).T
    return result.reshape(*(axis.taps for axis in axes), image.shape[-1], -1)


def _depthwise(image: jax.Array, weights: jax.Array, axes: Sequence[_Axis]) -> jax.Array:
    weights = fence(weights.astype(jnp.float32).reshape(-1, weights.shape[-1]))
    terms = (x * weights[i] for i, x in enumerate(_shifted(image, axes)))
    return fence(functools.reduce(jnp.add, terms))


def _depthwise_gradient(image: jax.Array, cotangent: jax.Array, axes: Sequence[_Axis]) -> jax.Array:
    """One row of one image at a time, so that the partial sums stay in cache."""
    shape = (*(axis.taps for axis in axes), 1, -1)
    if len(axes) == 1:
        image, cotangent, axes = image[:, None], cotangent[:, None], [_Axis(1, 1, 1, 1), *axes]
    (down, *across), cotangent = axes, fence(cotangent.astype(jnp.float32))
    height = (down.taps - 1) * down.dilation + 1
    stacked, rows = image.reshape(-1, *image.shape[2:]), cotangent.reshape(-1, *cotangent.shape[2:])

    def add_row(n: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        top = lax.div(n, down.results) * image.shape[1] + lax.rem(n, down.results) * down.stride
        band = lax.dynamic_slice_in_dim(stacked, top, height, allow_negative_indices=False)[:: down.dilation]
        row = lax.dynamic_index_in_dim(rows, n, allow_negative_indices=False)
        return [total + x * row for total, x in zip(sums, _shifted(band, across), strict=True)]

    zeros = [jnp.zeros((down.taps, *rows.shape[1:]), jnp.float32)] * math.prod(a.taps for a in across)
    sums = lax.fori_loop(0, len(rows), add_row, zeros)
    return jnp.stack(sums, 1).sum(range(2, rows.ndim)).reshape(shape)
