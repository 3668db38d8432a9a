"""The shared suite: every kind of kernel against its plain version, forward and backward."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

from ampjax import ops
from ampjax.kernels import tiling
from ampjax.operations import activations, arithmetic
from ampjax.operations.table import REQUIRED
from tests.kernels.harness import (
    BACKENDS,
    arrays,
    assert_close,
    count_kernels,
    exactly,
    run,
    with_gradients,
)


def wide(fn):
    """Computes in float32 and returns the dtype of the first argument, as a kernel does."""
    return lambda *xs: fn(*(x.astype("float32") for x in xs)).astype(xs[0].dtype)


@wide
def chain(x, y):
    return jnp.tanh(x) * y + nn.relu(x)


def masks(x, mask):
    positive = x > 0
    return jnp.where(mask & ~positive, x, 2 * x) * mask, jnp.where(x < 1, positive, mask)


def statistics(x, axes):
    y = jnp.exp(x.astype("float32"))
    return y.astype(x.dtype), y.sum(axes), (y * y).sum(axes)


@wide
def layer_norm(x, scale):
    return nn.standardize(x) * scale


def function(fn, *specs, kernels=(1, 1)):
    return ops.fuse(fn), fn, specs, kernels


def op(fn, *specs, **options):
    return (
        functools.partial(fn, fuse=True, **options),
        functools.partial(fn, fuse=False, **options),
        specs,
        (1, 1),
    )


# The fused function, its plain version, its arguments, and how many kernels go forward and backward.
CASES = {
    "smaller than a tile": function(chain, "f32[3,5]", "f32[3,5]"),
    "prime length": function(chain, "bf16[2053]", "f32[2053]"),
    "ragged tiles": function(chain, "f16[3,1100]", "f16[1100]"),
    "narrow rows, folded": function(chain, "bf16[96,24]", "f32[24]"),
    "row broadcast": function(chain, "f32[3,256]", "f32[3,1]"),
    "scalar": function(chain, "f32[8,128]", "f32[]"),
    "channels second": function(chain, "f32[3,4,8,16]", "f32[4,1,1]"),
    "one vector per example": function(chain, "f32[2,3,128]", "f32[2,1,128]"),
    "masks": function(masks, "f32[3,130]", "bool[3,130]"),
    "masks by row": function(masks, "f32[3,1024]", "bool[3,1]"),
    "softmax": function(wide(nn.softmax), "bf16[3,384]"),
    "logsumexp": function(lambda x: nn.logsumexp(x, -1), "f32[2,2,128]"),
    "norm of one row": function(layer_norm, "f32[1,256]", "f32[256]"),
    "norm over two axes": function(lambda x, w: nn.standardize(x, (1, 2)) * w, "f32[3,16,8]", "f32[8]"),
    "batch statistics": function(lambda x: statistics(x, (0, 1)), "bf16[19,2,132]"),
    "batch statistics, channels second": function(lambda x: statistics(x, (0, 2)), "f32[9,3,100]"),
    "amax": function(lambda x: (2 * x, jnp.abs(x).max()), "f32[10,200]", kernels=(1, 3)),
    "bias + gelu": op(ops.bias_activation, "bf16[19,136]", "f32[136]"),
    "bias + relu": op(ops.bias_activation, "f32[2,5,256]", "f32[256]", activation="relu"),
    "SwiGLU": op(ops.gated_activation, "bf16[7,100]", "bf16[7,100]"),
    "GeGLU": op(ops.gated_activation, "f32[3,256]", "f32[3,256]", activation="gelu_tanh"),
    "residual + LayerNorm": op(
        ops.residual_layer_norm, "bf16[11,384]", "f32[11,384]", "f32[384]", "f32[384]"
    ),
    "residual + RMSNorm": op(ops.residual_rms_norm, "f32[2,3,128]", "f32[2,3,128]", "f32[128]"),
}


@pytest.mark.parametrize("name", CASES)
def test_lowers_for_cuda(name):
    fused, _, specs, (forward, backward) = CASES[name]
    args = arrays(*specs)
    assert count_kernels(fused, *args) == forward
    assert count_kernels(with_gradients(fused), *args) == forward + backward


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_equals_the_plain_version(name, backend):
    fused, plain, specs, _ = CASES[name]
    args = arrays(*specs)
    assert_close(run(backend, with_gradients(fused), *args), exactly(with_gradients(plain), *args))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "name", ["ragged tiles", "softmax", "batch statistics", "amax", "residual + LayerNorm"]
)
def test_nan_and_inf_spread_as_in_the_plain_version(name, backend):
    fused, plain, specs, _ = CASES[name]
    x, *rest = arrays(*specs)
    places = np.array([0, x.size // 2, x.size - 1])
    x = x.ravel().at[places].set(jnp.array([np.nan, np.inf, -np.inf], x.dtype)).reshape(x.shape)
    # Whether the gradient of a NaN maximum is NaN depends on how XLA simplifies it.
    transform = (lambda fn: fn) if name == "amax" else with_gradients
    got = run(backend, transform(fused), x, *rest)
    assert not all(np.isfinite(y).all() for y in jax.tree.leaves(got))
    assert_close(got, exactly(transform(plain), x, *rest))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("registers", [512, 0], ids=["prefetched", "short of registers"])
def test_several_rows_at_a_time_and_a_short_last_block(registers, backend, monkeypatch):
    monkeypatch.setattr(tiling, "MULTIPROCESSORS", 1)
    monkeypatch.setattr(tiling, "_REGISTERS", registers)
    args = arrays("f32[2,11,128]", "f32[128]", "f32[2,11,1]")

    def fn(x, scale, weight):
        return layer_norm(x * weight, scale)

    assert_close(run(backend, with_gradients(ops.fuse(fn)), *args), exactly(with_gradients(fn), *args))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width"), [(4099, 1001), (8200, 768), (8200, 64), (1031, 8192)])
def test_many_blocks_on_a_gpu(rows, width):
    def fn(x, bias):
        return layer_norm(x, bias) if width % 128 == 0 else chain(x, bias)

    args = arrays(f"bf16[{rows},{width}]", f"f32[{width}]")
    assert count_kernels(with_gradients(ops.fuse(fn)), *args) == 2
    assert_close(jax.jit(with_gradients(ops.fuse(fn)))(*args), exactly(with_gradients(fn), *args), 2e-2)


PARAMETERS = {"y": -3, "dtype": "bfloat16", "value": 2.0, "alpha": 0.5, "beta": 2.0}
POINTS = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1e-9, -1e-9, 1e-3, -0.3, 0.6, 1, -1, 3, -5, -9, 50])
ENTRIES = (*arithmetic.ENTRIES, *activations.ENTRIES)
BATCHES = [ENTRIES[i : i + 6] for i in range(0, len(ENTRIES), 6)]


def apply_entries(entries, x, y, anchor):
    results = []
    for entry in entries:
        operands = [x > 0, x, y] if entry.name == "select" else [x, y][: abs(entry.num_operands)]
        params = {name: PARAMETERS[name] for name, value in entry.defaults.items() if value is REQUIRED}
        results.append(entry(*operands, **params) * anchor)
    return results


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("entries", BATCHES, ids=lambda entries: entries[0].name)
def test_every_entry_is_accurate_to_its_edges(entries, backend):
    fn = functools.partial(apply_entries, entries)
    args = (*(grid.ravel() for grid in np.meshgrid(POINTS, POINTS)), np.ones(POINTS.size**2, np.float32))
    for entry, got, want in zip(entries, run(backend, ops.fuse(fn), *args), exactly(fn, *args), strict=True):
        cancels = entry.name == "gelu_tanh"
        np.testing.assert_allclose(got, want, rtol=2e-5, atol=1e-6 if cancels else 1e-30, err_msg=entry.name)


@pytest.mark.parametrize("entries", BATCHES, ids=lambda entries: entries[0].name)
def test_every_entry_and_gradient_lowers_on_tiles_and_on_row_statistics(entries):
    def fn(x, y):
        on_rows = apply_entries(entries, x.sum(-1, keepdims=True), y.min(-1, keepdims=True), x)
        return sum(apply_entries(entries, x, y, x) + on_rows)

    args = arrays("f32[3,128]", "f32[3,128]")
    assert count_kernels(ops.fuse(fn), *args) == 1
    assert count_kernels(with_gradients(ops.fuse(fn)), *args) > 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cast_rounds_inside_a_kernel(backend):
    (x,) = arrays("f32[256]")
    error = run(backend, ops.fuse(lambda x: x - x.astype("bfloat16").astype("float32")), x)
    np.testing.assert_array_equal(error, x - lax.reduce_precision(x, 8, 7))
    assert error.any()


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_gradient_of_a_half_maximum_finds_its_operand(backend):
    def fn(x, y):
        return (x * y + y).max(-1) + jnp.maximum(x * y, y).sum(-1)

    args = arrays("bf16[4,128]", "bf16[4,128]")
    assert_close(run(backend, with_gradients(ops.fuse(fn)), *args), exactly(with_gradients(fn), *args), 0.04)


TRANSFORMS = {
    "vmap": lambda f: lambda x, w: jax.vmap(f, (0, None))(x, w[0]),
    "vmap over weights": lambda f: jax.vmap(f),
    "vmap of grad": lambda f: jax.vmap(with_gradients(f)),
    "grad of vmap": lambda f: with_gradients(jax.vmap(f)),
    "remat": lambda f: lambda x, w: with_gradients(jax.checkpoint(f))(x, w[0]),
    "scan": lambda f: with_gradients(lambda x, w: lax.scan(lambda x, w: (f(x, w), None), x, w)[0]),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_transformations(name, backend):
    transform, args = TRANSFORMS[name], arrays("f32[2,3,128]", "f32[2,128]")
    fused = transform(ops.fuse(layer_norm))
    assert count_kernels(fused, *args) == (1 if name in ("vmap", "vmap over weights") else 2)
    assert_close(run(backend, fused, *args), exactly(transform(layer_norm), *args))
