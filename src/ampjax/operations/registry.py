"""The one table of the process."""

from __future__ import annotations

import functools
from collections.abc import Callable

from jax import Array

from ampjax.operations import activations, arithmetic
from ampjax.operations.table import OperationTable

operations = OperationTable((*arithmetic.ENTRIES, *activations.ENTRIES))


def activation(name: str, alpha: float | None = None, beta: float | None = None) -> Callable[[Array], Array]:
    """A one-operand entry of the table, with its coefficients checked and filled in.

    >>> float(activation("leaky_relu")(-100.0)), float(activation("clip", -1, 1)(5.0))
    (-1.0, 1.0)
    """
    operation = operations.get(name)
    if not operation.takes(1):
        raise ValueError(f"An activation has one operand, but {name!r} has {operation.num_operands}.")
    return functools.partial(operation, **operation.parameters(alpha=alpha, beta=beta))
