"""The operation table, which is the vocabulary of every kernel, and the descriptors."""

from ampjax.operations.descriptors import ActivationDescriptor, TensorDescriptor
from ampjax.operations.registry import activation, operations
from ampjax.operations.table import Operation, OperationTable

__all__ = [
    "ActivationDescriptor",
    "Operation",
    "OperationTable",
    "TensorDescriptor",
    "activation",
    "operations",
]
