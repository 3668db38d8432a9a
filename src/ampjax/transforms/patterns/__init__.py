"""Finds regions of a program that a fused op computes, and swaps them. `match.py` says how to add one."""

from ampjax.core.graph import Graph
from ampjax.transforms.context import Context
from ampjax.transforms.patterns import engine
from ampjax.transforms.patterns.attention import ATTENTION

PATTERNS = (ATTENTION,)


def apply(graph: Graph, context: Context) -> None:
    """Swaps the regions of a float32 graph that a pattern proves for fused ops."""
    engine.run(PATTERNS, graph, context)
