"""Runs 1 x 1 convolutions with OIHW filters as matmuls, which read a filter where it lies.

XLA's CPU convolution first copies it to HWIO, on every call. That is a sixth of ResNet-50's time at batch 8.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from jax import lax

from ampjax.core.graph import Graph, Node, Value
from ampjax.core.origin import Origin
from ampjax.core.tracing import splice
from ampjax.layout import convolution


def as_matmuls(graph: Graph, allowed: Callable[[Origin], bool], outer: Origin | None = None) -> set[Node]:
    """Returns the convolutions that it replaced."""
    replaced: set[Node] = set()
    results: dict[Value, Value] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        origin = node.origin.within(outer)
        for body in node.bodies:
            replaced |= as_matmuls(body, allowed, origin)
        if convolution.is_convolution(node) and (matmul := _matmul(node)) and allowed(origin):
            (results[node.output],) = splice(matmul, node.inputs, node.origin, nodes)
            replaced.add(node)
        else:
            nodes.append(node)
    graph.nodes = nodes
    graph.substitute(results)
    return replaced


def _matmul(conv: Node) -> Callable[[Any, Any], Any] | None:
    """The same product as a function of lhs and rhs, if it is a pointwise one or its filter's gradient."""
    params, (lhs, rhs), result = conv.params, conv.inputs, conv.output
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    plain = all(
        value.dtype == "float32"
        and value.aval.sharding.mesh.empty
        and all(isinstance(size, int) and size for size in value.shape)
        for value in (lhs, rhs, result)
    )
    spatial = tuple(range(1, len(lhs.shape) - 1))
    if not plain or lhs_spec[2:] != spatial or set(params["lhs_dilation"]) != {1}:
        return None
    if convolution.kind(conv) != "dense" or not convolution.is_in(conv, "NHWC"):
        return None
    dot = functools.partial(lax.dot_general, precision=params["precision"])
    is_gradient = lhs_spec[1] == 0
    # The pixels that are read lie on a grid, which the other activation has as its own pixels.
    weight, weight_spec = (result, out_spec) if is_gradient else (rhs, rhs_spec)
    other, other_spec = (rhs, rhs_spec) if is_gradient else (result, out_spec)
    steps = params["rhs_dilation" if is_gradient else "window_strides"]
    ends = [(size - 1) * step + 1 for size, step in zip(other.shape[1:-1], steps, strict=True)]
    padded = any(low for low, _ in params["padding"]) or any(map(operator.gt, ends, lhs.shape[1:-1]))
    if padded or other_spec[2:] != spatial or set(weight_spec[:2]) != {0, 1} or set(weight.shape[2:]) != {1}:
        return None

    def grid(x: Any) -> Any:
        if tuple(ends) == x.shape[1:-1] and set(steps) == {1}:
            return x
        return lax.slice(x, (0,) * x.ndim, (len(x), *ends, x.shape[-1]), (1, *steps, 1))

    def product(x: Any, w: Any) -> Any:
        return dot(grid(x), w.reshape(w.shape[:2]), (((x.ndim - 1,), (rhs_spec[1],)), ((), ())))

    def gradient(x: Any, g: Any) -> Any:
        pair = (grid(x), g) if out_spec[0] == 0 else (g, grid(x))
        return dot(*pair, (((0, *spatial),) * 2, ((), ()))).reshape(result.shape)

    return gradient if is_gradient else product
