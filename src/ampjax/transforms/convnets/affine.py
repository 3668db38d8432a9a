"""Reads a norm, however it is spelled, as algebra on one or two large arrays.

Forward, every large value of a norm is `a * y + c`, for its input `y` and per-channel `a` and `c`.
Backward, each is `a * y + b * g + c`, for a cotangent `g`. Products of two such values are only summed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ampjax.core.graph import Graph, Node, Value
from ampjax.transforms.convnets import frames
from ampjax.transforms.convnets.frames import Shape
from ampjax.transforms.convnets.lazy import Expression, Lazy
from ampjax.transforms.precision.program import F32, LARGE

_LONGEST_CHAIN = 32
_MOST_ARRAYS = 3  # A norm's input, its cotangent, and the cotangent of the input's other uses.
FEWEST_SUMMED = 16  # With fewer, the coefficients are nearly as large as the array.

Coefficient = Expression | None  # None is 1.


@dataclasses.dataclass(frozen=True)
class Affine:
    """The sum of each array times its coefficient, reshaped. The key None stands for an array of ones."""

    frame: Shape  # Of the arrays.
    terms: dict[Value | None, Coefficient]
    varies: frozenset[int] = frozenset()  # The axes along which any coefficient does.
    steps: int = 0  # How much arithmetic it stands for.

    @classmethod
    def of(cls, array: Value) -> Affine:
        return cls(array.shape, {array: None})

    @property
    def arrays(self) -> list[Value]:
        return [array for array in self.terms if array]


class Bilinear(NamedTuple):
    """A product of two values, each made from one array."""

    left: Affine
    right: Affine


Form = Affine | Bilinear


class Sum(NamedTuple):
    node: Node
    form: Form
    axes: frozenset[int]  # Those of the frame that it sums over whole, with constant coefficients.
    backward: bool


def factors(form: Form) -> tuple[Affine, ...]:
    return form if isinstance(form, Bilinear) else (form,)


def times(a: Coefficient, b: Coefficient) -> Coefficient:
    return a if b is None else b if a is None else Lazy(lax.mul, a, b)


class Algebra:
    """The form of each large value of a graph that has one, and the sums of such values."""

    def __init__(self, graph: Graph, may_change: Callable[[Node], bool], is_backward: Callable[[Node], bool]):
        self.forms: dict[Value, Form] = {}
        self.sums: list[Sum] = []
        self._squared: set[Value] = set()
        self._cotangents: set[Value] = set()
        self._is_backward = is_backward
        for node in graph.nodes:
            if node.name == "reduce_sum" and _is_large(node.inputs[0]) and may_change(node):
                self._add_sum(node)
            elif node.name in _RULES and _is_large(node.output) and may_change(node):
                form = _RULES[node.name](self, node)
                self.forms.update({node.output: form} if form else {})

    def _add_sum(self, node: Node) -> None:
        (operand,) = node.inputs
        form = self.forms.get(operand) or Affine.of(operand)
        if (unrounded := _before_rounding(operand)) and self._is_backward(node):  # The gradient of a bias.
            form = self.forms.get(unrounded, form)
        frame = factors(form)[0].frame
        if operand.dtype != F32 or frames.pieces(operand.shape, frame) is None:
            return
        kept = set(range(len(operand.shape))) - set(node.params["axes"])
        axes = frames.long_axes(frame) - frames.touched(kept, operand.shape, frame)
        axes = axes.difference(*(factor.varies for factor in factors(form)))
        # XLA already finds sums along rows, as in a layer norm, within the pass that uses them.
        if frames.count(frame, axes) >= FEWEST_SUMMED and axes != {len(frame) - 1}:
            self.sums.append(Sum(node, form, axes, self._is_backward(node)))
            if isinstance(form, Bilinear):
                a, b = form.left.arrays, form.right.arrays
                (self._squared if a == b else self._cotangents).update(a + b)

    def _operand(self, value: Value, node: Node) -> Form:
        shape = node.output.shape
        if value.size < node.output.size:
            return Affine(shape, {None: value}, frames.long_axes(value.shape))
        form = self.forms.get(value)
        return form if form and factors(form)[0].steps < _LONGEST_CHAIN else Affine.of(value)

    def _affine(self, value: Value, node: Node) -> Affine:
        form = self._operand(value, node)
        return form if isinstance(form, Affine) else Affine.of(value)

    def _single(self, value: Value, node: Node) -> Affine:
        form = self._affine(value, node)
        return form if len(form.arrays) == 1 else Affine.of(value)

    def _addend(self, value: Value, node: Node) -> Affine:
        """A finished gradient of a norm's input is an array in its own right."""
        form = self._affine(value, node)
        finished = len(form.arrays) > 1 and not self._squared.isdisjoint(form.arrays)
        return Affine.of(value) if finished else form

    def _reshape(self, node: Node) -> Form | None:
        (x,) = node.inputs
        if node.params.get("dimensions") is not None or not _is_large(x):
            return None
        return self._operand(x, node)

    def _widen(self, node: Node) -> Form | None:
        (x,) = node.inputs
        is_float = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize in (2, 4)
        return self._operand(x, node) if is_float and node.output.dtype == F32 else None

    def _broadcast(self, node: Node) -> Form | None:
        x, axes = node.inputs[0], tuple(map(int, node.params["broadcast_dimensions"]))
        if x.size == node.output.size:
            return self._reshape(node)
        if x.dtype != F32:
            return None
        sizes = dict(zip(axes, x.shape, strict=True))
        shape = tuple(sizes.get(axis, 1) for axis in range(len(node.output.shape)))
        along = Lazy(lax.broadcast_in_dim, x, shape=shape, broadcast_dimensions=axes)
        return Affine(node.output.shape, {None: along}, frames.long_axes(shape))

    def _mark_varying(self, node: Node) -> Form | None:
        """Inside `shard_map`, JAX marks a coefficient again wherever it meets a sharded array."""
        form = self._affine(node.inputs[0], node)
        return None if form.arrays else form

    def _negate(self, node: Node) -> Form | None:
        if node.output.dtype != F32:
            return None
        x = self._operand(node.inputs[0], node)
        return Bilinear(_negated(x.left), x.right) if isinstance(x, Bilinear) else _negated(x)

    def _square(self, node: Node) -> Form | None:
        if node.params.get("y", 2) != 2 or node.output.dtype != F32:
            return None
        x = self._single(node.inputs[0], node)
        return Bilinear(x, x)

    def _multiply(self, node: Node) -> Form | None:
        if any(v.dtype != F32 for v in (*node.inputs, node.output)):
            return None
        a, b = (self._operand(v, node) for v in node.inputs)
        if isinstance(b, Affine) and not b.arrays:
            return _scaled(a, b, invert=node.name == "div")
        if node.name == "div":
            return None
        if isinstance(a, Affine) and not a.arrays:
            return _scaled(b, a)
        a, b = (self._single(v, node) for v in node.inputs)
        with_cotangent = not self._squared.isdisjoint(a.arrays + b.arrays) and self._is_backward(node)
        return Bilinear(a, b) if a.frame == b.frame and (a.arrays == b.arrays or with_cotangent) else None

    def _add(self, node: Node) -> Form | None:
        if node.output.dtype != F32:
            return None
        a, b = (self._affine(v, node) for v in node.inputs)
        if len({*a.arrays, *b.arrays}) > max(len(a.arrays), len(b.arrays)):
            a, b = (self._addend(v, node) for v in node.inputs)
            scaled = (array for x in (a, b) for array in x.arrays if x.terms[array])
            in_a_norm = any(array in self._squared or array in self._cotangents for array in scaled)
            if len({*a.arrays, *b.arrays}) > _MOST_ARRAYS or not (in_a_norm and self._is_backward(node)):
                return None
        b = _negated(b) if node.name == "sub" else b
        frame = a.frame if a.arrays else b.frame
        first, second = _in_frame(a, frame), _in_frame(b, frame)
        if not (first and second):
            return None
        terms = first.terms | second.terms
        for array in first.terms.keys() & second.terms.keys():
            parts = [c for c in (first.terms[array], second.terms[array]) if c]
            terms[array] = Lazy(_total, *parts, ones=2 - len(parts))
        return Affine(frame, terms, first.varies | second.varies, a.steps + b.steps + 1)


_RULES: dict[str, Callable[[Algebra, Node], Form | None]] = {
    "reshape": Algebra._reshape,
    "squeeze": Algebra._reshape,
    "convert_element_type": Algebra._widen,
    "broadcast_in_dim": Algebra._broadcast,
    "pvary": Algebra._mark_varying,
    "neg": Algebra._negate,
    "square": Algebra._square,
    "integer_pow": Algebra._square,
    "mul": Algebra._multiply,
    "div": Algebra._multiply,
    "add": Algebra._add,
    "add_any": Algebra._add,
    "sub": Algebra._add,
}


def _is_large(value: Value) -> bool:
    return len(value.shape) > 2 and value.size >= LARGE and frames.may_reshape(value)


def _before_rounding(value: Value) -> Value | None:
    """The float32 value that this one is a rounded copy of."""
    rounded = False
    while value.node and value.op in ("convert_element_type", "reshape") and value.dtype.itemsize > 1:
        if value.node.params.get("dimensions") or not jnp.issubdtype(value.dtype, jnp.floating):
            break
        rounded |= value.dtype != F32
        value = value.node.inputs[0]
        if rounded and value.dtype == F32:
            return value
    return None


def _in_frame(x: Affine, frame: Shape) -> Affine | None:
    if x.frame == frame:
        return x
    if x.arrays or frames.pieces(x.frame, frame) is None:
        return None
    (shift,) = filter(None, x.terms.values())
    moved = Lazy(frames.reframed, shift, shape=x.frame, frame=frame)
    return Affine(frame, {None: moved}, frames.touched(x.varies, x.frame, frame), x.steps)


def _scaled(x: Form, by: Affine, invert: bool = False) -> Form | None:
    first, *rest = factors(x)
    if not (factor := _in_frame(by, first.frame)):
        return None
    (c,) = filter(None, factor.terms.values())
    c = Lazy(lax.reciprocal, c) if invert else c
    terms = {array: times(own, c) for array, own in first.terms.items()}
    first = Affine(first.frame, terms, first.varies | factor.varies, first.steps + by.steps + 1)
    return Bilinear(first, *rest) if rest else first


def _negated(x: Affine) -> Affine:
    terms = {array: Lazy(lax.neg, c) if c else Lazy(_total, ones=-1) for array, c in x.terms.items()}
    return Affine(x.frame, {**terms}, x.varies, x.steps + 1)


def _total(*parts: jax.Array, ones: int) -> jax.Array:
    return sum(parts, jnp.float32(ones))
