"""The attributes that choose how an op runs."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from ampjax import amp, ops, tuning
from ampjax.ops.attributed.schedules import SCHEDULES
from ampjax.tuning import cache, search
from tests.ops.attributed import reference as ref
from tests.support import Draws, rel_error

draw = Draws()
X, W = draw.normal(2, 8, 9, 9), draw.normal(8, 8, 3, 3)
ROWS = draw.normal(64, 128)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AMPJAX_CACHE_DIR", str(tmp_path))


def lowered(fn, *args, platform):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def timings():
    return json.loads(cache.path().read_text())["entries"]


@pytest.mark.parametrize("seed", range(6))
def test_every_schedule_is_the_same_convolution(seed):
    rng, groups = np.random.default_rng(seed), [(1, 1), (2, 1), (1, 2), (4, 1), (1, 1), (1, 2)][seed]
    specs = [tuple(rng.permutation(4).tolist()) for _ in range(3)]
    window = (3, 2) if seed < 4 else (9, 8)
    x = np.moveaxis(Draws(seed).normal(4, 4, 9, 8), range(4), specs[0])
    w = np.moveaxis(Draws(seed + 1).normal(8, 4 // groups[0], *window), range(4), specs[1])
    dilations = [(2, 1), (1, 2)] if seed < 4 else [(1, 1), (1, 1)]
    conv = functools.partial(
        lax.conv_general_dilated,
        window_strides=(2, 1),
        padding=[(2, -1), (0, 1)],
        lhs_dilation=dilations[0],
        rhs_dilation=dilations[1],
        dimension_numbers=lax.ConvDimensionNumbers(*specs),
        feature_group_count=groups[0],
        batch_group_count=groups[1],
        precision="highest",
    )
    (eqn,) = jax.make_jaxpr(conv)(x, w).eqns
    results = jax.jit(lambda x, w: [schedule(x, w, eqn.params) for schedule in SCHEDULES.values()])(x, w)
    assert rel_error(results, [results[0]] * len(results)) < 1e-5


@pytest.mark.parametrize(
    ("name", "platform", "other"), [("use_cudnn", "cuda", "cpu"), ("use_mkldnn", "cpu", "cuda")]
)
@pytest.mark.parametrize("wrap", [lambda fn: fn, amp], ids=["plain", "amp"])
def test_each_platform_has_its_own_switch_for_both_passes(name, platform, other, wrap):
    def calls_library(value, platform):
        loss = jax.value_and_grad(lambda x, w: ops.conv2d(x, w, **{name: value}).sum(), (0, 1))
        return "stablehlo.convolution" in lowered(wrap(loss), X, W, platform=platform)

    assert [calls_library(*case) for case in ((True, platform), (False, platform), (False, other))] == [
        True,
        False,
        True,
    ]


def test_int8_runs_as_a_matmul_of_bytes():
    for platform, x in ("cpu", X.repeat(8, 0)), ("cuda", X):
        text = lowered(functools.partial(ops.conv2d, mkldnn_data_type="int8"), x, W, platform=platform)
        assert re.search(r"dot_general.*xi8>, .*xi8>\) -> .*xi32>", text)


KERNELS = {
    "add": lambda x, **given: ops.add(x, x[0], fuse_activation="swish", **given),
    "softplus": functools.partial(ops.softplus, fuse_activation_type="tanh"),
    "matmul": lambda x, **given: ops.matmul(x.T, x / 64, bias=x[0], fuse_activation="gelu_tanh", **given),
    "batch_norm": lambda x, **given: ops.batch_norm(x, *x[:4], fuse_with_relu=True, **given).y,
}


@pytest.mark.parametrize("op", KERNELS)
def test_use_cudnn_false_picks_the_generated_kernel(op):
    own, library = (functools.partial(KERNELS[op], use_cudnn=value) for value in (False, True))
    assert "mosaic_gpu" in lowered(own, ROWS, platform="cuda")
    assert "mosaic_gpu" not in lowered(library, ROWS, platform="cuda")
    results = [jax.jit(jax.value_and_grad(lambda x, fn=fn: fn(x).sum()))(ROWS) for fn in (own, library)]
    assert rel_error(*results) < 1e-3


@pytest.fixture
def gemm_wins(monkeypatch):
    """Stands in for the clock, and records who was timed."""
    timed = []

    def time_runs(runs):
        timed.append(list(runs))
        return {name: [1.0 if name == "gemm" else 2.0] * 3 for name in runs}

    monkeypatch.setattr(search, "time_runs", time_runs)
    return timed


def test_exhaustive_search_runs_the_winner_and_remembers_it(gemm_wins):
    conv = functools.partial(ops.conv2d, exhaustive_search=True, fuse_activation="relu6")
    jax.eval_shape(conv, X, W)
    assert not gemm_wins
    assert "stablehlo.convolution" not in jax.jit(conv).lower(X, W).as_text()
    ref.assert_close(conv(X, W, bias=np.zeros(8)), np.clip(ref.conv2d(X, W), 0, 6), 1e-2)
    assert gemm_wins == [list(SCHEDULES)]
    (key,) = timings()
    assert str(ops.TensorDescriptor.of(X)) in key
    assert str(ops.ActivationDescriptor("clipped_relu", 6.0)) in key


def test_the_search_times_the_dtype_and_layout_that_the_passes_chose(gemm_wins):
    conv = functools.partial(ops.conv2d, exhaustive_search=True, use_mkldnn=True, use_cudnn=True)
    jax.jit(amp(conv, layout="NHWC")).lower(X, W)
    assert gemm_wins == [["library", "library, other layout"]]
    assert str(ops.TensorDescriptor("bfloat16", (2, 9, 9, 8), "NHWC")) in next(iter(timings()))


def test_workspace_size_drops_candidates(gemm_wins):
    x = jax.ShapeDtypeStruct((16, 32, 32, 8), jnp.float32)  # Its patches take 4 MB.
    conv = functools.partial(
        ops.conv2d, data_format="NHWC", exhaustive_search=True, use_mkldnn=False, use_cudnn=False
    )
    jax.jit(functools.partial(conv, workspace_size_MB=2)).lower(x, W)
    assert gemm_wins == [["gemm, by image"]]
    with pytest.warns(match="No schedule of conv2d .* fits in workspace_size_MB=0"):
        jax.jit(functools.partial(conv, workspace_size_MB=0)).lower(x, W)


def test_a_real_search(monkeypatch):
    monkeypatch.setattr(search, "time_runs", functools.partial(tuning.time_runs, budget=0))
    ref.assert_close(ops.conv2d(X, W, exhaustive_search=True), ref.conv2d(X, W), 1e-2)
    assert [set(entry) for entry in timings().values()] == [set(SCHEDULES)]


def kernels(fn, *args):
    """The library calls and fusions of a compiled function."""
    entry = jax.jit(fn).lower(*args).compile().as_text().partition("ENTRY")[2]
    return re.findall(r" (?:fusion|custom-call)\(.*", entry)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_conv_bias_residual_relu_is_one_kernel(dtype):
    def block(x, w, bias, residual):
        return ops.conv2d(x, w, bias=bias, residual=residual, fuse_relu=True, data_format="NHWC")

    shapes = (
        (32, 28, 28, 128),
        (256, 128, 1, 1),
        (256,),
        (32, 28, 28, 256),
    )  # A larger filter is transposed first.
    (kernel,) = kernels(block, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    assert "cudnn" in kernel


@pytest.mark.gpu
def test_matmul_bias_gelu_is_one_kernel():
    def layer(x, w, bias):
        return ops.matmul(x, w, bias=bias, fuse_activation="gelu_tanh")

    shapes = (4096, 768), (768, 3072), (3072,)
    assert len(kernels(layer, *(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes))) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 2, 8])
def test_int8_is_exact_on_a_gpu(groups):
    x, w = ref.saturate(X * 60).view(np.uint8), ref.saturate(W[:, : 8 // groups] * 60)
    got = ops.conv2d(x, w, groups=groups, mkldnn_data_type="int8", force_fp32_output=True)
    np.testing.assert_array_equal(got, ref.conv2d(x, w, groups=groups))
