"""An ungrouped transposed convolution, in forms that never multiply the zeros between its pixels."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampjax.ops.conv_taps import Run, as_written, axes_of


def is_transposed(params: dict[str, Any]) -> bool:
    plain = all(n == 1 for n in (*params["window_strides"], *params["rhs_dilation"]))
    return plain and any(n > 1 for n in params["lhs_dilation"])


def reversed_twice(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> jax.Array:
    """XLA calls cuDNN's kernel for it only if the filter comes straight from a reversal."""
    window = params["dimension_numbers"].rhs_spec[2:]
    lhs, rhs = (x.astype(params["preferred_element_type"]) for x in (lhs, rhs))  # Or XLA widens in between.
    return as_written(lhs, lax.rev(lax.optimization_barrier(lax.rev(rhs, window)), window), params)


def by_phases(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any], run: Run) -> jax.Array:
    """As a plain convolution with a set of channels for each place that a result has between pixels."""
    (batch, channels, *pixels), (outputs, inputs, *window), out_spec = params["dimension_numbers"]
    axes, factors, rank = axes_of(lhs, rhs, params), params["lhs_dilation"], len(pixels)
    image, weights = lhs.transpose(batch, *pixels, channels), rhs.transpose(*window, inputs, outputs)
    added = [-axis.taps % factor for axis, factor in zip(axes, factors, strict=True)]
    weights = jnp.pad(weights, [*((n, 0) for n in added), (0, 0), (0, 0)])
    taps = [size // factor for size, factor in zip(weights.shape, factors, strict=False)]
    weights = weights.reshape(*np.ravel([taps, factors], "F"), *weights.shape[-2:])
    phases = range(1, 2 * rank, 2)
    weights = lax.rev(weights, phases).transpose(*range(0, 2 * rank + 1, 2), *phases, -1)
    padding, crop = [], []
    for i, (axis, factor) in enumerate(zip(axes, factors, strict=True)):
        first, phase = divmod(factor - 1 - params["padding"][i][0] - added[i], factor)
        last = first + (phase + axis.results - 1) // factor
        padding.append((-first, last + taps[i] - image.shape[1 + i]))
        crop.append(slice(phase, phase + axis.results))
    spec = (0, rank + 1, *range(1, rank + 1))
    numbers = lax.ConvDimensionNumbers(spec, (rank + 1, rank, *range(rank)), spec)
    changes = {"dimension_numbers": numbers, "lhs_dilation": (1,) * rank, "padding": tuple(padding)}
    result = run(image, weights.reshape(*taps, image.shape[-1], -1), params | changes)
    sizes = result.shape[1:-1]
    result = result.reshape(len(result), *sizes, *factors, -1)
    result = result.transpose(0, *np.ravel([range(1, rank + 1), range(rank + 1, 2 * rank + 1)], "F"), -1)
    result = result.reshape(len(result), *np.multiply(sizes, factors), -1)[:, *crop]
    return result.transpose(np.argsort((out_spec[0], *out_spec[2:], out_spec[1])))


def gradient(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any], run: Run = as_written) -> jax.Array:
    """Its filter's, as that of the strided convolution that goes the other way. Libraries have only that."""
    lhs_spec, rhs_spec, (first, second, *window) = params["dimension_numbers"]
    axes, ones = axes_of(lhs, rhs, params), params["window_strides"]
    padding = [
        (axis.results - 1 - low, axis.results - 1 - high)
        for axis, (low, high) in zip(axes, params["padding"], strict=True)
    ]
    numbers = lax.ConvDimensionNumbers(rhs_spec, lhs_spec, (second, first, *window))
    changes = {"lhs_dilation": ones, "rhs_dilation": params["lhs_dilation"], "padding": tuple(padding)}
    return lax.rev(run(rhs, lhs, params | changes | {"dimension_numbers": numbers}), window)
