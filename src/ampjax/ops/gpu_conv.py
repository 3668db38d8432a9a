"""Half convolutions on a GPU, in the forms for which XLA calls the right library kernel."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
from jax import lax

from ampjax.ops import conv_taps, transposed_conv
from ampjax.ops.conv_taps import Form, Run
from ampjax.ops.memory_order import stored_as

_ALIGNED = 8  # cuDNN's tensor-core kernels read channels in eights.
_SMALLEST_PATCH = 32


def convolve(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> jax.Array:
    """What the primitive gives."""
    result = (faster_form(lhs, rhs, params) or conv_taps.as_written)(lhs, rhs, params)
    result = result.astype(params["preferred_element_type"])
    may_be_a_filter = conv_taps.may_rearrange(lhs, rhs, params) and result.size <= 4 * rhs.size
    if may_be_a_filter and conv_taps.is_filter_gradient(conv_taps.axes_of(lhs, rhs, params)):
        # Fused with this transpose from cuDNN's layout, an optimizer could not update in place.
        return lax.optimization_barrier(result.ravel()).reshape(result.shape)
    return result


def faster_form(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> Run | None:
    grouped = params["feature_group_count"] * params["batch_group_count"] > 1
    if grouped or not conv_taps.may_rearrange(lhs, rhs, params):
        return None
    axes = conv_taps.axes_of(lhs, rhs, params)
    if transposed_conv.is_transposed(params):
        return (
            transposed_conv.gradient if conv_taps.is_filter_gradient(axes) else transposed_conv.reversed_twice
        )
    batch, channels = (lhs.shape[axis] for axis in params["dimension_numbers"].lhs_spec[:2])
    for form, windows, depth in (
        (conv_taps.MATMUL, axes, channels),
        (conv_taps.GRADIENT_MATMUL, [axis.swapped for axis in axes], batch),
    ):
        patch = depth * math.prod(axis.taps for axis in windows)
        if depth < _ALIGNED and patch >= _SMALLEST_PATCH and conv_taps.tiles(windows):
            return functools.partial(_on_patches, form)
    return None


def _on_patches(form: Form, lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> jax.Array:
    """With no library call to fix the activations' layout, XLA may put their batch last in every layer."""
    _, (outputs, inputs, *window), (batch, channels, *pixels) = params["dimension_numbers"]
    if form.is_gradient:
        return form(lhs, stored_as(rhs, (inputs, *window, outputs)), params)
    result = form(lhs, rhs, params).astype(params["preferred_element_type"])
    return stored_as(result, (batch, *pixels, channels))
