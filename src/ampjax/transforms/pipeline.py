"""The order of the passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from ampjax.core.graph import Graph
from ampjax.core.tracing import standard_promotion
from ampjax.core.walker import evaluate
from ampjax.layout import choice as layout
from ampjax.policy import DECIDED
from ampjax.transforms import convnets, groups, late_residuals, loops, patterns, precision, recompute
from ampjax.transforms.context import Context
from ampjax.transforms.loops import invariants
from ampjax.transforms.patterns import rectifiers

Run = Callable[[Graph, Context, Sequence[Any]], Sequence[Any]]


@standard_promotion()
def run(graph: Graph, context: Context, args: Sequence[Any]) -> list[Any]:
    """Rewrites a float32 graph and runs it."""
    weak = [getattr(value.aval, "weak_type", False) for value in graph.outputs]
    rewrite(graph, context)
    with jax.named_scope(DECIDED):
        return [_weakly_typed(x) if flag else x for x, flag in zip(evaluate(graph, args), weak, strict=True)]


def _weakly_typed(x: Any) -> Any:
    """A cast to half and back makes a type strong, which would change how the caller's code promotes."""
    if (aval := jax.typeof(x)).weak_type:
        return x
    return jax.lax.convert_element_type_p.bind(x, new_dtype=aval.dtype, weak_type=True, sharding=None)


@standard_promotion()
def rewrite(graph: Graph, context: Context) -> None:
    """Patterns see the float32 program. Layout needs each convolution's dtype, and changes the graph."""
    invariants.hoist(graph, context.policy)
    patterns.apply(graph, context)
    plan = precision.Plan(graph, context)
    plan.warn()

    def finish_candidate(candidate: Graph) -> None:
        paths = {
            new: context.paths.get(old, "") for old, new in zip(graph.inputs, candidate.inputs, strict=True)
        }
        scratch = Context(context.policy, paths)
        _finish(precision.Plan(candidate, scratch), scratch)

    if layout.apply(graph, context.policy, context.decisions, plan.is_half, finish_candidate):
        plan = precision.Plan(graph, context)
    _finish(plan, context)


def rearrange(plan: precision.Plan, context: Context) -> bool:
    """The algebra that follows an applied plan, and moves its roundings. Returns whether there was any."""
    known = len(context.decisions)
    convnets.apply(plan, context)
    rectifiers.absorb(plan.program.graph)
    precision.fold_into_projections(plan, context.decisions)
    return len(context.decisions) > known


def _finish(plan: precision.Plan, context: Context) -> None:
    precision.apply(plan, context)
    rearrange(plan, context)
    groups.apply(plan.program.graph, context)
    precision.share_cotangents(plan)
    precision.read_in_place(plan, context.may_skip_roundings)
    late_residuals.apply(plan.program.graph, context.policy)
    recompute.apply(plan.program.graph, context.policy)
    precision.save_once(plan.program.graph)
    loops.apply(plan.program.graph, context)
