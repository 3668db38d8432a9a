"""Masks and biases as elementwise formulas over small parts, so that any block can be computed alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

# Primitives, by the name that NumPy and jax.numpy share for them.
_RENAMED = {
    "add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "rem": "fmod", "neg": "negative",
    "abs": "abs", "sign": "sign", "max": "maximum", "min": "minimum", "pow": "power", "sqrt": "sqrt",
    "exp": "exp", "log": "log", "tanh": "tanh", "floor": "floor", "square": "square",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "not": "invert",
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal",
    "gt": "greater", "ge": "greater_equal",
}  # fmt: skip
OPERATIONS = frozenset({*_RENAMED, "rsqrt", "select_n", "convert_element_type"})


def compute(xp: Any, op: str, args: Sequence[Any], dtype: Any) -> Any:
    """One of `OPERATIONS`, with `xp` either NumPy or jax.numpy."""
    if op == "select_n":
        result = xp.where(args[0], args[2], args[1])
    elif op == "rsqrt":
        result = 1 / xp.sqrt(args[0])
    elif op == "div" and xp.issubdtype(dtype, xp.integer):  # XLA rounds towards zero.
        result = (args[0] - xp.fmod(*args)) // args[1]
    else:
        result = args[0] if op == "convert_element_type" else getattr(xp, _RENAMED[op])(*args)
    return xp.asarray(result).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Formula:
    """An operation on formulas, or a leaf.

    Leaves are "number" (`leaf` is its value), "input" (its index among the op's arguments) and
    "position" (the labels that it counts along).
    """

    op: str
    dtype: Any
    args: tuple[Formula, ...] = ()
    leaf: Any = None

    def evaluate(self, xp: Any, read: Callable[[Formula], Any]) -> Any:
        if self.op == "number":
            return xp.asarray(self.leaf, self.dtype)
        if not self.args:
            return read(self)
        return compute(xp, self.op, [arg.evaluate(xp, read) for arg in self.args], self.dtype)

    def with_parts(self, change: Callable[[Formula], Formula]) -> Formula:
        if self.args or self.op == "number":
            return dataclasses.replace(self, args=tuple(arg.with_parts(change) for arg in self.args))
        return change(self)

    def parts(self) -> Iterator[Formula]:
        """The leaves that are arrays."""
        if not self.args and self.op != "number":
            yield self
        for arg in self.args:
            yield from arg.parts()
