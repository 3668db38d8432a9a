"""A derivative taken from outside saves half activations and recomputes float32 arithmetic.

Without this, each float32 step of a GELU or a norm would be a residual of its own. Where XLA sees both
passes it is left to merge them again, unless it would then store such a step.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ampjax.core.graph import Graph, Macro, Node, Value
from ampjax.core.origin import Origin
from ampjax.core.primitives import ATTRIBUTED_OP, ELEMENTWISE, MOVES, REDUCTIONS, TRANSCENDENTALS, names
from ampjax.core.walker import evaluate
from ampjax.policy import Level, Policy
from ampjax.transforms.precision.program import LARGE, is_inexact

_COPIES = names("convert_element_type broadcast_in_dim broadcast_and_cast")
# A named value is for the user's own remat policy to find.
_CHEAP = (ELEMENTWISE | MOVES | REDUCTIONS | _COPIES | {"add_bias", "bitcast_convert_type"}) - {"name"}
_COSTLY = (TRANSCENDENTALS | names("tanh logistic")) - names("integer_pow square sqrt rsqrt")
_LEAVES_RESIDUALS = TRANSCENDENTALS | names("mul div tanh logistic max min abs")


def apply(graph: Graph, policy: Policy, outer: Origin | None = None) -> None:
    def recomputable(node: Node) -> bool:
        origin = node.origin.within(outer)
        wanted = not origin.differentiated and policy.at(origin).level != Level.O0
        return node in variable and is_cheap(node) and wanted

    if any(node.origin.backward for node in graph.nodes):
        return  # The derivative has been taken, and what remains is the optimizer.
    for node in graph.nodes:
        for body in node.bodies if node.name in ("scan", "cond", "jit", "shard_map", ATTRIBUTED_OP) else ():
            apply(body, policy, node.origin.within(outer))
    variable = _variable_nodes(graph)
    regions = [r for r in _regions(graph, recomputable) if sum(map(_leaves_large_residual, r)) > 1]
    if not regions:
        return
    inside = {node for region in regions for node in region}
    bodies = [[*_expansions(region), *region] for region in regions]
    read_outside = {v for node in graph.nodes if node not in inside for v in node.inputs}.union(graph.outputs)
    read_outside.update(v for body in bodies for v in _inputs(body))
    calls = {
        region[0]: _checkpointed(body, [v for node in region for v in node.outputs if v in read_outside])
        for region, body in zip(regions, bodies, strict=True)
    }
    graph.nodes = [calls.get(node, node) for node in graph.nodes if node in calls or node not in inside]
    for call in calls.values():
        for value in call.outputs:
            value.node = call
    graph.sort()
    graph.prune()


def _variable_nodes(graph: Graph) -> set[Node]:
    """Those that may have a derivative. A dropout mask is smaller than the draws that it is made from."""
    found: set[Node] = set()
    for node in graph.nodes:
        if any(v.node in found if v.node else is_inexact(v) and v.size > 1 for v in node.inputs):
            found.add(node)
    return found


def _regions(graph: Graph, recomputable: Callable[[Node], bool]) -> list[list[Node]]:
    """Connected cheap nodes, none of which waits for another by way of a node outside."""
    stage: dict[Node | None, int] = {None: 0}  # How often a path to the node leaves cheap work.
    region_of: dict[Node, list[Node]] = {}
    last_effect = None
    for node in graph.nodes:
        before = [v.node for v in node.inputs]
        if not recomputable(node):
            before.append(last_effect if node.effectful else None)
            last_effect = node if node.effectful else last_effect
            stage[node] = max(stage[other] + (other in region_of) for other in before)
            continue
        stage[node] = max((stage[other] for other in before), default=0)
        joined = {id(r): r for n in before if n and stage[n] == stage[node] and (r := region_of.get(n))}
        region, *others = sorted(joined.values(), key=len, reverse=True) or [[]]
        for member in (*itertools.chain(*others), node):
            region.append(member)
            region_of[member] = region
    ordered: dict[int, list[Node]] = {}
    for node in graph.nodes:
        if node in region_of:
            ordered.setdefault(id(region_of[node]), []).append(node)
    return list(ordered.values())


def _inputs(nodes: list[Node]) -> list[Value]:
    made = {v for node in nodes for v in node.outputs}
    return list(dict.fromkeys(v for node in nodes for v in node.inputs if v not in made and v.const is None))


def _expansions(region: list[Node]) -> list[Node]:
    """The widenings and broadcasts that give a region its inputs, so that their sources are what is saved."""
    found: dict[Node, None] = {}
    for value in _inputs(region):
        chain = []
        while value.node and _expands(value.node):
            chain.append(value.node)
            value = value.node.inputs[0]
        found.update(dict.fromkeys(reversed(chain)))
    return list(found)


def is_cheap(node: Node) -> bool:
    if node.name == "custom_jvp_call":
        return all(map(is_cheap, node.bodies[0].nodes))
    return node.name in _CHEAP and not node.effectful


def is_costly(node: Node) -> bool:
    """Whether XLA's GPU backend would sooner store this node's result than compute it twice."""
    if node.bodies:
        return any(map(is_costly, node.bodies[0].nodes))
    return node.name in _COSTLY


def _leaves_large_residual(node: Node) -> bool:
    nonlinear = node.name in _LEAVES_RESIDUALS or bool(node.bodies)
    return nonlinear and any(v.size >= LARGE for v in node.outputs)


def _checkpointed(nodes: list[Node], results: list[Value]) -> Node:
    body = Graph(_inputs(nodes), nodes, results)
    largest = max(v.size for node in nodes for v in node.outputs)
    apart = any(is_costly(node) and node.output.size == largest for node in nodes)

    def call(*args: Any) -> Sequence[Any]:
        return jax.checkpoint(lambda *xs: evaluate(body, xs), prevent_cse=apart, policy=_is_saved)(*args)

    first = nodes[-1].origin
    origin = Origin(first.traceback, first.name_stack[:0], first.context)
    return Node(Macro("recomputed", call), {}, list(body.inputs), origin, results)


def _expands(node: Node) -> bool:
    if node.name not in _COPIES or len(node.inputs) != 1:
        return False
    source, copy = node.inputs[0], node.output
    return source.size * source.dtype.itemsize < copy.size * copy.dtype.itemsize


def _is_saved(primitive: Any, *avals: Any, **params: Any) -> bool:
    """Statistics are small, and cost a pass over memory to find again."""
    return primitive.name in REDUCTIONS
