"""What `twice.py` does for a backward pass that is not traced yet: a norm and a SiLU as one operation.

Its tangent has two terms, which each recompute the activation's derivative from the norm's half input.
Transposed, one is the pass that takes the sums and the other the pass that writes the input's gradient.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ampjax.core.graph import Graph, Macro, Node, Value
from ampjax.core.primitives import ELEMENTWISE
from ampjax.core.walker import evaluate
from ampjax.transforms.convnets.affine import Affine
from ampjax.transforms.convnets.lazy import Expression, Lazy
from ampjax.transforms.convnets.moments import Norm, Run, partial_sums, widened
from ampjax.transforms.convnets.twice import longest_run
from ampjax.transforms.recompute import is_cheap, is_costly

_MOST_STEPS = 32


def replacements(
    norm: Norm, value: Value, form: Affine, users: Mapping[Value, Sequence[Node]]
) -> dict[Value, Expression]:
    """The activation of a norm's result `value`, if it has a costly one."""
    scale, shift = form.terms[norm.y], form.terms.get(None)
    if not (scale and shift and (activation := _activation(value, users))):
        return {}
    op, (result,) = (
        Macro("activated", functools.partial(_run, activation, longest_run(norm))),
        activation.outputs,
    )
    return {result: Lazy(op, widened(norm.y), norm.y, scale, shift, aval=result.aval)}


def _activation(x: Value, users: Mapping[Value, Sequence[Node]]) -> Graph | None:
    """The elementwise function of `x` alone through which all its uses pass."""
    made, nodes = [x], list[Node]()
    for value in made:
        for node in users[value]:
            pointwise = node.name in ELEMENTWISE or (node.bodies and is_cheap(node))
            ready = all(v in made or (v.const is not None and v.size == 1) for v in node.inputs)
            if pointwise and ready and node not in nodes and len(nodes) < _MOST_STEPS:
                nodes.append(node)
                made += node.outputs
    results = [value for value in made if any(node not in nodes for node in users[value])]
    fits = (
        len(results) == 1 and results[0].shape == x.shape and jnp.issubdtype(results[0].dtype, jnp.floating)
    )
    copies = [dataclasses.replace(node) for node in nodes]  # The originals are about to be edited.
    return Graph([x], copies, results) if fits and any(map(is_costly, nodes)) else None


def _run(activation: Graph, run: Run | None, *args: jax.Array) -> list[jax.Array]:
    def activate(x: jax.Array) -> jax.Array:
        return evaluate(activation, [x.reshape(activation.inputs[0].shape)])[0]

    return [_activated(activate, run, *args)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _activated(
    activate: Callable[..., Any], run: Run | None, wide: Any, y: Any, scale: Any, shift: Any
) -> Any:
    """`wide` is `y` in float32, and takes its gradient: the statistics' part is added before any rounding."""
    return activate(y * scale + shift)


@_activated.defjvp
def _activated_jvp(
    activate: Callable[..., Any], run: Run | None, primals: Any, tangents: Any
) -> tuple[Any, Any]:
    @functools.partial(jax.checkpoint, prevent_cse=(False, True, True, False))
    def of_input(y: Any, scale: Any, shift: Any, y_dot: Any) -> Any:
        return jax.jvp(activate, [y * scale + shift], [y_dot * scale])[1]

    @jax.checkpoint
    def of_coefficients(shift: Any, scale: Any, y: Any, *dots: Any) -> Any:
        partial, spread = jax.vjp(lambda x: partial_sums(x, run), y.astype(scale.dtype))
        scale_dot, shift_dot = (spread(jnp.zeros_like(partial) + dot)[0] for dot in dots)
        return jax.jvp(activate, [y * scale + shift], [y * scale_dot + shift_dot])[1]

    _, y, scale, shift = primals
    tangent = of_input(y, scale, shift, tangents[0]) + of_coefficients(shift, scale, y, *tangents[2:])
    return _activated(activate, run, *primals), tangent
