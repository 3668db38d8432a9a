"""Has a group repeat earlier arithmetic, where that moves fewer bytes than storing the results would.

Otherwise the forward pass of a differentiated function would store every float32 residual.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from ampjax.core.graph import Graph, Value
from ampjax.kernels.group import MAX_LOADS, MAX_MEMBERS, Group, Member, is_literal, place
from ampjax.kernels.vocabulary import EQUALITIES, VIEWS, is_broadcast, is_known, is_plain

_PARTS = 64  # Costs are in these parts of a byte, for each element of the domain.
_UNCUTTABLE = 2**24
_MOST_STEPS = 64  # A residual stream leads back through every layer.


def extend(groups: Sequence[Group], kernels: Collection[Group], graph: Graph) -> set[Group]:
    """Adds members to groups, and returns those that got some.

    A group that is left to XLA gets some only to spare one of the `kernels` a result. XLA sees the rest.
    """
    nodes = graph.nodes
    position = {node: i for i, node in enumerate(nodes)}
    grouped = {member.node for group in groups for member in group.members}
    in_kernels = {member.node for group in kernels for member in group.members}
    stored = {value for node in nodes if node not in grouped for value in (*node.inputs, *node.outputs)}
    stored.update(graph.outputs)
    # The derivative of a maximum finds its operand by equality, so there must be just one copy.
    tests = [node for node in nodes if node.name in EQUALITIES and not any(map(is_literal, node.inputs))]
    unique = {value for node in tests for value in node.inputs if value.op not in VIEWS}
    # A kernel that runs anyway can write one more array. Any other group would first have to read one.
    running = (g for g in kernels if g.sides or not stored.isdisjoint(g.axes))
    at_hand = {value for group in running for value in group.axes}

    def cost(value: Value) -> int:
        passes = 1 if value in stored or not value.node else 2 if value in at_hand else 3
        return passes * value.size * value.dtype.itemsize

    def repeatable(value: Value) -> bool:
        return is_broadcast(value) or (value.node in grouped and value not in unique)

    extended = set()
    for group in groups:
        if group not in kernels and not any(v.node in in_kernels and v not in stored for v in group.inputs):
            continue
        members = [*_cheapest(group, _ancestors(group, repeatable), cost), *group.members]
        members = sorted({m.node: m for m in members}.values(), key=lambda m: position[m.node])
        if len(members) > len(group.members) and len(Group(group.domain, members).loads) <= MAX_LOADS:
            group.members = members
            extended.add(group)
        stored.update(value for value in group.inputs if group in kernels or value.node in in_kernels)
    return extended


def _ancestors(group: Group, repeatable: Callable[[Value], bool]) -> dict[Value, Member]:
    """The elementwise steps on whole arrays that lead to a group's inputs, nearest first."""
    found: dict[Value, Member] = {}
    pending = group.inputs
    for value in pending:
        if len(found) >= min(_MOST_STEPS, MAX_MEMBERS - len(group.members)):
            break
        node = value.node
        if value in found or not (node and group.is_full(value) and repeatable(value)):
            continue
        member = place(node, group.domain, {}) if is_known(node) and is_plain(node) else None
        if member and list(member.results) == [value] and not member.row:
            found[value] = member
            pending += node.inputs
    return found


def _cheapest(group: Group, steps: Mapping[Value, Member], cost: Callable[[Value], int]) -> list[Member]:
    """The steps on the group's side of a minimum cut. Of equal cuts, it takes the one that repeats least."""
    if not steps:
        return []
    from scipy import sparse
    from scipy.sparse import csgraph

    # Each value is an edge from an even vertex to the next. The group is vertex 0, and memory is 1.
    inputs, size = group.inputs, int(np.prod(group.domain))
    values = dict.fromkeys([*inputs, *(value for member in steps.values() for value in member.node.inputs)])
    vertex = {value: 2 * i + 2 for i, value in enumerate(values)}
    edges = {(0, vertex[value]): _UNCUTTABLE for value in inputs}
    for value, start in vertex.items():
        edges[start, start + 1] = 0 if is_literal(value) else cost(value) * _PARTS // size
        ends = [vertex[operand] for operand in steps[value].node.inputs] if value in steps else [1]
        edges.update({(start + 1, end): _UNCUTTABLE for end in ends})
    shape = (2 * len(vertex) + 2,) * 2
    capacity = sparse.csr_array((np.int32(list(edges.values())), np.int32(list(edges)).T), shape)
    spare = capacity - csgraph.maximum_flow(capacity, 0, 1).flow
    reached = set(csgraph.breadth_first_order(spare > 0, 0, return_predecessors=False))
    return [member for value, member in steps.items() if vertex[value] + 1 in reached]
