"""Each form of a convolution, on either platform, equals XLA's, forward and in both gradients."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from ampjax import amp, amp_jit
from ampjax.core import tracing, walker
from ampjax.ops import gpu_conv
from tests.support import Draws, rel_error

NHWC, NCHW = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")

# The image's shape, the filter's, the options, and how many of the three convolutions XLA still gets.
CASES = {
    "depthwise": ((3, 19, 17, 24), (3, 3, 1, 24), {"feature_group_count": 24}, 0),
    "depthwise, strided": ((5, 28, 27, 24), (5, 3, 1, 24), {"feature_group_count": 24, "strides": (2, 2)}, 0),
    "depthwise, dilated, cropped": (
        (3, 24, 25, 22),
        (24, 1, 3, 2),
        {"feature_group_count": 24, "rhs_dilation": (2, 3), "padding": ((-1, 2), (0, 1)), "numbers": NCHW},
        0,
    ),
    "depthwise, transposed": (
        (3, 19, 17, 24),
        (4, 4, 1, 24),
        {"feature_group_count": 24, "lhs_dilation": (2, 2), "padding": ((2, 2), (1, 3))},
        0,
    ),
    "depthwise, causal": (
        (3, 200, 32),
        (4, 1, 32),
        {"feature_group_count": 32, "padding": ((3, 0),), "numbers": ("NHC", "HIO", "NHC")},
        0,
    ),
    "depthwise, 3-D": (
        (2, 9, 10, 11, 16),
        (3, 2, 3, 1, 16),
        {"feature_group_count": 16, "numbers": ("NDHWC", "DHWIO", "NDHWC")},
        0,
    ),
    "channel multiplier": ((3, 19, 17, 24), (3, 3, 1, 48), {"feature_group_count": 24}, 3),
    "pointwise": ((3, 19, 17, 24), (1, 1, 24, 40), {}, 0),
    "pointwise, strided": ((3, 40, 19, 17), (24, 40, 1, 1), {"strides": (2, 2), "numbers": NCHW}, 1),
    "patches": ((3, 19, 17, 24), (2, 3, 24, 40), {"strides": (2, 3), "padding": "VALID"}, 1),
    "wide": ((2, 7, 6, 256), (3, 3, 256, 256), {}, 0),
    "wide, strided": ((2, 11, 12, 64), (3, 3, 64, 256), {"strides": (2, 1)}, 1),
    "transposed": ((3, 19, 17, 24), (4, 4, 24, 8), {"lhs_dilation": (2, 2), "padding": ((2, 2), (2, 2))}, 3),
    "transposed, uneven": (
        (3, 24, 19, 17),
        (8, 24, 5, 2),
        {"lhs_dilation": (3, 1), "padding": ((4, -1), (0, 1)), "numbers": NCHW},
        3,
    ),
    "transposed, 1-D": (
        (3, 250, 24),
        (7, 24, 8),
        {"lhs_dilation": (4,), "padding": ((1, 9),), "numbers": ("NHC", "HIO", "NHC")},
        3,
    ),
    "strided, padded past the filter": (
        (8, 128, 32),
        (4, 32, 32),
        {"strides": (2,), "padding": ((4, 0),), "numbers": ("NHC", "HIO", "NHC")},
        3,
    ),
    "depthwise, long and strided": (
        (2, 1001, 32),
        (5, 1, 32),
        {"feature_group_count": 32, "strides": (2,), "rhs_dilation": (3,), "numbers": ("NHC", "HIO", "NHC")},
        0,
    ),
    "narrow": ((3, 19, 17, 24), (3, 3, 24, 40), {}, 3),
}


def convolution(strides=None, padding="SAME", numbers=NHWC, **options):
    def conv(x, w):
        steps = strides or (1,) * (x.ndim - 2)
        return lax.conv_general_dilated(x, w, steps, padding, dimension_numbers=numbers, **options)

    return conv


def small_integers(seed, shape):
    """Whose sums bfloat16 holds exactly."""
    draws = Draws(seed)
    return jnp.asarray(jnp.sign(draws.normal(*shape)) * (draws.uniform(0, 1, *shape) < 0.3))


def with_gradients(fn):
    def run(x, w):
        y, pull = jax.vjp(fn, x, w)
        return y, pull(small_integers(2, y.shape))

    return run


@pytest.mark.parametrize("case", CASES)
def test_it_is_exact_with_grad_inside_and_outside(case):
    image, weights, options, left = CASES[case]
    conv, args = convolution(**options), (small_integers(0, image), small_integers(1, weights))
    want = jax.jit(with_gradients(conv))(*args)
    for fn in amp_jit(with_gradients(conv), layout=None), jax.jit(with_gradients(amp(conv, layout=None))):
        compiled = fn.lower(*args).compile()
        assert rel_error(compiled(*args), want) == 0
        convolutions = [line for line in compiled.as_text().splitlines() if " convolution(" in line]
        if jax.default_backend() == "cpu":
            assert len(convolutions) == left
            assert "transposed" not in case or not any("lhs_dilate" in line for line in convolutions)


def test_gradients_for_each_example():
    conv = convolution(feature_group_count=24)
    x, w = small_integers(0, (2, 3, 19, 17, 24)), small_integers(1, (3, 3, 1, 24))
    got, want = (jax.jit(jax.vmap(with_gradients(fn), (0, None)))(x, w) for fn in (amp(conv), conv))
    assert rel_error(got, want) == 0


# Each with how many of its three convolutions have a form of their own.
ON_A_GPU = {
    "transposed": ((2, 9, 8, 5), (4, 4, 5, 6), {"lhs_dilation": (2, 2), "padding": ((2, 2), (2, 2))}, 2),
    "uneven": (
        (2, 5, 9, 8),
        (6, 5, 3, 2),
        {"lhs_dilation": (3, 2), "padding": ((4, -1), (0, 1)), "numbers": NCHW},
        3,
    ),
    "strided": ((2, 9, 8, 5), (3, 3, 5, 6), {"strides": (2, 2)}, 1),
    "patches": ((9, 17, 13, 3), (4, 3, 3, 6), {"strides": (4, 3), "padding": "VALID"}, 3),
    "padded patches": ((9, 3, 9, 10), (6, 3, 8, 8), {"strides": (8, 8), "numbers": NCHW}, 3),
    "plain": ((2, 9, 8, 5), (3, 3, 5, 6), {}, 0),
}


@pytest.mark.parametrize("case", ON_A_GPU)
def test_the_forms_for_a_gpu_are_exact(case):
    image, weights, options, special = ON_A_GPU[case]
    fn, args = with_gradients(convolution(**options)), (small_integers(0, image), small_integers(1, weights))
    forms = []

    def step(node, operands):
        if node.name != "conv_general_dilated":
            return walker.bind(node, operands)
        forms.append(gpu_conv.faster_form(*operands, node.params))
        return [gpu_conv.convolve(*operands, dict(node.params, preferred_element_type=node.output.dtype))]

    graph, tree = tracing.trace(fn, *args)
    assert rel_error(tree.unflatten(walker.evaluate(graph, args, step)), fn(*args)) == 0
    assert sum(map(bool, forms)) == special


def test_patches_and_float8_can_be_exported_for_a_gpu():
    def loss(filters, w, x):
        patches = convolution((4, 4))(x, filters).reshape(-1, 256)
        return jnp.square(jnp.tanh(patches @ w) @ w).sum()

    args = small_integers(0, (4, 4, 3, 256)), jnp.eye(256), small_integers(1, (4, 32, 32, 3))
    step = amp_jit(jax.grad(loss, (0, 1)), matmul="float8", fuse=True)
    text = jax.export.export(step, platforms=("cuda",))(*args).mlir_module()
    assert "f8E4M3" in text and "stablehlo.convolution" not in text


@pytest.mark.parametrize("case", ["depthwise", "depthwise, causal", "transposed"])
def test_strict_promotion_and_x64(case):
    image, weights, options, _ = CASES[case]
    fn, args = with_gradients(convolution(**options)), (small_integers(0, image), small_integers(1, weights))
    want = fn(*args)

    def strictly(x, w):
        y, pull = jax.vjp(convolution(**options), x, w)
        return y, pull(cotangent)

    cotangent = small_integers(2, want[0].shape)
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert rel_error(amp_jit(strictly)(*args), want) == 0
