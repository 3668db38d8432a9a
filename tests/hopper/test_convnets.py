import jax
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
