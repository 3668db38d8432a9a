"""The order of the passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from ampjax.core.graph import Graph
from ampjax.core.walker import evaluate
from ampjax.layout import choice as layout
from ampjax.policy import DECIDED
from ampjax.transforms import groups, patterns
from ampjax.transforms.context import Context

Run = Callable[[Graph, Context, Sequence[Any]], Sequence[Any]]


def run(graph: Graph, context: Context, args: Sequence[Any]) -> list[Any]:
    """Rewrites a float32 graph and runs it."""
    rewrite(graph, context)
    with jax.named_scope(DECIDED):
        return evaluate(graph, args)


def rewrite(graph: Graph, context: Context) -> None:
    patterns.apply(graph, context)
    layout.apply(graph, context.policy, context.decisions, lambda n: True, lambda g: None)
    groups.apply(graph, context)
