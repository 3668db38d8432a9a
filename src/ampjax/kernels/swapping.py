"""Replaces each group of a graph by one node, which reads and writes as few bytes as it can."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from jax.extend import source_info_util

from ampjax.core.graph import Graph, Macro, Node, Value
from ampjax.core.origin import Origin
from ampjax.kernels.group import MAX_MEMBERS, Group, Member, place
from ampjax.kernels.vocabulary import EQUALITIES, VIEWS


def swap(graph: Graph, groups: Sequence[Group], macro: Callable[[Group], Macro]) -> None:
    """Replaces some of what `grouping.find` returned, in its order. A macro maps `inputs` to `outputs`."""
    grouped = {member.node for group in groups for member in group.members}
    position = {node: i for i, node in enumerate(graph.nodes)}
    last = {max((m.node for m in group.members), key=position.__getitem__): group for group in groups}
    needed = {value for node in graph.nodes if node not in grouped for value in node.inputs}
    needed.update(graph.outputs)
    owned = {group: [value for m in group.members for value in m.node.outputs] for group in groups}
    _recompute(groups, set(needed), position)
    for group in reversed(groups):
        _borrow_broadcasts(group)
        group.outputs = [value for value in owned[group] if value in needed]
        _prune(group)
        needed.update(group.inputs)
    nodes, new = [], dict[Value, Value]()
    for node in graph.nodes:
        if node not in grouped:
            nodes.append(node)
        elif node in last and (group := last[node]).outputs:
            # The members keep their own name stacks.
            origin = Origin(node.origin.traceback, source_info_util.new_name_stack(), node.origin.context)
            nodes.append(Node.of(macro(group), group.inputs, [v.aval for v in group.outputs], origin))
            new.update(zip(group.outputs, nodes[-1].outputs, strict=True))
    graph.nodes = nodes
    graph.substitute(new)
    graph.sort()
    graph.prune()


def _recompute(groups: Sequence[Group], stored: set[Value], position: dict[Node, int]) -> None:
    """Has a group repeat an earlier one's arithmetic, if that reads no more bytes than the results would.

    Otherwise the forward pass of a differentiated function would store every residual.
    """
    maker = {value: group for group in groups for value in group.axes}
    # The derivative of a maximum finds its operand by equality, so there must be just one copy.
    tests = (member.node for group in groups for member in group.members if member.node.name in EQUALITIES)
    stored.update(value for node in tests for value in node.inputs if value.op not in VIEWS)
    for group in groups:
        wanted = defaultdict(set)
        for value in group.inputs:
            source = maker.get(value)
            if source and source.domain == group.domain and group.is_full(value) and value not in stored:
                wanted[source].add(value)
        for source, values in wanted.items():
            cone, leaves = _cone(source, values, stored)
            extra = filter(group.is_full, leaves - (set(group.inputs) - values))
            members = {member.node: member for member in (*cone, *group.members)}
            if _bytes(extra) <= _bytes(values) and len(members) <= MAX_MEMBERS:
                group.members = [members[node] for node in sorted(members, key=position.__getitem__)]
        stored.update(group.inputs)


def _cone(group: Group, values: set[Value], stored: set[Value]) -> tuple[list[Member], set[Value]]:
    """The elementwise members that make `values`, back to what is stored anyway, and what they read."""
    cone, leaves = [], set(values)
    for member in reversed(group.members):
        made = leaves.intersection(member.results) - stored
        if made and not member.row and all(map(group.is_full, made)):
            cone.append(member)
            leaves = (leaves - made) | set(member.node.inputs)
    return cone, leaves


def _bytes(values: Iterable[Value]) -> int:
    return sum(value.size * value.dtype.itemsize for value in values)


def _borrow_broadcasts(group: Group) -> None:
    """Reads the small operand of a broadcast in place of its result. Several groups may share one."""
    for value in group.inputs:
        node = value.node
        if (
            node
            and node.name == "broadcast_in_dim"
            and node.inputs[0].size < value.size
            and group.is_full(value)
        ):
            group.members[:0] = filter(None, [place(node, group.domain, {})])


def _prune(group: Group) -> None:
    graph = Graph([], [member.node for member in group.members], group.outputs)
    graph.prune()
    live = set(graph.nodes)
    group.members = [member for member in group.members if member.node in live]
