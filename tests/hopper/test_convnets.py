import collections

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from ampjax import amp, amp_jit
from benchmarks import hopper
from benchmarks.convnets import UNet
from benchmarks.launches import launches
from benchmarks.models import ResNet
from tests.hopper.compiled import shaped, traffic


def compiled(model, images, variant):
    def loss(params, state, images):
        out, state = model.apply({**state, "params": params}, images, mutable="batch_stats")
        return (out.astype("float32") ** 2).mean(), state

    state = jax.eval_shape(model.init, jax.random.key(0), images)
    steps = {
        "flax": jax.jit(jax.grad(loss, has_aux=True)),
        "inside": amp_jit(jax.grad(loss, has_aux=True), level="O2"),
        "outside": jax.jit(jax.grad(amp(loss, level="O2"), has_aux=True)),
    }
    program = hopper.compile_for_card(steps[variant], state.pop("params"), state, images)
    return launches(program.as_text()), program.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("model", "images", "share"),
    [(ResNet((2,)), shaped(128, 224, 224, 3), 0.6), (UNet((1,)), shaped(64, 64, 64, 3), 0.9)],
    ids=["ResNet", "U-Net"],
)
def test_a_step_moves_less_than_flax_in_bfloat16(model, images, share):
    flax, _ = compiled(model.clone(dtype="bfloat16"), images, "flax")
    for variant in ("inside", "outside"):
        kernels, _ = compiled(model, images, variant)
        assert traffic(kernels) < share * traffic(flax)
        if isinstance(model, ResNet):
            # cuDNN adds the residual and takes the relu.
            wide = [k for k in kernels if k.kind == "other" and k.signature.endswith("bf16[128,56,56,256]")]
            assert len(wide) == 2
            assert not any("f32[128,56,56" in k.signature or "scatter" in k.name for k in kernels)


class Generator(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(64, (4, 4), 4)(x))
        x = nn.relu(nn.ConvTranspose(64, (4, 4), (2, 2))(x))
        return nn.Conv(64, (3, 3))(x.repeat(2, 1).repeat(2, 2)).astype("float32").clip(0)


@pytest.mark.parametrize("variant", ["inside", "outside"])
def test_no_convolution_multiplies_zeros_or_copies_or_reads_three_channels(variant):
    kernels, _ = compiled(Generator(), shaped(32, 128, 128, 3), variant)
    convolutions = [k for k in kernels if k.kind == "conv"]
    kinds = collections.Counter(k.name.split(".")[0].removesuffix("-bias-activation") for k in convolutions)
    assert kinds == {"cudnn-conv": 2, "cudnn-conv-bw-input": 2, "cudnn-conv-bw-filter": 2}
    assert sum(k.flops for k in convolutions) == 3 * 2 * 32 * (32**2 + 64**2) * 16 * 64 * 64


def test_an_optimizer_updates_a_filter_in_place():
    def step(w, momentum, x):
        gradient = jax.grad(lambda w: jnp.square(nn.Conv(128, (3, 3), use_bias=False).apply(w, x)).sum())(w)
        momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, gradient)
        return jax.tree.map(jnp.subtract, w, momentum), momentum

    w = {"params": {"kernel": shaped(3, 3, 128, 128)}}
    program = hopper.compile_for_card(amp_jit(step, donate_argnums=(0, 1)), w, w, shaped(32, 16, 16, 128))
    assert not any(k.name.startswith("copy") for k in launches(program.as_text()))
