"""Each attribute that changes a value, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ampjax import ops
from tests.ops.attributed import reference as ref
from tests.ops.attributed.reference import assert_close, channels, nhwc
from tests.support import Draws

draw = Draws()
X, W, BIAS, RESIDUAL = (
    draw.normal(2, 4, 7, 6),
    draw.normal(6, 4, 3, 3),
    draw.normal(6),
    draw.normal(2, 6, 5, 4),
)
A, B = draw.normal(2, 5, 8), draw.normal(8, 6)
CONV, PRODUCT = ref.conv2d(X, W), A.astype(float) @ B


@pytest.mark.parametrize("use_mkldnn", [True, False])
@pytest.mark.parametrize(
    ("given", "geometry"),
    [
        ({"stride": 2, "padding": 1}, {"stride": (2, 2), "padding": ((1, 1), (1, 1))}),
        ({"dilation": (2, 1), "padding": (1, 2)}, {"dilation": (2, 1), "padding": ((1, 1), (2, 2))}),
        ({"padding": [0, 1, 2, 3], "groups": 2}, {"padding": ((0, 1), (2, 3)), "groups": 2}),
        (
            {"padding": "SAME", "stride": 2, "groups": 4},
            {"stride": (2, 2), "padding": ((1, 1), (0, 1)), "groups": 4},
        ),
    ],
)
def test_conv2d_geometry_on_both_backends(given, geometry, use_mkldnn):
    w = Draws(1).normal(8, 4 // given.get("groups", 1), 3, 3)
    assert_close(ops.conv2d(X, w, **given, use_mkldnn=use_mkldnn), ref.conv2d(X, w, **geometry))


@pytest.mark.parametrize("use_mkldnn", [True, False])
def test_conv2d_transpose(use_mkldnn):
    w = Draws(1).normal(4, 3, 3, 2)
    geometry = {"stride": (2, 3), "padding": ((1, 3), (0, 1)), "dilation": (2, 1), "groups": 2}
    got = ops.conv2d_transpose(
        X, w, bias=BIAS, output_padding=(1, 2), fuse_relu=True, use_mkldnn=use_mkldnn, **geometry
    )
    assert_close(got, np.maximum(ref.conv2d_transpose(X, w, extra=(1, 2), **geometry) + channels(BIAS), 0))


@pytest.mark.parametrize("window", [1, 3])
def test_same_padding_transposes_the_same_convolution(window):
    w = Draws(1).normal(4, 3, window, window)
    conv = functools.partial(ops.conv2d, w=w, stride=2, padding="SAME")
    (want,) = jax.linear_transpose(conv, jnp.zeros((2, 3, 14, 12)))(jnp.asarray(X))
    assert_close(ops.conv2d_transpose(X, w, stride=2, padding="SAME"), np.asarray(want))


def test_bias_then_residual_then_relu_in_both_data_formats():
    want = np.maximum(CONV + channels(BIAS) + RESIDUAL, 0)
    assert_close(
        ops.conv2d(X, W, bias=BIAS, residual=RESIDUAL, fuse_relu=True, fuse_residual_connection=True), want
    )
    got = ops.conv2d(
        nhwc(X), W, bias=BIAS, residual=nhwc(RESIDUAL), fuse_activation="relu", data_format="NHWC"
    )
    assert_close(got, nhwc(want))


@pytest.mark.parametrize(
    ("name", "coefficients"),
    [(name, ()) for name in ref.ACTIVATIONS if name != "clip"]
    + [(name, (0.3,)) for name in ("relu", "leaky_relu", "swish")]
    + [(name, (0.2, 0.9)) for name in ("clip", "relu6", "hard_sigmoid", "hard_swish")],
)
def test_activations_and_their_coefficients(name, coefficients):
    x = np.linspace(0 if name == "sqrt" else -8, 8, 33, dtype=np.float32)
    given = dict(zip(("fuse_alpha", "fuse_beta"), coefficients, strict=False))
    assert_close(
        ops.mul(x, 1.0, fuse_activation=name, **given), ref.ACTIVATIONS[name](x.astype(float), *coefficients)
    )


def test_paddles_zero_coefficients_are_accepted():
    got = ops.conv2d(X, W, fuse_activation="tanh", fuse_alpha=0.0, fuse_beta=0.0)
    assert_close(got, np.tanh(CONV))


def test_matmul_scales_after_its_activation():
    residual = Draws(1).normal(2, 5, 6)
    got = ops.matmul(A, B, bias=BIAS, residual=residual, fuse_activation="tanh", fused_output_scale=3.0)
    assert_close(got, 3 * np.tanh(PRODUCT + BIAS + residual))


def test_matmul_splits_and_merges_heads():
    keys = Draws(1).normal(2, 3, 8)
    got = ops.matmul(
        A,
        keys,
        fused_reshape_X=[0, 0, 2, 4],
        fused_transpose_X=[0, 2, 1, 3],
        fused_reshape_Y=[0, -1, 2, 4],
        fused_transpose_Y=[0, 2, 3, 1],
        fused_transpose_Out=[0, 2, 1, 3],
        fused_reshape_Out=[0, 0, -1],
    )
    want = np.einsum("bqhd,bkhd->bqhk", A.reshape(2, 5, 2, 4), keys.reshape(2, 3, 2, 4))
    assert_close(got, want.reshape(2, 5, 6))


def test_softplus():
    assert_close(ops.softplus(X, beta=2.0, threshold=1.0), np.where(2 * X > 1, X, ref.softplus(2 * X) / 2))
    got = ops.softplus(
        X,
        fuse_activation_type="clip",
        fuse_activation_alpha=0.5,
        fuse_activation_beta=1.5,
        fuse_activation_scale=2.0,
    )
    assert_close(got, 2 * np.clip(ref.softplus(X), 0.5, 1.5))


def test_operands_in_different_layouts():
    y = Draws(1).normal(*X.shape)
    assert_close(ops.add(X, nhwc(y), x_data_format="NCHW", y_data_format="NHWC"), X + y)
    assert_close(ops.mul(nhwc(X), y, x_data_format="NHWC", y_data_format="NCHW"), nhwc(X * y))


def test_batch_norm_in_training_and_inference():
    x = X + 100
    scale, bias, mean, variance = vectors = Draws(1).uniform(0.5, 2, 4, 4)

    def normalized(mean, variance):
        return (x - channels(mean)) / channels(np.sqrt(variance + 1e-3)) * channels(scale) + channels(bias)

    batch = x.astype(float).mean((0, 2, 3)), x.astype(float).var((0, 2, 3))
    got = ops.batch_norm(x, *vectors, momentum=0.8, epsilon=1e-3, fuse_with_relu=True)
    assert_close(got.y, np.maximum(normalized(*batch), 0), 1e-4)
    assert_close(got.mean, 0.8 * mean + 0.2 * batch[0])
    assert_close(got.variance, 0.8 * variance + 0.2 * batch[1])
    got = ops.batch_norm(nhwc(x), *vectors, epsilon=1e-3, is_test=True, data_format="NHWC")
    assert_close(got.y, nhwc(normalized(mean, variance)))
    np.testing.assert_array_equal(got[1:], vectors[2:])


@pytest.mark.parametrize("use_mkldnn", [True, False])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_conv2d_grad(groups, use_mkldnn):
    draw = Draws(1)
    x, w, g = draw.normal(2, 4, 15, 15), draw.normal(4, 4 // groups, 3, 3), draw.normal(2, 4, 7, 7)
    geometry = {"stride": (2, 2), "groups": groups}
    got = ops.conv2d_grad(x, w, g, bias=BIAS[:4], use_mkldnn=use_mkldnn, **geometry)
    assert_close(got.x, ref.conv2d_transpose(g, w, **geometry))
    assert_close(got.w, ref.filter_gradient(x, w, g, **geometry))
    assert_close(got.bias, g.sum((0, 2, 3)))


def test_use_addto_accumulates_in_the_donated_buffer():
    @functools.partial(jax.jit, donate_argnums=0)
    def accumulate(buffer, x, w, g):
        return ops.conv2d_grad(x, w, g, addto=buffer, use_addto=True).x

    buffer = jnp.ones(X.shape)
    address = buffer.unsafe_buffer_pointer()
    got = accumulate(buffer, X, W, RESIDUAL)
    assert got.unsafe_buffer_pointer() == address
    assert_close(got, 1 + ref.conv2d_transpose(RESIDUAL, W, (1, 1)))


def test_relu_before_a_depthwise_convolution_is_not_saved():
    x, w, g = jnp.asarray(X), W[:4, :1], RESIDUAL[:, :4]
    options = {"groups": 4, "fuse_relu_before_depthwise_conv": True}
    y, pull = jax.vjp(functools.partial(ops.conv2d, **options), x, w)
    assert_close(y, ref.conv2d(np.maximum(X, 0), w, groups=4))
    saved = [a for a in jax.tree.leaves(pull) if np.shape(a) == X.shape]
    assert [np.array_equal(a, X) for a in saved] == [True]
    for dx, dw, *_ in pull(jnp.asarray(g)), ops.conv2d_grad(x, w, g, **options):
        assert_close(dx, (X > 0) * ref.conv2d_transpose(g, w, (1, 1), groups=4))
        assert_close(dw, ref.filter_gradient(np.maximum(X, 0), w, g, groups=4))


@pytest.mark.parametrize(
    ("op", "operands", "plain"),
    [
        (ops.conv2d, (X, W), ref.conv2d),
        (ops.matmul, (A, B), np.matmul),
        (ops.add, (X, X[::-1]), np.add),
        (ops.softplus, (X,), ref.softplus),
    ],
)
def test_bfloat16_rounds_the_operands_and_the_result(op, operands, plain):
    want = plain(*map(ref.bfloat16, operands))
    wide = op(*operands, mkldnn_data_type="bfloat16", force_fp32_output=True)
    half = op(*operands, mkldnn_data_type="bfloat16")
    assert (wide.dtype, half.dtype) == (jnp.float32, jnp.bfloat16)
    assert_close(wide, want)
    assert_close(half, want, 1e-2)
    assert np.abs(wide - plain(*operands)).max() > 1e-3


def test_float32_widens_half_operands():
    got = ops.matmul(A.astype(jnp.bfloat16), B.astype(jnp.bfloat16), mkldnn_data_type="float32")
    assert_close(got, ref.bfloat16(A) @ ref.bfloat16(B))


@pytest.mark.parametrize("use_mkldnn", [True, False])
def test_an_empty_batch(use_mkldnn):
    assert ops.conv2d(X[:0], W, bias=BIAS, use_mkldnn=use_mkldnn).shape == (0, 6, 5, 4)
