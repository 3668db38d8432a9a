"""The backward pass of a graph, written with the table's gradient expressions."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ampjax.core import primitives, tracing, walker
from ampjax.core.graph import Graph, Node
from ampjax.kernels import vocabulary

_IGNORE_THEIR_RESULT = primitives.names("add add_any sub mul neg select_n convert_element_type reduce_sum")


def moved_by(graph: Graph, moving: Sequence[int]) -> list[set[int]]:
    """For each output, which of the `moving` inputs it has a derivative with respect to."""
    sources = {graph.inputs[i]: {i} for i in moving}
    for node in graph.nodes:
        entry = vocabulary.entry_of(node)
        inputs = [] if entry and not any(entry.gradients) else node.inputs
        found = set().union(*(sources.get(value, ()) for value in inputs))
        sources.update((value, found) for value in node.outputs if jnp.issubdtype(value.dtype, jnp.inexact))
    return [sources.get(value, set()) for value in graph.outputs]


def worth_saving(graph: Graph) -> list[int]:
    """The outputs that a backward pass might read."""
    users = graph.users()
    return [
        i for i, value in enumerate(graph.outputs) if users[value] or value.op not in _IGNORE_THEIR_RESULT
    ]


def pullback(graph: Graph, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
    """Maps all inputs, the outputs worth saving and the cotangents of `outputs` to those of `inputs`.

    It recomputes the forward pass from the inputs, or from the outputs if that reads less.
    """

    kept = worth_saving(graph)

    def both_passes(args: list[Any], _: list[Any], cotangents: list[Any]) -> tuple[list[Any], Any]:
        def forward(*moving: Any) -> tuple[list[Any], list[Any]]:
            given = dict(zip(inputs, moving, strict=True))
            results = walker.evaluate(graph, [given.get(i, arg) for i, arg in enumerate(args)], _by_table)
            return [results[i] for i in outputs], [results[i] for i in kept]

        _, pull, results = jax.vjp(forward, *(args[i] for i in inputs), has_aux=True)
        return results, pull(cotangents)

    arg_types, result_types = ([value.aval for value in values] for values in (graph.inputs, graph.outputs))
    both, _ = tracing.trace(
        both_passes, arg_types, *([result_types[i] for i in some] for some in (kept, outputs))
    )
    count = len(kept)
    saved = dict(zip(both.outputs[:count], both.inputs[len(graph.inputs) :], strict=False))
    both.outputs = both.outputs[count:]
    both.prune()
    # A saved result may differ in its last bit from a recomputed operand that it is compared with.
    if any(node.name in vocabulary.EQUALITIES for node in both.nodes):
        return both
    shortcut = Graph(both.inputs, [dataclasses.replace(node) for node in both.nodes], both.outputs)
    shortcut.substitute({old: new for old, new in saved.items() if old.node})
    shortcut.prune()
    return min(both, shortcut, key=_bytes_read)


def _bytes_read(graph: Graph) -> int:
    read = {value for node in graph.nodes for value in node.inputs}
    return sum(value.size * value.dtype.itemsize for value in read.intersection(graph.inputs))


def _by_table(node: Node, args: list[Any]) -> Sequence[Any]:
    entry = vocabulary.entry_of(node)
    if entry is None or not (vocabulary.is_instruction(node) or vocabulary.expansion(node)):
        return walker.bind(node, args)
    operands, params = vocabulary.arguments(node, args)
    return [entry(*operands, **params)]
