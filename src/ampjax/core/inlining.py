"""Rules for a primitive that may be replaced by its `jaxpr` parameter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad


def run(*args: Any, jaxpr: Any, **_: Any) -> list[Any]:
    return jaxpr_as_fun(jaxpr)(*args)


def jvp(args: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any, **_: Any) -> tuple[Any, Any]:
    moving = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}
    return jax.jvp(_of_some(jaxpr, args), [{i: args[i] for i in moving}], [moving])


def transpose(cotangents: Sequence[Any], *args: Any, jaxpr: Any, **_: Any) -> list[Any]:
    types = {i: arg.aval for i, arg in enumerate(args) if ad.is_undefined_primal(arg)}
    (pulled,) = jax.linear_transpose(_of_some(jaxpr, args), types)(
        list(map(ad.instantiate_zeros, cotangents))
    )
    return [pulled.get(i) for i in range(len(args))]


def _of_some(jaxpr: Any, args: Sequence[Any]) -> Callable[[dict[int, Any]], list[Any]]:
    return lambda some: run(*(some.get(i, arg) for i, arg in enumerate(args)), jaxpr=jaxpr)
