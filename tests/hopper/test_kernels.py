"""What fuse=True compiles to: the passes over memory of whole steps, and each kernel's machine code."""

import functools
import re
from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

from ampjax import amp, amp_jit
from ampjax.kernels import mosaic
from benchmarks import hopper
from benchmarks.kernel_cases import CASES
from benchmarks.kernels import passes
from benchmarks.launches import launches
from benchmarks.traffic import compile_step
from benchmarks.workloads import WORKLOADS
from tests.hopper.compiled import kernels, shaped

ROWS, WIDTH, LAYERS = 8192, 1024, 2
ACTIVATION = 2 * ROWS * WIDTH


def total(found):
    return sum(kernel.count * kernel.bytes for kernel in found)


def generated(found):
    return [kernel for kernel in found if re.search(r"/ampjax_\w+/", kernel.source)]


@pytest.mark.parametrize(("name", "size"), [("llama", {"layers": 1}), ("resnet", {"stages": (1,)})])
def test_a_step_moves_fewer_bytes_than_without_kernels(name, size):
    workload = WORKLOADS[name]["full"]
    workload = replace(workload, model=workload.model.clone(**size))
    fused, plain = (launches(compile_step(v, workload).as_text()) for v in ("O2:fuse=True", "O2"))
    assert total(fused) < total(plain)
    assert sum(k.name.startswith("copy") for k in fused) <= sum(k.name.startswith("copy") for k in plain)


def flax_norm(x, scale):
    return nn.LayerNorm().apply({"params": {"scale": scale, "bias": scale + 1}}, x)


def one_example_at_a_time(x, scale):  # As Equinox does.
    return jax.vmap(lambda x: (x - x.mean()) * lax.rsqrt(jnp.maximum(0.0, x.var()) + 1e-5) * scale)(x)


def rms_norm(x, scale):
    return x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * scale


def gelu(x, weights, bias):
    return nn.gelu(x @ weights[0] + bias)


def swiglu(x, weights, bias):
    return nn.silu(x @ weights[0]) * (x @ weights[1])


def network(norm, activation, params, x):
    first, layers, last = params
    x = x @ first
    for weights, scale, bias in layers:
        x += activation(norm(x, scale), weights, bias) @ weights[2] + bias
    return (norm(x, scale) @ last).std()


def step(norm, activation, position="inside", layers=LAYERS, **options):
    fn, options = functools.partial(network, norm, activation), {"level": "O2", "fuse": True} | options
    jitted = (
        amp_jit(jax.grad(fn), **options) if position == "inside" else jax.jit(jax.grad(amp(fn, **options)))
    )
    layer = [shaped(WIDTH, WIDTH)] * 3, shaped(WIDTH), shaped(WIDTH)
    return (
        jitted,
        (shaped(WIDTH, WIDTH), [layer] * layers, shaped(WIDTH, 16)),
        shaped(ROWS, WIDTH, dtype="bfloat16"),
    )


@pytest.mark.parametrize(
    ("norm", "activation", "position"),
    [(flax_norm, gelu, "inside"), (one_example_at_a_time, gelu, "outside"), (rms_norm, swiglu, "inside")],
)
def test_norms_and_activations_take_one_pass_each_way(norm, activation, position):
    found = kernels(*step(norm, activation, position))
    large = [k for k in found if (k.kind == "other" and k.bytes > ACTIVATION) or "epilogue" in k.source]
    assert len(generated(large)) == 4 * LAYERS + 2
    # A derivative taken from outside sums the first norm's cotangent and the stream's by itself.
    assert len(large) == len(generated(large)) + (position == "outside")
    assert not [k for k in large if f"f32[{ROWS * WIDTH}]" in k.signature]


def test_float8_takes_its_maxima_from_the_kernels():
    found = kernels(*step(rms_norm, swiglu, matmul="float8"))
    assert any("f8e4m3fn" in k.signature for k in found)
    reads = [k for k in found if k.source.endswith("reduce_max") and k.bytes >= ACTIVATION]
    assert len(reads) == 1  # For the network's input.


def test_equal_layers_share_their_kernels(monkeypatch):
    traced, block = [], mosaic.Kernel._block
    monkeypatch.setattr(mosaic.Kernel, "_block", lambda *args: traced.append(block(*args)))
    jitted, *args = step(flax_norm, swiglu, layers=6)
    jitted.trace(*args).lower(lowering_platforms=("cuda",))
    assert 0 < len(traced) <= 8


@pytest.mark.parametrize(
    ("name", "width", "bits"),
    [
        ("residual + LayerNorm", 768, 32),
        ("residual + LayerNorm", 4096, 128),
        ("residual + RMSNorm", 2048, 128),
        ("bias + gelu", 3072, 128),
        ("bias + gelu_tanh", 1100, 128),
        ("norm + 1x1 conv + moments", 512, 0),
    ],
)
def test_machine_code_has_wide_accesses_and_no_spills(name, width, bits, monkeypatch, capfd):
    for dump in "PTX", "PTXAS":
        monkeypatch.setenv(f"MOSAIC_GPU_DUMP_{dump}", "1")
    case = CASES[name]
    fn, args = passes(case, True), case.types(16384, width)
    hopper.compile_for_card(fn, args, jax.eval_shape(fn, args, []) if case.backward else [])
    dumped = "".join(capfd.readouterr())
    assert re.findall(r"(\d+) bytes spill stores", dumped) == ["0"] * (1 + case.backward)
    accesses = re.findall(r"(?:ld|st)\.global(?:\.v(\d))?\.[a-z](\d+)", dumped)
    assert min((int(lanes or 1) * int(size) for lanes, size in accesses), default=0) >= bits
    assert ("wgmma.mma_async" in dumped) == ("conv" in name)
    assert "serialized" not in dumped
