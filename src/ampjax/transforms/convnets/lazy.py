"""Expressions that become nodes of a graph only if they turn out to be wanted."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ampjax.core import tracing
from ampjax.core.graph import Graph, Macro, Node, Value
from ampjax.transforms.patterns.routing import tracing_at


class Lazy:
    """`fn(*args, **static)`, or result number `index` of it. `args` are values or other expressions.

    A `Macro` stays one node, whose result has the type `aval`.
    """

    def __init__(self, fn: Callable[..., Any] | Macro, /, *args: Expression, index: int = 0, **static: Any):
        self.fn, self.args, self.index, self.static = fn, args, index, tuple(static.items())


Expression = Lazy | Value


def replace(graph: Graph, new: dict[Value, Expression]) -> None:
    """Computes each value another way, where it stands. What two of them share is computed once."""
    nodes: list[Node] = []
    made: dict[Expression, Value] = {}
    calls: dict[tuple[Any, ...], list[Value]] = {}
    traces: dict[Any, Any] = {}
    bound = functools.cache(lambda fn, static: functools.partial(fn, **dict(static)))  # One trace for each.

    def emit(x: Expression, at: Node) -> Value:
        if isinstance(x, Lazy) and isinstance(x.fn, Macro) and x not in made:
            nodes.append(
                Node.of(x.fn, [emit(arg, at) for arg in x.args], [dict(x.static)["aval"]], at.origin)
            )
            made[x] = nodes[-1].output
        elif isinstance(x, Lazy) and x not in made:
            fn, args = bound(x.fn, x.static), [emit(arg, at) for arg in x.args]
            if (fn, *args) not in calls:
                with tracing_at(at.origin, args):
                    calls[fn, *args] = tracing.splice(fn, args, at.origin, nodes, traces)
            made[x] = calls[fn, *args][x.index]
        return made.get(x, x)  # type: ignore[arg-type]

    for node in graph.nodes:
        node.inputs = [made.get(v, v) for v in node.inputs]
        nodes.append(node)
        for value in node.outputs:
            if value in new:
                made[value] = emit(new[value], node)
    graph.nodes, graph.outputs = nodes, [made.get(v, v) for v in graph.outputs]
    graph.prune()
