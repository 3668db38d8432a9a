import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from ampjax import amp, amp_jit, amp_scope
from tests.support import Draws, equations, rel_error
from tests.transforms.convnets.blocks import (
    NARROW,
    PIXELS,
    QUICKLY,
    WIDE,
    H,
    N,
    arguments,
    check,
    conv,
    errors,
    flat,
    in_groups,
    loss_of,
    one_pass,
    planned_for_a_gpu,
    rewrites,
    two_passes,
    with_gradients,
)

jit = functools.partial(jax.jit, compiler_options=QUICKLY)
both_positions = pytest.mark.parametrize("outside", [False, True], ids=["inside", "outside"])


def layer(norm, activation=jax.nn.silu, **options):
    return loss_of(lambda p, x: activation(norm(conv(x, p["first"], **options), p)))


def biased(y, p):
    return one_pass(y + p["bias"], p)


def channels_first(p, x):
    y = conv(x.transpose(0, 3, 1, 2), p["first"], numbers="NCHW")
    vectors = {name: p[name][:, None, None] for name in ("scale", "shift")}
    return jax.nn.silu(two_passes(y, vectors, (0, 2, 3))).transpose(0, 2, 3, 1)


def residual(p, x):
    stream = conv(x, p["first"]) + p["bias"]
    for _ in range(2):
        stream += conv(jax.nn.silu(in_groups(stream, p)), p["last"])
    return stream


CASES = {
    "two passes": (layer(two_passes), 3, ["norm"]),
    "groups": (layer(in_groups), 3, ["norm"]),
    "residual": (loss_of(residual), 3, ["norm"] * 2),
    "1 x 1": (layer(two_passes), 1, ["folded"]),
    "1 x 1 with a bias": (layer(biased, lambda x: x), 1, ["folded"]),
    "1 x 1 with a stride": (layer(one_pass, stride=2), 1, ["folded"]),
    "1 x 1, channels first": (loss_of(channels_first), 1, ["folded"]),
}


@both_positions
@pytest.mark.parametrize("case", CASES)
def test_every_spelling_keeps_its_gradients(case, outside):
    loss, window, expected = CASES[case]
    with planned_for_a_gpu():
        check(loss, arguments(window), expected, outside)


@pytest.mark.parametrize("options", [{"level": "O1", "layout": None}, {"dtype": "float16"}], ids=str)
def test_other_options(options):
    expected = ["norm" if "dtype" in options else "folded"]
    check(loss_of(channels_first), arguments(), expected, **options)


def _sums_of_activations(fn, *args):
    sums = [e for e in equations(fn, *args) if e.primitive.name == "reduce_sum"]
    return sum(e.invars[0].aval.size == N * H * H * WIDE for e in sums)


def test_two_sums_serve_each_direction():
    step, args = with_gradients(layer(lambda y, p: two_passes(y + p["bias"], p))), arguments(3)
    assert _sums_of_activations(step, *args) > 7
    assert _sums_of_activations(amp(step, level="O2"), *args) == 2 + 2 + 1  # The last is the loss.


def used_twice(y, p):
    return one_pass(y, p) + jnp.tanh(y)


def stopped(y, p):
    return (y - lax.stop_gradient(y).mean(PIXELS)) * lax.rsqrt(lax.stop_gradient(y.var(PIXELS)) + 1)


NEAR_MISSES = {
    "the convolution has another use": (layer(used_twice), ["norm"]),
    "two results": (
        layer(lambda y, p: jax.nn.silu(one_pass(y, p)) + jnp.tanh(two_passes(y, p))),
        ["norm"],
    ),
    "padded": (layer(one_pass, padding=[(1, 1), (0, 0)]), ["norm"]),
    "transposed": (layer(one_pass, lhs_dilation=(2, 1), padding=[(0, 0)] * 2), ["norm"]),
    "a scale for each pixel": (
        layer(lambda y, p: one_pass(y, p) * jnp.linspace(0, 1, H)[:, None]),
        ["norm"],
    ),
    "statistics without a gradient": (layer(stopped), ["norm"]),
    "layer norm": (layer(lambda y, p: one_pass(y, p, -1)), []),
    "no mean": (layer(lambda y, p: y * lax.rsqrt((y * y).mean(PIXELS))), []),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_misses(case):
    loss, expected = NEAR_MISSES[case]
    check(loss, arguments(), expected)


def test_an_exact_variance_of_float32_data_stays_exact():
    def loss(p, x):
        return loss_of(lambda p, x: conv(two_passes(x, {"scale": 1, "shift": 0}), p["first"]))(p, x)

    p, x = arguments()
    check(loss, (p, x + 1000), [])


@pytest.mark.parametrize("window", [1, 3])
def test_a_constant_channel_has_no_negative_variance(window):
    p, x = arguments(window)
    loss = layer(lambda y, p: two_passes(y, p), padding="VALID")
    results = amp_jit(with_gradients(loss), level="O2")(p, np.full_like(x, 300.7))
    assert np.isfinite(flat(results)).all()


@pytest.mark.parametrize("spread", [1, 0])
def test_a_folded_norm_centres_an_input_with_a_large_mean(spread):
    def block(p, x):
        return conv(two_passes(conv(x, p["first"]), {"scale": 1, "shift": 0}), jnp.eye(WIDE)[None, None])

    p, x = arguments()
    assert rewrites(block, p, x) == ["folded"]
    assert abs(jit(amp(block, level="O2"))(p, x * spread + 30.3).mean(PIXELS)).max() < 5e-3


@both_positions
def test_a_folded_norm_passes_back_a_centred_cotangent(outside):
    def loss(offset, p, x):
        pooled = jax.nn.silu(one_pass(conv(x + offset, p["first"]), p)).mean((1, 2))
        return (pooled @ p["last"][0, 0]).sum()

    p, x = arguments()[0], Draws().normal(16, 48, 48, NARROW) + 1
    grad = jax.grad(amp(loss, level="O2")) if outside else amp(jax.grad(loss), level="O2")
    cotangent = jit(grad)(np.zeros_like(x), p, x)
    assert abs(cotangent.mean(PIXELS)).max() < 0.01 * cotangent.std()


def test_the_user_can_keep_a_norm_as_written():
    def scoped(y, p):
        with jax.named_scope("norm"):
            return one_pass(y, p)

    step, args = with_gradients(layer(scoped)), arguments()
    assert rewrites(step, *args) == ["folded"]
    for options in ({"keep_f32": ["*norm*"]}, {"fuse": False}, {"level": "O0"}):
        assert rewrites(step, *args, **options) == []
    assert rewrites(with_gradients(layer(amp_scope("O0")(one_pass))), *args) == []


WRAPPERS = {
    "remat": jax.checkpoint,
    "scan": lambda f: lambda p, x: lax.map(lambda x: f(p, x), jnp.stack([x, -x])).mean(),
    "vmap": lambda f: lambda p, x: jax.vmap(f, (None, 0))(p, jnp.stack([x, -x])).mean(),
}


@pytest.mark.parametrize(
    ("wrapper", "outside"), [("remat", False), ("scan", False), ("scan", True), ("vmap", True)]
)
def test_inside_a_transformation(wrapper, outside):
    loss, args = WRAPPERS[wrapper](layer(one_pass)), arguments()
    expected = rewrites(loss if outside else with_gradients(loss), *args)
    assert len(expected) == 1
    with planned_for_a_gpu():
        check(loss, args, expected, outside)


@pytest.mark.parametrize("window", [1, 3])
def test_under_vmap_and_a_second_derivative(window):
    loss, (p, x) = layer(one_pass), arguments(window)

    def curvature(loss):
        return jax.vmap(lambda x: jax.jvp(lambda p: jax.grad(loss)(p, x), [p], [p])[1])

    xs = jnp.stack([x, x**2])
    with planned_for_a_gpu():
        got = jit(curvature(amp(loss, level="O2")))(xs)
    assert rel_error(*(flat(r) for r in (got, jit(curvature(loss))(xs)))) < 0.02


@pytest.mark.parametrize(
    ("window", "expected", "outside"), [(1, "folded", False), (1, "folded", True), (3, "norm", True)]
)
def test_statistics_across_devices(window, expected, outside):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))

    def norm(y, p):
        variables = {
            "params": {"scale": p["scale"], "bias": p["shift"]},
            "batch_stats": {"mean": 0 * p["bias"], "var": p["bias"]},
        }
        return nn.BatchNorm(False, axis_name="data").apply(variables, y, mutable="batch_stats")[0]

    def loss(p, x):
        return lax.pmean(layer(norm)(p, x), "data")

    def sharded(step):
        return jax.shard_map(step, mesh=mesh, in_specs=(P(), P("data")), out_specs=(P(), (P(), P("data"))))

    (p, x), plain = arguments(window), sharded(with_gradients(loss))
    x[: N // 2] += 2
    with planned_for_a_gpu():
        assert rewrites(plain, p, x) == [expected]
        step = sharded(with_gradients(amp(loss, level="O2"))) if outside else amp(plain, level="O2")
        assert errors(step, jit(plain)(p, x), p, x).max() < 0.02


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_is_not_gathered(kind):
    wanted = (0, 1) if kind == AxisType.Auto else 1  # JAX has no filter gradient over an explicit axis.

    def block(p, x):
        y = jax.nn.relu(one_pass(conv(x, p["first"]), p))
        y = nn.max_pool(y, (3, 3), (2, 2), "SAME")
        return (conv(jax.nn.silu(one_pass(conv(y, p["last"]), p, (1, 2))), p["last"]) ** 2).mean()

    (p, x), mesh = arguments(), jax.make_mesh((2,), ("data",), (kind,))
    want = jit(jax.grad(block, wanted))(p, x)
    with jax.set_mesh(mesh), planned_for_a_gpu():
        x = jax.device_put(x, NamedSharding(mesh, P("data")))
        for step in (
            amp_jit(jax.grad(block, wanted), level="O2"),
            jit(jax.grad(amp(block, level="O2"), wanted)),
        ):
            compiled = step.lower(p, x).compile()
            assert "all-gather" not in compiled.as_text()
            assert rel_error(*(flat(g) for g in jax.device_get((compiled(p, x), want)))) < 0.15


def linen():
    model = nn.Sequential(
        [
            nn.Conv(WIDE, (1, 1)),
            nn.BatchNorm(False),
            nn.silu,
            nn.Conv(WIDE, (3, 3)),
            nn.GroupNorm(4),
            nn.silu,
            nn.Conv(WIDE, (1, 1)),
        ]
    )
    variables = jit(model.init)(jax.random.key(0), arguments()[1])
    return variables["params"], lambda p, x: model.apply({**variables, "params": p}, x, mutable="batch_stats")


def nnx():
    nnx = pytest.importorskip("flax.nnx")
    r = {"rngs": nnx.Rngs(0)}
    model = nnx.Sequential(
        nnx.Conv(8, WIDE, (1, 1), **r),
        nnx.BatchNorm(WIDE, **r),
        nnx.silu,
        nnx.Conv(WIDE, WIDE, (3, 3), **r),
        nnx.GroupNorm(WIDE, 4, **r),
        nnx.silu,
        nnx.Conv(WIDE, WIDE, (1, 1), **r),
    )
    graph, params, stats = nnx.split(model, nnx.Param, ...)

    def apply(p, x):
        model = nnx.merge(graph, p, stats, copy=True)
        return model(x), nnx.state(model, nnx.BatchStat)

    return params, apply


def haiku():
    hk = pytest.importorskip("haiku")

    @hk.transform_with_state
    def model(x):
        x = jax.nn.silu(hk.BatchNorm(True, True, 0.9)(hk.Conv2D(WIDE, 1)(x), is_training=True))
        return hk.Conv2D(WIDE, 1)(jax.nn.silu(hk.GroupNorm(4)(hk.Conv2D(WIDE, 3)(x))))

    params, state = jit(model.init)(jax.random.key(0), arguments()[1])
    return params, lambda p, x: model.apply(p, state, None, x)


def keras():
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    k = keras.layers
    model = keras.Sequential(
        [
            k.Input((H, H, 8)),
            k.Conv2D(WIDE, 1),
            k.BatchNormalization(),
            k.Activation("silu"),
            k.Conv2D(WIDE, 3),
            k.GroupNormalization(4),
            k.Activation("silu"),
            k.Conv2D(WIDE, 1),
        ]
    )
    params, state = (
        [v.value for v in vs] for vs in (model.trainable_variables, model.non_trainable_variables)
    )
    return params, lambda p, x: model.stateless_call(p, state, x, training=True)


def equinox():
    eqx = pytest.importorskip("equinox")
    key = jax.random.key(0)
    layers = [
        eqx.nn.Conv2d(8, WIDE, 1, key=key),
        eqx.nn.BatchNorm(WIDE, "batch", mode="batch"),
        eqx.nn.Lambda(jax.nn.silu),
        eqx.nn.Conv2d(WIDE, WIDE, 3, key=key),
        eqx.nn.GroupNorm(4, WIDE),
        eqx.nn.Lambda(jax.nn.silu),
        eqx.nn.Conv2d(WIDE, WIDE, 1, key=key),
    ]
    model, state = eqx.nn.make_with_state(eqx.nn.Sequential)(layers)
    params, rest = eqx.partition(model, eqx.is_inexact_array)
    return params, lambda p, x: jax.vmap(eqx.combine(p, rest), (0, None), (0, None), "batch")(
        x.transpose(0, 3, 1, 2), state
    )


@pytest.mark.parametrize("framework", [linen, nnx, haiku, keras, equinox])
def test_frameworks_and_their_running_statistics(framework):
    params, apply = framework()

    def loss(p, x):
        out, state = apply(p, x)
        return ((out - 1) ** 2).mean(), state

    step, x = jax.grad(loss, has_aux=True), arguments()[1]
    with planned_for_a_gpu():
        assert rewrites(step, params, x) == ["norm" if framework is equinox else "folded", "norm"]
        got = amp_jit(step, level="O2", compiler_options=QUICKLY)(params, x)
    (grads, state), want = got, jit(step)(params, x)
    assert rel_error(flat(grads), flat(want[0])) < 0.02
    assert rel_error(state, want[1]) < 0.003
