from ampjax.core.graph import Graph
from ampjax.transforms.context import Context


def apply(graph: Graph, context: Context) -> None:
    """Swaps connected groups of table operations for kernels."""
