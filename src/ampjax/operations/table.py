"""An operation, and the table that holds them."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

Expression = Callable[..., Any]

ELEMENTWISE = "elementwise"
VARIADIC = -1  # As an operand count: one or more, which share one gradient expression.
REQUIRED = object()  # As a default: the caller must give the parameter.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Operation:
    """An elementwise function and its gradients, written with `jax.numpy`.

    `forward(*operands)` gives the result z. With g its cotangent, `gradients[i](g, z, *operands)`
    gives the cotangent of operand i; None says that it has none. Both also get, as keywords, the
    static parameters that `defaults` names. Calling an operation uses these gradients.

    >>> softsign = Operation(
    ...     "softsign", 1, lambda x: x / (1 + abs(x)), [lambda g, z, x: g * (1 - abs(z)) ** 2]
    ... )
    >>> float(softsign(1.0)), float(jax.grad(softsign)(1.0))
    (0.5, 0.25)
    """

    name: str
    num_operands: int
    forward: Expression
    gradients: Sequence[Expression | None]
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ("z",)
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    type: str = ELEMENTWISE

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise TypeError(f"An operation's name must be a non-empty string, but got {self.name!r}.")
        if self.type != ELEMENTWISE:
            raise ValueError(f"{self.name!r} has type {self.type!r}, but the only type is {ELEMENTWISE!r}.")
        if not isinstance(self.num_operands, int) or (self.num_operands < 1 and not self.variadic):
            raise ValueError(
                f"{self.name!r} has num_operands={self.num_operands!r}. Give 1 or more, or -1 for any number."
            )
        if not callable(self.forward):
            raise TypeError(f"{self.name!r} needs one function as its forward, but got {self.forward!r}.")
        count = abs(self.num_operands)
        unnamed = ("x", "y")[:count] if count <= 2 else tuple(f"x{i}" for i in range(count))
        self._set_tuple("gradients", self.gradients, count)
        self._set_tuple("input_names", self.input_names or unnamed, count)
        self._set_tuple("output_names", self.output_names, 1)
        if not all(gradient is None or callable(gradient) for gradient in self.gradients):
            raise TypeError(
                f"Each gradient of {self.name!r} must be a function (g, z, *operands) or None, "
                f"but got {self.gradients!r}."
            )
        object.__setattr__(self, "defaults", MappingProxyType(dict(self.defaults)))

    def _set_tuple(self, field: str, given: Any, count: int) -> None:
        items = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
        if len(items) != count:
            raise ValueError(f"{self.name!r} needs {count} of {field}, but got {len(items)}.")
        object.__setattr__(self, field, items)

    @property
    def variadic(self) -> bool:
        return self.num_operands == VARIADIC

    def takes(self, num_operands: int) -> bool:
        return num_operands == self.num_operands or (self.variadic and num_operands >= 1)

    def parameters(self, **given: Any) -> dict[str, Any]:
        """The static parameters, with defaults for those that are missing or None."""
        given = {name: value for name, value in given.items() if value is not None}
        if unknown := given.keys() - self.defaults.keys():
            takes = ", ".join(self.defaults) or "no parameters"
            raise TypeError(f"{self.name!r} takes {takes}, but got {', '.join(sorted(unknown))}.")
        params = {**self.defaults, **given}
        if missing := [name for name, value in params.items() if value is REQUIRED]:
            raise TypeError(f"{self.name!r} needs a value for {' and '.join(missing)}.")
        return params

    def __call__(self, *operands: Any, **given: Any) -> jax.Array:
        if not self.takes(len(operands)):
            wanted = "one or more" if self.variadic else self.num_operands
            raise TypeError(f"{self.name!r} takes {wanted} operand(s), but got {len(operands)}.")
        params = self.parameters(**given)
        gradients = tuple(self.gradients) * (len(operands) if self.variadic else 1)

        def forward(*xs: Any) -> Any:
            return self.forward(*xs, **params)

        # Elementwise Jacobians are diagonal, so what pulls a cotangent back also pushes a tangent forward.
        def jvp(xs: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
            z = apply(*xs)
            terms = [
                gradient(_spread(tangent, z), z, *xs, **params)
                for gradient, tangent in zip(gradients, tangents, strict=True)
                if gradient and not isinstance(tangent, SymbolicZero) and jnp.issubdtype(z.dtype, jnp.inexact)
            ]
            if not terms:
                return z, SymbolicZero(jax.typeof(z).to_tangent_aval())
            return z, functools.reduce(operator.add, terms).astype(z.dtype)

        forward.__name__ = self.name
        apply = jax.custom_jvp(forward)
        apply.defjvp(jvp, symbolic_zeros=True)
        return apply(*map(jnp.asarray, operands))

    def __repr__(self) -> str:
        return f"<Operation {self.name}({', '.join([*self.input_names, *self.defaults])})>"


def _spread(tangent: jax.Array, z: jax.Array) -> jax.Array:
    """`tangent` with the shape of `z`, and with its sharding, which a broadcast would not give it."""
    wanted = jax.typeof(z).update(dtype=tangent.dtype, weak_type=jax.typeof(tangent).weak_type)
    return tangent if jax.typeof(tangent) == wanted else tangent * jnp.ones_like(z, tangent.dtype)


class OperationTable:
    """Operations by name. It only grows, so no compiled function goes stale."""

    def __init__(self, entries: Iterable[Operation] = ()):
        self._entries: dict[str, Operation] = {}
        self._lock = threading.Lock()
        for entry in entries:
            self.insert(entry)

    def find(self, type: str = ELEMENTWISE, num_operands: int | None = None) -> frozenset[str]:
        """The names of the operations of a type and, if it is given, with that operand count."""
        return frozenset(
            op.name for op in self if op.type == type and num_operands in (None, op.num_operands)
        )

    def has(self, name: str) -> bool:
        return name in self._entries

    __contains__ = has

    def get(self, name: str) -> Operation:
        if not self.has(name):
            near = difflib.get_close_matches(str(name), self._entries, n=1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise ValueError(
                f"{name!r} is not in the operation table.{hint} Add it with operations.insert, "
                f"or use one of: {', '.join(sorted(self._entries))}."
            )
        return self._entries[name]

    def insert(self, operation: Operation) -> Operation:
        """Adds an operation, and returns it."""
        if not isinstance(operation, Operation):
            raise TypeError(f"insert takes an Operation, but got {operation!r}.")
        with self._lock:
            if self._entries.setdefault(operation.name, operation) is not operation:
                raise ValueError(
                    f"The table already has {operation.name!r}, which compiled functions may be using. "
                    "Choose another name."
                )
        return operation

    def __iter__(self) -> Iterator[Operation]:
        return iter(tuple(self._entries.values()))

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"OperationTable({', '.join(sorted(self._entries))})"
