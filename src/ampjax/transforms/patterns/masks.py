"""Reads masks and biases as formulas over their smallest parts, and finds the causal and sliding ones."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ampjax.core.graph import Node, Value
from ampjax.ops.attention_formula import OPERATIONS, Formula
from ampjax.ops.attention_spec import MASKED, Band, Spec, Step
from ampjax.transforms.patterns import axes, constants
from ampjax.transforms.patterns.axes import Layout, NoMatch
from ampjax.transforms.patterns.program import Program
from ampjax.transforms.patterns.proof import is_float
from ampjax.transforms.patterns.terms import source_axes

_BOOL = np.dtype(bool)
_MOST_NODES = 200  # In one formula.
_CHUNK = 2**22  # Elements of a mask that are looked at together.


@dataclasses.dataclass
class Reader:
    """Its formulas are drafts: an input's `leaf` is a value with its layout, and a position's has labels."""

    program: Program
    _budget: int = _MOST_NODES

    def formula(self, value: Value, layout: Layout) -> Formula:
        self._budget = _MOST_NODES
        return self._read(value, layout, differentiable=True)

    def conditions(self, value: Value, layout: Layout, keep: bool) -> list[Formula]:
        """Formulas that are all true exactly where a boolean value equals `keep`."""
        self._budget = _MOST_NODES
        return list(self._conjuncts(value, layout, keep))

    def promises(self, value: Value, layout: Layout) -> list[Step]:
        """For a bias that is `where(a & b, 0, very negative)`: that it masks wherever `a` or `b` is false."""
        while (node := value.node) and source_axes(node) is not None:
            value, layout = node.inputs[0], axes.through(node, layout)
        if not node or node.name != "select_n" or len(node.inputs) != 3:
            return []
        condition, *cases = node.inputs
        numbers = [constants.number(self.program, case) for case in cases]
        fill = min(number or 0 for number in numbers)
        if 0 not in numbers or fill > MASKED:
            return []
        conditions = self.conditions(condition, axes.of_operand(condition, layout), keep=numbers[1] == 0)
        return [Step("promise", keep, fill) for keep in conditions]

    def untouched(self, scatter: Node, layout: Layout) -> Formula:
        """Where `x.at[constant indices].set(...)` leaves `x` as it was."""
        program, (x, indices, updates) = self.program, scatter.inputs
        numbers, mode = scatter.params["dimension_numbers"], scatter.params["mode"]
        key = Reader.untouched, program.views[indices], x.shape, updates.shape, numbers, mode
        if key not in program.cache:
            if (known := constants.computed(program, indices)) is None:
                raise NoMatch
            shape, written = list(x.shape), list(updates.shape)
            indexed = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
            windows = [axis for axis in range(len(shape)) if axis not in indexed]
            for axis, own in zip(windows, numbers.update_window_dims, strict=True):
                if shape[axis] == written[own] and axis not in numbers.scatter_dims_to_operand_dims:
                    shape[axis] = written[own] = 1
            with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                keep = jax.lax.scatter(
                    np.ones(shape, bool), known, np.zeros(written, bool), numbers, mode=mode
                )
            mask = program.cache[key] = Value(jax.core.ShapedArray(shape, _BOOL), const=np.asarray(keep))
            program.views[mask] = program.terms.constant(mask)
        return self.formula(program.cache[key], axes.of_operand(program.cache[key], layout))

    def _is_indicator(self, value: Value) -> bool:
        while (node := value.node) and source_axes(node) is not None:
            value = node.inputs[0]
        return bool(node and node.name == "convert_element_type" and node.inputs[0].dtype == _BOOL)

    def _conjuncts(self, value: Value, layout: Layout, keep: bool) -> Iterator[Formula]:
        """The same of any value, which counts as true where it is not zero."""
        self._budget -= 1
        if (number := constants.number(self.program, value)) is not None and bool(number) == keep:
            return
        node = value.node
        if node and self._budget > 0:
            operands = [(x, axes.of_operand(x, layout)) for x in node.inputs]
            name, boolean = node.name, value.dtype == _BOOL
            if source_axes(node) is not None:
                yield from self._conjuncts(node.inputs[0], axes.through(node, layout), keep)
                return
            if name in constants.SAME_VALUE or (
                name == "convert_element_type" and _BOOL in (value.dtype, node.inputs[0].dtype)
            ):
                yield from self._conjuncts(*operands[0], keep)
                return
            name = "ne" if name == "gt" and self._is_indicator(node.inputs[0]) else name
            tests_zero = name in ("eq", "ne") and constants.number(self.program, node.inputs[1]) == 0
            if tests_zero or (name == "not" and boolean):
                yield from self._conjuncts(*operands[0], keep == (name == "ne"))
                return
            if (boolean and name == ("and" if keep else "or")) or (
                keep and name == "mul" and is_float(value)
            ):
                for operand in operands:
                    yield from self._conjuncts(*operand, keep)
                return
        truth = Formula("convert_element_type", _BOOL, (self._read(value, layout, differentiable=False),))
        yield truth if keep else Formula("not", _BOOL, (truth,))

    def _read(self, value: Value, layout: Layout, differentiable: bool) -> Formula:
        if (number := constants.number(self.program, value)) is not None:
            return Formula("number", value.dtype, leaf=number)
        whole, node = Formula("input", value.dtype, leaf=(value, layout)), value.node
        self._budget -= 1
        if not node or self._budget < 0:
            return whole
        differentiable &= is_float(value)
        if any(x.dtype is None or jnp.issubdtype(x.dtype, jnp.complexfloating) for x in node.inputs):
            return whole
        if node.name == "iota":
            return Formula("position", value.dtype, leaf=layout[node.params["dimension"]])
        if source_axes(node) is not None:
            formula = self._read(node.inputs[0], axes.through(node, layout), differentiable)
        elif node.name in constants.SAME_VALUE:
            formula = self._read(node.inputs[0], layout, differentiable)
        elif node.name in OPERATIONS and (node.name != "select_n" or len(node.inputs) == 3):
            args = tuple(self._read(x, axes.of_operand(x, layout), differentiable) for x in node.inputs)
            formula = Formula(node.name, value.dtype, args)
        else:
            return whole
        parts = [part.leaf[0] for part in formula.parts() if part.op == "input"]
        has_gradient = differentiable and any(map(is_float, parts))
        if has_gradient and (node.name in constants.SAME_VALUE or not self.program.sole_use(value)):
            return whole
        if node.name == "stop_gradient" and any(map(is_float, parts)):
            return whole
        if formula.op != "input" and any(self._bytes(part) >= self._bytes(value) for part in parts):
            return whole
        return formula

    def _bytes(self, value: Value) -> int:
        along = self.program.views[value].axes
        count = math.prod(n for n, axis in zip(value.shape, along, strict=True) if axis is not None)
        return count * value.dtype.itemsize


def assignment(program: Program, node: Node) -> tuple[Value, float] | None:
    """`x` and the number, if a node is `x.at[indices].set(number)`."""
    if node.name not in ("scatter", "scatter-add"):
        return None
    x, indices, updates = node.inputs
    if node.name == "scatter-add":
        # JAX's derivative scatters a mark for each update, clears x there, and adds the updates that won.
        cleared, won = _selection(x), _selection(updates)
        if not cleared or not won or node.origin.source != cleared.origin.source:
            return None
        (marks, _), (own_marks, found) = (_operands(select.inputs[0], "eq") for select in (cleared, won))
        if (
            _operands(marks, "scatter")[1:] != [indices, own_marks]
            or _operands(found, "gather")[0] is not marks
        ):
            return None
        x, updates = cleared.inputs[2], won.inputs[2]
    number = constants.number(program, updates)
    return None if number is None else (x, float(number))


def _selection(value: Value) -> Node | None:
    return value.node if value.op == "select_n" and value.node and value.node.origin.differentiated else None


def _operands(value: Value, op: str) -> list[Value]:
    if not value.node or value.op != op:
        raise NoMatch
    return value.node.inputs


def without_second_mask(spec: Spec) -> Spec:
    """Masking the weights as the scores were masked only zeroes the empty rows, and so does a low sink."""
    first = [step for step in spec.scores if step.op == "mask"]
    second = [
        step for step in spec.weights if step.op == "mask" and step.operand in [s.operand for s in first]
    ]
    fills = {step.fill for step in first}
    if spec.sink or len(fills) != 1 or max(fills) > MASKED or len({s.operand for s in second}) < len(first):
        return spec
    if spec.scores[-len(first) :] != tuple(first) or any(step.op in ("add", "sub") for step in spec.scores):
        return spec
    low = Formula("number", np.dtype("float32"), leaf=max(*fills, float(np.finfo("float32").min)) / 2)
    weights = tuple(step for step in spec.weights if step not in second)
    return dataclasses.replace(spec, weights=weights, sink=Step("sink", low))


def as_band(program: Program, step: Step, spec: Spec, inputs: list[Value]) -> Step:
    """A step that masks by position alone, as a `Band`. Any other step is returned as it is."""
    formula = step.operand
    if step.op not in ("mask", "promise", "add", "sub") or not isinstance(formula, Formula):
        return step
    matrix = ((spec.row,), (spec.column,))
    leaves = {
        part: spec.inputs[part.leaf] if part.op == "input" else (part.leaf,) for part in formula.parts()
    }
    if {label for layout in leaves.values() for labels in layout for label in labels} != {
        spec.row,
        spec.column,
    }:
        return step
    contents = [program.views[inputs[part.leaf]] for part in leaves if part.op == "input"]
    key = (as_band, step, spec.lengths, matrix, *leaves.values(), *contents)
    if key not in program.cache:
        arrays = {}
        for part, layout in leaves.items():
            shape = spec.shape(layout)
            known = (
                constants.constant(program, inputs[part.leaf]) if part.op == "input" else np.arange(*shape)
            )
            if known is None:
                return step
            known = np.broadcast_to(known.astype(part.dtype, copy=False), shape)
            arrays[part] = spec.arrange(known, layout, matrix)  # type: ignore[arg-type]
        with np.errstate(all="ignore"):
            program.cache[key] = _band(step, formula, arrays, *spec.lengths)
    return program.cache[key]


def _band(step: Step, formula: Formula, arrays: dict[Formula, Any], rows: int, columns: int) -> Step:
    def block(top: int, bottom: int, left: int, right: int) -> np.ndarray:
        def read(part: Formula) -> np.ndarray:
            x = arrays[part]
            return x[
                slice(top, bottom) if len(x) > 1 else slice(1),
                slice(left, right) if x.shape[1] > 1 else slice(1),
            ]

        values = formula.evaluate(np, read)
        return -values if step.op == "sub" else values

    boolean = step.op in ("mask", "promise")
    # The first column and the first row hold every offset once. Then the rest must follow from them.
    edge = np.concatenate([block(0, rows, 0, 1)[:0:-1, 0], block(0, 1, 0, columns)[0]])
    (shown,) = np.nonzero(edge if boolean else edge == 0)
    fill = step.fill if boolean else float(edge.min())
    if not shown.size or not (boolean or fill <= MASKED):
        return step
    low, high = int(shown[0]) - (rows - 1), int(shown[-1]) - (rows - 1)
    band = Band(-math.inf if low == 1 - rows else low, math.inf if high == columns - 1 else high)
    height = max(_CHUNK // columns, 1)
    for top in range(0, rows, height):
        bottom = min(top + height, rows)
        visible = band.visible(
            np.arange(top, bottom, dtype=np.int32)[:, None], np.arange(columns, dtype=np.int32)
        )
        expected = visible if boolean else np.where(visible, 0, fill)
        if not np.array_equal(block(top, bottom, 0, columns), expected):
            return step
    return Step(step.op if boolean else "penalty", band, fill)
