"""Fused ops to call directly, and the table of operations that kernels are made of."""

from ampjax.operations import ActivationDescriptor, Operation, TensorDescriptor, operations

__all__ = ["ActivationDescriptor", "Operation", "TensorDescriptor", "operations"]
