"""Derivatives and batching of half products, against float32 on operands that half holds exactly."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from ampjax import amp
from ampjax.ops.scaling import scaled
from tests.support import Draws, operand_dtypes, rel_error


def conv(**options):
    numbers = ("NCHW", "OIHW", "NCHW")
    return lambda x, w: lax.conv_general_dilated(x, w, dimension_numbers=numbers, **options)


PRODUCTS = {
    "batched dot": (lambda x, w: jnp.einsum("tbi,boi->obt", x, w), (17, 3, 18), (3, 19, 18)),
    "strided conv": (conv(window_strides=(2, 1), padding="SAME"), (2, 3, 9, 8), (4, 3, 3, 2)),
    "depthwise conv": (
        conv(window_strides=(1, 1), padding="VALID", feature_group_count=3),
        (2, 3, 7, 8),
        (6, 1, 3, 3),
    ),
    "transposed conv": (
        conv(window_strides=(1, 1), padding=[(1, 1)] * 2, lhs_dilation=(2, 2)),
        (2, 3, 4, 5),
        (4, 3, 3, 3),
    ),
    "ragged dot": (lambda x, w: lax.ragged_dot(x, w, jnp.array([5, 0, 15])), (20, 16), (3, 16, 17)),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_derivatives_and_batching(name, dtype):
    fn, *shapes = PRODUCTS[name]
    x, w = (jnp.round(2 * Draws(i).normal(*shape)) for i, shape in enumerate(shapes))

    def everything(fn):
        def run(x, w):
            y, pullback = jax.vjp(fn, x, w)
            results = [y, pullback(2.0**-40 * jnp.sign(y)), jax.jvp(fn, (x, w), (-x, w))[1]]
            if name != "ragged dot":  # JAX batches it only along every operand.
                results += [jax.vmap(fn, (1, None))(jnp.stack([x, -x], 1), w), jax.vmap(fn)(x[None], w[None])]
            return results

        return run

    mixed = everything(amp(fn, dtype=dtype, layout=None))
    assert rel_error(jax.jit(mixed)(x, w), jax.jit(everything(fn))(x, w)) < 3e-3
    assert set(operand_dtypes(mixed, x, w)) == {dtype}


@pytest.mark.parametrize("magnitude", [0.0, 1e-30, 1.0, 1e30])
def test_scaling_keeps_values_of_any_size(magnitude):
    x = jnp.array([3.0, -1e-6, jnp.inf, jnp.nan]) * jnp.array([magnitude, magnitude, 1, 1])
    half, factor = scaled(x, jnp.float16)
    assert jnp.allclose(half.astype(jnp.float32) * factor, x, rtol=1e-3, atol=0, equal_nan=True)
