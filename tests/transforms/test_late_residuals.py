import jax
import jax.numpy as jnp
import pytest

from ampjax import amp, amp_jit
from tests.support import Draws, rel_error

X, WS = Draws(0).normal(1024, 64), list(Draws(1).weight(6, 3, 64, 64))


def loss(ws, x):
    for gate, up, down in ws:
        h = jax.nn.standardize(x)
        x = x + (jax.nn.silu(h @ gate) * (h @ up)) @ down
    return x.std()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU needs no such pass")
def test_o2_needs_far_less_memory_than_o1_for_the_same_gradients():
    steps = [amp_jit(jax.grad(loss), level=level).lower(WS, X).compile() for level in ("O1", "O2")]
    o1, o2 = (step.memory_analysis().temp_size_in_bytes for step in steps)
    assert o2 < 0.75 * o1
    assert rel_error(steps[1](WS, X), jax.grad(loss)(WS, X)) < 5e-2


def test_the_step_can_still_be_mapped_and_differentiated():
    def outer(grad):
        def size(ws):
            return sum((g**2).sum() for g in jax.vmap(grad, (None, 0))(ws, jnp.stack([X, -X])))

        return jax.jit(jax.grad(size))(WS[:2])

    assert rel_error(outer(amp(jax.grad(loss), level="O2")), outer(jax.grad(loss))) < 5e-2
