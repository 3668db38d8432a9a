"""The passes together, through the decorator."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental import checkify

from ampjax import amp, amp_jit, ops
from tests.support import Draws, decisions, op_types, rel_error

X, W, LABELS = Draws(0).normal(2, 64, 32), Draws(1).weight(32, 32), Draws(2).integers(32, 2, 64)


def loss(w, x):
    h = x @ w
    h = jax.nn.softmax(h @ h.mT / 8) @ h
    return optax.softmax_cross_entropy_with_integer_labels(h @ w, LABELS).mean()


def fused(step, *args):
    return [d.op for d in decisions(step, *args) if d.choice == "fused"]


def test_patterns_are_proved_whatever_jax_has_cached():
    """The user's function is traced under other settings than the proof, here strict promotion."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        step, want = amp_jit(jax.grad(loss), level="O2", fuse=True), jax.grad(loss)(W, X)
        assert fused(step, W, X) == ["attention", "cross_entropy"]
        for got in step(W, X), jax.grad(amp_jit(loss, level="O2", fuse=True))(W, X):
            assert rel_error(got, want) < 2e-2


@pytest.mark.parametrize("level, dtype", [("O0", "float32"), ("O2", "bfloat16")])
def test_the_attention_op_is_fused_in_the_callers_precision(level, dtype):
    def fn(q):
        return ops.attention(q, q, q, causal=True, mask=jnp.arange(64) >= 9).std()

    step, q = amp_jit(jax.grad(fn), level=level), X[:, :, None]
    assert fused(step, q) == ["attention"]
    assert {types.operands for types in op_types(step, q)} == {dtype}
    assert rel_error(step(q), jax.grad(fn)(q)) < 2e-2
    assert "mosaic" not in step.trace(q).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("force, first", [(False, "bfloat16"), (True, "float32")])
def test_force_fp32_output_holds_when_the_level_picks_half(force, first):
    fn = amp(lambda x, w: jnp.tanh(ops.matmul(x, w, force_fp32_output=force)) @ w)
    assert [types.result for types in op_types(fn, X, W)] == [first, "float32"]


def test_checkify_inside_the_decorator_sees_a_matmul():
    checked = amp_jit(checkify.checkify(lambda x: x @ W, checkify.float_checks))
    assert "dot_general" in checked(jnp.full_like(X, jnp.inf))[0].get()
