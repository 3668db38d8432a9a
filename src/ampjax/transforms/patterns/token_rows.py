"""Reads the nodes after an output projection as a function of one token's logits.

The nodes keep their own arithmetic, so every spelling of a loss keeps its own corner cases.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampjax.core.graph import Node, Value
from ampjax.core.primitives import ELEMENTWISE
from ampjax.ops.fused import vary_alike
from ampjax.ops.logit_chunks import Vocabulary, wide
from ampjax.transforms.patterns import axes, constants
from ampjax.transforms.patterns.axes import Label, Layout, NoMatch
from ampjax.transforms.patterns.program import Program
from ampjax.transforms.patterns.proof import is_float
from ampjax.transforms.patterns.terms import dot_labels, source_axes
from ampjax.transforms.patterns.token_steps import Step

_DEEPEST = 24  # Of the nodes that make targets from labels.


class Rows:
    """`read` adds a node, or raises `NoMatch` if it mixes tokens or is not understood."""

    def __init__(self, program: Program, dot: Node, side: int):
        """Operand `side` of the product is the weight."""
        *names, kept = dot_labels(dot)
        labels = {
            name: label
            for operand, own in zip(dot.inputs, names, strict=True)
            for name, label in zip(own, axes.fresh(operand.shape), strict=True)
        }
        x, w, logits = (tuple(labels[name] for name in own) for own in (names[1 - side], names[side], kept))
        shared = [label for label in axes.labels_of(w) if label in axes.labels_of(x)]
        self.depth = [label for label in shared if label not in axes.labels_of(logits)]
        free = [label for label in axes.labels_of(w) if label not in shared]
        own = [label for label in axes.labels_of(x) if label not in shared]
        if len(self.depth) != 1 or not free or not own:
            raise NoMatch
        words = max(reversed(free), key=lambda label: label.size)
        # The axes of a vmap over the weight.
        self.copies = [label for label in axes.labels_of(w) if label not in (words, *self.depth)]
        self.tokens = self.copies + own
        stored = dict(zip(w, program.views[dot.inputs[side]].axes, strict=True))
        self.words_first = (stored[words,] or 0) < (stored[self.depth[0],] or 0)
        self._program, self._words = program, words
        self.operands = (dot.inputs[1 - side], x), (dot.inputs[side], w)
        self.cuts: dict[Label, tuple[Label, int]] = {}  # What a slice left of a label, and where that starts.
        self.steps: list[Step] = []  # In running order.
        self.trusted: set[Node] = set()
        self._sides: dict[Any, Step] = {}
        first = self._step("logits", lambda _, logits: logits.astype(wide(dot.output.dtype)), has_words=True)
        self.known = {dot.output: (first, logits)}

    @property
    def words(self) -> Label:
        return self.after_cuts(self._words)

    def after_cuts(self, label: Label) -> Label:
        return self.cuts[label][0] if label in self.cuts else label

    def has_words(self, value: Value) -> bool:
        return value in self.known and self._spans_words(self.known[value][1])

    def word_axis(self, value: Value) -> int | None:
        layout = self.known[value][1] if value in self.known else ()
        return next((axis for axis, labels in enumerate(layout) if self._is_words(labels)), None)

    def read(self, node: Node) -> None:
        if len(node.outputs) != 1 or node.effectful or not node.output.size:
            raise NoMatch
        if (inside := self._program.inside(node.output)) is not node.output:
            self._read_inside(inside)
            self.known[node.output] = self._get(inside)
        elif node.name in ELEMENTWISE:
            self.known[node.output] = self._elementwise(node)
        elif node.name == "sharding_constraint" and self.has_words(node.inputs[0]):
            step, layout = self.known[node.inputs[0]]
            constrained = self._step(node.name, functools.partial(_map, node), [step], layout=layout)
            self.known[node.output] = constrained, layout
        elif node.name == "gather":
            self.known[node.output] = self._gather(node)
        elif node.name == "dot_general":
            self.known[node.output] = self._dot_over_words(node)
        elif node.name == "slice":
            self.known[node.output] = self._slice(node)
        elif node.name in ("reduce_sum", "reduce_max", "argmax") and source_axes(node) is None:
            self.known[node.output] = self._reduction(node)
        else:
            self.known[node.output] = self._move(node)
        self.trusted.add(node)

    def _read_inside(self, value: Value) -> None:
        node = value.node
        if node and value not in self.known and node not in self._program.order:
            for operand in node.inputs:
                self._read_inside(operand)
            if any(operand in self.known for operand in node.inputs):
                self.read(node)

    def _get(self, value: Value) -> tuple[Step, Layout]:
        if value not in self.known:
            raise NoMatch
        return self.known[value]

    def _step(self, *fields: Any, **more: Any) -> Step:
        self.steps.append(Step(*fields, **more))
        return self.steps[-1]

    def _spans_words(self, layout: Layout) -> bool:
        return not set(axes.atoms([self._words, self.words])).isdisjoint(axes.labels_of(layout))

    def _is_words(self, labels: Sequence[Label]) -> bool:
        return len(labels) == 1 and labels[0] in (self._words, self.words)

    def _move(self, node: Node) -> tuple[Step, Layout]:
        if not axes.is_move(node) or node.name == "tile":
            raise NoMatch
        step, layout = self._get(node.inputs[0])
        if (sources := source_axes(node)) is not None:
            return step, tuple(() if axis is None else layout[axis] for axis in sources)
        if _repeats(node.inputs[0], layout):
            raise NoMatch
        return step, axes.regrouped(layout, node.output.shape)

    def _slice(self, node: Node) -> tuple[Step, Layout]:
        """`logits[:, :-1]`: the same as slicing whatever they are made from."""
        (x,), shape = node.inputs, node.output.shape
        if not self.has_words(x) or any(stride != 1 for stride in node.params["strides"] or ()):
            raise NoMatch
        step, layout = self.known[x]
        result, cuts = list(layout), dict(self.cuts)
        for axis, start in enumerate(node.params["start_indices"]):
            if shape[axis] != x.shape[axis]:
                labels = axes.atoms(layout[axis])
                if (
                    len(labels) != 1
                    or shape[axis] == 1
                    or any(labels[0] is part for part, _ in cuts.values())
                ):
                    raise NoMatch
                part, first = cuts.setdefault(labels[0], (Label(shape[axis]), start))
                if (part.size, first) != (shape[axis], start):
                    raise NoMatch
                result[axis] = (part,)
        self.cuts = cuts
        return step, tuple(result)

    def _reduction(self, node: Node) -> tuple[Step, Layout]:
        (x,), reduced = node.inputs, node.params["axes"]
        step, layout = self._get(x)
        long = [layout[axis] for axis in reduced if x.shape[axis] != 1]
        if len(long) != 1 or not self._is_words(long[0]) or not (is_float(x) or node.name == "reduce_sum"):
            raise NoMatch
        fn = functools.partial(_reduce, node.name, node.output.dtype)
        kept = tuple(labels for axis, labels in enumerate(layout) if axis not in reduced)
        return self._step(node.name, fn, [step], over=long[0][0]), kept

    def _dot_over_words(self, node: Node) -> tuple[Step, Layout]:
        """A sum over the words of a product with an array that has every token too, such as a one-hot."""
        *names, kept = dot_labels(node)
        side = int(node.inputs[0] not in self.known)
        if not self.has_words(node.inputs[side]) or sorted(names[0]) != sorted(names[1]):
            raise NoMatch
        labels = dict(zip(names[side], self.known[node.inputs[side]][1], strict=True))
        summed = [labels[name] for name in labels if name not in kept]
        layouts = [tuple(map(labels.__getitem__, own)) for own in names]
        differs = (
            axes.signature(self.known[x][1]) != axes.signature(layout)
            for x, layout in zip(node.inputs, layouts, strict=True)
            if x in self.known
        )
        if len(summed) != 1 or not self._is_words(summed[0]) or any(differs) or not is_float(node.output):
            raise NoMatch
        product = self._step("mul", lambda v, _, a, b: a * b, [*map(self._operand, node.inputs, layouts)])
        total = self._step("reduce_sum", lambda v, _, x: v.sum(x), [product], over=summed[0][0])
        return total, tuple(labels[name] for name in kept)

    def _elementwise(self, node: Node) -> tuple[Step, Layout]:
        layouts = [axes.signature(self.known[x][1]) for x in node.inputs if x in self.known]
        choices = [{labels for labels in each if labels} for each in zip(*layouts, strict=True)]
        layout = tuple(next(iter(each), ()) for each in choices)
        labels = axes.labels_of(layout)
        if any(len(each) > 1 for each in choices) or len(set(labels)) < len(labels):
            raise NoMatch
        steps = [self._operand(x, axes.of_operand(x, layout)) for x in node.inputs]
        return self._map(node, steps), layout

    def _map(self, node: Node, steps: Sequence[Step]) -> Step:
        if is_float(node.output) and node.output.dtype.itemsize < 2:
            raise NoMatch
        widens = node.name == "convert_element_type" and is_float(node.output) and is_float(node.inputs[0])
        return self._step("widen" if widens else node.name, functools.partial(_map, node), steps)

    def _operand(self, value: Value, layout: Layout, depth: int = 0) -> Step:
        if value in self.known:
            if depth:
                raise NoMatch
            return self.known[value][0]
        key = value, axes.signature(layout)
        if key not in self._sides:
            self._sides[key] = self._side(value, layout, depth + 1)
        return self._sides[key]

    def _side(self, value: Value, layout: Layout, depth: int) -> Step:
        """A value that the logits meet. One of their size, such as a one-hot, is made in chunks too."""
        if (number := constants.number(self._program, value)) is not None:
            return self._step("number", lambda *_: np.asarray(number, wide(value.dtype)))
        node = value.node
        large = self._spans_words(layout) and len(axes.labels_of(layout)) > 1
        internal = node is not None and node not in self._program.order
        if _repeats(value, layout) or depth > _DEEPEST or value.dtype is None:
            raise NoMatch
        if node and (large or internal):
            if node.name in ELEMENTWISE:
                self.trusted.add(node)
                steps = [self._operand(x, axes.of_operand(x, layout), depth) for x in node.inputs]
                return self._map(node, steps)
            if axes.is_move(node):
                return self._operand(node.inputs[0], axes.through(node, layout), depth)
            if node.name == "pvary" and not is_float(value):
                return self._operand(node.inputs[0], layout, depth)
            if node.name == "iota" and self._is_words(along := layout[node.params["dimension"]]):
                return self._positions(value, along[0])
            if internal or node.name == "dot_general":  # Such as a teacher's logits.
                raise NoMatch
        if any(map(self._is_words, layout)) and not large and self._counts_words(value):
            return self._positions(value, axes.labels_of(layout)[0])
        view = self._program.views[value]
        placed = frozenset(pair for pair in zip(view.axes, axes.signature(layout), strict=False) if pair[1])
        return self._step(
            "input", leaf=(value, layout), has_words=self._spans_words(layout), key=(view.term, placed)
        )

    def _counts_words(self, value: Value) -> bool:
        known = None if is_float(value) else constants.constant(self._program, value)
        return known is not None and np.array_equal(known.ravel(), np.arange(self.words.size))

    def _positions(self, value: Value, words: Label) -> Step:
        dtype = wide(value.dtype)
        return self._step("iota", lambda v, x: v.positions(x).astype(dtype), over=words, has_words=True)

    def _gather(self, node: Node) -> tuple[Step, Layout]:
        """One word of each token, whether tokens are batch axes of the gather or are indexed by `arange`."""
        (x, indices), out, numbers = node.inputs, node.output, node.params["dimension_numbers"]
        step, layout = self._get(x)
        batch = [axis for axis in range(len(out.shape)) if axis not in numbers.offset_dims]
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        places = dict(
            zip((i for i in range(len(x.shape)) if i not in dropped), numbers.offset_dims, strict=True)
        )
        batching = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
        places |= {axis: batch[i] for axis, i in batching}
        chosen = None
        for i, axis in enumerate(numbers.start_index_map):
            index = _component(indices, i)
            if self._is_words(layout[axis]) and node.params["slice_sizes"][axis] == 1:
                chosen = index, layout[axis][0]
                places.pop(axis, None)
            elif (
                constants.number(self._program, index) == 0
                and node.params["slice_sizes"][axis] == x.shape[axis]
            ):
                continue
            elif axis in dropped:
                places[axis] = batch[self._counted_axis(index, x.shape[axis])]
            else:
                raise NoMatch
        at = {place: layout[axis] for axis, place in places.items() if out.shape[place] == x.shape[axis]}
        result = tuple(at.get(place, ()) for place in range(len(out.shape)))
        if len(at) < len(places) or _repeats(out, result) or not is_float(x):
            raise NoMatch
        if chosen is None:
            return step, result
        index, words = chosen
        where = self._operand(index, axes.of_operand(index, (*(result[place] for place in batch), ())))
        fn = functools.partial(_pick, node.params["mode"], node.params["fill_value"])
        return self._step("pick", fn, [step, where], over=words), result

    def _counted_axis(self, index: Value, size: int) -> int:
        """The axis along which an index is `arange(size)`."""
        known = constants.constant(self._program, index)
        if known is None or size not in known.shape or not np.array_equal(known.ravel(), np.arange(size)):
            raise NoMatch
        return known.shape.index(size)


def _repeats(value: Value, layout: Layout) -> bool:
    """Whether a value has an axis that is neither tokens nor words."""
    return any(size != 1 and not labels for size, labels in zip(value.shape, layout, strict=True))


def _component(indices: Value, i: int) -> Value:
    """`indices[..., i : i + 1]`, if the program has it."""
    if indices.shape[-1] == 1:
        return indices
    node = indices.node
    if node and node.name == "concatenate" and [x.shape[-1] for x in node.inputs] == [1] * indices.shape[-1]:
        return node.inputs[i]
    raise NoMatch


def _map(node: Node, vocabulary: Vocabulary, logits: jax.Array, *operands: Any) -> jax.Array:
    if node.name == "convert_element_type":
        return lax.convert_element_type(operands[0], wide(node.output.dtype))
    return node.primitive.bind(*vary_alike(*jnp.broadcast_arrays(*operands)), **node.params)


def _reduce(name: str, dtype: Any, vocabulary: Vocabulary, logits: jax.Array, x: jax.Array) -> jax.Array:
    reductions: dict[str, Callable[[jax.Array], jax.Array]] = {
        "reduce_sum": vocabulary.sum,
        "reduce_max": vocabulary.max,
        "argmax": functools.partial(vocabulary.argmax, dtype=dtype),
    }
    return reductions[name](x)


def _pick(mode: Any, fill: Any, vocabulary: Vocabulary, logits: jax.Array, x: jax.Array, index: Any) -> Any:
    """What `lax.gather` and its transpose do, in range and out of it."""
    index = jnp.asarray(index)
    nearest = jnp.clip(index, 0, min(vocabulary.size - 1, jnp.iinfo(index.dtype).max))
    picked = vocabulary.pick(x, nearest)
    if mode == lax.GatherScatterMode.CLIP:
        return picked
    outside = fill if mode == lax.GatherScatterMode.FILL_OR_DROP else lax.stop_gradient(picked)
    return jnp.where(index == nearest, picked, outside)
