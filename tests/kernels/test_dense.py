import jax
import jax.numpy as jnp
import pytest
from jax import lax, nn

from ampjax import amp, amp_jit
from ampjax.core import devices
from tests.kernels.harness import BACKENDS, arrays, cuda_text, exactly, run
from tests.support import decisions, rel_error


def gelu(x, w, _, bias):
    return nn.gelu(x @ w + bias)


def transposed(x, w, _, bias):
    return nn.silu(jnp.einsum("...k,nk->...n", x, w.T) + bias)


def swiglu(x, w, v, _):
    return nn.silu(x @ w) * (x @ v)


def scaled_by_a_number(x, w, _, bias):
    return jnp.square(nn.relu(x @ w + bias)) * bias[0]


def loss(activation):
    def run(params, x):
        w, v, bias, last = params
        return jnp.square(activation(x, w * 0.1, v * 0.1, bias) @ last).mean()

    return run


def operands(rows="3,128", inputs=192, hidden=256):
    weights = f"f32[{inputs},{hidden}]"
    *params, x = arrays(weights, weights, f"f32[{hidden}]", f"f32[{hidden},64]", f"f32[{rows},{inputs}]")
    return params, x


def epilogues(fn, *args, **options):
    found = decisions(amp_jit(fn, **{"level": "O2", "fuse": True} | options), *args)
    return [d for d in found if d.choice == "kernel (matmul with epilogue)"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("activation", "count"), [(gelu, 2), (transposed, 2), (swiglu, 2), (scaled_by_a_number, 1)]
)
def test_equals_the_plain_version(activation, count, backend, monkeypatch):
    monkeypatch.setattr(devices, "multiprocessors", lambda: 2)  # Three tiles each, so that teams take turns.
    fn, args = jax.value_and_grad(loss(activation)), operands()
    assert len(epilogues(fn, *args)) == count
    fused, plain = (amp(fn, level="O2", fuse=fuse) for fuse in (True, False))
    assert "ampjax_epilogue" in cuda_text(fused, *args)
    assert rel_error(run(backend, fused, *args), exactly(plain, *args)) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [gelu, swiglu])
@pytest.mark.parametrize("sizes", [("128", 64, 128), ("197,128", 448, 1664)])
def test_one_tile_and_many(activation, sizes):
    fn, args = jax.value_and_grad(loss(activation)), operands(*sizes)
    assert epilogues(fn, *args)
    assert rel_error(*(amp_jit(fn, level="O2", fuse=fuse)(*args) for fuse in (True, False))) < 0.02


@pytest.mark.parametrize("sizes", [("100", 64, 128), ("128", 64, 192)], ids=["odd rows", "odd columns"])
def test_other_shapes_stay_with_the_library(sizes):
    assert not epilogues(jax.grad(loss(gelu)), *operands(*sizes))


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"level": "O0"}, {"block": ["dot_general"]}])
def test_other_dtypes_stay_with_the_library(options):
    assert not epilogues(jax.grad(loss(gelu)), *operands(), **options)


def test_a_result_that_is_needed_sooner_stays_with_the_library():
    def fn(x, w):
        y = x @ w
        return nn.gelu(y + lax.cumsum(y, 0)[-1]) @ w

    assert not epilogues(fn, *arrays("f32[128,128]", "f32[128,128]"))


def test_a_derivative_from_outside_repeats_no_matmul():
    args = operands()
    assert epilogues(loss(gelu), *args)
    fused, plain = (jax.value_and_grad(amp(loss(gelu), level="O2", fuse=fuse)) for fuse in (True, False))
    assert rel_error(exactly(fused, *args), exactly(plain, *args)) < 0.02
    counts = [jax.jit(fn).lower(*args).compile().as_text().count(" dot(") for fn in (fused, plain)]
    assert counts[0] == counts[1] > 0


def test_a_sine_stays_out_of_the_matmul():
    assert not epilogues(jax.grad(loss(lambda x, w, _, bias: jnp.sin(x @ w + bias) * bias)), *operands())


def test_under_the_leak_checker():
    with jax.checking_leaks():
        assert "ampjax_epilogue" in cuda_text(amp(loss(gelu), level="O2", fuse=True), *operands())
