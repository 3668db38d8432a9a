"""Turns the rows that were read, and the sums after them, into the stages of the cross-entropy op."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ampjax.core import walker
from ampjax.core.graph import Node, Value
from ampjax.ops.cross_entropy import Head, Result, Row
from ampjax.ops.logit_chunks import Projection
from ampjax.ops.logit_summary import Softmax
from ampjax.transforms.patterns import axes, token_steps
from ampjax.transforms.patterns.axes import Label, Layout
from ampjax.transforms.patterns.match import Declined
from ampjax.transforms.patterns.proof import is_float
from ampjax.transforms.patterns.token_rows import Rows
from ampjax.transforms.patterns.token_steps import Step, evaluate
from ampjax.transforms.patterns.token_summary import summarised


def needed_steps(rows: Rows, values: Iterable[Value]) -> list[Step]:
    return token_steps.needed(rows.steps, (rows.known[value][0] for value in values))


class Stages:
    """The stages that give `results`. `sums` holds the nodes after the rows, by output, in running order."""

    def __init__(self, rows: Rows, sums: Mapping[Value, Node], results: Sequence[Value]):
        self._rows = rows
        self._tokens = axes.atoms(map(rows.after_cuts, axes.atoms(rows.tokens)))
        self._copies = axes.atoms(map(rows.after_cuts, axes.atoms(rows.copies)))
        self.inputs = [value for value, _ in rows.operands]
        self._outputs: list[Value] = []
        self._results = tuple(self._result(sums, value) for value in results)
        self._restorations = tuple(map(self._row, self._outputs))
        self._steps = needed_steps(rows, self._outputs)
        self._last_steps = [rows.known[value][0] for value in self._outputs]
        self._leaves = [step for step in self._steps if step.leaf]
        counted = {step.over for step in self._steps if step.over}
        if counted != {rows.words} or rows.words.parts or any(label.parts for label in rows.cuts):
            raise Declined("its logits are read both whole and in part")
        chunk = tuple((label,) for label in (*self._tokens, rows.words))
        for layout in (step.layout for step in self._steps if step.layout):
            cut = tuple(tuple(map(rows.after_cuts, labels)) for labels in layout)
            if self._copies or axes.signature(cut) != chunk:
                raise Declined("its logits have a sharding constraint that does not fit a chunk of them")
        (_, x_layout), (_, w_layout) = rows.operands
        self._arrangements = [
            (0, self._arrangement(x_layout, [*self._tokens, *rows.depth])),
            (1, self._arrangement(w_layout, [*self._copies, *rows.depth, rows.words])),
            *(
                (self._input(value), self._arrangement(layout, [*self._tokens, rows.words]))
                for value, layout in (step.leaf for step in self._leaves if step.leaf)
            ),
        ]

    def softmax(self) -> Softmax | None:
        return summarised(self._steps, self._leaves, self._last_steps)

    def head(self, softmax: Softmax | None, one_pass: bool, dtype: Any, precision: Any, float8: bool) -> Head:
        avals = tuple(value.aval for value in self.inputs)
        per_token = functools.partial(evaluate, self._steps, self._last_steps, self._leaves)
        copies = math.prod(_sizes(self._copies))
        projection = Projection(dtype, precision, self._rows.words_first, float8, copies)
        stages = self._arrange, per_token, self._restorations, self._results
        return Head(avals, *stages, softmax, projection, one_pass)

    def _arrange(self, *args: jax.Array) -> list[jax.Array]:
        arrays = (arrangement(args[i]) for i, arrangement in self._arrangements)
        copies = _sizes(self._copies)
        return [jnp.broadcast_to(x, (*copies, *x.shape[len(copies) :])) for x in arrays]

    def _input(self, value: Value) -> int:
        """The position of an input. The first two may arrive in half, so only the product reads those."""
        if value not in self.inputs[2:]:
            self.inputs.append(value)
        return self.inputs.index(value, 2)

    def _arrangement(self, layout: Layout, order: Sequence[Label]) -> Callable[[jax.Array], jax.Array]:
        """Gives an array one axis for each label of `order`, of size 1 where it lacks the label."""
        stored = axes.labels_of(layout)
        cuts = [self._rows.cuts.get(label, (label, 0)) for label in stored]
        window = tuple(slice(start, start + part.size) for part, start in cuts)
        labels = axes.atoms(part for part, _ in cuts)
        permutation = [labels.index(label) for label in order if label in labels]
        shape = [label.size if label in labels else 1 for label in order]

        def arrange(x: jax.Array) -> jax.Array:
            x = x.reshape(_sizes(stored))[window]
            return x.reshape(_sizes(labels)).transpose(permutation).reshape(shape)

        return arrange

    def _result(self, sums: Mapping[Value, Node], result: Value) -> Result:
        needed = {result: None}
        for value, node in reversed(list(sums.items())):
            if value in needed:
                needed.update(dict.fromkeys(node.inputs))
        nodes = [node for value, node in sums.items() if value in needed]
        self._outputs += [v for v in needed if v in self._rows.known and v not in self._outputs]
        read = {v: self._outputs.index(v) for v in needed if v in self._rows.known}
        # A constant may be a tracer, which the op must not close over.
        given = (v for v in needed if v.const is None or isinstance(v.const, jax.core.Tracer))
        others = {v: self._input(v) for v in given if v not in read and v not in sums}

        def compute(rows: Sequence[jax.Array], args: Sequence[jax.Array]) -> jax.Array:
            known = {v: rows[i] for v, i in read.items()} | {
                v: args[i].astype(v.dtype) for v, i in others.items()
            }
            for node in nodes:
                (known[node.output],) = walker.bind(node, [known.get(x, x.const) for x in node.inputs])
            return known[result]

        return Result(compute, tuple(i for v, i in read.items() if is_float(v)))

    def _row(self, value: Value) -> Row:
        layout = self._rows.known[value][1]
        labels = axes.labels_of(layout)
        if set(labels) != set(self._tokens):
            raise Declined("its logits are read both whole and in part")
        shape = [size if own else 1 for size, own in zip(value.shape, layout, strict=True)]
        permutation = list(map(self._tokens.index, labels))

        def restore(row: jax.Array) -> jax.Array:
            row = row[..., 0].astype(value.dtype).transpose(permutation)
            return jnp.broadcast_to(row.reshape(shape), value.shape)

        return Row(value.aval, restore)


def _sizes(labels: Sequence[Label]) -> list[int]:
    return [label.size for label in labels]
