"""Casting values of unknown magnitude, such as cotangents, to a format with little range."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def lacks_range(dtype: Any) -> bool:
    """Whether float32 values can overflow or flush to zero in `dtype`. bfloat16 has float32's range."""
    return jnp.finfo(dtype).maxexp < jnp.finfo(jnp.float32).maxexp


def scaled(x: jax.Array, dtype: Any, headroom: int = 1) -> tuple[jax.Array, jax.Array]:
    """`x` times a power of two, in `dtype`, and the float32 factor that undoes the scaling.

    The largest magnitude lands `headroom` binades under the overflow threshold: ask for more if sums
    of the result are stored in `dtype` too. inf and NaN stay as they are.
    """
    x = x.astype(jnp.float32)
    largest = jnp.max(jnp.abs(lax.stop_gradient(x)), initial=0.0, where=jnp.isfinite(x))
    exponent = (lax.bitcast_convert_type(largest, jnp.int32) >> 23) - 126  # largest < 2 ** exponent
    shift = jnp.clip(jnp.finfo(dtype).maxexp - headroom - exponent, -126, 126)
    return (x * _power_of_two(shift)).astype(dtype), _power_of_two(-shift)


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)
