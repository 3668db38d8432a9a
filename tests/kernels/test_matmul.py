import jax
import jax.numpy as jnp
import pytest
from jax import lax, nn

from ampjax import amp, amp_jit
from tests.kernels.harness import BACKENDS, arrays, cuda_text, exactly, run
from tests.support import decisions, rel_error


def norm(x, scale):
    mean, square = x.mean((0, 1, 2)), jnp.square(x).mean((0, 1, 2))
    return (x - mean) * (lax.rsqrt(square - mean * mean + 1e-5) * scale), mean


def step(kernel="HWIO", prologue=True, **options):
    def convolve(x, w, kernel="HWIO", window_strides=(1, 1)):
        return lax.conv_general_dilated(x, w, window_strides, "SAME", None, None, ("NHWC", kernel, "NHWC"))

    def loss(params, x):
        first, before, w, after, last = params
        if prologue:
            x = nn.relu(norm(convolve(x, first), before)[0])
        y, mean = norm(convolve(x, w, kernel, **options), after)
        return jnp.square(nn.silu(y) @ last).mean(), mean

    return jax.grad(loss, has_aux=True)


def operands(inputs, outputs, kernel="HWIO", prologue=True, image="2,8,16", size=1):
    weights = ",".join(str({"I": inputs, "O": outputs}.get(axis, size)) for axis in kernel)
    specs = f"f32[3,3,16,{inputs}]", f"f32[{inputs}]", f"f32[{weights}]", f"f32[{outputs}]"
    *params, x = arrays(*specs, f"f32[{outputs},32]", f"f32[{image},{16 if prologue else inputs}]")
    return params, x


def projections(fn, *args):
    found = decisions(amp_jit(fn, level="O2", fuse=True), *args)
    return [d.reason for d in found if d.choice == "kernel (1x1 convolution)"]


CASES = {
    "more steps than stages": (320, 128, {"kernel": "OIHW"}),
    "three tiles across": (128, 192, {}),
    "no prologue": (128, 128, {"prologue": False}),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_equals_the_plain_version(name, backend):
    *channels, options = CASES[name]
    fn, args = step(**options), operands(*channels, **options)
    (reason,) = projections(fn, *args)
    assert ("its own input" in reason) == options.get("prologue", True)
    fused, plain = (amp(fn, level="O2", fuse=fuse) for fuse in (True, False))
    assert "ampjax_projection" in cuda_text(fused, *args)
    assert rel_error(run(backend, fused, *args), exactly(plain, *args)) < 0.02


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (step(), operands(64, 64, size=3)),
        (step(window_strides=(2, 2)), operands(64, 64, image="8,8,16")),
        (step(), operands(96, 64)),
        (step(), operands(64, 64, image="2,7,7")),
        (step(), operands(512, 512)),
    ],
    ids=["3x3", "strided", "odd channels", "odd pixels", "bound by arithmetic"],
)
def test_other_convolutions_stay_with_the_library(fn, args):
    assert not projections(fn, *args)
