"""Removes passes over the activations between convolutions, once their precision is settled."""

from __future__ import annotations

from ampjax.core.graph import Graph, Node, Value
from ampjax.core.origin import Decision, Origin
from ampjax.transforms.context import Context
from ampjax.transforms.convnets import moments, norms, pooling
from ampjax.transforms.convnets.affine import Algebra
from ampjax.transforms.convnets.narrow_side import NarrowNorm, is_convolution
from ampjax.transforms.precision import Plan


def apply(plan: Plan, context: Context) -> None:
    """Edits the graph of a plan that has been carried out."""
    if any(map(is_convolution, plan.forms)):
        _rewrite(plan.program.graph, None, plan, context)


def _rewrite(graph: Graph, outer: Origin | None, plan: Plan, context: Context) -> None:
    def fuses(node: Node) -> bool:
        return context.policy.at(node.origin.within(outer)).fuses

    def may_change(node: Node) -> bool:
        return node not in plan.user.wide and fuses(node)

    def is_rounded(value: Value) -> bool:
        return value in plan.storage.stored or value.op == "half_product"

    def record(op: str, reason: str, node: Node) -> None:
        origin = node.origin.within(outer)
        if not origin.recomputed:
            context.decisions.append(Decision("pattern", op, "fused", reason, origin))

    for node in graph.nodes:
        for body in node.bodies:
            _rewrite(body, node.origin.within(outer), plan, context)
    for pool in pooling.rewrite(graph, fuses):
        record("max_pool", "its gradient reads one byte for each window", pool)
    algebra = Algebra(graph, may_change, lambda node: node.origin.within(outer).backward)
    if found := moments.find(algebra, is_rounded, plan.roles.activations.__contains__):
        differentiated = found[0].sums[0].node.origin.within(outer).differentiated
        for norm in norms.rewrite(graph, algebra, found, differentiated):
            reason = f"its sums follow from two moments over axes {sorted(norm.axes)}, found in one pass"
            if isinstance(norm, NarrowNorm):
                reason = "its moments follow from its 1 x 1 convolution's input, so it folds into the weights"
            record("norm", reason, norm.sums[0].node)
