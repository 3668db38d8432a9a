"""Lets a half matmul read a float32 weight where it lies: untransposed, and for a few rows uncast."""

from __future__ import annotations

import dataclasses
from typing import Any

from ampjax.core import calls, devices
from ampjax.core.fused import HalfProduct
from ampjax.core.graph import Node, Value
from ampjax.core.primitives import ELEMENTWISE
from ampjax.ops import thin_dot
from ampjax.transforms.precision.early_casts import STAND_IN
from ampjax.transforms.precision.plan import Plan
from ampjax.transforms.precision.program import COPIES, F32


def read_in_place(plan: Plan, may_skip_roundings: bool) -> None:
    """Edits the graph of a plan that has been carried out."""
    half_in_memory: set[Value] = set()
    for node, _ in plan.program.graph.walk():
        if node.primitive is STAND_IN or (node.name in COPIES and half_in_memory.intersection(node.inputs)):
            half_in_memory.update(node.outputs)
        elif node.bodies:
            half_in_memory.update([new for old, new, _ in calls.flows(node) if old in half_in_memory])
        elif node in plan.plain_dots and _is_bfloat16(node):
            _fold_transpose(plan, node)
            if may_skip_roundings:
                _skip_cast(plan, node, half_in_memory)


def is_faster_uncast(plan: Plan, constant: Value) -> bool:
    """Of a loop's constant: whether it only meets single rows on a CPU, which gains nothing from half."""
    return devices.on_cpu() and all(
        dot in plan.plain_dots
        and plan.program.policy[dot].dtype.name == "bfloat16"
        and thin_dot.has_one_row(dot.inputs[0], dot.inputs[1], dot.params)
        for dot in plan.program.consumers(constant)
    )


def _is_bfloat16(dot: Node) -> bool:
    return isinstance(dot.primitive, HalfProduct) and dot.primitive.product.is_plain_bfloat16


def _fold_transpose(plan: Plan, dot: Node) -> None:
    """XLA does so in float32, but not across a cast."""
    transpose = _uncast(plan, dot.inputs[1]).node
    if transpose is None or transpose.name != "transpose" or transpose.output.dtype != F32:
        return
    params, order = dict(dot.primitive.product.params), transpose.params["permutation"]
    (summed, rhs_summed), (batch, rhs_batch) = params["dimension_numbers"]
    free = [old for new, old in enumerate(order) if new not in (*rhs_summed, *rhs_batch)]
    if free == sorted(free):
        rhs_summed, rhs_batch = (tuple(order[axis] for axis in axes) for axes in (rhs_summed, rhs_batch))
        params["dimension_numbers"] = (summed, rhs_summed), (batch, rhs_batch)
        dot.inputs[1] = transpose.inputs[0]
        _change(dot, params=tuple(params.items()))


def _skip_cast(plan: Plan, dot: Node, half_in_memory: set[Value]) -> None:
    product = dot.primitive.product
    side = thin_dot.dominant_operand(dot.inputs[0], dot.inputs[1], dict(product.params))
    if side is None:
        return
    wide = _uncast(plan, dot.inputs[side])
    computed = plan.program.root(wide).op in ELEMENTWISE  # The kernel that makes it casts it for nothing.
    if wide.dtype == F32 and wide not in half_in_memory and not computed:
        dot.inputs[side] = wide
        roles = (role._replace(may_stay_wide=i == side) for i, role in enumerate(product.operands))
        _change(dot, operands=tuple(roles))


def _uncast(plan: Plan, value: Value) -> Value:
    """Undoes a cast that the precision pass added. One that the user wrote stays."""
    node = value.node
    is_ours = node and node.name == "convert_element_type" and node not in plan.program.origin
    return node.inputs[0] if node and is_ours and node.inputs[0].dtype == F32 else value


def _change(dot: Node, **fields: Any) -> None:
    product = dataclasses.replace(dot.primitive.product, **fields)
    dot.primitive = HalfProduct.of(product, dot.output.dtype)
