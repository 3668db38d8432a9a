import functools
import inspect
import linecache

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from ampjax import amp_jit, check, compare
from ampjax.core.tracing import trace
from ampjax.report.probes import weight_by_weight
from ampjax.report.remedy import smallest
from ampjax.transforms import pipeline
from tests.support import TRUE_ROUNDING, Draws, half_share, rel_error
from tests.transforms.precision.field_cases import CASES

X, W = Draws(0).normal(128, 64), Draws(1).weight(64, 64)


def code_at(finding):
    path, _, line = finding.line.rpartition(":")
    return linecache.getline(path, int(line))


@pytest.mark.parametrize(
    "name, kind, code",
    [
        ("box_area_overflow", "overflow", "overlap"),
        ("mask_fill_constant", "overflow", "-1e9"),
        ("square_overflow", "overflow", "h**2"),
        ("gradient_underflow", "underflow", "loss_weight *"),
        ("one_pass_variance", "drift", "variance ="),
        ("router_argmax", "drift", "jnp.argmax"),
        ("embedding_grad_scatter", "drift", "table[tokens]"),
    ],
)
def test_it_names_the_line_at_fault_and_its_fix_works(name, kind, code):
    fn, args, dtype, tolerance = CASES[name]()
    report = check(amp_jit(fn, level="O3", dtype=dtype), *args, tolerance=tolerance)
    assert report.findings[0].kind == kind and code in code_at(report.findings[0])
    pasted = amp_jit(fn, level="O3", dtype=dtype, compiler_options=TRUE_ROUNDING, **report.options)
    assert rel_error(pasted(*args), fn(*args)) < (10 if "grad" in name else 1) * tolerance


def test_the_fix_for_an_overflow_keeps_most_work_in_half():
    fn, args, dtype, tolerance = CASES["gated_ffn_overflow"]()
    report = check(amp_jit(fn, level="O2", dtype=dtype), *args)
    assert report.options == {"keep_f32": ["w_down"]}
    assert "6.55e+04" in report.findings[0].detail
    assert rel_error(report.fixed(*args), fn(*args)) < tolerance
    assert half_share(report.fixed, *args) > 0.6
    assert "keep_f32=['w_down']" in str(report) and "<svg" in report._repr_html_()


@pytest.mark.parametrize("loop", ["scan", "while"])
def test_it_sees_inside_loops(loop):
    def body(_, h):
        return 3 * jnp.abs(h @ W)

    def fn(x, steps):
        return jax.lax.fori_loop(0, 20 if loop == "scan" else steps, body, x)

    (finding, *_) = check(amp_jit(fn, dtype="float16"), X, 20).findings
    assert finding.kind == "overflow" and code_at(finding) in inspect.getsource(body)


def test_a_healthy_step_reports_nothing_and_changes_nothing():
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Linear(64, 64, rngs=rngs),
        nnx.BatchNorm(64, rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.1, rngs=rngs),
    )
    model = nnx.Sequential(*layers, nnx.Linear(64, 64, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    @amp_jit(level="O2", donate_argnums=(0, 1))
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda m: ((m(x) - x) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    before = jax.tree.leaves(nnx.state((model, optimizer)))
    report = check(step, model, optimizer, X)
    assert report.ok and not report.findings and not report.options
    assert report.errors["updated modules"] > 0
    timings = compare(step, model, optimizer, X)
    assert timings.speedups["jax.jit"] == 1 and "O3" in str(timings)
    after = jax.tree.leaves(nnx.state((model, optimizer)))
    assert all(a is b and not a.is_deleted() for a, b in zip(after, before, strict=True))


def test_a_nan_that_float32_has_too_is_not_blamed_on_half():
    report = check(amp_jit(lambda x: jnp.log(x[:, 0]) + (x @ W)[:, 0]), X)
    assert report.ok and "NaN in float32 too" in str(report)


def test_shapes_are_refused():
    with pytest.raises(TypeError, match="real arrays"):
        check(amp_jit(jnp.sin), jax.ShapeDtypeStruct((3,), "float32"))


@pytest.mark.parametrize("needed", ["a", "h", "bg", "abcdefgh"])
def test_the_search_finds_exactly_what_is_needed(needed):
    assert sorted(smallest("abcdefgh", lambda kept: set(needed) <= set(kept))) == list(needed)
    assert smallest("abcdefgh", lambda kept: "z" in kept) is None


def test_it_sees_inside_a_nested_decorator():
    inner = amp_jit(lambda x, w: (x @ w) ** 2 @ w, dtype="float16")
    report = check(amp_jit(lambda x, w: inner(300 * x, w) @ w), X, W)
    assert "float16 ends at" in report.findings[0].detail
    assert jnp.isfinite(report.fixed(X, W)).all()


def test_an_optimizer_holds_a_few_weights_at_a_time():
    weights, optimizer = [W] * 20, optax.adamw(1e-3)

    def step(ws, state):
        grads = jax.grad(lambda ws: functools.reduce(lambda x, w: jnp.tanh(x @ w), ws, X).sum())(ws)
        updates, state = optimizer.update(grads, state, ws)
        return optax.apply_updates(ws, updates), state

    graph, _ = trace(step, weights, optimizer.init(weights))

    def most_held(nodes):
        last = {v: node for node in nodes for v in (*node.outputs, *node.inputs)}
        held, most = set(), 0
        for node in nodes:
            assert all(v in held for v in node.inputs if v.node)
            held = {v for v in (*held, *node.outputs) if last[v] is not node}
            most = max(most, sum(v.shape == W.shape for v in held))
        return most

    assert most_held(weight_by_weight(graph)) <= 6 < 2 * len(weights) <= most_held(graph.nodes)


def test_errors_are_those_of_the_rewritten_norms(monkeypatch):
    def normalised(w, x):
        y = jax.lax.conv(x, w, (1, 1), "SAME")
        mean, variance = y.mean((0, 2, 3), keepdims=True), y.var((0, 2, 3), keepdims=True)
        return jax.lax.conv(jax.nn.relu((y - mean) * jax.lax.rsqrt(variance + 1e-5)), w, (1, 1), "SAME")

    draws, ran = Draws(), []
    monkeypatch.setattr(
        pipeline, "rearrange", lambda *args, real=pipeline.rearrange: ran.append(real(*args)) or ran[-1]
    )
    report = check(
        amp_jit(normalised, level="O2"), draws.normal(16, 16, 3, 3) / 12, draws.normal(4, 16, 16, 16)
    )
    assert ran == [True] and report.ok and 0 < max(report.errors.values()) < 0.2
