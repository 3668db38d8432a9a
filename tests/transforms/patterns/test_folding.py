"""Frozen batch norm is folded into convolutions wherever that is right and pays."""

import collections
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from ampjax import amp, amp_jit, amp_scope
from tests.support import TRUE_ROUNDING, Draws, decisions, equations, operand_dtypes, rel_error

C = 16
SIDE = 13  # No axis of a weight has this size.


def conv(x, w, groups=1, numbers=("NHWC", "HWIO", "NHWC")):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers, groups)


def norm(y, p):
    return (y - p["mean"]) * lax.rsqrt(p["var"] + 1e-5) * p["scale"] + p["bias"]


def layer(p, x):
    with jax.named_scope("first"):
        y = conv(x, p["kernel"])
    with jax.named_scope("second"):
        return norm(y, p)


def data(seed=0, batch=2, kernel=(3, 3, C, C)):
    draws = Draws(seed)
    p = {"kernel": draws.normal(*kernel) / 12, "mean": draws.normal(C) / 2, "bias": draws.normal(C)}
    p |= {"var": draws.uniform(0.3, 3, C), "scale": draws.uniform(0.5, 1.5, C) * np.sign(draws.normal(C))}
    return p, draws.normal(batch, SIDE, SIDE, C)


def multiplies(fn, *args):
    """How many multiplications and divisions are made on activations."""
    scalings = (e for e in equations(fn, *args) if e.primitive.name in ("mul", "div"))
    return sum(SIDE in e.outvars[0].aval.shape for e in scalings)


def reasons(fn, *args):
    return [d.reason for d in decisions(fn, *args) if d.op == "frozen_batch_norm"]


def assert_folds(fn, *args):
    folded = amp_jit(fn, level="O0", fuse=True)
    assert multiplies(fn, *args) and not multiplies(folded, *args)
    assert rel_error(folded(*args), jax.jit(fn)(*args)) < 2e-6


def assert_stays(fn, *args):
    same = amp_jit(fn, level="O0", fuse=True)
    assert multiplies(same, *args) == multiplies(fn, *args)
    assert rel_error(same(*args), jax.jit(fn)(*args)) < 2e-6


def shaken(tree):
    """Fresh statistics would make batch norm the identity."""
    draws = Draws(1)
    return jax.tree.map(lambda a: a + draws.uniform(0.1, 0.6, *a.shape) if a.ndim == 1 else a, tree)


SPELLINGS = {
    "by hand": norm,
    "haiku": lambda y, p: (y - p["mean"]) * (p["scale"] * lax.rsqrt(p["var"] + 1e-5)) + p["bias"],
    "divided": lambda y, p: p["scale"] * ((y + p["bias"] - p["mean"]) / jnp.sqrt(p["var"])) + p["bias"],
    "no shift": lambda y, p: y * p["scale"],
    "reversed": lambda y, p: 2 - (p["bias"] + -((p["mean"] - y) * p["scale"]) / 3),
    "broadcast": lambda y, p: y * jnp.broadcast_to(p["scale"], y.shape) + jnp.full_like(y, 0.5),
    "moved": lambda y, p: y.transpose(3, 2, 0, 1)[:, None] * p["scale"].reshape(C, 1, 1, 1, 1) + 1,
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name, batch):
    def fn(p, x):
        return SPELLINGS[name](conv(x, p["kernel"]), p)

    assert_folds(fn, *data(batch=batch))


@pytest.mark.parametrize("groups", [1, 4, C])
def test_channels_first_and_groups(groups):
    p, x = data(kernel=(C, C // groups, 3, 3))

    def fn(p, x):
        y = conv(x, p["kernel"], groups, ("NCHW", "OIHW", "NCHW"))
        return norm(y, {name: v[:, None, None] for name, v in p.items() if v.ndim == 1})

    assert_folds(fn, p, x.transpose(0, 3, 1, 2))


def test_flax():
    model = nn.Sequential(
        [
            *(nn.Conv(C, (3, 3)), nn.BatchNorm(True), nn.relu),
            *(nn.Conv(C, (3, 3), feature_group_count=C), nn.BatchNorm(True, use_bias=False), nn.relu),
            *(nn.ConvTranspose(C, (3, 3)), nn.BatchNorm(True, use_scale=False)),
        ]
    )
    _, x = data()
    draws = Draws()
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    assert_folds(model.apply, jax.tree.map(lambda s: draws.uniform(0.1, 1, *s.shape), shapes), x)


def test_equinox():
    eqx = pytest.importorskip("equinox")
    convolution = eqx.nn.Conv2d(C, C, 3, padding=1, key=jax.random.key(0))
    batch_norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(C, "batch", inference=True, mode="ema")
    state = shaken(state)
    assert_folds(jax.vmap(lambda x: batch_norm(convolution(x), state)[0]), data()[1].transpose(0, 3, 1, 2))


def test_keras():
    keras = pytest.importorskip("keras")
    _, x = data()
    layers = keras.Input(x.shape[1:]), keras.layers.Conv2D(C, 3, padding="same")
    model = keras.Sequential([*layers, keras.layers.BatchNormalization()])
    weights = shaken(
        [[v.value for v in vs] for vs in (model.trainable_variables, model.non_trainable_variables)]
    )
    assert_folds(lambda weights, x: model.stateless_call(*weights, x, training=False)[0], weights, x)


NOT_FOLDED = {
    "batch statistics": lambda y, p: (y - y.mean((0, 1, 2))) / y.std((0, 1, 2)),
    "result returned": lambda y, p: (y, norm(y, p)),
    "result used again": lambda y, p: norm(y, p) + y,
    "gate of itself": lambda y, p: y * y.mean((0, 1, 2)),
    "square": lambda y, p: y * y,
    "by position": lambda y, p: y * p["scale"][:SIDE, None] + 1,
    "by example": lambda y, p: y * jnp.stack([p["scale"], p["var"]])[:, None, None] + 1,
    "reciprocal": lambda y, p: p["scale"] / (y + 20),
    "after a relu": lambda y, p: norm(jax.nn.relu(y), p),
    "layer scale": lambda y, p: (y + p["bias"]) * p["scale"] + jnp.ones(y.shape).cumsum(1),
}


@pytest.mark.parametrize("name", NOT_FOLDED)
def test_what_is_not_an_affine_map_of_each_channel_stays(name):
    assert_stays(lambda p, x: NOT_FOLDED[name](conv(x, p["kernel"]), p), *data())


def test_a_chain_is_folded_up_to_a_value_that_is_used_twice():
    def fn(p, x):
        y = conv(x, p["kernel"]) * p["scale"]
        return y, y - p["bias"]

    assert_folds(fn, *data())


def test_weights_larger_than_the_activation_are_left_alone():
    p, x = data(batch=1)
    assert "folded" in reasons(amp_jit(layer), p, x)[0]
    assert "larger than the activation" in reasons(amp_jit(layer), p, x[:, :4])[0]
    assert "folded" in reasons(amp_jit(layer, fuse=True), p, x[:, :4])[0]
    assert not reasons(amp_jit(layer, fuse=False), p, x)


@pytest.mark.parametrize("size", [1e-7, 1e7])
def test_float16_keeps_the_range_of_the_scale(size):
    p, x = data()
    p |= {"scale": p["scale"] * np.float32(size), "bias": p["bias"] * np.float32(size)}
    for dtype, tolerance in ("float16", 1e-3), ("bfloat16", 1e-2):
        fn = amp(layer, level="O2", dtype=dtype, fuse=True)
        assert operand_dtypes(fn, p, x) == [dtype]
        assert rel_error(jax.jit(fn, compiler_options=TRUE_ROUNDING)(p, x), jax.jit(layer)(p, x)) < tolerance


@pytest.mark.parametrize(
    ("glob", "dtype"),
    [("kernel", "float32"), ("first", "float32"), ("var", "bfloat16"), ("second", "bfloat16")],
)
def test_keep_f32(glob, dtype):
    fn = amp_jit(layer, level="O2", keep_f32=glob)
    assert "keep_f32" in reasons(fn, *data())[0]
    assert operand_dtypes(fn, *data()) == [dtype]


def test_a_scope_round_the_norm_alone_is_honoured():
    fn = amp_jit(lambda p, x: amp_scope("O0")(norm)(conv(x, p["kernel"]), p), level="O2")
    assert "amp_scopes" in reasons(fn, *data())[0]


def test_the_convolution_keeps_its_scope():
    (made,) = (d for d in decisions(amp_jit(layer), *data()) if d.stage == "precision")
    assert "first" in made.origin.scopes and made.origin.source.endswith("(conv)")


def two_layers(p, x):
    return jnp.tanh(layer(p, jax.nn.relu(layer(p, x)))).mean()


def scanned(p, x):
    stacked = jax.tree.map(lambda a: jnp.stack([a, a / 2]), p)
    return lax.scan(lambda x, p: (jnp.tanh(layer(p, x)), None), x, stacked)[0].mean()


def looped(p, x):
    return lax.fori_loop(0, 2, lambda _, x: jnp.tanh(layer(p, x)), x).mean()


def rematted(p, x, policy=None):
    return jax.checkpoint(lambda p, x: jnp.tanh(layer(p, x)), policy=policy)(p, x).mean()


@pytest.mark.parametrize("loss", [two_layers, scanned, looped, rematted])
def test_gradients_with_frozen_statistics(loss):
    args, exact = data(), {"level": "O0", "fuse": True}
    assert all("folded" in reason for reason in reasons(amp_jit(loss, **exact), *args) or [""])
    want = jax.jit(jax.grad(loss, (0, 1)))(*args)
    assert rel_error(jax.jit(jax.grad(amp(loss, **exact), (0, 1)))(*args), want) < 1e-5
    assert rel_error(amp_jit(jax.grad(loss, (0, 1)), **exact)(*args), want) < 1e-5
    of_image = amp_jit(jax.grad(loss, 1), **exact)
    assert any("folded" in reason for reason in reasons(of_image, *args))
    assert rel_error(of_image(*args), want[1]) < 1e-5


def test_gradients_in_half_are_as_close_as_without_folding():
    args = data()
    want = jax.jit(jax.grad(scanned))(*args)
    folded, plain = (
        rel_error(
            jax.jit(jax.grad(amp(scanned, level="O2", fuse=fuse)), compiler_options=TRUE_ROUNDING)(*args),
            want,
        )
        for fuse in ("auto", False)
    )
    assert folded < min(2 * plain, 2e-2)


def test_a_convolution_that_remat_saves_is_not_run_again():
    step = jax.value_and_grad(lambda p, x: rematted(p, x, jax.checkpoint_policies.dots_saveable), 1)
    assert len(operand_dtypes(amp_jit(step), *data())) == len(operand_dtypes(step, *data()))


def test_shard_map():
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    assert_folds(jax.shard_map(layer, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P("batch")), *data())


def residual_network(layers, x):
    x = jax.nn.relu(layer(layers[0], x))
    for first, second in zip(layers[1:-1:2], layers[2:-1:2], strict=True):
        x = jax.nn.relu(x + layer(second, jax.nn.relu(layer(first, x))))
    return layer(layers[-1], x).mean((1, 2))


def epilogues(text):
    """The operations after each convolution of a lowered program, each the only use of the one before."""
    operations = re.findall(r"(%\w+) = stablehlo\.(\w+)(.*)", text.split("func.func")[1])
    users = collections.defaultdict(list)
    for result, name, rest in operations:
        for operand in re.findall(r"%\w+", rest):
            users[operand].append((result, name))
    for value in (result for result, name, _ in operations if name == "convolution"):
        chain = []
        while len(users[value]) == 1 and users[value][0][1] != "convolution":
            value, name = users[value][0]
            chain.append(name)
        yield chain


def test_o2_lowers_to_what_xla_makes_one_cudnn_call():
    """XLA's rewriter takes conv, add, add and maximum only if no cast comes between them."""
    layers, x = [data(seed)[0] for seed in range(6)], data()[1]
    network = amp_jit(residual_network, level="O2", compiler_options=TRUE_ROUNDING)
    text = (
        amp_jit(residual_network, level="O2").trace(layers, x).lower(lowering_platforms=("cuda",)).as_text()
    )
    plain, residual = ["add", "maximum"], ["add", "add", "maximum"]
    assert list(epilogues(text))[:-1] == [plain, plain, residual, plain, residual]
    assert rel_error(network(layers, x), jax.jit(residual_network)(layers, x)) < 1e-2
