"""Entries that Mosaic lacks or gets wrong at the edges, in terms of those that it has. All is float32."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ampjax.kernels.vocabulary import MASKS

# A least-squares fit of exp(x²)·erfc(x) / t in t = 2 / (2 + x), to 6e-8 relative for 0 ≤ x ≤ 10.
_ERFC = (
    *(-0.058416981, 0.281673759, -0.481799203, 0.272607628, -0.0233705731),
    *(0.20152379, 0.243345033, 0.282348939, 0.282087574),
)
_ERF_SERIES = [
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6, -1, -1)
]


def _select(condition: Array, x: Array, y: Array) -> Array:
    return (condition & x) | (_not(condition) & y) if x.dtype == jnp.bool else jnp.where(condition, x, y)


def _not(x: Array) -> Array:
    return lax.bitwise_xor(x, jnp.ones_like(x))


def _cast(x: Array, dtype: Any) -> Array:
    """The generator rounds the result if `dtype` is narrow."""
    to_mask = jnp.dtype(dtype).name in MASKS
    if (x.dtype == jnp.bool) == to_mask:
        return x
    return x != 0 if to_mask else jnp.where(x, jnp.float32(1), jnp.float32(0))


def _integer_pow(x: Array, y: int) -> Array:
    power = jnp.ones_like(x) if y == 0 else x if abs(y) == 1 else lax.integer_pow(x, abs(y))
    return 1 / power if y < 0 else power


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    first, *rest = coefficients
    return functools.reduce(lambda total, c: total * x + c, rest, jnp.full_like(x, first))


def _reciprocal_of_positive(x: Array) -> Array:
    """Mosaic's division is correctly rounded, which takes a dozen instructions and a branch."""
    return jnp.square(lax.rsqrt(x))


def _log1p(x: Array) -> Array:
    """Near zero it is the series of 2·atanh(s)."""
    s = x / (2 + x)
    return jnp.where(
        jnp.abs(x) < 0.25, s * _polynomial([2 / n for n in (9, 7, 5, 3, 1)], s * s), jnp.log(1 + x)
    )


def _expm1(x: Array) -> Array:
    half = jnp.tanh(0.5 * x)
    return jnp.where(jnp.abs(x) < 0.5, 2 * half / (1 - half), jnp.exp(x) - 1)


def _erfc(x: Array) -> Array:
    """1 - erf(x) would lose the tail."""
    t = _reciprocal_of_positive(1 + 0.5 * jnp.abs(x))
    tail = t * _polynomial(_ERFC, t) * jnp.exp(-x * x)
    return jnp.where(x < 0, 2 - tail, tail)


def _erf(x: Array) -> Array:
    return jnp.where(jnp.abs(x) < 0.5, x * _polynomial(_ERF_SERIES, x * x), 1 - _erfc(x))


SPELLINGS: dict[str, Callable[..., Array]] = {
    "select": _select,
    "not": _not,
    "cast": _cast,
    "integer_pow": _integer_pow,
    "log1p": _log1p,
    "expm1": _expm1,
    "sigmoid": lambda x: _reciprocal_of_positive(1 + jnp.exp(-x)),
    "erf": _erf,
    "erfc": _erfc,
    "sqrt": lambda x: jnp.where((x == 0) | (x == jnp.inf), x, x * lax.rsqrt(x)),
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x)),
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
}
