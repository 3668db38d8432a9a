"""Before 0.12, JAX drops `custom_jvp` rules from a scan that it differentiates."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

from ampjax import amp
from ampjax.transforms.precision.early_casts import stand_in
from tests.support import Draws, rel_error

D = Draws()
STACK, X = D.normal(2, 32, 32) / 6, D.normal(2, 16, 32)


def pooled(x, w):
    y = lax.conv_general_dilated(x[None], w[None, None], (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
    return y[0] + lax.reduce_window(jnp.sin(x), -jnp.inf, lax.max, (2, 2, 1), (1, 1, 1), "SAME")


def classified(x, w):
    return x * optax.softmax_cross_entropy_with_integer_labels(x @ w, jnp.ones(x.shape[:-1], int)).mean() / 3


LAYERS = {
    "matmul": lambda x, w: jnp.tanh(x @ w),
    "max pool": pooled,
    "attention": lambda x, w: jax.nn.softmax(x @ w @ x.mT / 6) @ x,
    "cross-entropy": classified,
}


def scanned(layer):
    return lambda stack, x: jnp.square(lax.scan(lambda x, w: (layer(x, w), None), x, stack)[0]).sum()


def penalty(loss):
    return jax.jit(jax.grad(lambda *args: jnp.square(jax.grad(loss, 1)(*args)).sum(), (0, 1)))(STACK, X)


@pytest.mark.parametrize("name", LAYERS)
def test_a_gradient_penalty_outside_the_decorator(name):
    loss = scanned(LAYERS[name])
    assert rel_error(penalty(amp(loss, level="O2", fuse=True)), penalty(loss)) < 4e-2


def test_a_weight_that_the_first_derivative_does_not_move():
    early = scanned(lambda x, w: jnp.tanh(x @ stand_in(lax.stop_gradient(w).astype("bfloat16"), w)))
    assert rel_error(penalty(early), penalty(scanned(LAYERS["matmul"]))) < 2e-2
