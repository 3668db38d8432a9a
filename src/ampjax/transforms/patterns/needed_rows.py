"""Computes only the rows that a slice keeps, such as a prompt's last token or a class token.

The slice moves up through every op that treats those rows alone. XLA stops at the first matmul.
"""

from __future__ import annotations

import dataclasses
import functools
import heapq
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from ampjax.core import walker
from ampjax.core.graph import Graph, Node, Value
from ampjax.core.primitives import ELEMENTWISE, PRODUCTS, REDUCTIONS, contraction, names
from ampjax.policy import Policy
from ampjax.transforms.patterns.match import Match, Pattern
from ampjax.transforms.patterns.program import RESULT, Program
from ampjax.transforms.patterns.rectifiers import is_relu
from ampjax.transforms.patterns.terms import dot_labels, source_axes

_SLICES = names("slice dynamic_slice")
_SHAPES = "shape", "new_sizes", "limit_indices"  # Parameters with an entry for each axis of the result.
_SMALLEST_SAVING = 2**24
_LARGEST_SHARE = 1 / 4

Axes = Sequence[int | None]  # For each operand, the axis along which it is cut.


def match(program: Program, anchor: Node, policy: Policy) -> Match | None:
    whole, part = anchor.inputs[0], anchor.output
    cut = [axis for axis, n in enumerate(whole.shape) if n != part.shape[axis]]
    if anchor.origin.backward or len(cut) != 1 or not 0 < part.size <= whole.size * _LARGEST_SHARE:
        return None
    region = _region(program, anchor, cut[0]) if _may_cut(whole, cut[0]) else {}
    dots = [node for node in region if node.name == "dot_general"]
    saved = sum(dot.output.size * contraction(dot) for dot in dots) * (1 - part.size / whole.size)
    if not dots or (policy.fuse == "auto" and saved < _SMALLEST_SAVING):
        return None
    nodes = sorted(region, key=program.order.__getitem__)
    inputs = list(dict.fromkeys(v for node in (*nodes, anchor) for v in node.inputs if v.node not in region))
    copies = {dataclasses.replace(node, origin=program.real[node].origin): region[node] for node in nodes}
    return Match(
        inputs=inputs,
        output=part,
        hidden=[dot.output for dot in dots],
        reason=f"only {part.shape[cut[0]]} of {whole.shape[cut[0]]} rows are read, so the {len(dots)} "
        "matmuls before the slice skip the rest",
        rewrite=functools.partial(_on_rows, anchor, cut[0], copies, inputs),
        pulls_back=True,
        trusted=frozenset(region),
    )


NEEDED_ROWS = Pattern("needed_rows", _SLICES, match)


def _region(program: Program, anchor: Node, axis: int) -> dict[Node, tuple[int, Axes]]:
    """The nodes of which nothing reads more than the slice does, with the axes that each is cut on."""
    region: dict[Node, tuple[int, Axes]] = {anchor: (axis, [axis, *[None] * (len(anchor.inputs) - 1)])}
    forward, pending, seen = _forward_nodes(program), [-program.order[anchor]], {anchor}
    while pending:  # Users come before what they read.
        node = program.nodes[-heapq.heappop(pending)]
        if node is not anchor:
            wanted = {
                region[user][1][i] if user in region else None
                for value in node.outputs
                for user in program.users(value, dead=True)
                for i, operand in enumerate(user.inputs)
                if operand is value and user in forward
            }
            cut = wanted.pop() if len(wanted) == 1 else None
            if cut is None or not _is_free(program, node, anchor) or not (axes := _operand_axes(node, cut)):
                continue
            if not all(a is None or _may_cut(v, a) for v, a in zip(node.inputs, axes, strict=True)):
                continue
            region[node] = cut, axes
        for value, along in zip(node.inputs, region[node][1], strict=True):
            if along is not None and value.node in program.real and value.node not in seen:
                seen.add(value.node)
                heapq.heappush(pending, -program.order[value.node])
    del region[anchor]
    return region


def _forward_nodes(program: Program) -> set[Node]:
    """Those that the function itself needs, as opposed to its derivative."""
    if _forward_nodes not in program.cache:
        found, read = set[Node](), set[Value]()
        for node in reversed(program.nodes):
            ends = node.primitive is RESULT or node.name in PRODUCTS | _SLICES
            if (ends or not read.isdisjoint(node.outputs)) and not (node.origin and node.origin.backward):
                found.add(node)
                read.update(node.inputs)
        program.cache[_forward_nodes] = found
    return program.cache[_forward_nodes]


def _is_free(program: Program, node: Node, anchor: Node) -> bool:
    beside = program.homes[node.output] is program.homes[anchor.output]
    return beside and not node.effectful and program.views[node.output].term not in program.replaced


def _may_cut(value: Value, axis: int) -> bool:
    return all(isinstance(n, int) for n in value.shape) and value.aval.sharding.spec[axis] is None


def _operand_axes(node: Node, axis: int) -> Axes | None:
    """The axis of each operand that runs along an axis of the result, if the op treats each row alone."""
    params, size = node.params, node.output.shape[axis]
    if node.name in ELEMENTWISE or node.name == "pvary" or is_relu(node):
        return [axis if v.shape and v.shape[axis] == size else None for v in node.inputs]
    if (behind := source_axes(node)) is not None:
        return [behind[axis]]
    if node.name == "dot_general":
        lhs, rhs, kept = dot_labels(node)
        return [labels.index(kept[axis]) if kept[axis] in labels else None for labels in (lhs, rhs)]
    shape = node.inputs[0].shape if node.inputs else ()
    if node.name in REDUCTIONS:
        return [[i for i in range(len(shape)) if i not in params["axes"]][axis]]
    if node.name == "reshape" and params["dimensions"] is None:
        before = math.prod(node.output.shape[:axis])
        return [i for i, n in enumerate(shape) if n == size and math.prod(shape[:i]) == before]
    if node.name in ("concatenate", "split", "slice"):
        untouched = params.get("dimension", params.get("axis")) != axis and shape[axis] == size
        return [axis] * len(node.inputs) if untouched else None
    return None


def _on_rows(
    anchor: Node, axis: int, region: dict[Node, tuple[int, Axes]], inputs: list[Value], *args: jax.Array
) -> jax.Array:
    given, rows = dict(zip(inputs, args, strict=True)), anchor.output.shape[axis]

    def cut(x: jax.Array, along: int) -> jax.Array:
        if anchor.name == "dynamic_slice":
            index = given[anchor.inputs[1 + axis]]
            return lax.dynamic_slice_in_dim(x, index, rows, along, allow_negative_indices=False)
        bounds = anchor.params["start_indices"], anchor.params["limit_indices"], anchor.params["strides"]
        start, limit, stride = (bound[axis] if bound else 1 for bound in bounds)
        return lax.slice_in_dim(x, start, limit, stride, along)

    def step(node: Node, operands: list[Any]) -> Sequence[Any]:
        result_axis, axes = region[node]
        operands = [
            cut(x, along) if along is not None and value in given else x
            for x, value, along in zip(operands, node.inputs, axes, strict=True)
        ]
        if node.bodies:
            return [jax.nn.relu(*operands)]
        shapes = {key: list(node.params[key]) for key in _SHAPES if key in node.params}
        for shape in shapes.values():
            shape[result_axis] = rows
        params = node.params | {key: tuple(shape) for key, shape in shapes.items()}
        return walker.bind(dataclasses.replace(node, params=params), operands)

    return walker.evaluate(Graph(inputs, list(region), [anchor.inputs[0]]), args, step)[0]
