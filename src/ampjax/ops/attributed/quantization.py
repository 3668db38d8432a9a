"""Symmetric int8: integer = round(real · scale), saturated, with no zero point."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from ampjax.ops.attributed.kinds import FRACTION, SCALES

BYTES = (jnp.dtype("int8"), jnp.dtype("uint8"))


def int8_scale(
    samples: ArrayLike, axis: int | None = None, *, dtype: DTypeLike = "int8", quantile: float = 1.0
) -> float | tuple[float, ...]:
    """The scale that takes the largest magnitude in `samples` to 127, or to 255 for `dtype="uint8"`.

    With `axis`, there is one scale for each index along it. A `quantile` under 1 lets outliers saturate.

    >>> int8_scale(np.array([[0.5, -2.0], [1.0, 0.25]]), axis=0), int8_scale(np.arange(6.0), dtype="uint8")
    ((63.5, 127.0), 51.0)
    """
    magnitudes = np.abs(np.asarray(samples, np.float64))
    if not magnitudes.size or not np.isfinite(magnitudes).all():
        raise ValueError("int8_scale needs samples that are finite, and at least one.")
    rows = magnitudes[None] if axis is None else np.moveaxis(magnitudes, axis, 0)
    peaks = np.quantile(rows.reshape(len(rows), -1), FRACTION.parse("quantile", quantile), axis=1)
    top = jnp.iinfo(_byte_dtype(dtype)).max
    # A dead channel gets a scale of 1, where a huge one would saturate its bias.
    scales = top / np.where(peaks > np.finfo(np.float32).tiny * top, peaks, top)
    return float(scales[0]) if axis is None else tuple(scales.tolist())


def quantize(
    x: ArrayLike, scale: float | Sequence[float], axis: int = 0, *, dtype: DTypeLike = "int8"
) -> Array:
    """`x` as int8 or uint8, with one scale or with one for each index along `axis`. Ties go to even.

    >>> quantize(jnp.array([-3.0, 0.025, 1.0]), 100.0)
    Array([-128,    2,  100], dtype=int8)
    """
    x = jnp.asarray(x)
    scales = along("scale", SCALES.parse("scale", scale), x.shape, axis)
    return saturate(times(x.astype(jnp.float32), scales), _byte_dtype(dtype))


def _byte_dtype(dtype: DTypeLike) -> Any:
    if jnp.dtype(dtype) not in BYTES:
        raise ValueError(f"dtype= must be 'int8' or 'uint8', but got {dtype!r}.")
    return jnp.dtype(dtype)


def along(name: str, scales: tuple[float, ...], shape: Sequence[int], axis: int) -> Any:
    """A list of scales, shaped to broadcast along `axis` of an array."""
    if len(scales) == 1:
        return scales[0]
    if shape and not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis={axis} is out of range for an array of shape {tuple(shape)}.")
    channels = shape[axis] if shape else 1
    if len(scales) != channels:
        raise ValueError(
            f"{name}= must hold 1 scale, or {channels} (one per channel), but has {len(scales)}."
        )
    return np.reshape(scales, [-1 if i == axis % len(shape) else 1 for i in range(len(shape))])


def times(x: Array, scale: Any) -> Array:
    if np.ndim(scale):
        return x * scale.astype(x.dtype)
    return x if scale == 1 else x * float(scale)


def saturate(x: Array, dtype: Any) -> Array:
    """The nearest integer of `dtype`. XLA's conversion saturates, and takes NaN to zero."""
    return lax.convert_element_type(jnp.round(x), dtype)


def as_bytes(name: str, x: Array, scale: Any) -> Array:
    """An operand of an int8 op: integers are taken as they are, and real numbers are quantised."""
    if x.dtype in BYTES:
        return x
    if not (jnp.issubdtype(x.dtype, jnp.floating) or x.weak_type):
        raise TypeError(
            f"With mkldnn_data_type='int8', {name} must be int8, uint8 or float, but is {x.dtype}."
        )
    return saturate(times(x.astype(jnp.float32), scale), jnp.int8)


def signed(x: Array) -> tuple[Array, int]:
    """Bytes as int8, and the offset to add back. Libraries multiply only signed bytes."""
    return (lax.bitcast_convert_type(x ^ np.uint8(128), jnp.int8), 128) if x.dtype == jnp.uint8 else (x, 0)
