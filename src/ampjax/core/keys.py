"""Dictionary keys for parameters and functions, by which equal layers share work."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any


class Identity:
    """A key that compares by identity, and keeps its object alive so that the identity stays taken."""

    def __init__(self, target: Any):
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.target is other.target


def key_of(x: Any) -> Hashable:
    """Containers and partials compare by their contents, and what cannot be hashed by identity."""
    if isinstance(x, dict):
        # A scatter's combiner is a few equations, and another object each time that JAX's cache misses.
        return tuple((k, str(x[k]) if k == "update_jaxpr" else key_of(x[k])) for k in sorted(x, key=str))
    if isinstance(x, list | tuple):
        return tuple(map(key_of, x))
    if isinstance(x, functools.partial):
        return key_of((x.func, x.args, x.keywords))
    try:
        hash(x)
    except TypeError:
        return Identity(x)
    return x
