"""Attention as Hugging Face's BERT and T5 write it, and the derivative of erf as JAX does."""

import jax
import jax.numpy as jnp
import pytest

from ampjax import amp, amp_jit
from tests.support import decisions, equations
from tests.transforms.patterns.swapping import S, T, assert_close, normal, quickly, with_gradients

B, H, D = 2, 3, 4
EXACT = {"level": "O0", "fuse": True}


def attend(q, k, v, bias=0, weights=lambda p: p):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) + bias
    return jnp.einsum("bhqk,bkhd->bqhd", weights(jax.nn.softmax(scores)), v)


def bert(mask):
    return lambda q, k, v, bias: attend(q, k, v, weights=lambda p: jnp.einsum("bhqk,h->bhqk", p, mask(q)))


def t5(layers, also=lambda shared: 0):
    def fn(q, k, v, bias):
        shared = bias + jnp.where(jnp.arange(S) < jnp.array([S, 5])[:, None, None, None], 0, -1e9)
        for _ in range(layers):
            q = attend(q, k, v, shared)
        return q + also(shared)

    return fn


# Each with its number of attentions.
MODELS = {
    "all heads": (bert(lambda q: jnp.array(jnp.ones((2, H)), "i4")[1]), 1),
    "some heads": (bert(lambda q: q[0, 0, :, 0] > 0), 1),
    "two layers": (t5(2), 2),
    "four layers": (t5(4), 4),
    "also read": (t5(3, lambda shared: jnp.exp(shared).mean()), 3),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_is_fused_with_the_same_gradients(name):
    (fn, count), args = MODELS[name], normal((B, T, H, D), (B, S, H, D), (B, S, H, D), (1, H, T, S))
    want = quickly(with_gradients(fn))(*args)
    for step in amp(with_gradients(fn), **EXACT), with_gradients(amp(fn, **EXACT)):
        assert_close(quickly(step)(*args), want, 1e-4)
    found = decisions(amp_jit(with_gradients(fn), **EXACT), *args)
    assert [d.choice for d in found if d.op == "attention" and d.stage == "pattern"] == ["fused"] * count


def test_a_shared_bias_and_mask_reach_each_layer_apart(monkeypatch):
    monkeypatch.setattr("ampjax.ops.attention_blockwise.block_size", lambda: 7)
    step = amp(with_gradients(t5(3)), **EXACT)
    shapes = (B, T, H, D + 1), (B, S, H, D + 1), (B, S, H, D + 1), (1, H, T, S)
    assert (B, H, T, S) not in {v.aval.shape for e in equations(step, *normal(*shapes)) for v in e.outvars}


@pytest.mark.parametrize("spelling", ["abc,b->cab", "c,abc->abc", "abc,ca->bca", "abc,abc->cba", "abc,->abc"])
def test_an_einsum_that_only_scales(spelling):
    sizes = {"a": 2, "b": 3, "c": 4}
    args = normal(*([sizes[axis] for axis in operand] for operand in spelling.split("->")[0].split(",")))
    step = with_gradients(lambda *args: jnp.einsum(spelling, *args))
    assert_close(quickly(amp(step, level="O2"))(*args), quickly(step)(*args))


@pytest.mark.parametrize("fn", [jax.lax.erf, jax.lax.erfc])
def test_the_derivative_of_erf_is_a_plain_exponential(fn):
    grad, x = jax.vmap(jax.grad(fn)), jnp.array([-jnp.inf, -9, -2, 0, 0.3, 5, 1e30, jnp.nan])
    assert "custom_jvp_call" not in {eqn.primitive.name for eqn in equations(amp(grad, level="O2"), x)}
    assert jnp.allclose(amp_jit(grad, level="O2")(x), grad(x), rtol=1e-5, atol=0, equal_nan=True)
