"""Puts some habits of model code, and of JAX, into the form that the passes read. Each keeps its values."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from jax import lax

from ampjax.core.graph import Graph, Node, Value
from ampjax.core.origin import Origin
from ampjax.core.tracing import is_from_jax, splice
from ampjax.policy import Policy
from ampjax.transforms.patterns.proof import is_float
from ampjax.transforms.patterns.terms import dot_labels


def apply(graph: Graph, policy: Policy, outer: Origin | None = None) -> None:
    for node in graph.nodes:
        for body in node.bodies:
            apply(body, policy, node.origin.within(outer))

    def may_change(node: Node) -> bool:
        return policy.at(node.origin.within(outer)).fuses

    _replace(graph, {node: fn for node in graph.nodes if (fn := _plainer(node)) and may_change(node)})
    if sums := [node for node in graph.nodes if _is_outer_sum(node) and may_change(node)]:
        _unshare(graph, sums)


def _plainer(node: Node) -> Callable[..., jax.Array] | None:
    if _only_scales(node):
        return functools.partial(_multiply, dot_labels(node), node.output.aval)
    return _gaussian if _is_split_gaussian(node) else None


def _only_scales(node: Node) -> bool:
    """Whether it is an einsum such as `bhqk,h->bhqk`, by which Hugging Face's BERT masks its heads."""
    if node.name != "dot_general" or not is_float(node.output) or node.params["out_sharding"]:
        return False
    (summed, _), (batch, _) = node.params["dimension_numbers"]
    return not summed and any(len(v.shape) == len(batch) for v in node.inputs)


def _is_split_gaussian(node: Node) -> bool:
    """Whether it is the derivative of erf in jax 0.12, which splits its operand to gain a last digit."""
    if node.name != "custom_jvp_call" or [v.dtype for v in node.inputs] != ["float32"]:
        return False
    function = node.params["call_jaxpr"]
    return function.debug_info.func_name == "exp_neg_sq" and is_from_jax(function)


def _gaussian(x: jax.Array) -> jax.Array:
    return lax.exp(-lax.square(x))


def _replace(graph: Graph, spellings: Mapping[Node, Callable[..., jax.Array]]) -> None:
    if not spellings:
        return
    nodes: list[Node] = []
    new: dict[Value, Value] = {}
    for node in graph.nodes:
        if node in spellings:
            (new[node.output],) = splice(spellings[node], node.inputs, node.origin, nodes)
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
