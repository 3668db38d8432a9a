import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.hopper.compiled import kernels, shaped, traffic


def test_an_elementwise_kernel_moves_its_operands_and_result():
    found = kernels(
        jax.jit(lambda x, y: jnp.tanh(x) * y), shaped(512, 512), shaped(512, 512, dtype="bfloat16")
    )
    assert (len(found), traffic(found)) == (1, 512 * 512 * (4 + 2 + 4))


def test_a_loop_counts_each_trip_and_only_its_slices():
    found = kernels(jax.jit(lambda xs: lax.map(jnp.tanh, xs)), shaped(8, 512, 512))
    assert traffic(k for k in found if k.count == 8) == pytest.approx(8 * 512 * 512 * 8, rel=0.01)


@pytest.mark.parametrize(
    ("kind", "fn", "shapes", "flops"),
    [
        ("matmul", jnp.matmul, [(256, 128), (128, 64)], 2 * 256 * 128 * 64),
        (
            "conv",
            lambda x, w: lax.conv(x, w, (1, 1), "SAME"),
            [(8, 32, 16, 16), (64, 32, 3, 3)],
            2 * 8 * 256 * 64 * 288,
        ),
    ],
)
def test_both_gradients_cost_what_the_product_does(kind, fn, shapes, flops):
    step = jax.jit(jax.grad(lambda x, w: jnp.tanh(fn(x, w)).sum(), (0, 1)))
    found = kernels(step, *(shaped(*shape, dtype="bfloat16") for shape in shapes))
    assert [kernel.flops for kernel in found if kernel.kind == kind] == [flops] * 3
