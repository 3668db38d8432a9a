import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from ampjax import amp, amp_jit, explain
from tests.support import Draws

X, W = Draws(0).normal(256, 64), Draws(1).weight(64, 64)


class Layers(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(6):
            x = nn.gelu(nn.Dense(64)(x))
        return nn.Dense(4, name="head")(x).std()


def test_it_takes_shapes_and_folds_layers():
    shapes = jax.eval_shape(Layers().init, jax.random.key(0), X), jax.ShapeDtypeStruct(X.shape, X.dtype)
    for fn in Layers().apply, jax.grad(Layers().apply, (0, 1)):
        report = explain(amp_jit(fn, level="O2"), *shapes)
        assert report.shares == pytest.approx({"bfloat16": 384 / 388, "float32": 4 / 388})
        before, after = report.saved_bytes
        assert after < 0.7 * before
        assert all(word in str(report) for word in ("Dense_*", "dot_general x6", "99.0% bfloat16"))
    head = next(record for record in report.records() if record["scope"] == "Layers/head")
    assert "under 16" in head["reason"]
    assert head["line"] == f"{__file__}:{Layers.__call__.__wrapped__.__code__.co_firstlineno + 4}"


def test_declined_patterns_and_opaque_ops_are_listed_and_nothing_runs():
    def fn(x, w, mode):
        weights = jax.nn.softmax(x @ x.T)
        return jax.pure_callback(pytest.fail, x, weights @ x) @ w, weights if mode == "weights" else None

    report = explain(amp_jit(fn, fuse=True, static_argnames="mode"), X, W, mode="weights")
    choices = {record["op"]: record["choice"] for record in report.records()}
    assert (choices["attention"], choices["pure_callback"]) == ("as written", "opaque")
    assert "1 declined" in str(report)


@pytest.mark.parametrize("flag", ["jax_custom_vjp3", "jax_custom_jvp3", "jax_remat3"])
def test_experimental_call_primitives_stay_right_and_are_listed(flag):
    if flag not in jax.config.values:
        pytest.skip("this JAX has no such flag")
    before = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        with_jvp, with_vjp = jax.custom_jvp(lambda x, w: x @ w), jax.custom_vjp(lambda x, w: x @ w)
        with_jvp.defjvp(lambda p, t: (p[0] @ p[1], t[0] @ p[1]))
        with_vjp.defvjp(lambda x, w: (x @ w, w), lambda w, g: (g @ w.T, None))

        def fn(x):
            return jax.checkpoint(lambda x: x @ W)(with_vjp(with_jvp(x @ W, W), W)).std()

        want = jax.grad(fn)(X)
        for grad in jax.grad(amp_jit(fn, level="O2")), amp_jit(jax.grad(fn), level="O2"):
            assert jnp.linalg.norm(grad(X) - want) < 3e-2 * jnp.linalg.norm(want)
        choices = [record["choice"] for record in explain(amp_jit(fn), X).records()]
        assert len(choices) == 4 and sum(choice.startswith("bfloat16") for choice in choices) >= 3
    finally:
        jax.config.update(flag, before)


def test_a_scope_stays_text():
    report = explain(amp(jax.named_scope("<script>[bold]")(lambda x, w: x @ w)), X, W)
    assert "&lt;script&gt;" in report._repr_html_() and "<script>" not in report._repr_html_()
    assert "<script>[bold]" in str(report)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: jax.jit(amp(f)), lambda f: functools.partial(amp(f))]
)
def test_it_needs_the_decorator_outermost(wrap):
    with pytest.raises(TypeError, match="outermost decorator is amp_jit or amp"):
        explain(wrap(lambda x: x), X)


def test_a_result_may_be_a_python_number():
    fn = amp_jit(lambda x: (x @ x, 0.0))
    assert "bfloat16" in str(explain(fn, jnp.ones((64, 64))))
