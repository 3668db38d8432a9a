"""A convolution seen tap by tap, and as one matmul of its windows. Images are (batch, *pixels, channels)."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampjax.core.graph import is_local
from ampjax.ops.cpu_dot import fence

Run = Callable[[jax.Array, jax.Array, dict[str, Any]], jax.Array]  # On operands and parameters.


class Axis(NamedTuple):
    """Result `i` and tap `j` meet at index `i * stride + j * dilation` of the padded image."""

    results: int
    stride: int
    taps: int
    dilation: int

    @property
    def swapped(self) -> Axis:
        """In a filter's gradient, the results are the filter's taps."""
        return Axis(self.taps, self.dilation, self.results, self.stride)


@dataclasses.dataclass(frozen=True)
class Form:
    """`run(image, filter, axes)`, or for a filter's gradient `run(image, cotangent, swapped axes)`."""

    run: Callable[[jax.Array, jax.Array, Sequence[Axis]], jax.Array]
    is_gradient: bool = False
    widens: bool = False

    def __call__(self, lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> jax.Array:
        """The float32 result of a convolution."""
        (batch, channels, *pixels), (outputs, inputs, *window), out_spec = params["dimension_numbers"]
        widths = [(*ends, n - 1) for ends, n in zip(params["padding"], params["lhs_dilation"], strict=True)]
        first, last = (channels, batch) if self.is_gradient else (batch, channels)
        image = lhs.transpose(first, *pixels, last).astype(jnp.float32 if self.widens else lhs.dtype)
        if any(map(any, widths)):
            image = fence(lax.pad(image, np.zeros((), image.dtype), [(0, 0, 0), *widths, (0, 0, 0)]))
        axes = axes_of(lhs, rhs, params)
        if self.is_gradient:
            result = self.run(image, rhs.transpose(inputs, *window, outputs), [a.swapped for a in axes])
            result = jnp.moveaxis(result, -2, 0)
        else:
            result = self.run(image, rhs.transpose(*window, inputs, outputs), axes)
        return result.transpose(np.argsort((out_spec[0], *out_spec[2:], out_spec[1])))


def as_written(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> jax.Array:
    return lax.conv_general_dilated_p.bind(lhs, rhs, **params)


def cropped_first(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> jax.Array:
    """Before 0.12, XLA's CPU backend reads past an image with one end cropped and the other padded."""
    if all(n == 1 for n in params["lhs_dilation"]) and any(min(ends) < 0 for ends in params["padding"]):
        pixels = params["dimension_numbers"].lhs_spec[2:]
        crops = {
            i: (min(low, 0), min(high, 0), 0)
            for i, (low, high) in zip(pixels, params["padding"], strict=True)
        }
        lhs = lax.pad(lhs, np.zeros((), lhs.dtype), [crops.get(i, (0, 0, 0)) for i in range(lhs.ndim)])
        params = dict(params, padding=tuple((max(low, 0), max(high, 0)) for low, high in params["padding"]))
    return as_written(lhs, rhs, params)


def may_rearrange(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> bool:
    plain = is_local(jax.typeof(lhs), jax.typeof(rhs)) and 0 not in (lhs.size, rhs.size)
    return plain and all(axis.results > 0 for axis in axes_of(lhs, rhs, params))


def is_filter_gradient(axes: Sequence[Axis]) -> bool:
    """A guess, by its shape. Each form is right for any convolution that it takes."""
    return math.prod(axis.results for axis in axes) < math.prod(axis.taps for axis in axes)


def axes_of(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> list[Axis]:
    (_, _, *pixels), (_, _, *window), _ = params["dimension_numbers"]
    axes = []
    for i, (stride, dilation) in enumerate(
        zip(params["window_strides"], params["rhs_dilation"], strict=True)
    ):
        length = (lhs.shape[pixels[i]] - 1) * params["lhs_dilation"][i] + 1 + sum(params["padding"][i])
        taps = rhs.shape[window[i]]
        axes.append(Axis((length - (taps - 1) * dilation - 1) // stride + 1, stride, taps, dilation))
    return axes


def tiles(axes: Sequence[Axis]) -> bool:
    """Whether the windows are patches, which hold each pixel at most once."""
    return all(a.taps == 1 for a in axes) or all(a.taps == a.stride and a.dilation == 1 for a in axes)


def shifted(image: jax.Array, axes: Sequence[Axis]) -> Iterator[jax.Array]:
    """What each tap reads."""
    for tap in itertools.product(*(range(axis.taps) for axis in axes)):
        starts = [j * axis.dilation for j, axis in zip(tap, axes, strict=True)]
        ends = [start + (a.results - 1) * a.stride + 1 for start, a in zip(starts, axes, strict=True)]
        strides = [axis.stride for axis in axes]
        yield lax.slice(image, (0, *starts, 0), (len(image), *ends, image.shape[-1]), (1, *strides, 1))


def _columns(image: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    """A row for each result, which holds its window."""
    if not tiles(axes) or all(axis.taps == 1 for axis in axes):
        columns = jnp.concatenate(list(shifted(image, axes)), -1)
    else:
        image = image[:, *(slice(axis.results * axis.taps) for axis in axes)]
        columns = image.reshape(len(image), *(n for a in axes for n in (a.results, a.taps)), -1)
        columns = columns.transpose(0, *range(1, 2 * len(axes), 2), *range(2, 2 * len(axes) + 1, 2), -1)
    return columns.reshape(len(image), *(axis.results for axis in axes), -1)


def _matmul(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    return fence(jnp.tensordot(fence(lhs), rhs, 1, preferred_element_type=jnp.float32))


def _dense(image: jax.Array, weights: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    return _matmul(_columns(image, axes), weights.reshape(-1, weights.shape[-1]))


def _dense_gradient(image: jax.Array, cotangent: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    columns, cotangent = (x.reshape(-1, x.shape[-1]) for x in (_columns(image, axes), cotangent))
    if columns.shape[1] <= cotangent.shape[1]:  # The left one is transposed in memory.
        result = _matmul(columns.T, fence(cotangent))
    else:
        result = _matmul(cotangent.T, fence(columns)).T
    return result.reshape(*(axis.taps for axis in axes), image.shape[-1], -1)


MATMUL, GRADIENT_MATMUL = Form(_dense), Form(_dense_gradient, is_gradient=True)
