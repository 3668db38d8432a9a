"""A convolution without the library: one matmul over its patches, or shifted multiply-adds if depthwise."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def convolve(lhs: Array, rhs: Array, params: dict[str, Any], by_image: bool = False) -> Array:
    """`conv_general_dilated` with these `params`. `by_image` holds one image's patches at a time."""
    (batch, channels, *pixels), (features, inputs, *taps), result = params["dimension_numbers"]
    x, w = lhs.transpose(batch, *pixels, channels), rhs.transpose(*taps, inputs, features)
    # Inputs keep an axis of their own throughout. In a filter's gradient they are the batch, often sharded.
    if (batch_groups := params["batch_group_count"]) > 1:
        x = jnp.moveaxis(x.reshape(batch_groups, -1, *x.shape[1:]), 0, -2)
    else:
        x = x.reshape(*x.shape[:-1], params["feature_group_count"], w.shape[-2])
    if by_image:
        y = lax.map(lambda image: _channels_last(image[None], w, params)[0], x)
    else:
        y = _channels_last(x, w, params)
    order = (result[0], *result[2:], result[1])
    return y.transpose([order.index(axis) for axis in range(y.ndim)])


def _channels_last(x: Array, w: Array, params: dict[str, Any]) -> Array:
    """`x` has the axes (batch, *pixels, groups, inputs)."""
    edges = [
        (low, high, d - 1) for (low, high), d in zip(params["padding"], params["lhs_dilation"], strict=True)
    ]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0), (0, 0, 0)])
    *window, inputs, features = w.shape
    strides, dilations = params["window_strides"], params["rhs_dilation"]
    spans = zip(x.shape[1:-2], window, strides, dilations, strict=True)
    positions = [(size - (k - 1) * dilation - 1) // stride + 1 for size, k, stride, dilation in spans]
    dtype, groups = params["preferred_element_type"] or x.dtype, x.shape[-2]
    w = w.reshape(-1, inputs, groups, features // groups)
    shape = (x.shape[0], *positions, features)

    # The gradient of a filter has a window as large as the image, and few positions.
    if 4 * math.prod(positions) < math.prod(window):
        patches = jnp.stack(_slices(x, positions, strides, window, dilations), 1)
        patches = patches.reshape(*shape[:-1], len(w), groups, inputs)
    elif inputs == 1 and groups > 1:
        wide = jnp.promote_types(dtype, jnp.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype
        shifted = _slices(x, window, dilations, positions, strides)
        terms = (part.astype(wide) * w[i, 0].astype(wide) for i, part in enumerate(shifted))
        return lax.collapse(functools.reduce(jnp.add, terms).astype(dtype), -2)
    else:
        patches = jnp.stack(_slices(x, window, dilations, positions, strides), -3)
    product = functools.partial(jnp.einsum, precision=params["precision"], preferred_element_type=dtype)
    if groups == 1:
        return product("...ti,tio->...o", patches.squeeze(-2), w.squeeze(2))
    return product("...tgi,tigo->...go", patches, w).reshape(shape)


def _slices(
    x: Array, counts: Sequence[int], steps: Sequence[int], sizes: Sequence[int], strides: Sequence[int]
) -> list[Array]:
    """A strided slice of `sizes` pixels from each point of a grid of `counts` points, `steps` apart."""
    corners = itertools.product(*(range(0, n * step, step) for n, step in zip(counts, steps, strict=True)))
    extents = [(size - 1) * stride + 1 for size, stride in zip(sizes, strides, strict=True)]
    return [
        lax.slice(
            x,
            (0, *corner, 0, 0),
            (x.shape[0], *map(sum, zip(corner, extents, strict=True)), *x.shape[-2:]),
            (1, *strides, 1, 1),
        )
        for corner in corners
    ]
