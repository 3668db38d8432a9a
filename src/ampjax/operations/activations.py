"""The entries for activations. Those with coefficients call them `alpha` and `beta`."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ampjax.operations.table import REQUIRED, Expression, Operation

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _entry(name: str, forward: Expression, gradient: Expression, **defaults: Any) -> Operation:
    return Operation(name, 1, forward, [gradient], defaults=defaults)


def _relu(x: Array, alpha: float) -> Array:
    # 0 * -inf would be NaN.
    return jnp.where(x >= 0, x, alpha * x) if alpha else jnp.maximum(x, 0)


def _relu_gradient(g: Array, z: Array, x: Array, alpha: float) -> Array:
    return jnp.where(x >= 0, g, alpha * g) if alpha else jnp.where(z > 0, g, 0)


def _clip(x: Array, alpha: float, beta: float) -> Array:
    return jnp.minimum(jnp.maximum(x, alpha), beta)


def _inside(g: Array, z: Array, x: Array, alpha: float, beta: float) -> Array:
    return jnp.where((x > alpha) & (x < beta), g, 0)


def _clip_gradient(g: Array, z: Array, x: Array, alpha: float, beta: float) -> Array:
    """On a bound, `jnp.clip` passes half of the gradient, and `jax.nn.relu6` none."""
    return jnp.where((x == alpha) | (x == beta), 0.5 * g, _inside(g, z, x, alpha, beta))


def _hard_sigmoid(x: Array, alpha: float, beta: float) -> Array:
    return _clip(alpha * x + beta, 0, 1)


def _hard_sigmoid_gradient(g: Array, z: Array, x: Array, alpha: float, beta: float) -> Array:
    # The bounds are moved to x, since alpha * x + beta may round to just inside them.
    bounds = sorted([-beta / alpha, (1 - beta) / alpha]) if alpha else [0, 0]
    return _inside(alpha * g, z, x, *bounds)


def _hard_swish_gradient(g: Array, z: Array, x: Array, alpha: float, beta: float) -> Array:
    return g * _hard_sigmoid(x, alpha, beta) + _hard_sigmoid_gradient(g * x, z, x, alpha, beta)


def _sigmoid(x: Array) -> Array:
    return lax.logistic(x.astype(jnp.result_type(x, float)))


def _swish_gradient(g: Array, z: Array, x: Array, alpha: float) -> Array:
    gate = _sigmoid(alpha * x)
    return g * (gate + alpha * z * (1 - gate))


def _normal_cdf(x: Array) -> Array:
    return 0.5 * lax.erfc(-math.sqrt(0.5) * x)


def _gelu_gradient(g: Array, z: Array, x: Array) -> Array:
    return g * (_normal_cdf(x) + x * jnp.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi)))


def _gelu_tanh_gate(x: Array) -> Array:
    # With the cube on its own, XLA can fold this into a cuBLASLt matmul.
    return 0.5 * (1 + jnp.tanh(_GELU_SLOPE * (x + _GELU_CUBIC * x**3)))


def _gelu_tanh_gradient(g: Array, z: Array, x: Array) -> Array:
    gate = _gelu_tanh_gate(x)
    return g * (gate + z * (1 - gate) * (2 * _GELU_SLOPE + 6 * _GELU_SLOPE * _GELU_CUBIC * x * x))


def _softplus(x: Array) -> Array:
    return jnp.logaddexp(x, 0.0)


def _mish_gradient(g: Array, z: Array, x: Array) -> Array:
    gate = jnp.tanh(_softplus(x))
    return g * (gate + x * (1 + gate) * (1 - gate) * _sigmoid(x))


def _elu(x: Array, alpha: float) -> Array:
    return jnp.where(x > 0, x, alpha * jnp.expm1(x))


def _elu_gradient(g: Array, z: Array, x: Array, alpha: float) -> Array:
    # The inner where keeps an overflow out of the second derivative.
    return jnp.where(x > 0, g, alpha * g * jnp.exp(jnp.where(x > 0, 0, x)))


ENTRIES = (
    _entry("identity", lambda x: x, lambda g, z, x: g),
    _entry("relu", _relu, _relu_gradient, alpha=0.0),
    _entry("leaky_relu", _relu, _relu_gradient, alpha=0.01),
    _entry("clip", _clip, _clip_gradient, alpha=REQUIRED, beta=REQUIRED),
    _entry("relu6", _clip, _inside, alpha=0.0, beta=6.0),
    _entry(
        "clipped_relu",
        lambda x, alpha: _clip(x, 0, alpha),
        lambda g, z, x, alpha: _inside(g, z, x, 0, alpha),
        alpha=REQUIRED,
    ),
    _entry("elu", _elu, _elu_gradient, alpha=1.0),
    _entry("sigmoid", _sigmoid, lambda g, z, x: g * (z * (1 - z))),
    _entry("tanh", jnp.tanh, lambda g, z, x: g * ((1 + z) * (1 - z))),
    *(
        _entry(name, lambda x, alpha: x * _sigmoid(alpha * x), _swish_gradient, alpha=1.0)
        for name in ("swish", "silu")
    ),
    _entry("hard_sigmoid", _hard_sigmoid, _hard_sigmoid_gradient, alpha=1 / 6, beta=0.5),
    _entry(
        "hard_swish",
        lambda x, alpha, beta: x * _hard_sigmoid(x, alpha, beta),
        _hard_swish_gradient,
        alpha=1 / 6,
        beta=0.5,
    ),
    *(_entry(name, lambda x: x * _normal_cdf(x), _gelu_gradient) for name in ("gelu", "gelu_erf")),
    _entry("gelu_tanh", lambda x: x * _gelu_tanh_gate(x), _gelu_tanh_gradient),
    _entry("softplus", _softplus, lambda g, z, x: g * _sigmoid(x)),
    _entry("mish", lambda x: x * jnp.tanh(_softplus(x)), _mish_gradient),
    _entry("abs", jnp.abs, lambda g, z, x: jnp.where(x >= 0, g, -g)),
    _entry("sqrt", jnp.sqrt, lambda g, z, x: g * (0.5 / z)),
)
