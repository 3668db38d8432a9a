import numpy as np
import pytest

from ampjax import amp_jit, ops
from tests.ops.attributed import reference as ref
from tests.ops.attributed.reference import assert_close, channels, nhwc, saturate
from tests.support import Draws

draw = Draws()
X, W, BIAS, RESIDUAL = (
    draw.normal(2, 4, 7, 6),
    draw.normal(6, 4, 3, 3),
    draw.normal(6),
    draw.normal(2, 6, 5, 4),
)
S_IN, S_W, S_R, S_OUT = 41.3, draw.uniform(20, 60, 6).astype(float), 30.7, 9.1
QX, QW, QR = saturate(X * S_IN), saturate(W * channels(S_W)[..., None]), saturate(RESIDUAL * S_R)
SUMS = ref.conv2d(QX, QW)
REAL = (SUMS + channels(np.rint(BIAS * S_IN * S_W))) / channels(S_IN * S_W) + QR / S_R
INT8 = {"mkldnn_data_type": "int8"}
SCALES = INT8 | {"Scale_in": S_IN, "Scale_weights": S_W}


def conv(x=QX, w=QW, bias=BIAS, residual=QR, **attributes):
    return ops.conv2d(x, w, bias=bias, residual=residual, Scale_in_eltwise=S_R, **SCALES, **attributes)


@pytest.mark.parametrize(
    ("activation", "dtype"), [("", np.int8), ("relu", np.uint8), ("relu6", np.uint8), ("swish", np.int8)]
)
def test_conv2d_follows_the_formula(activation, dtype):
    real = ref.ACTIVATIONS[activation](REAL) if activation else REAL
    assert_close(conv(Scale_out=S_OUT, fuse_activation=activation), saturate(S_OUT * real, dtype))


def test_a_leaky_relu_keeps_its_sign():
    got = conv(Scale_out=S_OUT, fuse_activation="relu", fuse_alpha=0.5)
    assert_close(got, saturate(S_OUT * ref.ACTIVATIONS["relu"](REAL, 0.5)))


def test_float_operands_are_quantised_and_an_int32_bias_is_not():
    assert_close(conv(X, W, BIAS, RESIDUAL, force_fp32_output=True), REAL, 1e-6)
    assert_close(conv(bias=np.rint(BIAS * S_IN * S_W).astype(np.int32), force_fp32_output=True), REAL, 1e-6)
    assert_close(
        conv(nhwc(QX), residual=nhwc(QR), data_format="NHWC", force_fp32_output=True), nhwc(REAL), 1e-6
    )


def test_a_float_residual_without_a_scale_is_not_rounded():
    got = ops.conv2d(QX, QW, residual=RESIDUAL, force_fp32_output=True, **SCALES)
    assert_close(got, SUMS / channels(S_IN * S_W) + RESIDUAL)


def test_derived_scales_can_be_given():
    bias_scales, shift = 100 * S_W, 0.01 / S_W
    got = conv(
        fuse_relu=True,
        Bias_scales=bias_scales,
        Output_shift_scale=shift,
        Sum_scale=0.11,
        Activation_scale=7.0,
    )
    inner = (SUMS + channels(np.rint(BIAS * bias_scales))) * channels(shift) + 0.11 * QR
    assert_close(got, saturate(7 * np.maximum(inner, 0), np.uint8))


@pytest.mark.parametrize("use_mkldnn", [True, False])
@pytest.mark.parametrize("groups", [1, 4])
def test_uint8_input_is_exact_at_padded_edges(groups, use_mkldnn):
    x, w = QX.view(np.uint8), QW[:4, : 4 // groups]
    geometry = {"stride": (2, 2), "padding": ((1, 0), (2, 1)), "groups": groups}
    options = INT8 | {"force_fp32_output": True, "use_mkldnn": use_mkldnn}
    np.testing.assert_array_equal(ops.conv2d(x, w, **geometry, **options), ref.conv2d(x, w, **geometry))
    got = ops.conv2d_transpose(x, w, **geometry, **options)
    np.testing.assert_array_equal(got, ref.conv2d_transpose(x, w, **geometry))


def test_sums_are_int32():
    """They climb far past 2^24 and come back to 1, which float32 would lose."""
    x = np.full(8193, 127, np.int8)
    w = np.concatenate([x[:4096], [1], -x[:4096]]).astype(np.int8)
    x[4096] = 1
    assert ops.matmul(x, w, **INT8) == 1
    assert ops.conv2d(x.reshape(1, -1, 1, 1), w.reshape(1, -1, 1, 1), **INT8).item() == 1


@pytest.mark.parametrize("dtypes", [("int8", "uint8"), ("uint8", "int8"), ("uint8", "uint8")])
@pytest.mark.parametrize("shapes", [((2, 3, 8), (8, 5)), ((8,), (2, 8, 5)), ((3, 8), (8,))])
def test_matmul_of_any_bytes_is_exact(shapes, dtypes):
    x, y = (Draws(len(s)).integers(256, *s).astype(dtype) for s, dtype in zip(shapes, dtypes, strict=True))
    np.testing.assert_array_equal(ops.matmul(x, y, force_fp32_output=True, **INT8), x.astype(int) @ y)


def test_matmul_follows_the_formula():
    x, y, residual = QX.reshape(-1, 6)[:20], QW.reshape(-1, 6)[:6], QR.reshape(-1, 6)[:20]
    scales = {"Scale_x": S_IN, "Scale_y": S_W, "Scale_in_eltwise": S_R, "Scale_out": S_OUT}
    got = ops.matmul(
        x, y, bias=BIAS, residual=residual, fuse_activation="gelu", fused_output_scale=3.0, **INT8, **scales
    )
    real = ref.ACTIVATIONS["gelu"](x.astype(int) @ y / (S_IN * S_W) + BIAS + residual / S_R)
    assert_close(got, saturate(S_OUT * 3 * real))


@pytest.mark.parametrize(("op", "plain"), [(ops.add, np.add), (ops.mul, np.multiply)])
def test_add_and_mul_follow_the_formula(op, plain):
    got = op(QX, X[::-1], scale_x=S_IN, scale_y=S_R, scale_out=50.3, **INT8)
    assert_close(got, saturate(50.3 * plain(QX / S_IN, saturate(X[::-1] * S_R) / S_R)))


def test_no_level_touches_an_int8_op():
    def fn(x, w, bias):
        return conv(x, w, bias, force_fp32_output=True)

    assert_close(amp_jit(fn, level="O3")(X, W, BIAS), REAL, 1e-6)


def test_scales_from_samples_fill_the_range():
    w = W.copy()
    w[2] = 0
    peaks = np.abs(np.asarray(ops.quantize(w, ops.int8_scale(w, axis=0)))).max((1, 2, 3))
    assert peaks.tolist() == [127, 127, 0, 127, 127, 127]
    assert ops.int8_scale(np.arange(101), dtype="uint8", quantile=0.5) == 255 / 50
    with pytest.raises(ValueError, match="finite"):
        ops.int8_scale(np.array([np.inf]))


def test_quantize_saturates():
    x = np.array([-np.inf, -1e10, -0.5, 1.5, 300, np.inf, np.nan])
    assert ops.quantize(x, 1.0).tolist() == [-128, -128, 0, 2, 127, 127, 0]
    assert ops.quantize(x, 1.0, dtype="uint8").tolist() == [0, 0, 0, 2, 255, 255, 0]
