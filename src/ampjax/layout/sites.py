"""The places in a graph where an order can be chosen, and the values that tie them together."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jax import lax

from ampjax.core.calls import CUSTOM_DERIVATIVES
from ampjax.core.graph import Graph, Node, Value, nominal
from ampjax.core.origin import Origin
from ampjax.core.primitives import ATTRIBUTED_OP
from ampjax.layout import convolution, flatten, rules
from ampjax.layout.orders import Order, as_written, permute

_ASSUMED_TRIPS = 10  # Of a while loop.


class Request(NamedTuple):
    """What the pass is asked to do."""

    layouts: dict[str, str]  # By kind of convolution.
    acts_at: Callable[[Origin], bool]

    def layout_of(self, conv: Node) -> str | None:
        return self.layouts.get(convolution.kind(conv))

    def convolutions(self, graph: Graph) -> list[tuple[Node, Origin]]:
        return [(n, at) for n, at in graph.walk() if convolution.is_convolution(n) and self.acts_at(at)]

    def moves_a_convolution(self, graph: Graph) -> bool:
        wanted = ((conv, self.layout_of(conv)) for conv, _ in self.convolutions(graph))
        return any(layout and not convolution.is_in(conv, layout) for conv, layout in wanted)


class Slot(NamedTuple):
    """One input or output of a node or a graph."""

    owner: Node | Graph
    is_output: bool
    position: int

    @property
    def value(self) -> Value:
        return (self.owner.outputs if self.is_output else self.owner.inputs)[self.position]


def slots_of(owner: Node | Graph) -> list[Slot]:
    inputs = [Slot(owner, False, i) for i in range(len(owner.inputs))]
    return inputs + [Slot(owner, True, i) for i in range(len(owner.outputs))]


@dataclasses.dataclass(eq=False)
class Site:
    """Slots whose orders are chosen together: those of an op, or the ends of one connection into a call."""

    slots: Sequence[Slot]
    labels: Sequence[rules.Labels]
    remap: Callable[[Sequence[Order]], None] = lambda orders: None
    orders: Sequence[Order] | None = None  # Proposed.
    required: bool = False
    cost: int = 0  # Bytes that taking the proposal moves.


class Sites:
    """Every site of a graph and its bodies. A slot that is in none stays as written.

    A transpose is no site. Its result is a view of its operand, and whichever orders of that one array
    are needed get made when the graph is rewritten.
    """

    def __init__(self, graph: Graph, request: Request, outer: Origin | None = None):
        self.request = request
        self.all: list[Site] = []
        self.at: dict[Slot, Site] = {}
        self.views: dict[Value, tuple[Value, Order]] = {}
        self.slots: defaultdict[Value, list[Slot]] = defaultdict(list)  # Of a value and of its views.
        self.matmuls: set[Node] = set()
        self.custom: dict[Node, Origin] = {}
        self.trips: dict[Node | Graph, int] = {}
        self._visit(graph, outer, 1)

    def source(self, value: Value) -> tuple[Value, Order]:
        """The value that this is a view of, and which of its axes each axis is."""
        return self.views.get(value) or (value, as_written(len(value.shape)))

    def _visit(self, graph: Graph, outer: Origin | None, trips: int) -> None:
        flattens = flatten.Flattens(graph)
        for node in graph.nodes:
            origin = node.origin.within(outer)
            acts = self.request.acts_at(origin)
            if acts and node.primitive is lax.transpose_p:
                source, axes = self.source(node.inputs[0])
                self.views[node.output] = source, permute(axes, node.params["permutation"])
                continue
            self._register(node, trips)
            repeats = {"scan": nominal(node.params.get("length", 1)), "while": _ASSUMED_TRIPS}
            for body in node.bodies:
                self._visit(body, origin, trips * max(repeats.get(node.name, 1), 1))
            for site in self._sites_of(node, origin, flattens) if acts else ():
                self.all.append(site)
                self.at.update(dict.fromkeys(site.slots, site))
        self._register(graph, trips)

    def _register(self, owner: Node | Graph, trips: int) -> None:
        self.trips[owner] = trips
        for slot in slots_of(owner):
            if len(slot.value.shape) > 1:
                self.slots[self.source(slot.value)[0]].append(slot)

    def _sites_of(self, node: Node, origin: Origin, flattens: flatten.Flattens) -> Iterator[Site]:
        if node.name in CUSTOM_DERIVATIVES:
            if node.effectful:
                return
            self.custom[node] = origin
        if node.bodies:
            yield from filter(lambda site: site.slots[0].value.dtype is not None, _connections(node))
        elif node.primitive is lax.dot_general_p:
            self.matmuls.add(node)
        elif convolution.is_convolution(node):
            if layout := self.request.layout_of(node):
                remap = functools.partial(convolution.remap, node)
                yield Site(slots_of(node), (), remap, convolution.orders_in(node, layout), required=True)
        elif head := flattens.head(node):
            yield Site(slots_of(node)[:1], [head.labels], head.remap, cost=head.weight_bytes)
        elif (labels := rules.labels_of(node)) is not None:
            yield Site(slots_of(node), labels, functools.partial(rules.remap, node))


def _connections(call: Node) -> Iterator[Site]:
    """A `jit` or `shard_map` that is still a call says how its operands are placed, so it has none."""

    def inputs(owner: Node | Graph, start: int = 0) -> list[Slot]:
        return [Slot(owner, False, i) for i in range(start, len(owner.inputs))]

    def outputs(owner: Node | Graph, start: int = 0) -> list[Slot]:
        return [Slot(owner, True, i) for i in range(start, len(owner.outputs))]

    ends: list[tuple[Slot, ...]] = []
    if call.name == "scan":
        (body,), consts, carry = call.bodies, call.params["num_consts"], call.params["num_carry"]
        ends += zip(inputs(call), inputs(body), strict=True)
        for i, out in enumerate(zip(outputs(call), outputs(body), strict=True)):
            if i < carry:
                ends[consts + i] += out
            else:
                ends.append(out)
    elif call.name == "while" and not call.bodies[0].outputs[0].shape:  # A batched test needs its axis first.
        (test, body), tested, consts = call.bodies, call.params["cond_nconsts"], call.params["body_nconsts"]
        ends += zip(inputs(call), inputs(test)[:tested] + inputs(body)[:consts], strict=False)
        state = inputs(call, tested + consts), inputs(test, tested), inputs(body, consts)
        ends += zip(*state, outputs(body), outputs(call), strict=True)
    elif call.name in {"cond", "remat2", ATTRIBUTED_OP, *CUSTOM_DERIVATIVES}:
        ends += zip(inputs(call, int(call.name == "cond")), *map(inputs, call.bodies), strict=True)
        ends += zip(outputs(call), *map(outputs, call.bodies), strict=True)
    for slots in ends:
        ranks = [len(slot.value.shape) for slot in slots]
        yield Site(slots, [[rules.FIRST] * (rank - min(ranks)) + [*range(min(ranks))] for rank in ranks])
