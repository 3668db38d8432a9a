"""The types that an attribute can have."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np


class Kind(NamedTuple):
    expected: str
    has_type: Callable[[Any], bool]
    in_range: Callable[[Any], bool] = lambda value: True
    convert: Callable[[Any], Any] = lambda value: value

    def parse(self, name: str, value: Any) -> Any:
        """`value` as a hashable Python value."""
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
            raise TypeError(f"{name}= is static and must be {self.expected}, but got a traced value.")
        plain = _plain(value)
        if not self.has_type(plain):
            raise TypeError(f"{name}= must be {self.expected}, but got {value!r}.")
        if not self.in_range(plain):
            raise ValueError(f"{name}= must be {self.expected}, but got {value!r}.")
        return self.convert(plain)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = value.tolist()
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_scale(value: float) -> bool:
    return 0 < value < math.inf


def _are_integers(value: Any) -> bool:
    return isinstance(value, tuple) and all(map(is_integer, value))


def listed(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def one_of(*choices: str) -> Kind:
    expected = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
    return Kind(expected, lambda value: isinstance(value, str), choices.__contains__)


def pair(least: int) -> Kind:
    """One integer for both spatial axes, or one for each."""
    return Kind(
        f"an integer of {least} or more, or a pair of them",
        lambda value: _are_integers(listed(value)),
        lambda value: len(listed(value)) in (1, 2) and min(listed(value)) >= least,
        lambda value: (listed(value) * 2)[:2],
    )


FLAG = Kind("True or False", lambda value: isinstance(value, bool))
NAME = Kind("an activation's name", lambda value: isinstance(value, str))
NUMBER = Kind("a number", _is_number, lambda value: not math.isnan(value), float)
FRACTION = Kind("a number from 0 to 1", _is_number, lambda value: 0 <= value <= 1, float)
COUNT = Kind("an integer of 0 or more", is_integer, lambda value: value >= 0)
POSITIVE_COUNT = Kind("a positive integer", is_integer, lambda value: value > 0)
INTEGERS = Kind("a list of integers", _are_integers)
SCALE = Kind("a positive number", _is_number, _is_scale, float)
SCALES = Kind(
    "a positive number, or a list of them",
    lambda value: all(map(_is_number, listed(value))),
    lambda value: value != () and all(map(_is_scale, listed(value))),
    lambda value: tuple(map(float, listed(value))),
)
