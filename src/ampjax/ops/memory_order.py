"""Fixes the order of an array's axes in a GPU's memory. It is for lowerings, so it has no derivative."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import jax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive
from jax.interpreters import mlir


def stored_as(x: jax.Array, major_to_minor: Iterable[int]) -> jax.Array:
    return _stored_as_p.bind(x, order=tuple(major_to_minor))


def _lower(context: Any, x: Any, order: tuple[int, ...]) -> Any:
    if context.module_context.lowering_parameters.for_export:  # It cannot serialise the constraint.
        return [x]
    constrain = functools.partial(with_layout_constraint, layouts=Layout(order))
    return mlir.lower_fun(constrain, multiple_results=False)(context, x)


_stored_as_p = Primitive("stored_as")
_stored_as_p.def_impl(lambda x, order: x)
_stored_as_p.def_abstract_eval(lambda x, order: x)
mlir.register_lowering(_stored_as_p, _lower)
