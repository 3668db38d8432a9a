"""bfloat16 convolutions on a CPU, as matmuls or as sums of shifted copies.

XLA widens every convolution to float32, and runs a depthwise one slower than a dense one of its shape.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ampjax.ops import conv_taps, transposed_conv
from ampjax.ops.conv_taps import Axis, Form, Run, shifted, tiles
from ampjax.ops.cpu_dot import fence

_NARROWEST = 16
_WIDE = 256  # Output channels, from which a matmul repays copying each pixel once for each tap.
_MOST_TAPS = 49
_MOST_COPIED = 2**23
_LARGE = 2**14
_ROW = 64  # Steps of a sequence whose partial sums are kept.


def convolve(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> jax.Array:
    """The result is float32, since XLA would write nothing else."""
    params = dict(params, preferred_element_type=jnp.dtype("float32"))
    plain = conv_taps.cropped_first if conv_taps.may_rearrange(lhs, rhs, params) else conv_taps.as_written
    return (faster_form(lhs, rhs, params) or plain)(lhs, rhs, params)


def faster_form(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> Run | None:
    if not conv_taps.may_rearrange(lhs, rhs, params):
        return None
    axes = conv_taps.axes_of(lhs, rhs, params)
    taps, results = math.prod(a.taps for a in axes), math.prod(a.results for a in axes)
    batch, channels = (lhs.shape[axis] for axis in params["dimension_numbers"].lhs_spec[:2])
    outputs = rhs.shape[params["dimension_numbers"].rhs_spec[0]]
    large = lhs.size >= _LARGE
    if params["batch_group_count"] > 1:
        fits = params["batch_group_count"] == batch == outputs and results <= _MOST_TAPS
        return Form(_depthwise_gradient, is_gradient=True, widens=True) if fits and large else None
    if params["feature_group_count"] > 1:
        fits = params["feature_group_count"] == channels == outputs and taps <= _MOST_TAPS and results > 1
        return Form(_depthwise, widens=True) if fits and large else None
    dense = all(axis.taps >= n for axis, n in zip(axes, params["lhs_dilation"], strict=True))
    if transposed_conv.is_transposed(params) and dense:
        form = transposed_conv.gradient if conv_taps.is_filter_gradient(axes) else transposed_conv.by_phases
        return functools.partial(form, run=convolve) if max(lhs.size, rhs.size) >= _LARGE else None
    if max(params["lhs_dilation"], default=1) > 1 or outputs < _NARROWEST:
        return None
    if taps == 1 and channels >= _NARROWEST:
        return conv_taps.MATMUL
    if (
        large
        and conv_taps.is_filter_gradient(axes)
        and _pays([a.swapped for a in axes], channels, batch, outputs)
    ):
        return conv_taps.GRADIENT_MATMUL
    return conv_taps.MATMUL if large and _pays(axes, batch, channels, outputs) else None


def _pays(axes: Sequence[Axis], batch: int, channels: int, outputs: int) -> bool:
    taps = math.prod(axis.taps for axis in axes)
    copied = batch * channels * taps * math.prod(axis.results for axis in axes)
    repays = taps <= _MOST_TAPS and outputs >= _WIDE and copied <= _MOST_COPIED
    return channels >= _NARROWEST and (tiles(axes) or repays)


def _depthwise(image: jax.Array, weights: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    weights = fence(weights.astype(jnp.float32).reshape(-1, weights.shape[-1]))
    terms = (x * weights[i] for i, x in enumerate(shifted(image, axes)))
    return fence(functools.reduce(jnp.add, terms))


def _depthwise_gradient(image: jax.Array, cotangent: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    """One row of one image at a time, so that the partial sums stay in cache."""
    shape = (*(axis.taps for axis in axes), 1, -1)
    down, *across = axes
    if not across:
        image, cotangent, down, across = _in_rows(image, cotangent, down)
    height, cotangent = (down.taps - 1) * down.dilation + 1, fence(cotangent.astype(jnp.float32))
    stacked, rows = image.reshape(-1, *image.shape[2:]), cotangent.reshape(-1, *cotangent.shape[2:])

    def add_row(n: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        top = lax.div(n, down.results) * image.shape[1] + lax.rem(n, down.results) * down.stride
        band = lax.dynamic_slice_in_dim(stacked, top, height, allow_negative_indices=False)[:: down.dilation]
        row = lax.dynamic_index_in_dim(rows, n, allow_negative_indices=False)
        terms = shifted(band[None] if len(axes) == 1 else band, across)
        return [total + x * row for total, x in zip(sums, terms, strict=True)]

    zeros = jnp.zeros((1 if len(axes) == 1 else down.taps, *rows.shape[1:]), jnp.float32)
    sums = lax.fori_loop(0, len(rows), add_row, [zeros] * math.prod(a.taps for a in across))
    return jnp.stack(sums, 1).sum(range(2, rows.ndim)).reshape(shape)


def _in_rows(
    image: jax.Array, cotangent: jax.Array, axis: Axis
) -> tuple[jax.Array, jax.Array, Axis, list[Axis]]:
    """Cuts a sequence's cotangent into rows, each of which meets one band of the sequence."""
    length = min(_ROW, axis.results)
    count, extra = math.ceil(axis.results / length), -axis.results % length
    image = jnp.pad(image, ((0, 0), (0, extra * axis.stride), (0, 0)))
    cotangent = jnp.pad(cotangent, ((0, 0), (0, extra), (0, 0))).reshape(len(image), count, length, -1)
    band = (length - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1
    return image, cotangent, Axis(count, length * axis.stride, band, 1), [axis._replace(results=length)]
