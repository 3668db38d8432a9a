"""Computes only the rows that a slice or a gather keeps, such as a prompt's last token or a class token.

The selection moves up through every op that treats those rows alone. XLA stops at the first matmul.
"""

from __future__ import annotations

import dataclasses
import functools
import heapq
import math
from collections.abc import Sequence
from typing import Any

import jax

from ampjax.core import walker
from ampjax.core.graph import Graph, Node, Value
from ampjax.core.primitives import ELEMENTWISE, PRODUCTS, REDUCTIONS, contraction
from ampjax.policy import Policy
from ampjax.transforms.patterns.match import Match, Pattern
from ampjax.transforms.patterns.program import RESULT, Program
from ampjax.transforms.patterns.rectifiers import is_relu
from ampjax.transforms.patterns.row_selections import SELECTIONS, Axes, Selection, selection_of
from ampjax.transforms.patterns.terms import dot_labels, source_axes

_SHAPES = "shape", "new_sizes", "limit_indices"  # Parameters with an entry for each axis of the result.
_SMALLEST_SAVING = 2**24
_LARGEST_SHARE = 1 / 4

Region = dict[Node, tuple[Axes, Sequence[Axes]]]  # The axes that are cut, of each result and its operands.


def match(program: Program, anchor: Node, policy: Policy) -> Match | None:
    whole, part = anchor.inputs[0], anchor.output
    if anchor.origin.backward or not 0 < part.size <= whole.size * _LARGEST_SHARE:
        return None
    if not (selection := selection_of(anchor)) or not _may_cut(whole, selection.axes):
        return None
    region = _region(program, anchor, selection.axes)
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
        reason=f"only {selection.rows} of {whole.size * selection.rows // part.size} rows are read, so the "
        f"{len(dots)} matmuls before that skip the rest",
        rewrite=functools.partial(_on_rows, selection, copies, inputs),
        pulls_back=True,
        trusted=frozenset(region),
    )


NEEDED_ROWS = Pattern("needed_rows", SELECTIONS, match)


def _region(program: Program, anchor: Node, selected: Axes) -> Region:
    """The nodes of which nothing reads more than the selection does."""
    region: Region = {anchor: (selected, [selected, *[()] * (len(anchor.inputs) - 1)])}
    forward, pending, seen = _forward_nodes(program), [-program.order[anchor]], {anchor}
    while pending:  # Users come before what they read.
        node = program.nodes[-heapq.heappop(pending)]
        if node is not anchor:
            wanted = {
                region[user][1][i] if user in region else ()
                for value in node.outputs
                for user in program.users(value, dead=True)
                for i, operand in enumerate(user.inputs)
                if operand is value and user in forward
            }
            cut = wanted.pop() if len(wanted) == 1 else ()
            if not cut or not _is_free(program, node, anchor) or not (axes := _cuts(node, cut)):
                continue
            if not all(not a or _may_cut(v, a) for v, a in zip(node.inputs, axes, strict=True)):
                continue
            region[node] = cut, axes
        for value, along in zip(node.inputs, region[node][1], strict=True):
            if along and value.node in program.real and value.node not in seen:
                seen.add(value.node)
                heapq.heappush(pending, -program.order[value.node])
    del region[anchor]
    return region


def _forward_nodes(program: Program) -> set[Node]:
    """Those that the function itself needs, as opposed to its derivative."""
    if _forward_nodes not in program.cache:
        found, read = set[Node](), set[Value]()
        for node in reversed(program.nodes):
            ends = node.primitive is RESULT or node.name in PRODUCTS | SELECTIONS
            if (ends or not read.isdisjoint(node.outputs)) and not (node.origin and node.origin.backward):
                found.add(node)
                read.update(node.inputs)
        program.cache[_forward_nodes] = found
    return program.cache[_forward_nodes]


def _is_free(program: Program, node: Node, anchor: Node) -> bool:
    beside = program.homes[node.output] is program.homes[anchor.output]
    return beside and not node.effectful and program.views[node.output].term not in program.replaced


def _may_cut(value: Value, axes: Axes) -> bool:
    return all(isinstance(n, int) for n in value.shape) and not any(value.aval.sharding.spec[i] for i in axes)


def _cuts(node: Node, axes: Axes) -> list[Axes] | None:
    """For each operand, its axes along all of those of the result, or along none."""
    each = [_operand_axes(node, axis) or [] for axis in axes]
    cuts = [tuple(axis for axis in found if axis is not None) for found in zip(*each, strict=False)]
    return cuts if all(len(cut) in (0, len(axes)) for cut in cuts) else None


def _operand_axes(node: Node, axis: int) -> Sequence[int | None] | None:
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


def _on_rows(selection: Selection, region: Region, inputs: list[Value], *args: jax.Array) -> jax.Array:
    given = dict(zip(inputs, args, strict=True))
    whole, *others = selection.node.inputs
    cut, finish = selection.prepare([given[v] for v in others])

    def step(node: Node, operands: list[Any]) -> Sequence[Any]:
        (first, *rest), axes = region[node]
        operands = [
            cut(x, along) if along and value in given else x
            for x, value, along in zip(operands, node.inputs, axes, strict=True)
        ]
        if node.bodies:
            return [jax.nn.relu(*operands)]
        sizes = {first: selection.rows} | dict.fromkeys(rest, 1)
        shapes = {
            key: tuple(sizes.get(axis, n) for axis, n in enumerate(node.params[key]))
            for key in _SHAPES
            if key in node.params
        }
        return walker.bind(dataclasses.replace(node, params=node.params | shapes), operands)

    return finish(walker.evaluate(Graph(inputs, list(region), [whole]), args, step)[0])
