"""The ops under JAX's transformations and under amp."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from ampjax import amp, amp_jit, ops
from tests.support import TRUE_ROUNDING, Draws, equations, operand_dtypes, rel_error

draw = Draws()
ARGS = draw.normal(2, 16, 6, 6), draw.normal(16, 16, 3, 3) / 12, draw.normal(16)


def fused(x, w, bias, **attributes):
    return ops.conv2d(x, w, bias=bias, residual=x, padding=1, fuse_activation="swish", **attributes)


def plain(x, w, bias):
    return jax.nn.swish(lax.conv(x, w, (1, 1), "SAME") + bias[:, None, None] + x)


def gradient(fn):
    return jax.grad(lambda *args: jnp.square(fn(*args)).sum(), (0, 1, 2))


def stacked(fn):
    return lambda x, *rest: lax.scan(lambda x, _: (fn(x, *rest), None), x, length=3)[0]


TRANSFORMS = {
    "grad": gradient,
    "jvp": lambda fn: lambda *args: jax.jvp(fn, args, args),
    "second order": lambda fn: gradient(lambda *args: gradient(fn)(*args)[1]),
    "vmap of filters": lambda fn: lambda x, w, b: jax.vmap(fn, (None, 2, None))(x, jnp.stack([w, -w], 2), b),
    "per-example grad": lambda fn: (
        lambda x, *rest: jax.vmap(gradient(fn), (0, None, None))(x[:, None], *rest)
    ),
    "grad of remat": lambda fn: gradient(jax.checkpoint(fn)),
    "grad of scan": lambda fn: gradient(stacked(fn)),
}


def assert_convolutions_are_in_ops(fn):
    found = equations(fn, *ARGS)
    calls = [eqn for eqn in found if eqn.primitive.name == "ampjax_op"]
    assert {eqn.params["attributes"]["fuse_activation"] for eqn in calls} == {"swish"}
    inside = sum(str(eqn.params["jaxpr"]).count("conv_general_dilated[") for eqn in calls)
    assert 0 < sum(eqn.primitive.name == "conv_general_dilated" for eqn in found) == inside


def test_attributes_show_in_the_jaxpr():
    (eqn,) = jax.make_jaxpr(fused)(*ARGS).eqns
    assert eqn.params["attributes"] == ops.Attributes("conv2d", fuse_activation="swish")
    assert "attributes=conv2d(fuse_activation='swish')" in str(jax.make_jaxpr(fused)(*ARGS))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_keep_the_values_and_the_attributes(name):
    ours, theirs = TRANSFORMS[name](fused), TRANSFORMS[name](plain)
    assert rel_error(jax.jit(ours)(*ARGS), jax.jit(theirs)(*ARGS)) < 2e-5
    assert_convolutions_are_in_ops(ours)


def test_gradients_work_eagerly_and_with_jit_disabled():
    want = jax.jit(gradient(plain))(*ARGS)
    assert rel_error(gradient(fused)(*ARGS), want) < 1e-5
    with jax.disable_jit():
        assert rel_error(gradient(fused)(*ARGS), want) < 1e-5


def test_gradients_of_the_other_ops():
    def ours(x, w, bias):
        y, mean, _ = ops.batch_norm(ops.conv2d_transpose(x, w), bias, bias, bias, bias, fuse_with_relu=True)
        return ops.matmul(
            ops.softplus(y), ops.mul(y, ops.add(y, 1)) / 64, bias=mean[:8], fuse_activation="tanh"
        )

    def theirs(x, w, bias):
        y = lax.conv(x, jnp.flip(w.swapaxes(0, 1), (2, 3)), (1, 1), [(2, 2)] * 2)
        mean = 0.9 * bias + 0.1 * y.mean((0, 2, 3))
        y = jax.nn.relu((jax.nn.standardize(y, (0, 2, 3)) + 1) * bias[:, None, None])
        return jnp.tanh(jax.nn.softplus(y) @ (y * (y + 1) / 64) + mean[:8])

    assert rel_error(jax.jit(gradient(ours))(*ARGS), jax.jit(gradient(theirs))(*ARGS)) < 1e-4


@pytest.mark.parametrize(
    "given", [{"is_test": True}, {"mkldnn_data_type": "int8", "force_fp32_output": True}]
)
def test_inference_has_no_gradient(given):
    fn = functools.partial(fused, **given)
    with pytest.raises(ValueError, match=f"conv2d with {next(iter(given))}=.* has no gradient"):
        jax.eval_shape(gradient(fn), *ARGS)
    jax.eval_shape(gradient(lambda x, *rest: x * fn(*lax.stop_gradient((x, *rest)))), *ARGS)


@pytest.mark.parametrize("wrap", [lambda fn: fn, amp], ids=["plain", "amp"])
def test_a_scan_saves_no_more_than_for_the_primitives(wrap):
    def saved(fn):
        pull = jax.eval_shape(lambda *args: jax.vjp(wrap(stacked(fn)), *args)[1], *ARGS)
        return [leaf.shape for leaf in jax.tree.leaves(pull)]

    filter_per_step = (3, *ARGS[1].shape)
    assert saved(fused).count(filter_per_step) <= saved(plain).count(filter_per_step)
    assert len(saved(fused)) <= len(saved(plain))


@pytest.mark.parametrize(("level", "dtype"), [("O1", "float16"), ("O2", "bfloat16"), ("O3", "bfloat16")])
@pytest.mark.parametrize("inside", [True, False], ids=["grad inside", "grad outside"])
def test_the_level_decides_as_for_the_primitives(level, dtype, inside):
    def mixed(fn):
        transform = amp(level=level, dtype=dtype)
        return transform(gradient(fn)) if inside else gradient(transform(fn))

    assert set(operand_dtypes(mixed(fused), *ARGS)) == set(operand_dtypes(mixed(plain), *ARGS)) == {dtype}
    assert_convolutions_are_in_ops(mixed(fused))
    got = jax.jit(mixed(fused), compiler_options=TRUE_ROUNDING)(*ARGS)
    assert 1e-5 < rel_error(got, jax.jit(gradient(plain))(*ARGS)) < 3e-2


@pytest.mark.parametrize("level", ["O1", "O3"])
def test_float32_beats_the_level_in_both_passes(level):
    def pulled(fn):
        return lambda *args: jax.vjp(fn, *args)[1](args[0])[1:]  # The two gradients of x meet outside.

    fn = pulled(functools.partial(fused, mkldnn_data_type="float32"))
    got = amp_jit(fn, level=level, allow=["conv"], compiler_options=TRUE_ROUNDING)(*ARGS)
    assert rel_error(got, jax.jit(pulled(plain))(*ARGS)) < 1e-5


def test_bfloat16_beats_the_level_and_its_dtype():
    fn = functools.partial(fused, mkldnn_data_type="bfloat16", force_fp32_output=True)
    assert rel_error(amp_jit(fn, level="O3", dtype="float16")(*ARGS), fn(*ARGS)) < 1e-6
    fn = functools.partial(fused, mkldnn_data_type="bfloat16")
    assert set(operand_dtypes(amp(gradient(fn), level="O0"), *ARGS)) == {"bfloat16"}


@pytest.mark.parametrize("given", [{}, {"mkldnn_data_type": "float32"}])
def test_layout_reaches_the_convolution(given):
    fn = amp_jit(functools.partial(fused, **given), level="O0", layout="NHWC")
    (conv,) = (eqn for eqn in equations(fn, *ARGS) if eqn.primitive.name == "conv_general_dilated")
    assert conv.params["dimension_numbers"].lhs_spec == (0, 3, 1, 2)
    assert_convolutions_are_in_ops(fn)
    assert rel_error(fn(*ARGS), plain(*ARGS)) < 1e-5


@pytest.mark.parametrize("use_mkldnn", [True, False])
@pytest.mark.parametrize("manual", [True, False], ids=["shard_map", "explicit"])
def test_a_sharded_batch(manual, use_mkldnn):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    fn, specs = functools.partial(fused, use_mkldnn=use_mkldnn), (P("data"), P(), P())
    want = jax.jit(gradient(plain))(*ARGS)
    with jax.set_mesh(mesh):
        fn = gradient(jax.shard_map(fn, in_specs=specs, out_specs=P("data")) if manual else fn)
        assert rel_error(jax.jit(fn)(*jax.device_put(ARGS, specs)), want) < 1e-5


@pytest.mark.parametrize("axes", ["Auto", "Explicit"])
@pytest.mark.parametrize("groups, pixels, taps", [(1, 4, 3), (1, 8, 3), (2, 8, 3), (4, 8, 3), (1, 4, 1)])
def test_no_schedule_gathers_a_sharded_batch(groups, pixels, taps, axes):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType[axes],), devices=jax.devices("cpu")[:2])
    args = draw.normal(6, 4, pixels, pixels), draw.normal(8, 4 // groups, taps, taps)

    def step(**attributes):
        conv = functools.partial(ops.conv2d, padding=1, groups=groups, **attributes)
        return jax.jit(jax.grad(lambda x, w: jnp.square(conv(x, w)).sum(), (0, 1)))

    want = step()(*args)
    with jax.set_mesh(mesh):
        args = jax.device_put(args, (P("data"), P()))
        compiled = step(use_mkldnn=False).lower(*args).compile()
        assert rel_error(compiled(*args), want) < 1e-5
    assert "all-gather" not in compiled.as_text() and "convolution(" not in compiled.as_text()


def test_results_that_ignore_the_mapped_operand_are_not_mapped():
    x, ones = draw.normal(3, 2, 4), jnp.ones(4)
    norm = jax.vmap(lambda x: tuple(ops.batch_norm(x, *[ones] * 4, is_test=True)), out_axes=(0, None, None))
    assert [result.shape for result in norm(x)] == [(3, 2, 4), (4,), (4,)]


@pytest.mark.parametrize("use_mkldnn", [True, False])
def test_export_with_a_symbolic_batch(use_mkldnn):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 16, 6, 6"), np.float32)
    exported = jax.export.export(jax.jit(functools.partial(fused, use_mkldnn=use_mkldnn)))(x, *ARGS[1:])
    assert rel_error(exported.call(*ARGS), plain(*ARGS)) < 1e-5
