import jax
import jax.numpy as jnp
import optax
import pytest

from ampjax import amp, amp_jit, amp_scope
from ampjax.core import devices
from ampjax.ops import float8_dot
from tests.support import TRUE_ROUNDING, Draws, decisions, operand_dtypes, rel_error

X, WS = Draws(0).normal(256, 256), list(Draws(1).weight(3, 256, 256))
FORWARD, BACKWARD = "float8_e4m3fn", "float8_e4m3fn/float8_e5m2"


@pytest.fixture(autouse=True)
def every_size_pays(monkeypatch):
    monkeypatch.setattr(float8_dot, "pays", lambda *args, **kwargs: True)


def loss(ws, x):
    logits = jax.nn.gelu(jax.nn.gelu(x @ ws[0]) @ ws[1]) @ ws[2]
    return -1e-6 * jax.nn.log_softmax(logits)[:, 0].mean()


@pytest.mark.parametrize("level, dtype", [("O2", "bfloat16"), ("O1", "float16")])
@pytest.mark.parametrize("outside", [False, True])
def test_hidden_matmuls_are_float8_and_logits_are_not(outside, level, dtype):
    mixed = amp(level=level, dtype=dtype, matmul="float8")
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


def test_a_matmul_that_would_not_gain_stays_half_and_says_why(monkeypatch):
    monkeypatch.undo()

    def first_product(width, **options):
        shapes = [jax.ShapeDtypeStruct((n, width), "float32") for n in (width, width, 8192)]
        mixed = amp_jit(lambda v, w, x: jnp.tanh(x @ v) @ w, matmul="float8", **options)
        return next(d for d in decisions(mixed, *shapes) if d.op == "dot_general")

    assert first_product(512).choice == "bfloat16" and "cost more than it saves" in first_product(512).reason
    assert first_product(2048).choice == first_product(512, fuse=True).choice == "float8"


def test_experts_vmap_and_a_second_derivative():
    def experts(ws, xs):
        return jnp.tanh(jnp.tanh(jnp.einsum("etd,edf->etf", xs, ws)) @ WS[2]).sum()

    def derivatives(fn, loss):
        ws, xs = jnp.stack(WS[:2]), jnp.stack([X, X[::-1]])
        curvature = jax.jvp(jax.grad(fn), (ws, xs), (ws, xs))
        return curvature, jax.vmap(jax.grad(loss), (None, 1))(WS, xs.swapaxes(0, 1))

    mixed = amp(level="O2", matmul="float8")
    assert operand_dtypes(mixed(experts), jnp.stack(WS[:2]), jnp.stack([X, X])) == ["bfloat16", FORWARD]
    got = jax.jit(lambda: derivatives(mixed(experts), mixed(loss)))()
    assert rel_error(got, jax.jit(lambda: derivatives(experts, loss))()) < 0.2


@pytest.mark.parametrize("outside", [False, True])
def test_a_cross_entropy_has_float8_gradients_and_a_half_loss(outside):
    def head(w, x):
        each = optax.softmax_cross_entropy_with_integer_labels(3 * (x @ w), labels)
        return 1e-6 * jnp.where(labels > 50, each, 0).mean()

    labels, args = Draws(2).integers(1000, 250), (Draws(3).weight(256, 1000), X[:250])
    mixed, grad = amp(matmul="float8", fuse=True), lambda fn: jax.value_and_grad(fn, (0, 1))
    step = grad(mixed(head)) if outside else mixed(grad(head))
    (value, got), (exact, want) = (
        jax.jit(step, compiler_options=TRUE_ROUNDING)(*args),
        jax.jit(grad(head))(*args),
    )
    assert operand_dtypes(step, *args).count(BACKWARD) == 2
    assert rel_error(value, exact) < 1e-3 and 1e-2 < rel_error(got, want) < 0.06
