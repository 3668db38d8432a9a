"""Products whose result is nearly cancelled by a statistic of the same data."""

from __future__ import annotations

from collections.abc import Iterator

from ampjax.core.graph import Node, Value
from ampjax.core.primitives import PRODUCTS, contraction, names
from ampjax.transforms.precision.program import COPIES, Program
from ampjax.transforms.precision.roles import Roles

_SQUARES = names("mul square integer_pow")


def cancelling_results(program: Program, roles: Roles) -> Iterator[Value]:
    for product in roles.forward_products:
        if product.name not in PRODUCTS:
            continue
        roots = {program.root(v) for v in product.inputs}
        for total in _sums_with(program, roles, product.output):
            # The middle term of |a|² - 2ab + |b|², or the first of E[xy] - E[x]E[y].
            if product.name == "dot_general" and any(_is_statistic(program, v, roots) for v in total.inputs):
                yield product.output
            if total.name == "sub" and (means := _local_means(program, product, total.inputs[1])):
                yield from (product.output, *means)


def _sums_with(program: Program, roles: Roles, value: Value, depth: int = 2) -> Iterator[Node]:
    """The additions that a multiple of `value` takes part in, and those just before and after."""
    for node in program.consumers(value, COPIES | names("mul div neg")):
        if node.name in ("add", "sub") and roles.in_forward_pass(node):
            yield node
            yield from (v.node for v in node.inputs if v.node and v.op in ("add", "sub"))
            if depth > 1:
                yield from _sums_with(program, roles, node.output, depth - 1)


def _factors(program: Program, value: Value) -> list[Value]:
    """The roots of what a value is the elementwise product or square of. Empty if it is neither."""
    root = program.root(value, COPIES)
    return [program.root(v, COPIES) for v in root.node.inputs] if root.node and root.op in _SQUARES else []


def _local_means(program: Program, product: Node, subtracted: Value) -> list[Value]:
    """blur(x) and blur(y), if `product` is blur(x * y) and `subtracted` is blur(x) * blur(y)."""
    data = {factor for operand in product.inputs for factor in _factors(program, operand)}
    means = _factors(program, subtracted)
    blurs_data = (
        v.node and v.op == product.name and any(program.root(x, COPIES) in data for x in v.node.inputs)
        for v in means
    )
    return means if all(blurs_data) else []


def _is_statistic(program: Program, value: Value, of: set[Value]) -> bool:
    """Whether a value is built only of constants and of sums over `of` or their squares."""
    summed, pending = False, [value]
    while pending:
        root = program.root(pending.pop())
        node = program.producer(root)
        if root.const is not None:
            continue
        if node is None:
            return False
        if node.name == "reduce_sum":
            inner = program.root(node.inputs[0])
            factors = inner.node.inputs if inner.node and inner.op in _SQUARES else [inner]
            if inner not in of and any(program.root(v) not in of for v in factors):
                return False
            summed = True
        elif node.name in _SQUARES or node.name in ("div", "neg") or _is_outer_product(node):
            pending += dict.fromkeys(node.inputs)
        else:
            return False
    return summed


def _is_outer_product(node: Node) -> bool:
    return node.name == "dot_general" and contraction(node) == 1
