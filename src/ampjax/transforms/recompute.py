"""A derivative taken from outside saves half activations and recomputes float32 arithmetic.

Without this, each float32 step of a GELU or a norm would be a residual of its own. Where XLA sees both
passes it is left to merge them again, unless it would then store such a step.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax

from ampjax.core.graph import Graph, Macro, Node, Value
from ampjax.core.origin import Origin
from ampjax.core.primitives import ATTRIBUTED_OP, ELEMENTWISE, MOVES, TRANSCENDENTALS, names
from ampjax.core.walker import evaluate
from ampjax.policy import Level, Policy
from ampjax.transforms.precision.program import F32, LARGE

RECOMPUTING = Level.O1, Level.O2

_REDUCTIONS = names("reduce_sum reduce_max reduce_min")
# A named value is for the user's own remat policy to find.
_CHEAP = (ELEMENTWISE | MOVES | _REDUCTIONS | names("broadcast_in_dim broadcast_and_cast add_bias")) - {
    "name"
}
_COSTLY = (TRANSCENDENTALS | names("tanh logistic")) - names("integer_pow square sqrt rsqrt")
_LEAVES_RESIDUALS = TRANSCENDENTALS | names("mul div tanh logistic max min abs")


def apply(graph: Graph, policy: Policy, outer: Origin | None = None) -> None:
    def recomputable(node: Node) -> bool:
        origin = node.origin.within(outer)
        return is_cheap(node) and not origin.differentiated and policy.at(origin).level in RECOMPUTING

    if any(node.origin.backward for node in graph.nodes):
        return  # The derivative has been taken, and what remains is the optimizer.
    for node in graph.nodes:
        for body in node.bodies if node.name in ("scan", "cond", "jit", "shard_map", ATTRIBUTED_OP) else ():
            apply(body, policy, node.origin.within(outer))
    last_read = {value: i for i, node in enumerate(graph.nodes) for value in node.inputs}
    last_read.update(dict.fromkeys(graph.outputs, len(graph.nodes)))
    for node in filter(_widens, graph.nodes):
        last_read[node.inputs[0]] = max(last_read[node.inputs[0]], last_read.get(node.output, 0))
    nodes: list[Node] = []
    end = 0
    for cheap, group in itertools.groupby(graph.nodes, recomputable):
        run = list(group)
        end += len(run)
        if cheap and sum(map(_leaves_large_residual, run)) > 1:
            run = [_checkpointed(run, [v for n in run for v in n.outputs if last_read.get(v, 0) >= end])]
        nodes += run
    graph.nodes = nodes


def is_cheap(node: Node) -> bool:
    if node.name == "custom_jvp_call":
        return all(map(is_cheap, node.bodies[0].nodes))
    return node.name in _CHEAP and not node.effectful


def _is_costly(node: Node) -> bool:
    """Whether XLA's GPU backend would sooner store this node's float32 result than compute it twice."""
    if node.bodies:
        return any(map(_is_costly, node.bodies[0].nodes))
    return node.name in _COSTLY


def _leaves_large_residual(node: Node) -> bool:
    nonlinear = node.name in _LEAVES_RESIDUALS or bool(node.bodies)
    return nonlinear and any(v.dtype == F32 and v.size >= LARGE for v in node.outputs)


def _checkpointed(run: list[Node], results: list[Value]) -> Node:
    made = {v for node in run for v in node.outputs}
    read = dict.fromkeys(v for node in run for v in node.inputs if v not in made and v.const is None)
    # A float32 copy made earlier is made again, so that the half original is what gets saved.
    widenings = [v.node for v in read if v.node and _widens(v.node)]
    inputs = [v.node.inputs[0] if v.node in widenings and v.node else v for v in read]
    body = Graph(list(dict.fromkeys(inputs)), [*widenings, *run], results)

    largest = max(v.size for v in made)
    apart = any(_is_costly(node) and node.output.size == largest for node in run)

    def call(*args: Any) -> Sequence[Any]:
        return jax.checkpoint(lambda *xs: evaluate(body, xs), prevent_cse=apart, policy=_is_saved)(*args)

    first = run[0].origin
    origin = Origin(first.traceback, first.name_stack[:0], first.context)
    return Node(Macro("recomputed", call), {}, list(body.inputs), origin, results)


def _widens(node: Node) -> bool:
    source = node.inputs[0] if node.name == "convert_element_type" else None
    return source is not None and source.const is None and source.dtype.itemsize < node.output.dtype.itemsize


def _is_saved(primitive: Any, *avals: Any, **params: Any) -> bool:
    """Statistics are small, and cost a pass over memory to find again."""
    return primitive.name in _REDUCTIONS
