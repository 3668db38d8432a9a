import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from ampjax import amp
from tests.support import Draws, equations

WINDOWS = {
    "ResNet's": ((1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)]),
    "tiles that leave an edge": ((1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
    "every offset": ((1, 3, 3, 1), (1, 1, 1, 1), "SAME"),
    "gaps": ((1, 2, 1, 1), (1, 3, 2, 1), "SAME"),
    "channels too": ((1, 5, 1, 2), (1, 2, 1, 1), "SAME"),
}


def pooling(window):
    def loss(x, w):
        pooled = lax.reduce_window(x, -jnp.inf, lax.max, *window)
        weights = jnp.arange(pooled.size).reshape(pooled.shape) % 7
        return jnp.where(pooled > -jnp.inf, pooled, 0).ravel() @ weights.ravel() + lax.conv(
            w, w, (1, 1), "VALID"
        ).sum(), pooled

    return loss


def names(fn, *args):
    return {e.primitive.name for e in equations(fn, *args)}


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("window", WINDOWS)
def test_ties_go_where_xla_sends_them(window, outside):
    args = Draws().integers(3, 2, 9, 8, 3).astype(np.float32) - 2, jnp.ones((1, 1, 2, 2))
    loss, options = pooling(WINDOWS[window]), {"level": "O1"}
    plain = jax.grad(loss, has_aux=True)
    step = jax.grad(amp(loss, **options), has_aux=True) if outside else amp(plain, **options)
    assert "select_and_scatter_add" in names(plain, *args) - names(step, *args)
    jax.tree.map(np.testing.assert_array_equal, jax.jit(step)(*args), jax.jit(plain)(*args))


def test_nan_and_infinity_are_pooled_as_before():
    x = np.full((1, 9, 8, 3), -np.inf, np.float32)
    x[0, 3, 3, 0], x[0, 4, 4, 1] = np.nan, np.inf
    plain, args = jax.grad(pooling(WINDOWS["ResNet's"]), has_aux=True), (x, jnp.ones((1, 1, 2, 2)))
    np.testing.assert_array_equal(jax.jit(amp(plain, level="O1"))(*args)[1], plain(*args)[1])


def test_forward_mode_and_second_derivatives():
    loss, w = pooling(WINDOWS["ResNet's"]), jnp.ones((1, 1, 2, 2))
    x, direction = Draws().normal(2, 1, 9, 8, 3)

    def curvature(loss):
        return jax.jit(lambda x: jax.jvp(jax.grad(lambda x: (loss(x, w)[1] ** 3).sum()), [x], [direction]))(x)

    got = curvature(amp(loss, level="O1"))
    np.testing.assert_allclose(got, curvature(loss), rtol=1e-5, atol=1e-5)


def test_a_large_window_is_left_to_xla():
    step = amp(jax.grad(pooling(((1, 5, 5, 1), (1,) * 4, "SAME")), has_aux=True), level="O1")
    assert "select_and_scatter_add" in names(step, jnp.ones((1, 9, 8, 3)), jnp.ones((1, 1, 2, 2)))
