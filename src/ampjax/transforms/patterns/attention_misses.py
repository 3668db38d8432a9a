"""Tells what looks like attention, though it did not match, from any other product, for `explain`."""

from __future__ import annotations

from ampjax.core.graph import Node, Value
from ampjax.core.primitives import ELEMENTWISE, MOVES, names
from ampjax.transforms.patterns.program import Program
from ampjax.transforms.patterns.proof import is_float

_MOST_STEPS = 48
_USUAL = names(
    """add sub mul div exp neg tanh max min select_n transpose reshape squeeze broadcast_in_dim
    convert_element_type stop_gradient name copy custom_jvp_call"""
)
_PASSES = ELEMENTWISE | MOVES | _USUAL | names("scatter scatter-add sharding_constraint")


def why_unmatched(program: Program, product: Node) -> str | None:
    """A reason, if an operand of a product is a normalised exponential of another product."""
    if product.name != "dot_general" or product.origin.backward:
        return None
    for operand in product.inputs:
        nodes = _since_a_product(program, operand)
        found = {node.name for node in nodes}
        if {"dot_general", "exp", "div"} <= found and any(_is_summed(program, node) for node in nodes):
            if odd := [node for node in nodes if node.name not in _USUAL | {"dot_general"}]:
                return f"it looks like attention, but has {odd[0].name} at {odd[0].origin.source}"
            return "it looks like attention, but its softmax or a step beside it is not of a known form"
    return None


def _since_a_product(program: Program, matrix: Value) -> list[Node]:
    """The nodes that the whole matrix has passed through, latest first."""
    values, nodes = [matrix], dict[Node, None]()
    for value in values:
        node = program.inside(value).node
        if node and node not in nodes and len(nodes) < _MOST_STEPS:
            nodes[node] = None
            if node.name in _PASSES:
                values += [v for v in node.inputs if is_float(v) and v.size >= matrix.size]
    return list(nodes)


def _is_summed(program: Program, division: Node) -> bool:
    """Whether a node divides by something smaller than the matrix that is not one number."""
    if division.name != "div":
        return False
    top, bottom = (sum(axis is not None for axis in program.views[v].axes) for v in division.inputs)
    return 0 < bottom < top
