from ampjax.core.graph import Graph
from ampjax.transforms.context import Context


def apply(graph: Graph, context: Context) -> None:
    """Swaps the regions of a float32 graph that a pattern proves for fused ops."""
