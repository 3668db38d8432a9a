"""Rewrites the steps of a loss to need only the label's logit, and a few sums over the other words."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ampjax.core.primitives import names
from ampjax.ops.logit_summary import Rest, Softmax
from ampjax.transforms.patterns.axes import NoMatch
from ampjax.transforms.patterns.token_steps import Step, evaluate, needed

_KEEPS_VALUE = names("copy name sharding_constraint widen")
_LINEAR = _KEEPS_VALUE | names("add sub neg stop_gradient")


def summarised(steps: Sequence[Step], leaves: Sequence[Step], outputs: Sequence[Step]) -> Softmax | None:
    """`outputs` as a `Softmax`, if they have one label and exponentiate one array."""
    try:
        return _Summary(steps, leaves).softmax(outputs)
    except NoMatch:
        return None


class _Summary:
    """Visits each step once, and records what can be said of it in new steps, which have no words."""

    def __init__(self, steps: Sequence[Step], leaves: Sequence[Step]):
        self._old, self._leaves = steps, leaves
        self._new: list[Step] = []
        self._rest = self._step(None)  # Holds the `Rest`.
        self._label: Step | None = None
        self._scores: Step | None = None
        self._counts: list[Step] = []
        self._late: set[Step] = set()  # Those that wait for a reduction.
        self._at: dict[Step, Step] = {}  # The value at the label.
        # At the other words: the one value that a step has, as a step and as a number, and its sum.
        self._flat: dict[Step, Step] = {}
        self._number: dict[Step, Any] = {}
        self._sum: dict[Step, Step] = {}
        self._shifted: dict[Step, tuple[Step, Step]] = {}  # As an early step plus a number for each token.
        self._logit_sum = self._field("logits")
        for step in steps:
            if step.reduces or not self._late.isdisjoint(step.operands):
                self._late.add(step)
            self._at[step] = self._reduced(step) if step.reduces else self._same(step, self._at)
            if step.has_words:
                self._shift(step)
                self._away_from_label(step)
            else:
                self._set_flat(step, self._at[step])

    def softmax(self, outputs: Sequence[Step]) -> Softmax:
        if not self._label or not self._scores:
            raise NoMatch
        rows = [self._at[step] for step in outputs]
        scores = functools.partial(evaluate, self._old, [self._scores], self._leaves)
        finish = functools.partial(evaluate, self._new, rows, [self._rest, *self._leaves])
        return Softmax(
            self._leaves.index(self._label),
            lambda *args: scores(*args)[0],
            functools.partial(evaluate, self._old, self._counts, self._leaves),
            lambda rest, vocabulary, logit, *others: finish(vocabulary, logit, rest, *others),
            self._logit_sum in needed(self._new, rows),
        )

    def _step(self, fn: Callable[..., Any] | None, *operands: Step) -> Step:
        self._new.append(Step("summary", fn and (lambda vocabulary, logit, *xs: fn(*xs)), operands))
        return self._new[-1]

    def _field(self, name: str, key: int | None = None) -> Step:
        def read(rest: Rest) -> jax.Array:
            return getattr(rest, name) if key is None else getattr(rest, name)[key]

        return self._step(read, self._rest)

    def _same(self, step: Step, operands: dict[Step, Step]) -> Step:
        """The step's own function, on other operands."""
        if step.name == "sharding_constraint":
            return operands[step.operands[0]]
        self._new.append(
            step if step.leaf else Step(step.name, step.fn, [operands[x] for x in step.operands])
        )
        return self._new[-1]

    def _reduced(self, step: Step) -> Step:
        x = step.operands[0]
        if step.name == "pick":
            if not self._is_label(step.operands[1]):
                raise NoMatch
            return self._same(step, self._at)
        if step.name == "reduce_sum" and x in self._sum:
            return self._step(operator.add, self._at[x], self._sum[x])
        if step.name == "reduce_sum" or x not in self._shifted:
            raise NoMatch
        base, shift = self._shifted[x]
        if step.name == "argmax":
            self._counts.append(Step(step.name, step.fn, [base]))
            self._old = [*self._old, self._counts[-1]]
            return self._field("counts", len(self._counts) - 1)
        self._set_scores(base)
        return self._step(
            lambda own, peak, shift: jnp.maximum(own, peak + shift), self._at[x], self._field("peak"), shift
        )

    def _is_label(self, step: Step) -> bool:
        if not self._label and step.leaf and not step.has_words:
            dtype = step.leaf[0].dtype
            self._label = step if jnp.issubdtype(dtype, jnp.integer) else None
        return self._label is not None and step.key == self._label.key

    def _set_scores(self, step: Step) -> None:
        if self._scores not in (None, step):
            raise NoMatch
        self._scores = step

    def _shift(self, step: Step) -> None:
        wordy = [x for x in step.operands if x.has_words]
        if step not in self._late:
            self._shifted[step] = step, self._step(jnp.zeros_like, self._at[step])
        elif len(wordy) == 1 and wordy[0] in self._shifted:
            base, shift = self._shifted[wordy[0]]
            if (
                step.name in _KEEPS_VALUE
                or step.name == "add"
                or (step.name == "sub" and step.operands[0].has_words)
            ):
                operands = {x: shift if x.has_words else self._at[x] for x in step.operands}
                self._shifted[step] = base, self._same(step, operands)

    def _away_from_label(self, step: Step) -> None:
        operands = step.operands
        varying = [x for x in operands if x not in self._flat]
        if step.name == "logits":
            self._sum[step] = self._logit_sum
        elif step.leaf:
            if jnp.issubdtype(step.leaf[0].dtype, jnp.floating):
                self._sum[step] = self._field("others", self._leaves.index(step))
        elif step.name in ("eq", "ne") and [x.name for x in varying] == ["iota"]:
            if any(map(self._is_label, operands)):
                self._set_number(step, step.name == "ne")
        elif step.name == "select_n" and operands[0] in self._number:
            case = operands[1 + int(self._number[operands[0]])]
            for known in self._flat, self._number, self._sum:
                known.update({step: known[case]} if case in known else {})
        elif operands and not varying:
            self._set_flat(step, self._same(step, self._flat))
        elif step.name == "mul" and any(self._number.get(x) == 0 for x in operands):
            self._set_number(step, 0.0)
        elif step.name == "exp" and operands[0] in self._shifted:
            base, shift = self._shifted[operands[0]]
            self._set_scores(base)
            self._sum[step] = self._step(
                lambda rest, shift: rest.exponentials * jnp.exp(rest.origin + shift), self._rest, shift
            )
        else:
            self._sum_if_linear(step, varying)

    def _sum_if_linear(self, step: Step, varying: Sequence[Step]) -> None:
        operands = step.operands
        if step.name in _LINEAR:
            terms = operands
        elif step.name == "select_n" and operands[0] in self._flat:
            terms = operands[1:]
        elif len(varying) == 1 and (step.name == "mul" or (step.name == "div" and varying[0] is operands[0])):
            terms = varying
        else:
            return
        if all(x in self._sum for x in terms):
            self._sum[step] = self._same(
                step, {x: (self._sum if x in terms else self._flat)[x] for x in operands}
            )

    def _set_number(self, step: Step, number: Any) -> None:
        self._number[step] = number
        self._set_flat(step, self._step(lambda at: jnp.full((), number, at.dtype), self._at[step]))

    def _set_flat(self, step: Step, value: Step) -> None:
        self._flat[step] = value
        self._new.append(Step("summary", lambda vocabulary, logit, x: (vocabulary.size - 1) * x, [value]))
        self._sum[step] = self._new[-1]
        if step.name == "number":
            self._number[step] = step.fn().item()
        elif (
            step.name in ("convert_element_type", "widen", "stop_gradient")
            and self._number.get(step.operands[0]) == 0
        ):
            self._number[step] = 0
