"""Puts two habits of model code into the form that the patterns read. Each keeps its values."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
from jax import lax

from ampjax.core.graph import Graph, Node, Value
from ampjax.core.origin import Origin
from ampjax.core.tracing import splice
from ampjax.policy import Policy
from ampjax.transforms.patterns.proof import is_float
from ampjax.transforms.patterns.terms import dot_labels


def apply(graph: Graph, policy: Policy, outer: Origin | None = None) -> None:
    for node in graph.nodes:
        for body in node.bodies:
            apply(body, policy, node.origin.within(outer))

    def may_change(node: Node) -> bool:
        return policy.at(node.origin.within(outer)).fuses

    _multiply_without_dots(graph, {node for node in graph.nodes if _only_scales(node) and may_change(node)})
    if sums := [node for node in graph.nodes if _is_outer_sum(node) and may_change(node)]:
        _unshare(graph, sums)


def _only_scales(node: Node) -> bool:
    """Whether it is an einsum such as `bhqk,h->bhqk`, by which Hugging Face's BERT masks its heads."""
    if node.name != "dot_general" or not is_float(node.output) or node.params["out_sharding"]:
        return False
    (summed, _), (batch, _) = node.params["dimension_numbers"]
    return not summed and any(len(v.shape) == len(batch) for v in node.inputs)


def _multiply_without_dots(graph: Graph, dots: set[Node]) -> None:
    if not dots:
        return
    nodes: list[Node] = []
    new: dict[Value, Value] = {}
    for node in graph.nodes:
        if node in dots:
            multiply = functools.partial(_multiply, dot_labels(node), node.output.aval)
            (new[node.output],) = splice(multiply, node.inputs, node.origin, nodes)
        else:
            nodes.append(node)
    graph.nodes = nodes
    graph.substitute(new)


def _multiply(labels: tuple[list[int], ...], like: Any, *operands: jax.Array) -> jax.Array:
    *each, kept = labels

    def aligned(x: jax.Array, own: list[int]) -> jax.Array:
        x = lax.transpose(x.astype(like.dtype), [own.index(label) for label in kept if label in own])
        return lax.expand_dims(x, [axis for axis, label in enumerate(kept) if label not in own])

    # The factor comes second, as it does in the transposed dot: a proof compares the two.
    pairs = sorted(zip(operands, each, strict=True), key=lambda pair: -pair[0].ndim)
    return lax.mul(*(aligned(*pair) for pair in pairs))


def _is_outer_sum(node: Node) -> bool:
    """Whether it adds two arrays that broadcast against each other, as T5 does its bias and its mask."""
    if node.name != "add" or not is_float(node.output) or len(node.output.shape) < 3:
        return False
    return all(v.size < node.output.size for v in node.inputs)


def _unshare(graph: Graph, sums: list[Node]) -> None:
    """Gives each layer its own sum, and reduces each layer's cotangent before it meets the others'.

    A layer's gradient can then be proved for the small parts, and the sum need never be stored.
    """
    users = graph.users()
    shared = {node.output for node in sums if len(users[node.output]) > 1}
    if not (shapes := {value.shape for value in shared}):
        return

    def addends(value: Value) -> Iterator[Value]:
        pending = [value]
        for part in pending:
            if part.node and part.op == "add_any" and len(users[part]) == 1:
                pending += part.node.inputs
            else:
                yield part

    nodes: list[Node] = []

    def copied(node: Node, inputs: list[Value]) -> Value:
        nodes.append(dataclasses.replace(node, inputs=list(inputs)))
        nodes[-1].outputs = [Value(node.output.aval, nodes[-1])]
        return nodes[-1].output

    def reduce_each(reduction: Node) -> None:
        (total,) = reduction.inputs
        if total.node and len(parts := list(addends(total))) > 1:
            *first, last = [copied(reduction, [part]) for part in parts]
            reduction.primitive, reduction.params = total.node.primitive, {}
            reduction.inputs = [functools.reduce(lambda a, b: copied(reduction, [a, b]), first), last]

    for node in graph.nodes:
        if node.name == "add":
            node.inputs = [
                copied(v.node, v.node.inputs) if v in shared and v.node else v for v in node.inputs
            ]
        elif node.name == "reduce_sum" and node.inputs[0].shape in shapes:
            reduce_each(node)
        nodes.append(node)
    graph.nodes = nodes
    graph.prune()
