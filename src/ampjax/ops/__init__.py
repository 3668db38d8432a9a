"""Fused ops to call directly, and the table of operations that kernels are made of."""

from ampjax.operations import ActivationDescriptor, Operation, TensorDescriptor, operations
from ampjax.ops.blocks import bias_activation, gated_activation, residual_layer_norm, residual_rms_norm
from ampjax.ops.fusion import fuse

__all__ = [
    "ActivationDescriptor",
    "Operation",
    "TensorDescriptor",
    "bias_activation",
    "fuse",
    "gated_activation",
    "operations",
    "residual_layer_norm",
    "residual_rms_norm",
]
