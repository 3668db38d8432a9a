"""An estimate of the bytes that a program keeps from its forward pass for its backward pass."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from ampjax.core.graph import Graph
from ampjax.core.tracing import trace
from ampjax.core.walker import evaluate
from ampjax.transforms.precision.program import is_inexact
from ampjax.transforms.recompute import is_cheap


def with_backward_pass(graph: Graph) -> Graph | None:
    """The graph with the gradients of its float inputs as extra outputs, or None if JAX has none.

    The cotangents are fixed random numbers, of the size that a mean over each result would give.
    """
    differentiable = [i for i, v in enumerate(graph.inputs) if is_inexact(v)]

    def run(*args: Any) -> list[Any]:
        def forward(*floats: Any) -> tuple[list[Any], list[Any]]:
            given = dict(zip(differentiable, floats, strict=True))
            results = evaluate(graph, [given.get(i, x) for i, x in enumerate(args)])
            return [
                jnp.asarray(x) for x, v in zip(results, graph.outputs, strict=True) if is_inexact(v)
            ], results

        floats, pullback, results = jax.vjp(forward, *(args[i] for i in differentiable), has_aux=True)
        return [*results, *pullback([_cotangent(x) for x in floats])]

    if not differentiable or not any(map(is_inexact, graph.outputs)):
        return None
    try:
        return trace(run, *(v.aval for v in graph.inputs))[0]
    except (ValueError, TypeError, NotImplementedError):  # A while loop or a callback, for instance.
        return None


def _cotangent(x: jax.Array) -> jax.Array:
    with jax.named_scope("random cotangent"):
        noise = jax.random.normal(jax.random.key(0), x.shape, x.dtype) if x.ndim else 1
        return jnp.zeros_like(x) + noise / max(x.size, 1)


def as_emitted(graph: Graph) -> Graph:
    """The graph with its macros spelled out."""
    return trace(lambda *args: evaluate(graph, args), *(v.aval for v in graph.inputs))[0]


def saved_bytes(emitted: Graph) -> int:
    """Elementwise results count only if a matmul or a call reads them: XLA redoes the rest in its fusions."""
    later = {node for node in emitted.nodes if "transpose" in node.origin.transforms}
    users = emitted.users()
    pending = list(dict.fromkeys(v for node in emitted.nodes if node in later for v in node.inputs))
    seen, total = set(pending), 0
    for value in pending:
        node = value.node
        if node is None or node in later or not node.origin.differentiated or value.dtype is None:
            continue
        readers = [user for user in users[value] if user in later and not is_cheap(user)]
        if node.name == "after":
            pending += [] if node.inputs[0] in seen else node.inputs[:1]
            seen.add(node.inputs[0])
        elif not is_cheap(node) or value.size < node.inputs[0].size:
            total += value.size * value.dtype.itemsize
        elif readers:
            narrowed = all(user.name == "half_product" for user in readers)
            total += value.size * (2 if narrowed else value.dtype.itemsize)
        else:
            pending += dict.fromkeys(v for v in node.inputs if v not in seen)
            seen.update(node.inputs)
    return total
