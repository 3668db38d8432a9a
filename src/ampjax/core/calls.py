"""How values pass into, round and out of the bodies of a call or loop."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ampjax.core.graph import Node, Value

LOOPS = frozenset({"scan", "while"})
CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})


class Flow(NamedTuple):
    """`target` takes its contents from `source`, perhaps a slice or a shard at a time."""

    source: Value
    target: Value
    carried: bool = False  # Part of a loop's state.


def flows(node: Node) -> Iterator[Flow]:
    """Every connection between a node's inputs, its bodies and its outputs."""
    if node.name == "scan":
        consts, carry = node.params["num_consts"], node.params["num_carry"]
        (body,) = node.bodies
        for i, pair in enumerate(zip(node.inputs, body.inputs, strict=True)):
            yield Flow(*pair, consts <= i < consts + carry)
        for i, pair in enumerate(zip(body.outputs, node.outputs, strict=True)):
            yield Flow(*pair, i < carry)
    elif node.name == "while":
        test, body = node.bodies
        test_consts, body_consts = node.params["cond_nconsts"], node.params["body_nconsts"]
        state = body.inputs[body_consts:]
        consts_inside = test.inputs[:test_consts] + body.inputs[:body_consts]
        yield from map(Flow, node.inputs, consts_inside)
        starts = node.inputs[test_consts + body_consts :]
        for sources, targets in (starts, state), (state, test.inputs[test_consts:]), (state, node.outputs):
            yield from (Flow(*pair, True) for pair in zip(sources, targets, strict=True))
    else:
        operands = node.inputs[1:] if node.name == "cond" else node.inputs
        for body in node.bodies:
            yield from map(Flow, operands, body.inputs)
            yield from map(Flow, body.outputs, node.outputs)
    for before, after in loop_state(node):
        yield Flow(after, before, True)


def loop_state(node: Node) -> list[tuple[Value, Value]]:
    """Each carried value of a loop's body, at the start and at the end of an iteration."""
    if node.name not in LOOPS:
        return []
    body = node.bodies[-1]
    if node.name == "while":
        return list(zip(body.inputs[node.params["body_nconsts"] :], body.outputs, strict=True))
    consts, carry = node.params["num_consts"], node.params["num_carry"]
    return list(zip(body.inputs[consts : consts + carry], body.outputs[:carry], strict=True))


def loop_constants(node: Node) -> list[tuple[Value, Value]]:
    """Each operand that every iteration sees whole: outside the loop, and inside its body."""
    if node.name == "scan":
        start, count = 0, node.params["num_consts"]
    else:
        start, count = node.params["cond_nconsts"], node.params["body_nconsts"]
    return list(zip(node.inputs[start : start + count], node.bodies[-1].inputs, strict=False))


def add_loop_constant(node: Node, outside: Value) -> Value:
    """Passes one more value to a loop's body, and returns it as the body sees it."""
    inside = Value(outside.aval)
    node.inputs.insert(node.params.get("cond_nconsts", 0), outside)
    node.bodies[-1].inputs.insert(0, inside)
    node.params["num_consts" if node.name == "scan" else "body_nconsts"] += 1
    return inside
