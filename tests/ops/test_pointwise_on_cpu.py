"""On a CPU, a bfloat16 convolution with a 1 x 1 filter runs as a dot."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from ampjax import amp
from tests.support import Draws, rel_error

SIZES = {"N": 3, "C": 32, "H": 7, "W": 6, "O": 48, "I": 32}


@pytest.mark.parametrize(
    ("numbers", "stride", "options", "as_dot"),
    [
        (("NHWC", "HWIO", "NHWC"), 1, {}, True),
        (("NCHW", "OIHW", "NCHW"), 2, {}, True),
        (("WCNH", "WOHI", "HNCW"), 3, {}, True),
        (("NWC", "WIO", "NCW"), 2, {}, True),
        (("NHWC", "HWIO", "NHWC"), 1, {"padding": [(1, 0), (0, 0)]}, True),
        (("NHWC", "HWIO", "NHWC"), 1, {"lhs_dilation": (2, 1)}, False),
    ],
)
def test_pointwise_convolutions_forward_and_backward(numbers, stride, options, as_dot):
    x = Draws(0).normal(*(SIZES[axis] for axis in numbers[0]))
    w = Draws(1).normal(*(SIZES[axis] if axis in "OI" else 1 for axis in numbers[1])) / 6
    options = {"padding": [(0, 0)] * (x.ndim - 2), "dimension_numbers": numbers, **options}

    def fn(x, w):
        return lax.conv_general_dilated(x, w, (stride,) * (x.ndim - 2), **options)

    def with_gradients(fn):
        return lambda x, w: (fn(x, w), jax.grad(lambda x, w: jnp.tanh(fn(x, w)).sum(), (0, 1))(x, w))

    half = amp(fn, layout=None)
    assert rel_error(jax.jit(with_gradients(half))(x, w), jax.jit(with_gradients(fn))(x, w)) < 1e-2
    for platform in "cpu", "cuda":
        text = jax.jit(half).trace(x, w).lower(lowering_platforms=(platform,)).as_text()
        assert ("dot_general" in text) == (as_dot and platform == "cpu")
