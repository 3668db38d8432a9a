from collections.abc import Callable

from ampjax.core.graph import Graph, Node
from ampjax.core.origin import Decision
from ampjax.policy import Policy


def apply(
    graph: Graph,
    policy: Policy,
    decisions: list[Decision],
    is_half: Callable[[Node], bool],
    finish: Callable[[Graph], None],
) -> bool:
    """Changes the layout of a float32 graph in place. Returns whether anything changed.

    `is_half` says whether the precision pass will run a convolution in half. `finish` runs the
    remaining passes on a graph with the same inputs, in place, so that a candidate can be timed.
    """
    return False
