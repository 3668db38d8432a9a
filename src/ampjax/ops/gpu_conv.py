"""Half convolutions on a GPU, in the forms for which XLA calls the right library kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from ampjax.ops import conv_taps

_ALIGNED = 8  # cuDNN's tensor-core kernels read channels in eights.
_SMALLEST_PATCH = 32

Run = Callable[[jax.Array, jax.Array, dict[str, Any]], jax.Array]


def convolve(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> jax.Array:
    """What the primitive gives."""
    result = (faster_form(lhs, rhs, params) or _as_written)(lhs, rhs, params)
    result = result.astype(params["preferred_element_type"])
    may_be_a_filter = conv_taps.may_rearrange(lhs, rhs, params) and result.size <= 4 * rhs.size
    if may_be_a_filter and _is_filter_gradient(lhs, rhs, params):
        # Fused with this transpose from cuDNN's layout, an optimizer could not update in place.
        return lax.optimization_barrier(result.ravel()).reshape(result.shape)
    return result


def faster_form(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> Run | None:
    grouped = params["feature_group_count"] * params["batch_group_count"] > 1
    if grouped or not conv_taps.may_rearrange(lhs, rhs, params):
        return None
    is_gradient, axes = _is_filter_gradient(lhs, rhs, params), conv_taps.axes_of(lhs, rhs, params)
    if max(params["lhs_dilation"], default=1) > 1:
        if any(axis.stride * axis.dilation > 1 for axis in axes):
            return None
        return _transposed_gradient if is_gradient else _transposed
    batch, channels = (lhs.shape[axis] for axis in params["dimension_numbers"].lhs_spec[:2])
    for form, windows, depth in (
        (conv_taps.MATMUL, axes, channels),
        (conv_taps.GRADIENT_MATMUL, [axis.swapped for axis in axes], batch),
    ):
        patch = depth * math.prod(axis.taps for axis in windows)
        if depth < _ALIGNED and patch >= _SMALLEST_PATCH and conv_taps.tiles(windows):
            return form
    return None


def _is_filter_gradient(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> bool:
    return conv_taps.is_filter_gradient(conv_taps.axes_of(lhs, rhs, params))


def _as_written(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> jax.Array:
    return lax.conv_general_dilated_p.bind(lhs, rhs, **params)


def _transposed(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> jax.Array:
    """Unless the filter comes straight from a reversal, XLA inserts the zeros and multiplies them."""
    window = params["dimension_numbers"].rhs_spec[2:]
    lhs, rhs = (x.astype(params["preferred_element_type"]) for x in (lhs, rhs))  # Or XLA widens in between.
    return _as_written(lhs, lax.rev(lax.optimization_barrier(lax.rev(rhs, window)), window), params)


def _transposed_gradient(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> jax.Array:
    """As that of the strided convolution that goes the other way, which is the one that cuDNN has."""
    lhs_spec, rhs_spec, (first, second, *window) = params["dimension_numbers"]
    axes, ones = conv_taps.axes_of(lhs, rhs, params), params["window_strides"]
    padding = [
        (axis.results - 1 - low, axis.results - 1 - high)
        for axis, (low, high) in zip(axes, params["padding"], strict=True)
    ]
    numbers = lax.ConvDimensionNumbers(rhs_spec, lhs_spec, (second, first, *window))
    changes = {"lhs_dilation": ones, "rhs_dilation": params["lhs_dilation"], "padding": tuple(padding)}
    return lax.rev(_as_written(rhs, lhs, params | changes | {"dimension_numbers": numbers}), window)
