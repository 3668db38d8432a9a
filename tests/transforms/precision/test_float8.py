import jax
import jax.numpy as jnp
import pytest

from ampjax import amp, amp_jit, amp_scope
from ampjax.core import devices
from tests.support import Draws, operand_dtypes, rel_error

X, WS = Draws(0).normal(256, 256), list(Draws(1).weight(3, 256, 256))
FORWARD, BACKWARD = "float8_e4m3fn", "float8_e4m3fn/float8_e5m2"


def loss(ws, x):
    logits = jax.nn.gelu(jax.nn.gelu(x @ ws[0]) @ ws[1]) @ ws[2]
    return -1e-6 * jax.nn.log_softmax(logits)[:, 0].mean()


@pytest.mark.parametrize("level, dtype", [("O2", "bfloat16"), ("O1", "float16")])
@pytest.mark.parametrize("outside", [False, True])
def test_hidden_matmuls_are_float8_and_logits_are_not(outside, level, dtype):
    mixed = amp(level=level, dtype=dtype, matmul="float8", fuse=False)
    grad = jax.grad(mixed(loss)) if outside else mixed(jax.grad(loss))
    assert operand_dtypes(grad, WS, X) == [dtype] * 3 + [FORWARD] * 2 + [BACKWARD] * 3
    assert 1e-2 < rel_error(jax.jit(grad)(WS, X), jax.grad(loss)(WS, X)) < 0.15
    assert "f8E5M2" in jax.jit(grad).trace(WS, X).lower(lowering_platforms=("cuda",)).as_text()


def test_values_beyond_its_range_are_scaled_and_nan_stays():
    mixed = amp_jit(lambda x: jnp.abs(x @ WS[0]) @ WS[1], matmul="float8")
    assert rel_error(mixed(1e6 * X), jnp.abs(1e6 * X @ WS[0]) @ WS[1]) < 0.05
    poisoned = mixed(jnp.asarray(X).at[0, 0].set(jnp.inf))
    assert jnp.isnan(poisoned[0]).all() and jnp.isfinite(poisoned[1:]).all()


def test_small_matmuls_and_o0_scopes_are_left():
    assert operand_dtypes(amp(loss, matmul="float8"), WS, X[:32]) == ["bfloat16"] * 3
    assert operand_dtypes(amp(amp_scope("O0")(loss), matmul="float8"), WS, X) == ["float32"] * 3


def test_older_gpus_get_a_warning(monkeypatch):
    monkeypatch.setattr(devices, "cuda_capability", lambda: 8.0)
    with pytest.warns(UserWarning, match="no float8"):
        assert operand_dtypes(amp(loss, matmul="float8"), WS, X) == ["bfloat16"] * 3
    monkeypatch.setattr(devices, "cuda_capability", lambda: 7.5)
    with pytest.warns(UserWarning, match='dtype="float16"'):
        amp_jit(loss).trace(WS, X)
