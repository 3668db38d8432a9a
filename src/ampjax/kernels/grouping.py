"""Finds the groups of a graph.

A group is open until a node outside it reads one of its results. Nothing depends on an open group,
so growing or merging open groups cannot make a cycle. Nodes that would close one wait their turn.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Sequence

from ampjax.core.graph import Graph, Node, Value
from ampjax.kernels.group import MAX_LOADS, MAX_MEMBERS, Axes, Group, Member, largest, loop_axes, place
from ampjax.kernels.vocabulary import is_broadcast, is_known, is_plain, is_view, squeezed


def find(graph: Graph, wanted: Callable[[Node], bool] = lambda node: True) -> list[Group]:
    """The groups of `wanted` nodes, each after those that it reads. `outputs` are left empty."""
    candidates = [
        node for node in graph.nodes if is_known(node) and is_plain(node) and node.outputs and wanted(node)
    ]
    if not candidates:
        return []
    search = _Search(set(candidates), _satellites(candidates))
    waits_for, followers = graph.dependencies()
    ready = [(False, i) for i, count in enumerate(waits_for) if not count]
    while ready:
        has_waited, i = heapq.heappop(ready)
        if has_waited:
            search.close_inputs_of(graph.nodes[i])
        if not search.visit(graph.nodes[i]):
            heapq.heappush(ready, (True, i))
            continue
        for j in followers[i]:
            waits_for[j] -= 1
            if not waits_for[j]:
                heapq.heappush(ready, (False, j))
    return [*search.closed, *search.open]


def _satellites(nodes: Sequence[Node]) -> set[Node]:
    """The nodes that only prepare a broadcast or finish a reduction. They start no kernel of their own."""
    size = {node: largest(node).size for node in nodes}
    edges = [(value.node, node) for node in nodes for value in node.inputs if value.node in size]
    before: set[Node] = set()
    after: set[Node] = set()
    for source, user in reversed(edges):
        if size[user] > size[source] or (size[user] == size[source] and user in before):
            before.add(source)
    for source, user in edges:
        if size[source] > size[user] or (size[source] == size[user] and source in after):
            after.add(user)
    return before | after | {node for node in nodes if size[node] == 1 or is_broadcast(node.outputs[0])}


class _Search:
    def __init__(self, candidates: set[Node], satellites: set[Node]):
        self.candidates, self.satellites = candidates, satellites
        self.open: dict[Group, None] = {}
        self.closed: list[Group] = []
        self.maker: dict[Value, Group] = {}
        self.reader: dict[Value, Group] = {}
        self.axes: dict[Value, Axes] = {}

    def visit(self, node: Node) -> bool:
        """Puts a node into a group or leaves it out. False if it has to wait for a group to close."""
        sources = self._open(self.maker, node.inputs)
        if node not in self.candidates or (not sources and (node in self.satellites or is_view(node))):
            return not sources
        domain = sources[0].domain if sources else squeezed(largest(node).shape)
        inside = [value for value in node.inputs if self.maker.get(value) in self.open]
        if any(group.domain != domain for group in sources) or any(v not in self.axes for v in inside):
            return False
        member = place(node, domain, {value: self.axes[value] for value in inside})
        if member is None:
            return not sources
        if sources and not _fit(sources, member):
            return False
        # Nodes that read the same large array share one pass over it.
        for sibling in self._open(self.reader, node.inputs):
            if sibling not in sources and sibling.domain == domain and _fit([*sources, sibling], member):
                sources.append(sibling)
        self._merge(sources or [Group(domain, [])], member)
        return True

    def close_inputs_of(self, node: Node) -> None:
        for group in self._open(self.maker, node.inputs):
            del self.open[group]
            self.closed.append(group)

    def _open(self, groups: dict[Value, Group], values: Iterable[Value]) -> list[Group]:
        return list(dict.fromkeys(groups[value] for value in values if groups.get(value) in self.open))

    def _merge(self, groups: list[Group], member: Member) -> None:
        group, *others = groups
        self.open[group] = None
        self.axes.update(member.results)
        for other in others:
            del self.open[other]
        for new in (*(m for other in others for m in other.members), member):
            group.members.append(new)
            self.maker.update(dict.fromkeys(new.node.outputs, group))
            self.reader.update(dict.fromkeys(filter(group.is_full, new.node.inputs), group))


def _fit(groups: Sequence[Group], member: Member) -> bool:
    """Whether one kernel can hold these groups and one more member."""
    merged = Group(groups[0].domain, [*(m for group in groups for m in group.members), member])
    return (
        len(merged.members) <= MAX_MEMBERS
        and len({m.row for m in merged.members if m.row}) <= 1
        and (not merged.sides or bool(loop_axes(merged.members, merged.domain)))
        and len(merged.loads) <= MAX_LOADS
    )
