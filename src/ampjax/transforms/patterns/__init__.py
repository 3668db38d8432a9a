"""Finds regions of a program that a fused op computes, and swaps them. `match.py` says how to add one."""

from ampjax.core.graph import Graph
from ampjax.transforms.context import Context
from ampjax.transforms.patterns import engine, rectifiers, respelling
from ampjax.transforms.patterns.attention import ATTENTION
from ampjax.transforms.patterns.cross_entropy import CROSS_ENTROPY
from ampjax.transforms.patterns.folding import FOLDING
from ampjax.transforms.patterns.lookup import LOOKUP
from ampjax.transforms.patterns.needed_rows import NEEDED_ROWS
from ampjax.transforms.patterns.upsampling import UPSAMPLING

PATTERNS = (ATTENTION, CROSS_ENTROPY, UPSAMPLING, FOLDING, NEEDED_ROWS, LOOKUP)


def apply(graph: Graph, context: Context) -> None:
    """Swaps the regions of a float32 graph that a pattern proves for fused ops."""
    respelling.apply(graph, context.policy)
    engine.run(PATTERNS, graph, context)
    rectifiers.apply(graph, context.policy)
