"""A group: the nodes of one kernel, each placed in the one array shape that the kernel sweeps."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax

from ampjax.core.graph import Graph, Node, Value
from ampjax.kernels import vocabulary
from ampjax.kernels.vocabulary import REDUCTIONS, is_view, squeezed

# A group's domain is the shape of its largest arrays, without dimensions of size 1.
# A value's axes are those of the domain that its own dimensions, likewise squeezed, run along.
Domain = tuple[int, ...]
Axes = tuple[int, ...]

MAX_ROW = 8192  # A row stays in the registers of 128 threads.
# Bounds on a kernel's registers and compile time, which also keep the search for groups linear.
MAX_MEMBERS = 192
MAX_LOADS = 32


class Kind(enum.StrEnum):
    ELEMENTWISE = "elementwise"
    ROWS = "row reductions"
    COLUMNS = "column reductions"
    ROWS_AND_COLUMNS = "row and column reductions"
    # No group has these kinds. The first two join groups to a product.
    PROJECTION = "1x1 convolution"
    EPILOGUE = "matmul with epilogue"
    ATTENTION = "attention's gradients"


class Member(NamedTuple):
    """A node, placed in a domain."""

    node: Node
    reads: tuple[Axes, ...]  # Of each input.
    results: Mapping[Value, Axes]  # What later members can use.
    row: Axes = ()  # The trailing axes that it reduces.
    side: Axes = ()  # Any other axes that it reduces. Blocks share that work, so the result only leaves.


def largest(node: Node) -> Value:
    return max((*node.outputs, *node.inputs), key=lambda value: value.size)


def is_literal(value: Value) -> bool:
    return value.const is not None and not value.shape and not isinstance(value.const, jax.core.Tracer)


def place(node: Node, domain: Domain, known: Mapping[Value, Axes]) -> Member | None:
    """A node in a domain, given where some of its inputs are. None if it does not fit."""
    if body := vocabulary.expansion(node):
        return _place_call(node, body, domain, known)
    if not vocabulary.is_instruction(node):
        return None
    everywhere = tuple(range(len(domain)))
    if node.name in REDUCTIONS and not is_view(node):
        return _place_reduction(node, domain) if squeezed(node.inputs[0].shape) == domain else None
    dims = [_result_dims(node, value) for value in node.inputs]
    wide = _wide_dims(node.output)
    axis_of = dict(zip(wide, everywhere, strict=True)) if squeezed(node.output.shape) == domain else {}
    for value, own in zip(node.inputs, dims, strict=True):
        for dim, axis in zip(own, known.get(value, ()), strict=False):
            if axis_of.setdefault(dim, axis) != axis:
                return None
    axes = tuple(axis_of[dim] for dim in wide if dim in axis_of)
    if len(axes) < len(wide) or any(list(order) != sorted(set(order)) for order in (axes, *dims)):
        return None
    return Member(node, tuple(tuple(axis_of[dim] for dim in own) for own in dims), {node.output: axes})


def _wide_dims(value: Value) -> list[int]:
    return [dim for dim, size in enumerate(value.shape) if size != 1]


def _result_dims(node: Node, operand: Value) -> list[int]:
    """The dimension of the result that each wide dimension of an operand becomes."""
    if node.name == "broadcast_in_dim":
        return [node.params["broadcast_dimensions"][dim] for dim in _wide_dims(operand)]
    return _wide_dims(node.output if is_view(node) else operand)


def _place_reduction(node: Node, domain: Domain) -> Member:
    everywhere = tuple(range(len(domain)))
    reduced = tuple(axis for axis, dim in enumerate(_wide_dims(node.inputs[0])) if dim in node.params["axes"])
    kept = tuple(axis for axis in everywhere if axis not in reduced)
    if kept + reduced == everywhere and (kept or (len(domain) == 1 and domain[0] <= MAX_ROW)):
        return Member(node, (everywhere,), {node.output: kept}, row=reduced)
    return Member(node, (everywhere,), {}, side=reduced)


def _place_call(node: Node, body: Graph, domain: Domain, known: Mapping[Value, Axes]) -> Member | None:
    """A call fits if its body does. What the body does to small outside values needs no place."""
    inside = {
        inner: known[outer] for outer, inner in zip(node.inputs, body.inputs, strict=True) if outer in known
    }
    read: dict[Value, Axes] = {}
    rows = set()
    for inner in body.nodes:
        if squeezed(largest(inner).shape) != domain and inside.keys().isdisjoint(inner.inputs):
            continue
        member = place(inner, domain, inside) if vocabulary.is_instruction(inner) else None
        if member is None or member.side:
            return None
        inside.update(member.results)
        read.update(zip(inner.inputs, member.reads, strict=True))
        rows |= {member.row} - {()}
    if len(rows) > 1 or not all(value in inside for value in body.outputs):
        return None
    results = {outer: inside[inner] for outer, inner in zip(node.outputs, body.outputs, strict=True)}
    return Member(node, tuple(read.get(value, ()) for value in body.inputs), results, *rows)


@dataclasses.dataclass(eq=False)
class Group:
    domain: Domain
    members: list[Member]  # In an order in which they can run.
    outputs: list[Value] = dataclasses.field(default_factory=list)

    @property
    def axes(self) -> dict[Value, Axes]:
        return {value: axes for member in self.members for value, axes in member.results.items()}

    @property
    def row(self) -> Axes:
        return next((member.row for member in self.members if member.row), ())

    @property
    def sides(self) -> dict[Value, Member]:
        return {member.node.output: member for member in self.members if member.side}

    @property
    def loads(self) -> list[tuple[Value, Axes]]:
        """What it reads from outside. A vector used both along rows and along columns appears twice."""
        made = self.axes
        reads = (pair for m in self.members for pair in zip(m.node.inputs, m.reads, strict=True))
        return list(dict.fromkeys(pair for pair in reads if pair[0] not in made and not is_literal(pair[0])))

    @property
    def inputs(self) -> list[Value]:
        return list(dict.fromkeys(value for value, _ in self.loads))

    @property
    def kind(self) -> Kind:
        if self.row:
            return Kind.ROWS_AND_COLUMNS if self.sides else Kind.ROWS
        return Kind.COLUMNS if self.sides else Kind.ELEMENTWISE

    @property
    def operations(self) -> list[Node]:
        """The nodes that compute something."""
        return [member.node for member in self.members if not is_view(member.node)]

    def is_full(self, value: Value) -> bool:
        return squeezed(value.shape) == self.domain

    def graph(self) -> Graph:
        """The group as a function of `inputs`, which later edits to the enclosing graph leave alone."""
        fresh = {value: Value(value.aval) for value in self.inputs}
        nodes = [dataclasses.replace(member.node) for member in self.members]
        graph = Graph(list(fresh.values()), nodes, list(self.outputs))
        graph.substitute(fresh)
        return graph


def loop_axes(members: Iterable[Member], domain: Domain) -> set[int]:
    """The axes along which one loop can accumulate every side output."""
    axes = set(range(len(domain)))
    for member in members:
        axes = (axes & set(member.side) if member.side else axes) - set(member.row)
    return axes
