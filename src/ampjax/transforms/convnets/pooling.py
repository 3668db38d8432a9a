"""Gives max pooling the gradient of `ops/max_pool.py`."""

from __future__ import annotations

from collections.abc import Callable

from ampjax.core.graph import Graph, Node, Value
from ampjax.ops import max_pool
from ampjax.ops.max_pool import Window
from ampjax.transforms.convnets import lazy
from ampjax.transforms.convnets.frames import may_reshape
from ampjax.transforms.convnets.lazy import Expression, Lazy

_FLOATS = "float32", "bfloat16", "float16"


def rewrite(graph: Graph, may_change: Callable[[Node], bool]) -> list[Node]:
    """Returns the pools that were changed."""
    pools: dict[tuple[Value, Window], Node] = {}
    new: dict[Value, Expression] = {}
    for node in graph.nodes:
        if not (node.name in ("reduce_window_max", "select_and_scatter_add") and may_change(node)):
            continue
        x, window = node.inputs[-1], _window(node)
        if window is None:
            continue
        if node.name == "reduce_window_max":
            pools[x, window] = node
            new[node.output] = Lazy(max_pool.max_pool, x, window=window)
        elif node.params["select_prim"].name == "ge":
            pooled, winners = (Lazy(max_pool.with_winners, x, window=window, index=i) for i in (0, 1))
            new[node.output] = Lazy(max_pool.spread, node.inputs[0], winners, window=window, shape=x.shape)
            if (x, window) in pools:
                new[pools[x, window].output] = pooled
    if new:
        lazy.replace(graph, new)
    return list(pools.values())


def _window(node: Node) -> Window | None:
    params, x = node.params, node.inputs[-1]
    window = Window(params["window_dimensions"], params["window_strides"], params["padding"])
    dilated = {*params.get("base_dilation", ()), *params.get("window_dilation", ())} - {1}
    plain = all(map(may_reshape, (*node.inputs, node.output))) and x.dtype.name in _FLOATS
    padded = all(low >= 0 and high >= 0 for low, high in window.padding)
    return window if plain and padded and not dilated and window.is_small else None
