import re
from pathlib import Path

import jax
import numpy as np
import pytest

from ampjax import ops
from ampjax.ops import ATTRIBUTES, DEFAULTS, Attributes, Property
from ampjax.ops.attributed.table import reference

X, W, Y = (np.ones(shape, np.float32) for shape in ((1, 4, 5, 5), (6, 4, 3, 3), (1, 6, 3, 3)))
OPERANDS = {
    "conv2d": (X, W),
    "conv2d_transpose": (Y, W),
    "conv2d_grad": (X, W, Y),
    "matmul": (X, X),
    "batch_norm": (X, *np.ones((4, 4), np.float32)),
    "softplus": (X,),
    "add": (X, X),
}
INT8 = {"mkldnn_data_type": "int8"}


def trace(op, given):
    return jax.eval_shape(lambda: getattr(ops, op)(*OPERANDS[op], **given))


def test_property_sets():
    both = ATTRIBUTES["is_test"].properties
    assert both == Property.ONEDNN | Property.GPUDNN
    assert both & Property.ONEDNN == both - Property.GPUDNN == Property.ONEDNN
    assert both ^ (Property.SCHEDULE | Property.GPUDNN) == Property.ONEDNN | Property.SCHEDULE
    assert Property.GPUDNN in both
    assert Property.SCHEDULE not in both
    assert both - both == ATTRIBUTES["use_quantizer"].properties == Property.DEPRECATED


def test_the_docs_hold_the_table():
    assert len(ATTRIBUTES) == 43
    assert reference() in (Path(__file__).parents[3] / "docs" / "attributes.md").read_text()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("op", OPERANDS)
def test_defaults_are_filled_in_and_may_be_spelled_out(op):
    assert dict(Attributes(op)) == DEFAULTS[op]
    assert trace(op, DEFAULTS[op]) == trace(op, {})


def test_equal_attributes_are_equal_keys():
    spellings = [Attributes("conv2d", Scale_weights=s) for s in (2, [2.0], np.array([2]), np.float32(2))]
    assert len({*spellings, Attributes("conv2d", Scale_weights=3)}) == 2


# fmt: off
MISTAKES = [
    ("conv2d", {"fuse_activaton": "relu"}, TypeError, "'fuse_activaton'. Did you mean 'fuse_activation'?"),
    ("conv2d", {"scale_out": 2.0}, TypeError, "scale_out=, which belongs to add, mul. Did you mean"),
    ("conv2d", {"fuse_relu": 1}, TypeError, "fuse_relu= must be True or False, but got 1."),
    ("conv2d", {"Scale_in": "2"}, TypeError, "Scale_in= must be a positive number, but got '2'."),
    ("conv2d", {"Scale_in": 0}, ValueError, "Scale_in= must be a positive number, but got 0."),
    ("conv2d", {"Scale_weights": []}, ValueError, "Scale_weights= must be a positive number, or a list"),
    ("conv2d", {"data_format": "CHWN"}, ValueError, "data_format= must be 'NCHW' or 'NHWC'"),
    ("conv2d", {"data_format": "NHWC"}, ValueError, "needs 4 channels, but x has shape (1, 4, 5, 5)"),
    ("conv2d", {"residual": X}, ValueError, "residual= must have the product's shape (1, 6, 3, 3)"),
    ("conv2d", {"bias": X}, ValueError, "bias= must have shape (6,)"),
    ("conv2d", {"Scale_weights": [1, 2], **INT8}, ValueError, "Scale_weights= must hold 1 scale, or 6"),
    ("conv2d", {"Output_shift_scale": [1, 2], **INT8}, ValueError, "Output_shift_scale= must hold 1"),
    ("conv2d", {"fuse_residual_connection": True}, ValueError, "but residual= is missing"),
    ("conv2d", {"fuse_residual_connection": False, "residual": Y}, ValueError, "but residual= is given"),
    ("conv2d", {"fuse_relu": True, "fuse_activation": "tanh"}, ValueError, "each name an activation"),
    ("conv2d", {"fuse_activation": "gleu"}, ValueError, "fuse_activation= must name an activation. 'gleu'"),
    ("conv2d", {"fuse_activation": "add"}, ValueError, "An activation has one operand"),
    ("conv2d", {"fuse_activation": "clip"}, ValueError, "fuse_alpha and fuse_beta: 'clip' needs a value"),
    ("conv2d", {"fuse_alpha": 0.5}, ValueError, "fuse_alpha=0.5 needs a fuse_activation"),
    ("conv2d", {"stride": 0}, ValueError, "stride= must be an integer of 1 or more"),
    ("conv2d", {"padding": (1, 2, 3)}, ValueError, "padding= must be 'SAME', 'VALID'"),
    ("conv2d", {"padding": ((1, 2),) * 4}, TypeError, "padding= must be 'SAME', 'VALID'"),
    ("conv2d", {"groups": 4}, ValueError, "groups=4 must divide"),
    ("conv2d", {"dilation": 3}, ValueError, "leaves no pixel of a (5, 5) image"),
    ("conv2d_transpose", {"output_padding": 1}, ValueError, "output_padding= must be less than the stride"),
    ("conv2d_grad", {"use_addto": True}, ValueError, "use_addto=True, but addto= is missing"),
    ("conv2d_grad", {"use_addto": True, "addto": Y}, ValueError, "addto= must have the shape of x"),
    ("conv2d_grad", {"stride": 2}, ValueError, "cotangent must have the result's shape (1, 6, 2, 2)"),
    ("conv2d_grad", {"is_test": True}, ValueError, "is_test=True"),
    ("matmul", {"bias": Y}, ValueError, "bias= must broadcast to the product's shape (1, 4, 5, 5)"),
    ("matmul", {"fused_reshape_X": [7, -1]}, ValueError, "fused_reshape_X= must be a shape for"),
    ("matmul", {"fused_reshape_Y": [4, -1]}, ValueError, "cannot multiply shapes (1, 4, 5, 5) and (4, 25)"),
    ("matmul", {"fused_transpose_Out": [1, 0]}, ValueError, "fused_transpose_Out= must list each axis"),
    ("matmul", {"Scale_y": [1, 2], **INT8}, ValueError, "Scale_y= must hold 1 scale, or 5"),
    ("softplus", INT8, ValueError, "must be 'float32' or 'bfloat16' for softplus"),
    ("batch_norm", {"data_format": "NHWC"}, ValueError, "scale must have shape (5,)"),
    ("add", {"y_data_format": "NHWC"}, ValueError, "Set both x_data_format= and y_data_format="),
]
# fmt: on


@pytest.mark.parametrize(("op", "given", "error", "text"), MISTAKES)
def test_errors_name_the_attribute_and_what_was_expected(op, given, error, text):
    with pytest.raises(error, match=re.escape(text)):
        trace(op, given)


def test_a_traced_attribute_is_an_error():
    with pytest.raises(TypeError, match="fused_output_scale= is static"):
        jax.jit(lambda scale: ops.add(X, X, fused_output_scale=scale))(2.0)


def test_bytes_need_int8():
    with pytest.raises(TypeError, match="set mkldnn_data_type='int8'"):
        ops.conv2d(X.astype(np.int8), W)


@pytest.mark.parametrize(
    ("op", "given", "reason"),
    [
        ("conv2d", {"use_quantizer": True}, "mkldnn_data_type"),
        ("conv2d", {"Scale_in": 2.0}, "scales are 1 unless"),
        ("conv2d", {"Scale_out": 2.0, "force_fp32_output": True, **INT8}, "unscaled"),
        ("conv2d", {"Sum_scale": 2.0, **INT8}, "no residual"),
        ("conv2d", {"Bias_scales": 2.0, **INT8}, "no bias"),
        ("conv2d", {"workspace_size_MB": 1}, "exhaustive_search"),
        ("conv2d", {"use_cudnn": True, **INT8}, "int32"),
        ("matmul", {"use_mkldnn": False}, "only CPU version"),
        ("matmul", {"use_cudnn": False}, "there is none"),
        ("add", {"use_cudnn": False, **INT8}, "no int8 kernel"),
    ],
)
def test_an_attribute_with_no_effect_warns_at_the_call(op, given, reason):
    with pytest.warns(match=f"{next(iter(given))}= has no effect.*{reason}") as caught:
        trace(op, given)
    assert [warning.filename for warning in caught] == [__file__]


def test_scales_are_one_outside_int8():
    with pytest.warns(match="scale_x"):
        np.testing.assert_array_equal(ops.add(X, X, scale_x=4.0), 2 * X)
