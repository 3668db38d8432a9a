"""The entries for arithmetic, comparisons and casts. Ties, NaN and infinities follow JAX."""

import functools
import math
import operator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ampjax.operations.table import REQUIRED, VARIADIC, Operation

_ERF_SLOPE = 2 / math.sqrt(math.pi)


def _unchanged(g: Array, *_: Array, **__: Any) -> Array:
    return g


def _share(g: Array, z: Array, own: Array, other: Array) -> Array:
    """The gradient of min and max: all to the chosen operand, and half each in a tie."""
    return g * jnp.where(own == z, jnp.where(other == z, 0.5, 1.0), 0.0).astype(g.dtype)


def _power_gradient(g: Array, z: Array, x: Array, y: int) -> Array:
    return g * (y * lax.integer_pow(x, y - 1)) if y else jnp.zeros_like(g)


_TO_THE_CHOSEN = [_share, lambda g, z, x, y: _share(g, z, y, x)]

ENTRIES = (
    Operation("add", 2, jnp.add, [_unchanged, _unchanged]),
    Operation("add_any", 2, jnp.add, [_unchanged, _unchanged]),
    Operation("sub", 2, jnp.subtract, [_unchanged, lambda g, z, x, y: -g]),
    Operation("mul", 2, jnp.multiply, [lambda g, z, x, y: g * y, lambda g, z, x, y: g * x]),
    Operation("div", 2, jnp.divide, [lambda g, z, x, y: g / y, lambda g, z, x, y: -g * z / y]),
    Operation("min", 2, jnp.minimum, _TO_THE_CHOSEN),
    Operation("max", 2, jnp.maximum, _TO_THE_CHOSEN),
    Operation("sum", VARIADIC, lambda *xs: functools.reduce(operator.add, xs), [_unchanged]),
    Operation(
        "scale",
        1,
        lambda x, scale, bias: scale * x + bias,
        [lambda g, z, x, scale, bias: scale * g],
        defaults={"scale": 1.0, "bias": 0.0},
    ),
    Operation("neg", 1, jnp.negative, [lambda g, z, x: -g]),
    Operation("sign", 1, jnp.sign, [None]),
    Operation("square", 1, jnp.square, [lambda g, z, x: g * (2 * x)]),
    Operation("one_minus_square", 1, lambda x: (1 + x) * (1 - x), [lambda g, z, x: g * (-2 * x)]),
    Operation("integer_pow", 1, lax.integer_pow, [_power_gradient], defaults={"y": REQUIRED}),
    Operation("rsqrt", 1, lax.rsqrt, [lambda g, z, x: g * (-0.5 * (z / x))]),
    Operation("exp", 1, jnp.exp, [lambda g, z, x: g * z]),
    Operation("expm1", 1, jnp.expm1, [lambda g, z, x: g * jnp.exp(x)]),
    Operation("log", 1, jnp.log, [lambda g, z, x: g / x]),
    Operation("log1p", 1, jnp.log1p, [lambda g, z, x: g / (1 + x)]),
    Operation("sin", 1, jnp.sin, [lambda g, z, x: g * jnp.cos(x)]),
    Operation("cos", 1, jnp.cos, [lambda g, z, x: -g * jnp.sin(x)]),
    Operation("erf", 1, lax.erf, [lambda g, z, x: g * (_ERF_SLOPE * jnp.exp(-x * x))]),
    Operation("erfc", 1, lax.erfc, [lambda g, z, x: g * (-_ERF_SLOPE * jnp.exp(-x * x))]),
    *(
        Operation(name, 2, getattr(operator, name), [None, None])
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    ),
    Operation("and", 2, jnp.logical_and, [None, None]),
    Operation("or", 2, jnp.logical_or, [None, None]),
    Operation("not", 1, jnp.logical_not, [None]),
    Operation("is_finite", 1, jnp.isfinite, [None]),
    Operation(
        "select",
        3,
        jnp.where,
        [None, lambda g, z, c, x, y: jnp.where(c, g, 0), lambda g, z, c, x, y: jnp.where(c, 0, g)],
        input_names=("condition", "x", "y"),
    ),
    Operation("cast", 1, lambda x, dtype: x.astype(dtype), [_unchanged], defaults={"dtype": REQUIRED}),
    # Its operand gives only the shape and dtype.
    Operation(
        "fill_constant", 1, lambda x, value: jnp.full_like(x, value), [None], defaults={"value": REQUIRED}
    ),
    Operation("stop_gradient", 1, lambda x: x, [None]),
)
