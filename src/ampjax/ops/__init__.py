"""Fused ops to call directly, and the table of operations that kernels are made of."""

from ampjax.operations import ActivationDescriptor, Operation, TensorDescriptor, operations
from ampjax.ops.attention import attention
from ampjax.ops.attributed import (
    ATTRIBUTES,
    DEFAULTS,
    EXTRA_INPUTS,
    Attributes,
    Property,
    add,
    batch_norm,
    conv2d,
    conv2d_grad,
    conv2d_transpose,
    int8_scale,
    matmul,
    mul,
    quantize,
    softplus,
)
from ampjax.ops.blocks import bias_activation, gated_activation, residual_layer_norm, residual_rms_norm
from ampjax.ops.fusion import fuse

__all__ = [
    "ATTRIBUTES",
    "DEFAULTS",
    "EXTRA_INPUTS",
    "ActivationDescriptor",
    "Attributes",
    "Operation",
    "Property",
    "TensorDescriptor",
    "add",
    "attention",
    "batch_norm",
    "bias_activation",
    "conv2d",
    "conv2d_grad",
    "conv2d_transpose",
    "fuse",
    "gated_activation",
    "int8_scale",
    "matmul",
    "mul",
    "operations",
    "quantize",
    "residual_layer_norm",
    "residual_rms_norm",
    "softplus",
]
