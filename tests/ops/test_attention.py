import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from ampjax import amp_jit
from ampjax.core import devices
from ampjax.ops import attention, attention_blockwise
from tests.support import Draws, rel_error
from tests.transforms.patterns.swapping import quickly, with_gradients

B, T, H, D = 2, 20, 4, 16
draws = Draws()
Q, K, V = draws.normal(B, T, H, D), draws.normal(B, T, 2, D), draws.normal(B, T, 2, D)
BIAS = draws.normal(1, H, T, T)
LEFT_PADDED = (np.arange(T) >= np.array([[0], [7]]))[:, None, None]
RIGHT_PADDED = LEFT_PADDED[..., ::-1]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(attention_blockwise, "block_size", lambda: 8)


def by_jax(q, k, v, *, causal=False, window=None, scale=None, **options):
    q, scale = (q * scale, 1.0) if isinstance(scale, jax.Array) else (q, scale)
    return jax.nn.dot_product_attention(
        q, k, v, is_causal=causal, local_window_size=window, scale=scale, **options
    )


# Each is a function of an implementation, q, k, v and a bias, with whether cuDNN's backward kernel runs.
CASES = {
    "plain": (lambda f, q, k, v, b: f(q, k, v), True),
    "causal": (lambda f, q, k, v, b: f(q, k, v, causal=True, scale=0.1), True),
    "sliding": (lambda f, q, k, v, b: f(q, k, v, causal=True, window=(3, 9)), True),
    "two-sided window": (lambda f, q, k, v, b: f(q, k, v, window=(3, 2)), True),
    "fewer queries": (lambda f, q, k, v, b: f(q[:, :6], k, v, causal=True), True),
    "empty rows": (lambda f, q, k, v, b: f(q, k, v, causal=True, mask=LEFT_PADDED), True),
    "bias": (lambda f, q, k, v, b: f(q, k, v, bias=b + 900, causal=True), True),
    "learned scale": (lambda f, q, k, v, b: f(q, k, v, scale=b[0, 0, 0, 0]), True),
    "additive padding": (lambda f, q, k, v, b: f(q, k, v, bias=np.float32(-1e9) * ~RIGHT_PADDED), True),
    "bias and empty rows": (
        lambda f, q, k, v, b: f(q, k, v, bias=BIAS[0, 0], mask=LEFT_PADDED, causal=True),
        False,
    ),
    "bias for each example": (lambda f, q, k, v, b: f(q, k, v, bias=b[0, :B, None]), False),
    "vmap": (
        lambda f, q, k, v, b: jax.vmap(lambda q: f(q, k, v, causal=True), -1)(jnp.stack([q, -q], -1)),
        True,
    ),
}


def step(case, implementation, dtype=jnp.float32):
    def fn(q, k, v, bias):
        return CASES[case][0](implementation, *(x.astype(dtype) for x in (q, k, v)), bias).astype(jnp.float32)

    return with_gradients(fn)


def error(case, dtype):
    return rel_error(*(quickly(f)(Q, K, V, BIAS) for f in (step(case, attention, dtype), step(case, by_jax))))


@pytest.mark.parametrize(
    "case", ["sliding", "fewer queries", "empty rows", "learned scale", "bias for each example"]
)
@pytest.mark.parametrize("strip", [None, 2**9, 2**6], ids=["small blocks", "strips", "large blocks"])
def test_blocks_agree_with_jax(case, strip, monkeypatch):
    if strip:
        monkeypatch.setattr(devices, "on_cpu", lambda: False)
        monkeypatch.setattr(attention_blockwise, "_LARGE_STRIP", strip)
        attention_blockwise.forward.clear_cache()
        attention_blockwise.backward.clear_cache()
    assert error(case, jnp.float32) < 1e-4


def test_an_empty_batch():
    assert attention(Q[:0], K[:0], V[:0]).shape == (0, T, H, D)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query": Q[0]}, r"shape \(batch, length, heads, depth\), but got query \(20, 4, 16\)"),
        ({"query": Q[:, :, :3]}, "multiple of the key heads"),
        ({"value": V[:, :5]}, "value's batch, length and heads"),
        ({"key": K.astype(np.int32)}, "takes floats"),
        ({"mask": BIAS}, "mask= takes bool"),
        ({"bias": BIAS[..., :3]}, r"bias= has shape \(1, 4, 20, 3\)"),
        ({"scale": np.ones(2)}, "scale= must be a scalar"),
        ({"window": 3}, r"window= takes \(left, right\)"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attention(**{"query": Q, "key": K, "value": V, **options})


def causal_model(q, k, v):
    """As Flax spells it."""
    if k.shape != q.shape:
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q / jnp.sqrt(D), k)
    scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, jnp.finfo(jnp.float32).min)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def tiny_gradients(model):
    return jax.grad(lambda *args: 1e-12 * jnp.tanh(model(*args)).sum(), (0, 1, 2))


def float16_error():
    want = quickly(tiny_gradients(causal_model))(Q, K, V)
    options = {"level": "O2", "dtype": "float16", "fuse": True}
    steps = amp_jit(tiny_gradients(causal_model), **options), tiny_gradients(amp_jit(causal_model, **options))
    return max(rel_error(quickly(f)(Q, K, V), want) for f in steps)


def test_bfloat16_runs_with_transposed_operands():
    def model(q, k, v):
        return v @ jax.nn.softmax(q.T @ k).T

    args, grads = [draws.normal(D, 8) / 2 for _ in range(3)], tiny_gradients(model)
    assert 1e-4 < rel_error(amp_jit(grads, allow="matmul", fuse=True)(*args), quickly(grads)(*args)) < 2e-2


def test_float16_cotangents_are_scaled():
    assert 1e-5 < float16_error() < 4e-3


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_batches_and_heads_are_not_gathered(axis_type):
    mesh = jax.make_mesh((2, 2), ("batch", "heads"), axis_types=(axis_type,) * 2)
    args = jax.device_put((Q, Q[::-1], -Q), NamedSharding(mesh, P("batch", None, "heads")))
    grads = tiny_gradients(causal_model)
    with jax.set_mesh(mesh):
        compiled = amp_jit(grads, level="O0", fuse=True).lower(*args).compile()
        assert rel_error(compiled(*args), jax.jit(grads)(*args)) < 1e-5
    assert " while(" in compiled.as_text()
    assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", compiled.as_text())


def test_explicitly_sharded_heads_may_share_one_key_head():
    def model(q, k, v):
        return jnp.einsum("bhts,bsd->bthd", jax.nn.softmax(jnp.einsum("bthd,bsd->bhts", q, k)), v)

    grads = tiny_gradients(model)
    with jax.set_mesh(jax.make_mesh((2, 2), ("batch", "heads"), axis_types=(AxisType.Explicit,) * 2)):
        args = jax.device_put(
            (Q, K[:, :, 0], V[:, :, 0]), (P("batch", None, "heads"), P("batch"), P("batch"))
        )
        assert rel_error(amp_jit(grads, level="O0", fuse=True)(*args), jax.jit(grads)(*args)) < 1e-5


def test_memory_grows_linearly_with_length(monkeypatch):
    monkeypatch.setattr(attention_blockwise, "block_size", lambda: 128)

    def temporary(wrap, length):
        x = jax.ShapeDtypeStruct((1, length, 2, D), jnp.float32)
        return (
            wrap(tiny_gradients(causal_model)).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes
        )

    assert temporary(amp_jit, 4096) < 2.1 * temporary(amp_jit, 2048) < temporary(jax.jit, 2048) / 4
