"""Makes before a scan the weights that its body derives from constants, such as a cell's joined kernels.

From 0.12, JAX differentiates such a scan by saving the weight once for every step.
"""

from __future__ import annotations

import dataclasses

from ampjax.core import calls
from ampjax.core.graph import Graph, Node, Value
from ampjax.core.origin import Origin
from ampjax.core.primitives import ELEMENTWISE, MOVES, PRODUCTS, REDUCTIONS, names
from ampjax.policy import Policy

# A user puts these inside a loop on purpose.
_MOVABLE = (ELEMENTWISE | MOVES | REDUCTIONS | {"broadcast_in_dim"}) - names(
    "name sharding_constraint reshard"
)


def hoist(graph: Graph, policy: Policy, outer: Origin | None = None) -> None:
    for node in graph.nodes:
        for body in node.bodies:
            hoist(body, policy, node.origin.within(outer))
    nodes: list[Node] = []
    unstacked: dict[Value, Value] = {}  # Results with the same array for every step.
    for node in graph.nodes:
        if node.name == "scan" and policy.at(origin := node.origin.within(outer)).fuses:
            _read_as_constants(node, unstacked)
            unstacked |= _move_out(node, _derivation(node, policy, origin), nodes)
        nodes.append(node)
    graph.nodes = nodes
    if unstacked:
        _drop_results(graph, unstacked.keys() - graph.users().keys() - set(graph.outputs))


def _derivation(scan: Node, policy: Policy, origin: Origin) -> list[Node]:
    """The nodes that make operands of products, or of inner loops, from constants alone."""
    (body,), constants = scan.bodies, [inside for _, inside in calls.loop_constants(scan)]
    known, derived = set(constants), set(constants)
    for node in body.nodes:
        if all(v in known or v.const is not None for v in node.inputs) and _is_movable(node):
            known.update(node.outputs if policy.at(node.origin.within(origin)).fuses else ())
            derived.update(node.outputs if derived.intersection(node.inputs) else ())
    operands = [v for node in body.nodes if node.name in (*PRODUCTS, "scan") for v in node.inputs]
    return body.between(constants, [v for v in operands if v in known and v in derived]).nodes


def _is_movable(node: Node) -> bool:
    """A cast stays: each step reads the narrow array, or adds its gradient to the wide one."""
    if node.name not in _MOVABLE or node.effectful:
        return False
    if node.name == "convert_element_type" and node.inputs[0].dtype != bool and node.output.shape:
        return False
    return sum(v.size for v in node.outputs) <= sum(v.size for v in node.inputs)


def _move_out(scan: Node, moved: list[Node], nodes: list[Node]) -> dict[Value, Value]:
    """Appends them to `nodes`. Returns the scan's results that stack one of their values, with that value."""
    if not moved:
        return {}
    (body,), outside = scan.bodies, {inside: value for value, inside in calls.loop_constants(scan)}
    for node in moved:
        inputs, origin = [outside.get(v, v) for v in node.inputs], node.origin.within(scan.origin)
        nodes.append(copy := dataclasses.replace(node, inputs=inputs, origin=origin))
        copy.outputs = [Value(v.aval, copy) for v in node.outputs]
        outside.update(zip(node.outputs, copy.outputs, strict=True))
    results = list(zip(scan.outputs, body.outputs, strict=True))[scan.params["num_carry"] :]
    gone = set(moved)
    body.nodes = [node for node in body.nodes if node not in gone]
    read = {v for node in body.nodes for v in node.inputs}.union(body.outputs)
    made = [v for node in moved for v in node.outputs if v in read]
    body.substitute({v: calls.add_loop_constant(scan, outside[v]) for v in made})
    return {stack: outside[v] for stack, v in results if v in outside}


def _read_as_constants(scan: Node, unstacked: dict[Value, Value]) -> None:
    (body,), first = scan.bodies, scan.params["num_consts"] + scan.params["num_carry"]
    found = [i for i in range(first, len(scan.inputs)) if scan.inputs[i] in unstacked]
    for stack, inside in [(scan.inputs.pop(i), body.inputs.pop(i)) for i in reversed(found)]:
        body.substitute({inside: calls.add_loop_constant(scan, unstacked[stack])})


def _drop_results(graph: Graph, unused: set[Value]) -> None:
    for scan in graph.nodes:
        for i in reversed([i for i, value in enumerate(scan.outputs) if value in unused]):
            del scan.outputs[i], scan.bodies[0].outputs[i]
