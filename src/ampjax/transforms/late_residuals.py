"""A backward pass that is already traced recomputes its elementwise residuals.

XLA would store the steps of a GELU in float32 until the backward pass (on a CPU, those of a norm too), and
would merge a plain copy of that work with the original.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ampjax.core import devices
from ampjax.core.graph import Graph, Node, Value
from ampjax.core.origin import Origin
from ampjax.core.primitives import COMPARISONS
from ampjax.policy import Level, Policy
from ampjax.transforms.precision.program import LARGE, is_inexact
from ampjax.transforms.recompute import is_cheap


def apply(graph: Graph, policy: Policy, outer: Origin | None = None) -> None:
    origins = {node: node.origin.within(outer) for node in graph.nodes}
    for node in graph.nodes:
        for body in node.bodies if node.name in ("scan", "while", "cond", "jit") else ():
            apply(body, policy, origins[node])
    backward = {node for node, origin in origins.items() if origin.backward}
    if not backward:
        return
    mixed = (n for n, o in origins.items() if o.differentiated and policy.at(o).level != Level.O0)
    stored = {v for node in graph.nodes if not is_cheap(node) for v in node.inputs}.union(graph.outputs)
    sources = _large_sources([node for node in mixed if node not in backward], stored)
    nodes: list[Node] = []
    copies: dict[Value, Value] = {}
    trigger: dict[Value, Value] = {}  # For each cotangent, the stored one that it was last made from.
    for node in graph.nodes:
        if node in backward:
            after = next((trigger[v] for v in node.inputs if v in trigger), None)
            cheap = is_cheap(node)
            trigger.update(
                (v, after if cheap and after else v) for v in node.outputs if _can_trigger(node, v, after)
            )
            # A comparison needs the very bits that the forward pass saw.
            if after and cheap and node.name not in COMPARISONS:
                node.inputs = [
                    _recomputed(v, after, sources, copies, nodes) if v in sources else v for v in node.inputs
                ]
        nodes.append(node)
    graph.nodes = nodes


def _can_trigger(node: Node, value: Value, after: Value | None) -> bool:
    is_number = value.dtype is not None and jnp.issubdtype(value.dtype, jnp.floating)
    return is_number and value.size > 0 and (after is not None or not is_cheap(node))


def _large_sources(forward: list[Node], stored: set[Value]) -> dict[Value, frozenset[Value]]:
    """The values that can be made again from no more bytes, each with the large arrays it needs."""
    sources: dict[Value, frozenset[Value]] = {}
    for node in forward:
        if not is_cheap(node) or len(node.outputs) != 1:
            continue
        value = node.output
        if (
            value not in stored
            and is_inexact(value)
            and value.size >= max(LARGE, *(v.size for v in node.inputs))
        ):
            large = (v for v in node.inputs if v.node and v.size == value.size)
            needed = frozenset().union(*(sources.get(v, {v}) for v in large))
            if sum(v.dtype.itemsize for v in needed) <= value.dtype.itemsize:
                sources[value] = needed
    return sources


def _recomputed(
    value: Value, after: Value, sources: dict[Value, Any], copies: dict[Value, Value], nodes: list[Node]
) -> Value:
    pending = [value]
    while pending:
        top = pending[-1]
        if top in copies:
            pending.pop()
        elif top.size < value.size and not devices.on_cpu():  # A CPU would keep its first broadcast.
            copies[top] = top
        elif top not in sources or top.node is None:
            origin = (top.node or value.node or nodes[-1]).origin
            nodes.append(Node.of(_after_p, [top, after], [top.aval], origin))
            copies[top] = nodes[-1].output
        elif missing := [v for v in top.node.inputs if v.const is None and v not in copies]:
            pending += missing
        else:
            copy = dataclasses.replace(top.node, inputs=[copies.get(v, v) for v in top.node.inputs])
            copy.outputs = [Value(top.aval, copy)]
            nodes.append(copy)
            copies[top] = copy.output
    return copies[value]


def _depend(x: jax.Array, after: jax.Array) -> jax.Array:
    first = after[(0,) * after.ndim]
    return jnp.where((first < 0) & (first > 0), jnp.zeros_like(x), x)


def _lower_for_cpu(context: Any, x: Any, after: Any) -> Any:
    # Across devices, reading one element would be communication.
    if getattr(context.module_context.axis_context, "num_devices", None) != 1:
        return [x]
    return mlir.lower_fun(_depend, multiple_results=False)(context, x, after)


# Its first operand, as a value that XLA can neither merge with it nor compute before the second.
_after_p = Primitive("after")
_after_p.def_impl(lambda x, after: x)
_after_p.def_abstract_eval(lambda x, after: x)
mlir.register_lowering(_after_p, mlir.lower_fun(lambda x, after: lax.optimization_barrier(x), False))
mlir.register_lowering(_after_p, _lower_for_cpu, "cpu")
ad.primitive_jvps[_after_p] = lambda primals, tangents: (primals[0], tangents[0])
batching.primitive_batchers[_after_p] = lambda args, axes: (args[0], axes[0])
