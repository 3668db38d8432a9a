"""Puts a graph's convolutions in a layout: plans the orders, then edits the graph to match."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable

from jax import lax

from ampjax.core.graph import Graph, Node, Value
from ampjax.core.origin import Origin
from ampjax.layout import derivatives, placement, propagation
from ampjax.layout.orders import (
    Order,
    as_written,
    in_memory,
    inverse,
    is_as_written,
    is_sharded,
    permute,
    permute_aval,
)
from ampjax.layout.rules import permute_shardings
from ampjax.layout.sites import Request, Sites, Slot, slots_of
from ampjax.layout.unmerge import unmerge

Transposes = list[tuple[Node, Origin]]


def relayout(graph: Graph, request: Request, call: Origin | None = None) -> Transposes | None:
    """Edits `graph`, whose inputs and outputs keep their order. Returns the transposes that it put in.

    The result is None if no order changed. `call` is given for the derivative rule of a call.
    """
    if call or request.moves_a_convolution(graph):
        _prepare(graph, request, call)
    elif not _has_transpose(graph):  # There is none to cancel either.
        return None
    sites = Sites(graph, request, call)
    transposed = {source for source, _ in sites.views.values()} if call else ()
    propagation.propose(sites, [s for s in slots_of(graph) if sites.source(s.value)[0] in transposed])
    if not (taken := placement.taken(sites)):
        return None
    plan = {
        slot: order
        for site in taken
        for slot, order in zip(site.slots, site.orders or (), strict=True)
        if not is_as_written(order)
    }
    touched = {sites.source(slot.value)[0] for slot in plan}
    for site in taken:
        site.remap(site.orders or ())
    transposes: Transposes = []
    _Editor(sites, plan, touched, transposes, call).edit(graph)
    return transposes


def _has_transpose(graph: Graph) -> bool:
    return any(
        (node.primitive is lax.transpose_p and len(node.output.shape) > 2)
        or any(map(_has_transpose, node.bodies))
        for node in graph.nodes
    )


def _prepare(graph: Graph, request: Request, outer: Origin | None) -> None:
    def origin(node: Node) -> Origin:
        return node.origin.within(outer)

    graph.prune()  # A dead reader would pull its operand back to the written order.
    unmerge(graph, lambda node: request.acts_at(origin(node)))
    for node in graph.nodes:
        for body in node.bodies:
            _prepare(body, request, origin(node))


class _Editor:
    """Edits one graph. `_stored` holds the copies of an array that exist, by order, the original first."""

    def __init__(
        self,
        sites: Sites,
        plan: dict[Slot, Order],
        touched: set[Value],
        transposes: Transposes,
        outer: Origin | None,
    ):
        self._sites, self._plan, self._touched = sites, plan, touched
        self._transposes, self._outer = transposes, outer
        self._stored: dict[Value, dict[Order, Value]] = {}
        self._views: dict[Value, tuple[Value, Order]] = {}  # Of the transposes that were taken out.
        self._nodes: list[Node] = []

    def edit(self, graph: Graph) -> bool:
        """Returns whether any order in the graph changed."""
        changed = False
        self._define(graph.inputs, self._orders(graph, False))
        for node in graph.nodes:
            view = self._sites.views.get(node.output) if node.primitive is lax.transpose_p else None
            if view and (view[0] in self._touched or view[0] in self._stored):
                self._views[node.output] = view
            else:
                changed |= self._edit_node(node)
        for i, (value, order) in enumerate(zip(graph.outputs, self._orders(graph, True), strict=True)):
            if value.node:
                graph.outputs[i] = self._read(value, order, value.node.origin)
            elif self._outer:  # A body passes an operand on. Name stacks are relative to the call.
                origin = dataclasses.replace(self._outer, name_stack=type(self._outer.name_stack)())
                graph.outputs[i] = self._read(value, order, origin)
        graph.nodes = self._nodes
        return changed

    def _edit_node(self, node: Node) -> bool:
        inputs, outputs = self._orders(node, False), self._orders(node, True)
        if node in self._sites.matmuls:
            inputs, outputs = self._follow(node)
        changed = not all(map(is_as_written, (*inputs, *outputs)))
        origin = node.origin.within(self._outer) if self._outer else node.origin
        node.inputs = [self._read(*pair, node.origin) for pair in zip(node.inputs, inputs, strict=True)]
        self._define(node.outputs, outputs)
        self._nodes.append(node)
        for body in node.bodies:
            editor = _Editor(self._sites, self._plan, self._touched, self._transposes, origin)
            changed |= editor.edit(body)
        if changed and node in self._sites.custom:
            rewrite = functools.partial(relayout, request=self._sites.request, call=origin)
            derivatives.adapt_rules(node, inputs, outputs, rewrite)
        return changed

    def _orders(self, owner: Node | Graph, is_output: bool) -> list[Order]:
        values = enumerate(owner.outputs if is_output else owner.inputs)
        return [self._plan.get(Slot(owner, is_output, i)) or as_written(len(v.shape)) for i, v in values]

    def _define(self, values: Iterable[Value], orders: Iterable[Order]) -> None:
        for value, order in zip(values, orders, strict=True):
            if not is_as_written(order):
                value.aval = permute_aval(value.aval, order)
                self._stored[value] = {order: value}

    def _copies(self, value: Value) -> tuple[dict[Order, Value], Order]:
        source, axes = self._views.get(value) or (value, as_written(len(value.shape)))
        return self._stored.get(source) or {as_written(len(axes)): source}, axes

    def _read(self, value: Value, order: Order, origin: Origin) -> Value:
        copies, axes = self._copies(value)
        wanted = permute(axes, order)
        if wanted not in copies:
            first, source = next(iter(copies.items()))
            shape = permute(source.shape, inverse(first))
            same_bytes = [have for have in copies if in_memory(have, shape) == in_memory(wanted, shape)]
            have = same_bytes[0] if same_bytes else first
            permutation = permute(inverse(have), wanted)
            aval = permute_aval(copies[have].aval, permutation)
            if same_bytes and not is_sharded(aval):
                params = {"new_sizes": aval.shape, "dimensions": None, "sharding": None}
                node = Node.of(lax.reshape_p, [copies[have]], [aval], origin, **params)
            else:
                node = Node.of(lax.transpose_p, [copies[have]], [aval], origin, permutation=permutation)
                self._transposes.append((node, origin.within(self._outer) if self._outer else origin))
            self._nodes.append(node)
            copies[wanted] = node.output
            self._stored[source] = copies
        return copies[wanted]

    def _follow(self, dot: Node) -> tuple[list[Order], list[Order]]:
        """A matmul reads its operands as they are stored, and their free axes give its result an order."""
        held = [permute(inverse(axes), next(iter(copies))) for copies, axes in map(self._copies, dot.inputs)]
        contracted, batch = dot.params["dimension_numbers"]
        result = list(range(len(batch[0])))
        for side, order in enumerate(held):
            free = [axis for axis in order if axis not in (*contracted[side], *batch[side])]
            result += [len(result) + sorted(free).index(axis) for axis in free]
        order = tuple(result)
        if all(map(is_as_written, held)) or self._is_cheaper_as_written(dot, held, order):
            return self._orders(dot, False), self._orders(dot, True)
        dot.params["dimension_numbers"] = tuple(
            tuple(tuple(map(held[side].index, pair[side])) for side in (0, 1)) for pair in (contracted, batch)
        )
        permute_shardings(dot, order)
        return held, [order]

    def _is_cheaper_as_written(self, dot: Node, held: list[Order], result: Order) -> bool:
        """Whether following would only trade a transpose of the operands for one of a larger result."""
        moved = sum(v.size for v, order in zip(dot.inputs, held, strict=True) if not is_as_written(order))
        readers = [slot for slot in self._sites.slots[dot.output] if slot.owner not in self._sites.matmuls]
        as_is = any(slot not in self._plan and slot.value is dot.output for slot in readers)
        return as_is and not is_as_written(result) and dot.output.size > moved
