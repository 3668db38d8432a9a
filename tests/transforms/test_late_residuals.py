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


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_same_gradients_need_far_less_memory(level):
    jits = jax.jit, amp_jit(level=level)
    plain, mixed = (jit(jax.grad(loss)).lower(WS, X).compile() for jit in jits)
    assert mixed.memory_analysis().temp_size_in_bytes < 0.7 * plain.memory_analysis().temp_size_in_bytes
    assert rel_error(mixed(WS, X), plain(WS, X)) < 5e-2


def test_a_norms_factors_are_not_stored_broadcast():
    def normed(ws, x):
        x @= ws[0][0]
        for w, gain in ws:
            x += (x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain) @ w
        return x.std()

    args = [(WS[0][0], X[0])] * 8, X
    plain, mixed = (jit(jax.grad(normed)).lower(*args).compile() for jit in (jax.jit, amp_jit(level="O2")))
    assert mixed.memory_analysis().temp_size_in_bytes < 0.75 * plain.memory_analysis().temp_size_in_bytes


def test_the_step_can_still_be_mapped_and_differentiated():
    def outer(grad):
        def size(ws):
            return sum((g**2).sum() for g in jax.vmap(grad, (None, 0))(ws, jnp.stack([X, -X])))

        return jax.jit(jax.grad(size))(WS[:2])

    assert rel_error(outer(amp(jax.grad(loss), level="O2")), outer(jax.grad(loss))) < 5e-2
