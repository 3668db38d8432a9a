"""Replaces each group of a graph by one node, which reads and writes as few bytes as it can."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

import jax.numpy as jnp
from jax.extend import source_info_util

from ampjax.core import tracing
from ampjax.core.graph import Graph, Macro, Node, Value
from ampjax.core.origin import Origin
from ampjax.kernels import recomputing
from ampjax.kernels.group import Group, Member


def swap(
    graph: Graph, groups: Sequence[Group], kernels: Collection[Group], macro: Callable[[Group], Macro]
) -> dict[Node, Group]:
    """`groups` is what `grouping.find` returned. A macro maps a group's `inputs` to its `outputs`.

    Besides `kernels`, it replaces any group that is better off repeating some of a kernel's work.
    It returns the nodes of the `kernels`.
    """
    position = {node: i for i, node in enumerate(graph.nodes)}
    own = {group: [member.node for member in group.members] for group in groups}
    extended = recomputing.extend(groups, kernels, graph)
    groups = [group for group in groups if group in kernels or group in extended]
    owner = {value: group for group in groups for node in own[group] for value in node.outputs}
    _keep_what_is_needed(graph, groups, owner)
    graph.nodes += _pass_masks_as_bytes([group for group in groups if group in kernels], owner)
    _keep_what_is_needed(graph, groups, owner)
    last = {max(own[group], key=position.__getitem__): group for group in groups}
    replaced = {node for group in groups for node in own[group]}
    nodes, new, made = [], dict[Value, Value](), dict[Node, Group]()
    for node in graph.nodes:
        if node not in replaced:
            nodes.append(node)
        elif node in last and (group := last[node]).outputs:
            # The members keep their own name stacks.
            origin = Origin(node.origin.traceback, source_info_util.new_name_stack(), node.origin.context)
            nodes.append(Node.of(macro(group), group.inputs, [v.aval for v in group.outputs], origin))
            new.update(zip(group.outputs, nodes[-1].outputs, strict=True))
            made[nodes[-1]] = group
    graph.nodes = nodes
    graph.substitute(new)
    graph.nodes = _live(graph)
    graph.sort()
    return {node: made[node] for node in graph.nodes if made.get(node) in kernels}


def graph_of(nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    """Some nodes as a function, which later edits to the enclosing graph leave alone."""
    body = Graph([Value(v.aval) for v in inputs], list(map(dataclasses.replace, nodes)), list(outputs))
    body.substitute(dict(zip(inputs, body.inputs, strict=True)))
    return body


def replace(graph: Graph, replaced: Mapping[Node, Sequence[Node]]) -> None:
    """The new nodes take over the values that they list as outputs."""
    graph.nodes = [new for node in graph.nodes for new in replaced.get(node, [node])]
    for node in itertools.chain(*replaced.values()):
        for value in node.outputs:
            value.node = node
    graph.sort()


def _live(graph: Graph) -> list[Node]:
    """Like `Graph.prune`, for nodes in any order."""
    pending = [*(value.node for value in graph.outputs), *(node for node in graph.nodes if node.effectful)]
    live: set[Node] = set()
    for node in pending:
        if node and node not in live:
            live.add(node)
            pending += (value.node for value in node.inputs)
    return [node for node in graph.nodes if node in live]


def _keep_what_is_needed(graph: Graph, groups: Sequence[Group], owner: dict[Value, Group]) -> None:
    """Sets each group's outputs, and drops the members that none of them needs."""
    inside = {g: {value: m.node for m in g.members for value in m.node.outputs} for g in groups}
    roots = (*graph.outputs, *(value for node in graph.nodes if node.effectful for value in node.inputs))
    pending: list[tuple[Group | None, Value]] = [(None, value) for value in roots]  # With who reads it.
    needed: set[tuple[Group | None, Value]] = set()
    for group, value in pending:
        if (group, value) in needed:
            continue
        needed.add((group, value))
        if group:
            node = inside[group].get(value)
            pending += [(group, operand) for operand in node.inputs] if node else [(None, value)]
        elif value in owner:
            pending.append((owner[value], value))
        elif value.node:
            pending += ((None, operand) for operand in value.node.inputs)
    for group in groups:
        group.members = [m for m in group.members if any((group, v) in needed for v in m.node.outputs)]
        group.outputs = [v for v in inside[group] if owner.get(v) is group and (None, v) in needed]


def _pass_masks_as_bytes(kernels: Sequence[Group], owner: dict[Value, Group]) -> list[Node]:
    """A kernel cannot store booleans, and XLA would take a pass to turn its bytes into them and back.

    Returns the nodes that make the masks for any other reader.
    """
    readers = defaultdict(list)
    for group in kernels:
        for value, axes in group.loads:
            if value.dtype == jnp.bool and owner.get(value) in kernels and group.is_full(value):
                readers[value].append((group, axes))
    added = []
    for mask, places in readers.items():
        maker, nodes = owner.pop(mask), list[Node]()
        assert mask.node
        tracing.splice(lambda x: x.astype(jnp.int8).astype(jnp.bool), [mask], mask.node.origin, nodes)
        (to_bytes, back), axes = nodes, maker.axes[mask]
        maker.members.append(Member(to_bytes, (axes,), {to_bytes.output: axes}))
        owner[to_bytes.output] = maker
        back.outputs, mask.node = [mask], back
        for group, axes in places:
            group.members.insert(0, Member(back, (axes,), {mask: axes}))
        added.append(back)
    return added
