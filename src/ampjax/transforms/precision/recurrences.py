"""Matmuls that apply one matrix over and over, with nothing between them to squash its rounding error."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ampjax.core import calls
from ampjax.core.graph import Node, Value
from ampjax.core.primitives import names
from ampjax.transforms.precision.program import COPIES, Program
from ampjax.transforms.precision.roles import Roles

_LINEAR = COPIES | names("add sub add_any neg")
# The error of a matrix's nth power is n times that of its rounding.
_HIGHEST_POWER = 16


def linear_recurrences(program: Program, roles: Roles) -> Iterator[Value]:
    def linear(node: Node) -> bool:
        scales = node.name in ("mul", "div") and not roles.activations.issuperset(node.inputs)
        return scales or node.name in _LINEAR

    yield from _in_loops(program, roles, linear)
    yield from _unrolled(program, roles, linear)


def _in_loops(program: Program, roles: Roles, linear: Callable[[Node], bool]) -> Iterator[Value]:
    def one_iteration(value: Value) -> bool:
        return value not in program.carried

    for loop in filter(roles.in_forward_pass, program.calls):
        for before, after in calls.loop_state(loop):
            feeding = program.upstream([after], linear, one_iteration)
            if found := [v.node for v in feeding if v.node and v.op == "dot_general"]:
                state = set(program.downstream([before], linear, one_iteration))
                yield from (dot.output for dot in found if not state.isdisjoint(dot.inputs))


class _Power(NamedTuple):
    dot: Node  # The last of a chain.
    degree: int


def _unrolled(program: Program, roles: Roles, linear: Callable[[Node], bool]) -> Iterator[Value]:
    """Python loops, `matrix_power`, and `associative_scan` over matrices."""
    powers: dict[Value, _Power] = {}
    earlier: dict[Node, list[Node]] = {}
    too_high = []
    for node in filter(roles.in_forward_pass, program.nodes):
        found = [powers.get(v) for v in node.inputs]
        if node.name == "dot_general":
            chain = [p for p in found if p]
            if len(chain) == 1:  # It goes on only if the other operand is the same matrix as last time.
                matrix = program.root(node.inputs[found.index(None)])
                chain = chain if matrix in map(program.root, chain[0].dot.inputs) else []
            earlier[node] = [p.dot for p in chain]
            powers[node.output] = _Power(node, 1 + sum(p.degree for p in chain))
            too_high += [node] if powers[node.output].degree >= _HIGHEST_POWER else []
        elif any(found) and linear(node):
            powers.update(dict.fromkeys(node.outputs, max(filter(None, found), key=lambda p: p.degree)))
    for dot in too_high:
        yield dot.output
        too_high += earlier.pop(dot, ())
