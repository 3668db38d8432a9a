"""Attention, matched by what it computes: a softmax of one product, contracted in another."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ampjax.core.graph import Node, Value
from ampjax.ops.attention_call import Call
from ampjax.ops.attention_dispatch import fused_attention
from ampjax.ops.attention_formula import Formula
from ampjax.ops.attention_spec import MASKED, Band, Spec, Step
from ampjax.ops.fused import FusedOp
from ampjax.ops.unit_axes import ignoring_unit_axes, without_unit_axes
from ampjax.policy import Level, Policy
from ampjax.transforms.patterns import axes, constants, masks
from ampjax.transforms.patterns.attention_misses import why_unmatched
from ampjax.transforms.patterns.axes import Label, Layout, NoMatch
from ampjax.transforms.patterns.match import Declined, Match, Pattern
from ampjax.transforms.patterns.program import Program
from ampjax.transforms.patterns.proof import is_float
from ampjax.transforms.patterns.softmax import Placed, Softmax
from ampjax.transforms.patterns.terms import dot_labels, source_axes

# With fewer scores than this for each head, the blockwise version saves too little to be worth its loop.
_LARGE = 1024 * 1024
_LARGE_BANDED = 512 * 512
_NARROWEST = 16  # Below this, the precision pass keeps a product in float32.
_LARGEST_GROUP = 16
_MOST_VISITS = 64  # Keeps the search from one product bounded.


@dataclasses.dataclass
class _Found:
    """An attention whose labels may still be split. Steps hold values with layouts, in running order."""

    output: Placed
    products: tuple[Node, Node]
    operands: list[Placed]  # q, k and v.
    matrix: Layout
    depth: tuple[Label, ...]
    scores: list[tuple[Node, int, Layout]]  # A node, which operand is the scores, and its result's layout.
    weights: list[tuple[Node, int, Layout]]
    softmax: Softmax
    cleans: bool


class _Search:
    """Walks back from the second product. Each method raises `NoMatch` unless it finds what it names."""

    def __init__(self, program: Program):
        self._program = program
        self._visits = 0
        self._total: Placed | None = None
        self._frozen: set[Node] = set()
        self._cleans = False

    def attention(self, last: Node, side: int) -> _Found:
        """`last` is the second product, or the division that normalises its result."""
        output, layout = self._last_view(last.output)
        softmax = Softmax(self._program, ())
        result = last.output, layout(last.output)
        if last.name == "div":
            result, self._total = (softmax.peel(x, axes.of_operand(x, result[1])) for x in last.inputs)
        product = result[0].node
        if not product or product.name != "dot_general" or result[0].size != output.size:
            raise NoMatch
        operands, summed = _product_operands(product, result[1])
        weights, values = operands[side], operands[1 - side]
        if len(summed) != 1:
            raise NoMatch
        softmax.over = summed
        logits, after = self._softmax(softmax, *weights)
        (first, matrix), before = self._scores(softmax, *logits)
        assert first.node
        softmax.trusted -= self._frozen
        pair, depth = _product_operands(first.node, matrix)
        pair.sort(key=lambda operand: set(axes.atoms(summed)) <= set(axes.labels_of(operand[1])))
        return _Found(
            (output, layout(output)),
            (first.node, product),
            [*pair, values],
            matrix,
            depth,
            before,
            after,
            softmax,
            self._cleans,
        )

    def _last_view(self, value: Value) -> tuple[Value, Any]:
        """The product as the user lays it out, and the layout of each value on the way there."""
        chain = [value]
        while user := self._program.sole_use(chain[-1]):
            if source_axes(user) is None or user.output.size != value.size:
                break
            chain.append(user.output)
        layouts = {chain[-1]: axes.fresh(chain[-1].shape)}
        for view in chain[:0:-1]:
            assert view.node
            layouts[view.node.inputs[0]] = axes.through(view.node, layouts[view])
        return chain[-1], layouts.__getitem__

    def _softmax(self, softmax: Softmax, value: Value, layout: Layout) -> tuple[Placed, list]:
        value, layout = self._visit(softmax, value, layout)
        with contextlib.suppress(NoMatch):
            if self._total:
                return softmax.normalised((value, layout), self._total), []
            return softmax.logits(value, layout), []
        for node, index in self._carriers(value, ("mul", "div")):
            if index == 1 and (replaced := self._replaced(node)) is not None:
                self._cleans |= math.isnan(replaced)  # No weight is infinite, unless it was scaled.
                logits, steps = self._softmax(softmax, node.inputs[1], layout)
                if steps:
                    raise NoMatch
                return logits, steps
            if node.name != "select_n" or constants.number(self._program, node.inputs[3 - index]) == 0:
                with contextlib.suppress(NoMatch):
                    logits, steps = self._softmax(softmax, node.inputs[index], layout)
                    return logits, [*steps, (node, index, layout)]
        raise NoMatch

    def _replaced(self, node: Node) -> float | None:
        """What a step of `nan_to_num` replaces: NaN (by zero), or an infinity."""
        program, test = self._program, node.inputs[0].node
        if node.name != "select_n" or not test or test.name not in ("eq", "ne"):
            return None
        x, other = (program.views[v] for v in test.inputs)
        before = node.inputs[1]
        if x != program.views[before] and test.name == "eq":  # It may test what an earlier step was given.
            while before.node and self._replaced(before.node) is not None:
                before = before.node.inputs[1]
        if x != program.views[before]:
            return None
        if test.name == "ne":
            return math.nan if other == x and constants.number(program, node.inputs[2]) == 0 else None
        number = constants.number(program, test.inputs[1])
        return number if number in (math.inf, -math.inf) else None

    def _scores(self, softmax: Softmax, value: Value, layout: Layout) -> tuple[Placed, list]:
        value, layout = self._visit(softmax, value, layout)
        if value.op == "dot_general":
            return (value, layout), []
        if value.node and (assigned := masks.assignment(self._program, value.node)):
            product, steps = self._scores(softmax, assigned[0], layout)
            return product, [*steps, (value.node, 0, layout)]
        for node, index in self._carriers(value, ("mul", "div", "add", "sub", "tanh", "neg", "max", "min")):
            with contextlib.suppress(NoMatch):
                product, steps = self._scores(softmax, node.inputs[index], layout)
                return product, [*steps, (node, index, layout)]
        raise NoMatch

    def _visit(self, softmax: Softmax, value: Value, layout: Layout) -> Placed:
        self._visits += 1
        size = value.size
        value, layout = softmax.peel(value, layout)
        while value.node and value.op == "stop_gradient":  # So that the engine can say why it declines.
            self._frozen.add(value.node)
            value, layout = softmax.peel(value.node.inputs[0], layout)
        if self._visits > _MOST_VISITS or value.size != size:
            raise NoMatch
        return value, layout

    def _carriers(self, value: Value, ops: Sequence[str]) -> list[tuple[Node, int]]:
        """The operands through which the matrix could have reached a value."""
        node = value.node
        if node and node.name == "select_n" and len(node.inputs) == 3 and node.inputs[0].dtype == jnp.bool_:
            indices = [i for i in (1, 2) if constants.number(self._program, node.inputs[3 - i]) is not None]
        elif node and node.name in ops:
            indices = [0] if node.name in ("div", "sub") else list(range(len(node.inputs)))
        else:
            return []
        return [(node, i) for i in indices if node.inputs[i].shape == value.shape]


def _product_operands(product: Node, layout: Layout) -> tuple[list[Placed], tuple[Label, ...]]:
    """The operands of a `dot_general` whose result has that layout, and the labels that it sums over."""
    *each, kept = dot_labels(product)
    known = dict(zip(kept, layout, strict=True))
    lhs = zip(each[0], axes.fresh(product.inputs[0].shape), strict=True)
    summed = {name: labels for name, labels in lhs if name not in known}
    layouts = [tuple((known | summed)[name] for name in names) for names in each]
    return list(zip(product.inputs, layouts, strict=True)), axes.labels_of(tuple(summed.values()))


def _source(program: Program, operand: Placed, needed: set[Label], scales: list[Step] | None) -> Placed:
    """An operand before it was transposed or repeated, and before constant scaling, which joins `scales`."""
    best = value, layout = operand
    while (node := value.node) and program.sole_use(value):
        if axes.is_move(node):
            try:
                value, layout = node.inputs[0], axes.through(node, layout)
            except NoMatch:
                break
            if not set(axes.atoms(needed)) <= set(axes.labels_of(layout)):
                break
            # A reshape is worth looking past only if it leads to something smaller.
            if value.size < best[0].size or (best[0] is node.output and source_axes(node) is not None):
                best = value, layout
        elif scales is not None and node.name in ("mul", "div") and best[0] is value:
            index = int(node.name == "mul" and constants.number(program, node.inputs[0]) is not None)
            number = constants.number(program, node.inputs[1 - index])
            step = Step(node.name, Formula("number", jnp.dtype("float32"), leaf=number or 0))
            if not step.factor or node.inputs[index].shape != value.shape:
                break
            best = value, layout = node.inputs[index], layout
            scales.append(step)
        else:
            break
    return best


def _steps(program: Program, chain: Sequence[tuple[Node, int, Layout]]) -> list[Step]:
    reader, steps = masks.Reader(program), []
    for node, index, layout in chain:
        others = [(x, axes.of_operand(x, layout)) for i, x in enumerate(node.inputs) if i != index]
        if assigned := masks.assignment(program, node):
            steps.append(Step("mask", reader.untouched(node, layout), assigned[1]))
        elif node.name == "select_n":
            fill = float(constants.number(program, others[1][0]) or 0)
            steps += [Step("mask", keep, fill) for keep in reader.conditions(*others[0], keep=index == 2)]
        else:
            if node.name == "add":
                steps += reader.promises(*others[0])
            steps.append(Step(node.name, reader.formula(*others[0]) if others else None))
    return steps


def _describe(program: Program, found: _Found) -> tuple[Spec, list[Value]]:
    """The op's description and its arguments. Labels become numbers here, once no more can be split."""
    scales: list[Step] = []
    own = [set(axes.labels_of(layout)) for _, layout in found.operands]
    keys = {*found.softmax.over}
    # Keys and values may turn out to be shared among heads. Queries keep every label that they have.
    needs = (
        own[0],
        own[1] - own[0] | {*axes.atoms(found.depth)},
        own[2] - {*axes.labels_of(found.matrix)} | keys,
    )
    placed = [_source(program, x, needs[i], scales if i < 2 else None) for i, x in enumerate(found.operands)]
    drafts = [*scales, *_steps(program, found.scores)], _steps(program, found.weights)
    sink = _sink(program, found.softmax.sink)
    matrix, over, depth = axes.labels_of(found.matrix), axes.atoms(keys), axes.atoms(found.depth)
    in_q, in_k, in_v = (set(axes.labels_of(layout)) for _, layout in placed)
    if len(over) != 1 or not depth or over[0] in in_q or in_k - in_q - in_v:
        raise NoMatch
    queries = [label for label in matrix if label not in in_k and label not in in_v]
    row = max(queries, key=lambda label: (label.size == over[0].size, label.size), default=Label(1))
    parts = [part for step in (*drafts[0], *drafts[1]) for part in step.parts()]
    read = (axes.atoms(p.leaf) if p.op == "position" else axes.labels_of(p.leaf[1]) for p in parts)
    if row.size <= _LARGEST_GROUP and 1 in placed[0][0].shape and not any(row in labels for labels in read):
        # One token, and these are heads that share keys. cuDNN has kernels for that, but not for few rows.
        row = Label(1) if over[0].size > _LARGEST_GROUP * row.size else row
    features = [label for label in axes.labels_of(placed[2][1]) if label not in matrix]
    order = dict.fromkeys([*axes.labels_of(placed[0][1]), *matrix, row, *features])
    numbers = {label: i for i, label in enumerate(order)}

    def numbered(layout: Layout) -> Any:
        return tuple(tuple(numbers[label] for label in labels) for labels in axes.signature(layout))

    def final(part: Formula) -> Formula:
        if part.op == "position":
            return dataclasses.replace(part, leaf=numbered((part.leaf,))[0])
        if part.leaf not in placed[3:]:
            placed.append(part.leaf)
        return dataclasses.replace(part, leaf=placed.index(part.leaf, 3))

    scores, weights = (tuple(step.with_parts(final) for step in steps) for steps in drafts)
    sink = sink and sink.with_parts(final)
    spec = Spec(
        sizes=tuple(label.size for label in order),
        inputs=tuple(numbered(layout) for _, layout in placed),
        output=numbered(found.output[1]),
        batch=tuple(numbers[label] for label in order if label in matrix and label not in (row, *over)),
        row=numbers[row],
        column=numbers[over[0]],
        depth=numbered((depth,))[0],
        features=numbered((tuple(features),))[0],
        scores=scores,
        weights=weights,
        dtype=jnp.result_type(*(value.dtype for value, _ in placed[:3])),
        output_dtype=found.output[0].dtype,
        precision=_precision(found.products),
        sink=sink,
        cleans=found.cleans,
    )
    spec = masks.without_second_mask(spec)
    inputs = [value for value, _ in placed]
    scores = tuple(masks.as_band(program, step, spec, inputs) for step in scores)
    scores = tuple(step for step in scores if step.op != "promise" or isinstance(step.operand, Band))
    if not found.softmax.shifted:  # exp has flushed these to zero, so a row of them is 0 / 0.
        scores = tuple(dataclasses.replace(s, fill=-math.inf) if s.fill <= MASKED else s for s in scores)
    spec = dataclasses.replace(spec, scores=scores)
    return _without_unread(spec if spec.may_mask_a_row else dataclasses.replace(spec, sink=sink), inputs)


def _sink(program: Program, sink: Placed | float | None) -> Step | None:
    if isinstance(sink, float):
        return Step("sink", Formula("number", jnp.dtype("float32"), leaf=sink))
    return sink and Step("sink", masks.Reader(program).formula(*sink))


def _without_unread(spec: Spec, inputs: list[Value]) -> tuple[Spec, list[Value]]:
    """Drops the constants that turned out to be bands."""
    read = {part.leaf for step in spec.steps for part in step.parts() if part.op == "input"}
    kept = [0, 1, 2, *sorted(read)]

    def renumbered(leaf: Formula) -> Formula:
        return dataclasses.replace(leaf, leaf=kept.index(leaf.leaf)) if leaf.op == "input" else leaf

    spec = dataclasses.replace(spec.with_parts(renumbered), inputs=tuple(spec.inputs[i] for i in kept))
    return spec, [inputs[i] for i in kept]


def _precision(products: Sequence[Node]) -> Any:
    def stated(product: Node) -> Any:
        precision = product.params["precision"]
        half = product.inputs[0].dtype.itemsize == 2 == product.inputs[1].dtype.itemsize
        return None if half or precision == (lax.Precision.DEFAULT,) * 2 else precision

    first, second = map(stated, products)
    if first != second:
        raise Declined("its two matmuls ask for different precisions")
    return first


def _op(spec: Spec, inputs: Sequence[Value], dtype: Any) -> FusedOp:
    op = fused_attention(spec if dtype is None else spec.lowered(dtype))
    return ignoring_unit_axes(op) if spec.is_split([value.aval for value in inputs]) else op


def _summary(spec: Spec) -> str:
    band, _ = spec.visible
    shape = "{} x {}".format(*spec.lengths)
    return f"{'' if band == Band() else 'causal ' if band == Band(high=0) else 'banded '}{shape} attention"


def _match(program: Program, node: Node, policy: Policy) -> Match | None:
    operands = node.inputs
    if not all(
        is_float(x) and x.size and not any(map(jax.export.is_symbolic_dim, x.shape)) for x in operands
    ):
        return None
    for side in (0, 1):
        with contextlib.suppress(NoMatch):
            found = _Search(program).attention(node, side)
            spec, inputs = _describe(program, found)
            break
    else:
        if reason := why_unmatched(program, node):
            raise Declined(reason)
        return None
    if spec.is_split([without_unit_axes(value.aval) for value in inputs]):
        raise Declined("its sequence or its features are split over an explicit mesh axis")
    depth, features = spec.shape((spec.depth, spec.features))
    width = min(depth, features, spec.lengths[1])
    lowerable = spec.precision is None and spec.dtype == jnp.float32
    lowered = lowerable and policy.level != Level.O0 and width >= _NARROWEST
    with node.origin.context.manager:
        obstacle = Call(spec.lowered(policy.dtype) if lowered else spec).why_not()
    small = math.prod(spec.lengths) < (_LARGE if spec.visible[0] == Band() else _LARGE_BANDED)
    # XLA makes each of these products one pass over the keys or the values, in whatever dtype they have.
    one_query = found.products[0].output.size * depth == inputs[1].size
    if policy.fuse == "auto" and small and (obstacle or one_query):
        raise Declined(
            f"{_summary(spec)} is too small to gain from blocks, and {obstacle or 'it has one query'}"
        )
    how = f"in blocks, since {obstacle}" if obstacle else "in cuDNN on a GPU, if its operands are half"
    return Match(
        inputs=inputs,
        output=found.output[0],
        hidden=[found.products[0].output],
        reason=f"{_summary(spec)} runs {how}",
        op=lambda dtype: _op(dataclasses.replace(spec, fuse=policy.fuse), inputs, dtype),
        trusted=frozenset(found.softmax.trusted),
        operands=(0, 1, 2) if lowerable else (),
        half_output=lowerable,
        width=width,
        multiply_adds=found.products[0].output.size * (depth + features),
    )


ATTENTION = Pattern("attention", frozenset({"dot_general", "div"}), _match)
