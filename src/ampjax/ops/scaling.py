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
    factor = factor_for(jnp.max(magnitudes(x), initial=0.0), dtype, headroom)
    return (x * (1 / factor)).astype(dtype), factor


def magnitudes(x: jax.Array) -> jax.Array:
    """Zero for inf and NaN, which must not set the scale of the rest."""
    x = jnp.abs(lax.stop_gradient(x))
    return jnp.where(x < jnp.inf, x, 0)


def factor_for(largest: jax.Array, dtype: Any, headroom: int = 1) -> jax.Array:
    """The power of two to divide by. Unlike bit operations, this fuses with the reduction before it."""
    least = largest.astype(jnp.float32) * (1.5 * 2.0 ** (headroom - jnp.finfo(dtype).maxexp))
    return lax.reduce_precision(jnp.clip(least, 2.0**-126, 2.0**126), exponent_bits=8, mantissa_bits=0)
