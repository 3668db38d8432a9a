"""With default options, XLA's CPU backend gave NaN for two bfloat16 relus on their way into a reduction."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from ampjax import amp, amp_jit
from ampjax.ops.extrema import EXTREMA, relu, relu_by_result, relu_stored_for_derivative
from tests.support import Draws, rel_error


def conv(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def chain(activation, scale):
    def fn(x, w, v):
        for _ in range(3):
            x = activation(conv(x, w) * v + v if scale else conv(x, w))
        return x.mean((1, 2))

    return fn


def prelu(product):
    def fn(x, w, v):
        pooled = (jnp.maximum(product(x, w), 0) + v * jnp.minimum(product(-x, w), 0)).mean((1, 2))
        return pooled @ w[0, 0]

    return fn


PROGRAMS = {
    "relu": chain(jax.nn.relu, False),
    "relu, folded": chain(jax.nn.relu, True),
    "maximum": chain(lambda x: jnp.maximum(x, 0), False),
    "clip, folded": chain(lambda x: jnp.clip(x, 0, 6), True),
    "branches": prelu(conv),
    "branches of matmuls": prelu(lambda x, w: x @ w[0, 0]),
}


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_rectifiers_before_a_mean(name, level):
    draws, fn = Draws(), PROGRAMS[name]
    args = draws.normal(8, 8, 8, 64), draws.normal(2, 2, 64, 64) / 16, draws.uniform(0.5, 1, 64)
    assert rel_error(amp_jit(fn, level=level)(*args), jax.jit(fn)(*args)) < 2e-2


def test_rectifiers_in_a_custom_rule():
    draws, fn = Draws(), PROGRAMS["maximum"]
    args = draws.normal(8, 8, 8, 64), draws.normal(2, 2, 64, 64) / 16, draws.normal(64)
    ruled = jax.custom_vjp(fn)
    ruled.defvjp(lambda *args: (fn(*args), args), lambda args, cotangent: args)
    got = jax.jit(lambda *args: jax.vjp(amp(ruled, level="O2"), *args)[0])(*args)
    assert rel_error(got, jax.jit(fn)(*args)) < 2e-2


@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (lambda x, y: relu(x), lambda x, y: jax.nn.relu(x)),
        (lambda x, y: relu_by_result(x), lambda x, y: jax.nn.relu(x)),
        (lambda x, y: relu_stored_for_derivative(x), lambda x, y: jax.nn.relu(x)),
        (EXTREMA[lax.max_p].bind, lax.max),
        (EXTREMA[lax.min_p].bind, lax.min),
    ],
)
def test_values_and_derivatives_are_jaxs(ours, plain):
    x, y = jnp.array([[-1, 0, 2, 3, jnp.nan], [1, 0, 2, -jnp.inf, 1]], jnp.bfloat16)
    got, want = (jax.jit(jax.vmap(jax.value_and_grad(f, (0, 1))))(x, y) for f in (ours, plain))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_array_equal(np.asarray(a, np.float32), np.asarray(b, np.float32))


@pytest.mark.parametrize("own_rule", [False, True])
def test_a_relu_after_a_convolution_keeps_its_rule_at_zero(own_rule):
    straight_through = jax.custom_jvp(lambda x: jnp.maximum(x, 0))
    straight_through.defjvps(lambda tangent, result, x: tangent)

    def loss(x, w):
        return conv((straight_through if own_rule else jax.nn.relu)(conv(x, w)), w).sum()

    x, w = jnp.zeros((2, 16, 16, 16)), jnp.ones((1, 1, 16, 16))
    gradient = jax.jit(jax.grad(amp(loss, level="O2")))(x, w)
    np.testing.assert_array_equal(gradient, np.full(x.shape, 256.0 * own_rule))
