"""A float16 convolution of a cotangent, scaled so that its result fits float16 too.

cuDNN has no convolution with half operands and a float32 result, so XLA would widen the operands.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ampjax.ops.scaling import factor_for, magnitudes, scaled

_HEADROOM = 8  # Half of the range above 1 is the left operand's, and half the right's.


def convolve(
    lhs: jax.Array,
    rhs: jax.Array,
    scale_lhs: bool,
    dtype: Any,
    params: dict[str, Any],
    run: Callable[..., jax.Array],
) -> jax.Array:
    """Returns float32. No element exceeds the largest of `lhs` times the sum of its filter's magnitudes."""
    _, (_, *summed), (batch, features, *pixels) = params["dimension_numbers"]
    largest = jnp.max(magnitudes(lhs), initial=0).astype(jnp.float32)
    lhs, factor = scaled(lhs, dtype, _HEADROOM) if scale_lhs else (lhs.astype(dtype), 1.0)
    rhs = rhs.astype(jnp.float32)
    factors = factor_for(magnitudes(rhs).sum(summed) * jnp.maximum(largest / factor, 1), dtype)
    rhs = (rhs * lax.expand_dims(1 / factors, summed)).astype(dtype)
    result = run(lhs, rhs, dict(params, preferred_element_type=dtype))
    if (sharding := jax.typeof(result).sharding).mesh.explicit_axes:
        factors = jax.reshard(factors, sharding.update(spec=jax.P(sharding.spec[features])))
    return result.astype(jnp.float32) * lax.expand_dims(factors, (batch, *pixels)) * factor
