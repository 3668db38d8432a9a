"""Swaps connected groups of table operations for kernels."""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from ampjax.core import tracing, walker
from ampjax.core.fused import FusedProduct
from ampjax.core.graph import Graph, Macro, Node, Value
from ampjax.core.origin import Decision, Origin
from ampjax.kernels import (
    dispatch,
    epilogues,
    grouping,
    launch,
    neighbours,
    projections,
    swapping,
    vocabulary,
)
from ampjax.kernels.group import Group, Kind
from ampjax.kernels.tiling import Declined
from ampjax.ops import kernel_call
from ampjax.ops.product import Product
from ampjax.ops.scaling import lacks_range
from ampjax.transforms import maxima
from ampjax.transforms.context import Context


def apply(graph: Graph, context: Context) -> None:
    """Edits `graph` and every body inside it."""
    for node, origin in graph.walk():
        if node.primitive is kernel_call.kernel_p:
            _switch_off_if_asked(node, origin, context)
    if dispatch.may_use_kernels(context.policy.fuse):
        _swap_groups(graph, None, context)


def _switch_off_if_asked(node: Node, origin: Origin, context: Context) -> None:
    """An op that the user called keeps its kernel, unless the decorator or a scope forbids it."""
    policy = context.policy.at(origin)
    if not policy.decided and (policy.fuse is False or (node.params["fuse"] == "auto" and not policy.fuses)):
        node.params["fuse"] = False
        context.decisions.append(Decision("kernel", node.name, "XLA", "fusion is switched off here", origin))


def _swap_groups(graph: Graph, outer: Origin | None, context: Context, scan: Node | None = None) -> None:
    """`scan` is the one of which the graph is the body."""
    decided = _Pass(graph, outer, context).run(_sliced(scan) if scan else set())
    for node in graph.nodes:
        if node.primitive is not kernel_call.kernel_p and node not in decided:
            for body in node.bodies:
                _swap_groups(body, node.origin.within(outer), context, node if node.name == "scan" else None)


class _Pass:
    def __init__(self, graph: Graph, outer: Origin | None, context: Context):
        self._graph, self._outer, self._context, self._fuse = graph, outer, context, context.policy.fuse
        self._kernels: dict[Group, None] = {}

    def run(self, sliced: set[Value]) -> set[Node]:
        """Returns the nodes that it has decided on. A call among them is not to get kernels inside."""
        graph = self._graph
        _open_macros(graph, self._is_wanted)
        graph.prune()
        left = (
            neighbours.updates(graph) | neighbours.epilogues(graph) | neighbours.draws(graph) | _stops(graph)
        )
        groups = grouping.find(graph, lambda node: node not in left and self._is_wanted(node))
        candidates = {group: names for group in groups if (names := _operations(group)).total() > 1}
        surroundings = neighbours.Neighbours(graph, candidates, sliced)
        projected = {node.inputs[0] for node in map(self._convolution_of, candidates) if node}
        for group, names in candidates.items():
            in_projection = self._convolution_of(group) or not projected.isdisjoint(group.axes)
            self._decide(group, names, None if in_projection else surroundings)
        if self._kernels:
            maxima.add_to_kernels(graph, self._kernels, self._fuse)
            made = swapping.swap(graph, groups, self._kernels, self._macro)
            epilogues.join(graph, made, self._epilogue)
            neighbours.keep_products_apart(graph, [node for node in graph.nodes if node.name == "kernel"])
            made = {
                node: group for node, group in made.items() if not group.sides or self._convolution_of(group)
            }
            projections.join(graph, made, self._projection)
        return left | {member.node for group in groups for member in group.members}

    def _is_wanted(self, node: Node) -> bool:
        policy = self._context.policy.at(node.origin.within(self._outer))
        return node.primitive is not kernel_call.kernel_p and policy.fuses

    def _convolution_of(self, group: Group) -> Node | None:
        """The one that can find the group's statistics. A derivative still to be taken would run it again."""
        node = projections.summarised(group)
        if node and node.origin.within(self._outer).differentiated and self._is_wanted(node):
            return node if dispatch.has_earned(Kind.PROJECTION, node.inputs, self._fuse) else None
        return None

    def _decide(self, group: Group, names: Counter[str], surroundings: neighbours.Neighbours | None) -> None:
        try:
            launch.prepare(group.graph(), self._fuse if surroundings else True)
            if surroundings:
                surroundings.check(group, names)
        except Declined as declined:
            choice, reason = "XLA", str(declined)
        else:
            choice, reason = (
                f"kernel ({group.kind})",
                f"{names.total()} operations in one pass over {group.domain}",
            )
            self._kernels[group] = None
        self._record(group.members[0].node, "+".join(names), choice, reason)

    def _record(self, node: Node, op: str, choice: str, reason: str) -> None:
        self._context.decisions.append(
            Decision("kernel", op, choice, reason, node.origin.within(self._outer))
        )

    def _macro(self, group: Group) -> Macro:
        body = group.graph()
        # What it recomputes may have brought in the statistics of rows.
        if group in self._kernels and group.sides and not group.row and neighbours.repeats_operands(group):
            self._record(
                group.members[-1].node, "+".join(_operations(copy.copy(group))), "XLA", neighbours.NARROW
            )
        elif group in self._kernels:
            return Macro("kernel", functools.partial(kernel_call.call, body, fuse=self._fuse))
        return Macro("recomputed", lambda *args: walker.evaluate(body, args))

    def _projection(self, found: projections.Projection, body: Graph) -> Macro:
        reason = "it finds its own statistics" + (", and makes its own input" if found.prologue else "")
        self._record(found.convolution, "conv_general_dilated", f"kernel ({Kind.PROJECTION})", reason)
        return Macro("kernel", functools.partial(kernel_call.call, body))

    def _epilogue(self, found: epilogues.Epilogue, body: Graph) -> Macro | None:
        matmul = found.matmul
        if not (self._is_wanted(matmul) and dispatch.has_earned(Kind.EPILOGUE, matmul.outputs, self._fuse)):
            return None
        reason = "the group after it works on its result in registers"
        self._record(matmul, "dot_general", f"kernel ({Kind.EPILOGUE})", reason)
        return Macro("kernel", functools.partial(kernel_call.call, body))


def _operations(group: Group) -> Counter[str]:
    group.outputs = [value for member in group.members for value in member.node.outputs]
    return Counter(n.name for n in vocabulary.flatten(group.graph()).nodes if not vocabulary.is_view(n))


def _stops(graph: Graph) -> set[Node]:
    """The `stop_gradient`s at the start of a fused op. A kernel would store a copy for each."""
    arguments = {v for node in graph.nodes if node.name == "lent_derivative" for v in node.inputs}
    return {node for node in graph.nodes if node.name == "stop_gradient" and node.inputs[0] in arguments}


def _sliced(scan: Node) -> set[Value]:
    (body,), consts, carry = scan.bodies, scan.params["num_consts"], scan.params["num_carry"]
    return {*body.inputs[consts + carry :], *body.outputs[carry:]}


def _open_macros(graph: Graph, wanted: Callable[[Node], bool]) -> None:
    """Spells out the macros of earlier passes that hold nothing but table operations, such as a norm."""
    nodes: list[Node] = []
    new: dict[Value, Value] = {}
    casts: dict[tuple[Value, Any], Value] = {}
    for node in graph.nodes:
        node.inputs = [new.get(value, value) for value in node.inputs]
        if (original := _cast_back(node)) and wanted(node):  # A kernel would store a copy.
            new[node.output] = original
            continue
        if (
            isinstance(node.primitive, Macro)
            and not isinstance(node.primitive, FusedProduct)
            and wanted(node)
        ):
            body = Graph(node.inputs, [], [])
            fn = functools.partial(node.primitive.fn, **node.params)
            results = tracing.splice(fn, node.inputs, node.origin, body.nodes)
            same_types = [v.aval for v in results] == [v.aval for v in node.outputs]
            if same_types and all(vocabulary.is_known(inner) for inner, _ in body.walk()):
                new.update(zip(node.outputs, results, strict=True))
                nodes += body.nodes
                continue
            if len(body.nodes) == 1 and isinstance(product := body.nodes[0].params.get("product"), Product):
                _cast_operands(node, product, casts, nodes)
        nodes.append(node)
    graph.nodes = nodes
    graph.outputs = [new.get(value, value) for value in graph.outputs]


def _cast_back(node: Node) -> Value | None:
    """The half value that a cast restores from float32."""
    if node.name != "convert_element_type" or (wide := node.inputs[0]).op != node.name or not wide.node:
        return None
    (original,) = wide.node.inputs
    is_half = original.dtype.name in ("bfloat16", "float16") and wide.dtype.name == "float32"
    return original if is_half and original.aval == node.output.aval else None


def _cast_operands(
    node: Node, product: Product, casts: dict[tuple[Value, Any], Value], nodes: list[Node]
) -> None:
    """A product narrows its own operands, which is too late for a kernel that has stored them wide."""
    if lacks_range(product.dtype):
        return
    for i, value in enumerate(node.inputs[:2]):
        # A plain cast rounds the gradient, if that is still to be taken.
        if not (node.origin.differentiated or product.operands[i].round_gradient):
            continue
        if value.dtype != product.dtype and value.node and vocabulary.entry_of(value.node):
            if (key := (value, product.dtype)) not in casts:
                (casts[key],) = tracing.splice(lambda x: x.astype(product.dtype), [value], node.origin, nodes)
            node.inputs[i] = casts[key]
