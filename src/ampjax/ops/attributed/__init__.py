"""Convolutions, matmuls and their companions, with PaddlePaddle's extra attributes."""

from ampjax.ops.attributed.checker import Attributes
from ampjax.ops.attributed.convolution import conv2d, conv2d_grad, conv2d_transpose
from ampjax.ops.attributed.matmul import matmul
from ampjax.ops.attributed.pointwise import add, batch_norm, mul, softplus
from ampjax.ops.attributed.quantization import int8_scale, quantize
from ampjax.ops.attributed.table import ATTRIBUTES, DEFAULTS, EXTRA_INPUTS, Property

__all__ = [
    "ATTRIBUTES",
    "DEFAULTS",
    "EXTRA_INPUTS",
    "Attributes",
    "Property",
    "add",
    "batch_norm",
    "conv2d",
    "conv2d_grad",
    "conv2d_transpose",
    "int8_scale",
    "matmul",
    "mul",
    "quantize",
    "softplus",
]
