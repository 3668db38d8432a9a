import types

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from ampjax import amp, amp_jit, amp_scope
from ampjax.core.tracing import trace
from ampjax.layout import autotune, choice, measure
from ampjax.policy import Policy
from ampjax.tuning import cache, search
from tests.layout.helpers import SHAPE, assert_close, channel_axes, conv, nodes, normal

X = normal(*SHAPE)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AMPJAX_CACHE_DIR", str(tmp_path))
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def races(monkeypatch):
    """Runs each candidate once, and gives it the time in `races.seconds`, or else one second."""
    races = types.SimpleNamespace(seconds={}, run=[])

    def time_runs(runs):
        races.run.append(list(runs))
        jax.block_until_ready([run() for run in runs.values()])
        return {name: [races.seconds.get(name, 1.0)] * 5 for name in runs}

    monkeypatch.setattr(search, "time_runs", time_runs)
    return races


def net(x):
    return conv(jax.nn.relu(conv(x)))


def mixed(x):
    return conv(conv(conv(x), groups=2), groups=4)


def each_channel_axis(fn, x):
    return [n.params["dimension_numbers"].lhs_spec[1] for n in nodes(fn, x) if n.name.startswith("conv_g")]


def decide(fn, **policy):
    decisions = []
    changed = choice.apply(trace(fn, X)[0], Policy(**policy), decisions, lambda n: True, lambda g: None)
    return changed, [(d.op, d.choice, d.reason) for d in decisions]


def test_auto_acts_alone_but_not_at_o0_and_times_nothing(races):
    assert channel_axes(autotune(net), X) == {3}
    assert channel_axes(amp(net, level="O0"), X) == {1}
    assert channel_axes(amp(net, level="O0", layout="NHWC"), X) == {3}
    assert channel_axes(autotune(net, None), X) == {1}
    assert not races.run


def test_an_o0_scope_turns_off_auto_only():
    def fn(x):
        with amp_scope("O0"):
            x = conv(x)
        return conv(x)

    assert each_channel_axis(autotune(fn), X) == [1, 3]
    assert each_channel_axis(autotune(fn, "NHWC"), X) == [3, 3]
    assert each_channel_axis(amp_scope("O0")(autotune(net)), X) == [1, 1]
    assert_close(autotune(fn)(X), fn(X))


def test_an_inner_decorator_keeps_its_choice():
    assert each_channel_axis(autotune(lambda x: conv(autotune(net, None)(x))), X) == [1, 1, 3]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_layout_and_precision_together(level):
    step = jax.value_and_grad(lambda x: (net(x) ** 2).mean())
    tuned = amp_jit(step, level=level)
    assert "[b, 0, 1, f]x" in tuned.lower(X).as_text() and "[b, f, 0, 1]x" not in tuned.lower(X).as_text()
    assert_close(tuned(X), amp_jit(step, level=level, layout=None)(X), 0.05)


def test_a_bad_layout_is_named():
    with pytest.raises(ValueError, match=r"layout= must be one of .*'NHWC'.* but got 'nhwc'"):
        autotune(net, "nhwc")


def test_decisions():
    assert decide(jnp.sin) == (False, [])
    changed, decisions = decide(net, layout="NHWC")
    assert changed and decisions[0] == ("conv_general_dilated", "NHWC", "layout='NHWC'")
    assert [d[1] for d in decisions[2:]] == [
        "(2, 4, 6, 10) to (2, 6, 10, 4)",
        "(2, 6, 10, 4) to (2, 4, 6, 10)",
    ]
    changed, decisions = decide(net, layout="NCHW")
    assert not changed and [d[1] for d in decisions] == ["NCHW, as written"] * 2


@pytest.mark.parametrize(
    ("platform", "capability", "half", "layout"),
    [
        ("cpu", None, False, "NHWC"),
        ("gpu", "8.0", True, "NHWC"),
        ("gpu", "8.0", False, None),
        ("gpu", "9.0", False, "NHWC"),
        ("gpu", "10.0", False, "NHWC"),
        ("gpu", "gfx942", False, None),
        ("tpu", None, True, None),
    ],
)
def test_the_rule_for_each_device(monkeypatch, platform, capability, half, layout):
    device = types.SimpleNamespace(platform=platform, compute_capability=capability)
    monkeypatch.setattr(choice.devices, "target", lambda: device)
    assert choice.device_rule(half)[0] == layout


@pytest.mark.parametrize(("winner", "axis"), [("NHWC", 3), ("NCHW", 1)])
def test_measure_keeps_the_winner(races, winner, axis):
    races.seconds[winner] = 0.5
    assert channel_axes(autotune(net, "measure"), X) == {axis}
    cache._remembered.clear()
    assert_close(jax.jit(autotune(net, "measure"))(X), net(X))
    assert races.run == [["NHWC", "NCHW"]]
    nodes(autotune(net, "measure"), X[:1])
    assert len(races.run) == 2


@pytest.mark.parametrize(("seconds", "axes"), [(0.1, [3, 1, 3]), (0.499, [3, 3, 3])])
def test_one_kind_of_convolution_takes_the_other_layout_if_it_clearly_wins(races, seconds, axes):
    races.seconds.update({"NHWC": 0.5, "NHWC dense + NHWC depthwise + NCHW grouped": seconds})
    assert each_channel_axis(autotune(mixed, "measure"), X) == axes
    assert_close(autotune(mixed, "measure")(X), mixed(X))


def test_a_mix_of_layouts_must_win_twice(monkeypatch):
    luck = iter([0.1])

    def time_runs(runs):
        return {name: [next(luck, 1.0) if "+" in name else 0.5] * 5 for name in runs}

    monkeypatch.setattr(search, "time_runs", time_runs)
    assert each_channel_axis(autotune(mixed, "measure"), X) == [3, 3, 3]


def test_explaining_reads_the_cache_and_runs_nothing(races):
    assert decide(net, layout="measure", may_measure=False)[1][0][2].startswith("not measured yet")
    assert not races.run
    races.seconds["NCHW"] = 0.5
    decide(net, layout="measure")
    (_, layout, reason), _ = decide(net, layout="measure", may_measure=False)[1]
    assert (layout, reason) == ("NCHW, as written", "measured NHWC 1e+03 ms, NCHW 500 ms")


def test_measuring_has_no_effects_and_ends(races):
    calls = []

    def fn(x, stop):
        ref = jax.new_ref(x)

        def body(state):
            jax.debug.callback(lambda: calls.append(1))
            ref[...] += net(state[0])
            return net(state[0]), state[1] + 1

        # On made-up data, where `stop` is 0, this would go round four billion times.
        y, _ = lax.while_loop(lambda state: state[1] != stop, body, (x, 1))
        return lax.cond(stop > 0, net, jnp.sin, y) + ref[...]

    tuned = jax.jit(autotune(fn, "measure"))(X, jnp.array(2))
    jax.effects_barrier()
    assert len(calls) == 1 and races.run
    assert_close(tuned, fn(X, 2))


def test_measuring_under_other_transformations(races):
    def loss(w, x):
        scanned = lambda x: lax.scan(lambda h, _: (jax.nn.relu(conv(h, w=w)), None), x, length=2)[0]  # noqa: E731
        return lax.psum(tune(lambda x: lax.pmean(scanned(x), "i"))(x).sum(), "i")

    def run():
        return jax.jit(jax.vmap(jax.grad(loss), (None, 0), axis_name="i"))(normal(4, 4, 3, 3), X[:, None])

    tune = lambda fn: fn  # noqa: E731
    expected = run()
    tune = autotune(layout="measure")
    assert_close(run(), expected)
    assert races.run


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("where", ["no shard_map", "outside", "inside"])
def test_measuring_on_a_mesh(races, kind, where):
    def sharded(fn):
        return fn if where == "no shard_map" else jax.shard_map(fn, in_specs=P("x"), out_specs=P("x"))

    def fn(x):
        y = net(x)
        return y if where == "no shard_map" else y - lax.pmean(y, "x") + lax.axis_index("x")

    tuned = sharded(autotune(fn, "measure")) if where == "inside" else autotune(sharded(fn), "measure")
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])):
        x = jax.device_put(X, P("x"))
        assert_close(jax.jit(tuned)(x), jax.jit(sharded(fn))(x))
    assert races.run == [["NHWC", "NCHW"]]


def test_what_cannot_be_measured_warns_and_follows_the_rule(monkeypatch):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 6, 10"), jnp.float32)
    with pytest.warns(UserWarning, match="falls back to .auto., as its shapes are symbolic"):
        assert channel_axes(autotune(net, "measure"), spec) == {3}

    def out_of_memory(*args):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(measure, "compile_run", out_of_memory)
    with pytest.warns(UserWarning, match="does not fit"):
        assert channel_axes(autotune(net, "measure"), X) == {3}
