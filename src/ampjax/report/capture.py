"""Getting hold of a decorated function's float32 program without running it."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ampjax import modules
from ampjax.api import Recipe
from ampjax.core.graph import Graph
from ampjax.core.tracing import from_jaxpr
from ampjax.core.walker import evaluate
from ampjax.policy import Policy
from ampjax.transforms.context import Context


@dataclasses.dataclass(frozen=True)
class Captured:
    jaxpr: Any
    policy: Policy
    arrays: Sequence[Any]
    paths: Sequence[str]  # Of each array.
    parts: Sequence[str]  # For each output, the part of the result that it belongs to.

    def fresh(self, **options: Any) -> tuple[Graph, Context]:
        """A graph for passes to edit, under the function's policy with `options` changed."""
        graph = from_jaxpr(self.jaxpr)
        paths = dict(zip(graph.inputs, self.paths, strict=True))
        return graph, Context(dataclasses.replace(self.policy, **options), paths)

    @functools.cached_property
    def has_backward_pass(self) -> bool:
        return any(origin.backward for _, origin in from_jaxpr(self.jaxpr).walk())


def recipe_of(fn: Any, args: Sequence[Any], caller: str) -> tuple[Recipe, Sequence[Any]]:
    """The recipe of a decorated function, and its arguments with `self` first if it is a bound method."""
    recipe = getattr(fn, "recipe", None)
    if isinstance(fn, types.MethodType) and isinstance(recipe, Recipe):
        return recipe, (fn.__self__, *args)
    # functools.wraps copies the attribute to wrappers, such as jax.jit's, that the recipe knows nothing of.
    if not isinstance(recipe, Recipe) or getattr(fn, "__wrapped__", None) is not recipe.fn:
        raise TypeError(
            f"{caller} needs a function whose outermost decorator is amp_jit or amp, but got {fn!r}. "
            f"Try {caller}(amp_jit(fn, level='O2'), ...)."
        )
    return recipe, args


class _Traced(Exception):
    """Ends a call once it is traced, before any state changes or any buffer is donated."""


def capture(recipe: Recipe, args: Sequence[Any], kwargs: dict[str, Any]) -> Captured:
    found = []

    def stop(graph: Graph, context: Context, arrays: Sequence[Any]) -> Any:
        jaxpr = jax.make_jaxpr(lambda *xs: evaluate(graph, xs))(*(v.aval for v in graph.inputs))
        parts = list(map(_part, context.results))
        found.append(Captured(jaxpr, context.policy, arrays, list(context.paths.values()), parts))
        raise _Traced

    if recipe.jit_options is not None:
        traced = functools.partial(_scalars_as_arrays, recipe.arguments("static"))
        args, kwargs = (
            [traced(*item) for item in enumerate(args)],
            {k: traced(k, v) for k, v in kwargs.items()},
        )
    try:
        dataclasses.replace(recipe, jit_options=None, run=stop).build()(*args, **kwargs)
    except _Traced:
        return found[0]
    raise AssertionError("The function was not traced.")


def _scalars_as_arrays(static: set[int | str], key: int | str, argument: Any) -> Any:
    def convert(x: Any) -> Any:
        return jnp.asarray(x) if jnp.isscalar(x) and not isinstance(x, str) else x

    return argument if key in static else jax.tree.map(convert, argument, is_leaf=modules.is_whole)


def _part(keys: tuple[Any, ...]) -> str:
    """Keys lead into (result, new state of modules). Each element of a returned tuple is a part."""
    if keys[0].idx:
        return "updated modules"
    in_tuple = len(keys) > 1 and isinstance(keys[1], jax.tree_util.SequenceKey)
    return f"result[{keys[1].idx}]" if in_tuple else "result"
