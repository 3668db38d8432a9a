"""Recognises a softmax, however it is spelled."""

from __future__ import annotations

import contextlib
import dataclasses
import math

from ampjax.core.graph import Node, Value
from ampjax.transforms.patterns import axes, constants
from ampjax.transforms.patterns.axes import Label, Layout, NoMatch
from ampjax.transforms.patterns.program import Program
from ampjax.transforms.patterns.proof import is_float

Placed = tuple[Value, Layout]

# Once the maximum has been subtracted, the sum is 1 or more, and adding this to it is a rounding error.
_NEGLIGIBLE = 1e-6


@dataclasses.dataclass
class Softmax:
    """Reads softmaxes over the labels `over`. Each method raises `NoMatch` unless it finds what it names."""

    program: Program
    over: tuple[Label, ...]
    trusted: set[Node] = dataclasses.field(default_factory=set)
    shifted: bool = False  # Whether the maximum is subtracted. If not, a fully masked row is NaN.
    sink: Placed | float | None = None  # One more logit in each row, whose weight goes nowhere.

    def peel(self, value: Value, layout: Layout, frozen: bool = False) -> Placed:
        """Looks past what changes no more than layout or rounding, and past `stop_gradient` if `frozen`."""
        while node := value.node:
            if axes.is_move(node):
                value, layout = node.inputs[0], axes.through(node, layout)
            elif (inside := self.program.inside(value)) is not value:
                self.trusted.add(node)
                value = inside
            elif node.name == "convert_element_type" and is_float(node.inputs[0]) and is_float(value):
                if value.dtype.itemsize < 2:
                    break
                value = node.inputs[0]
            elif node.name in ("name", "copy") or (frozen and node.name == "stop_gradient"):
                self.trusted.add(node)
                value = node.inputs[0]
            else:
                break
        return value, layout

    def logits(self, value: Value, layout: Layout) -> Placed:
        """`x`, where the value is `e / sum(e)`, `e * (1 / sum(e))` or `exp(log_softmax(x))`."""
        if value.node and value.op == "slice":
            return self._beside_a_sink(value.node, layout)
        if value.op == "exp":
            shifted, normaliser = self._operands(*self._operands(value, layout, "exp")[0], "sub")
            return self._log_normalised(shifted, normaliser)
        if value.op == "mul":
            pair = self._operands(value, layout, "mul")
            for numerator, (reciprocal, at) in pair, pair[::-1]:
                if (node := reciprocal.node) and (
                    node.params.get("y") == -1 or (node.name == "div" and self._is(node.inputs[0], 1))
                ):
                    return self.normalised(numerator, self._operands(reciprocal, at, node.name)[-1])
        return self.normalised(*self._operands(value, layout, "div"))

    def normalised(self, numerator: Placed, denominator: Placed) -> Placed:
        """`x`, where the two are `exp(x - max(x))` and its sum."""
        if denominator[0].op in ("add", "max"):
            return self._with_more_in_the_sum(numerator, denominator)
        summed = self._reduced(*denominator, "reduce_sum")
        masked = summed[0].node
        if masked and masked.name == "select_n" and self._is(masked.inputs[1], 0):  # softmax(where=...)
            logits, layout = self._unshifted(*self._operands(*numerator, "exp")[0])
            mask, _, kept = self._operands(*summed, "select_n")
            own_mask, fill, _ = self._operands(logits, layout, "select_n")
            self._require(
                self._same(kept, numerator) and self._same(mask, own_mask) and self._is(fill[0], -math.inf)
            )
            return logits, layout
        self._require(self._same(summed, numerator))
        return self._unshifted(*self._operands(*numerator, "exp")[0])

    def _beside_a_sink(self, cut: Node, layout: Layout) -> Placed:
        """`x`, where the slice is `softmax(concatenate([x, sink]))[:-1]`, or has the sink first."""
        (whole,), over = cut.inputs, self.over
        cuts = [axis for axis, (n, m) in enumerate(zip(whole.shape, cut.output.shape, strict=True)) if n != m]
        self._require(len(cuts) == 1 and set(cut.params["strides"] or [1]) == {1})
        (axis,) = cuts
        longer = (Label(whole.shape[axis]),)
        self._require(axes.atoms(layout[axis]) == axes.atoms(over))
        inner = Softmax(self.program, longer, self.trusted)
        both, at = inner.logits(*inner.peel(whole, (*layout[:axis], longer, *layout[axis + 1 :])))
        if not both.node or both.op != "concatenate" or len(both.node.inputs) != 2 or inner.sink is not None:
            raise NoMatch
        start, along = cut.params["start_indices"][axis], both.node.params["dimension"]
        x, sink = both.node.inputs[:: -1 if start else 1]
        self._require(axes.atoms(at[along]) == longer and sink.shape[along] == 1)
        self._require(x.shape[along] == cut.output.shape[axis])
        self.shifted, self.sink = inner.shifted, (sink, axes.of_operand(sink, at))
        return self.peel(x, (*at[:along], over, *at[along + 1 :]))

    def _with_more_in_the_sum(self, numerator: Placed, denominator: Placed) -> Placed:
        """The sum has an epsilon, a floor, or `exp(sink - max)`."""
        op = "add" if denominator[0].op == "add" else "max"
        total, more = sorted(self._operands(*denominator, op), key=lambda x: x[0].op != "reduce_sum")
        self._require(self._same(self._reduced(*total, "reduce_sum"), numerator))
        (exponent,) = self._operands(*numerator, "exp")
        if (number := constants.number(self.program, more[0])) is not None:
            logits = self._unshifted(*exponent)
            if logits[0] is exponent[0]:
                self._require(op == "add" and 0 < number < math.inf)
                self.sink = math.log(number)
            else:
                self._require(0 <= number <= (_NEGLIGIBLE if op == "add" else 0.5))
            return logits
        self._require(op == "add")
        (other,), (logits, shift) = self._operands(*more, "exp"), self._operands(*exponent, "sub")
        *given, own_shift = self._operands(*other, "neg" if other[0].op == "neg" else "sub")
        number = constants.number(self.program, given[0][0]) if given else 0.0
        sink = given[0] if number is None else float(number)
        self._require(self._same(shift, own_shift) and self._is_maximum(shift, logits, sink))
        self._require(
            number is not None or set(axes.labels_of(given[0][1])).isdisjoint(axes.atoms(self.over))
        )
        self.sink = sink
        return logits

    def _log_normalised(self, shifted: Placed, normaliser: Placed) -> Placed:
        if normaliser[0].op == "add":  # logsumexp: log(sum(exp(x - m))) + m
            log, shift = self._operands(*normaliser, "add")
            logits, inner_shift = self._operands(*self._log_sum_exp(log), "sub")
            self._require(self._same(logits, shifted) and self._same(shift, inner_shift))
            self._require(self._is_maximum(shift, logits))
            return shifted
        self._require(self._same(self._log_sum_exp(normaliser), shifted))
        return self._unshifted(*shifted)

    def _log_sum_exp(self, log: Placed) -> Placed:
        (total,) = self._operands(*log, "log")
        if total[0].op == "abs":
            (total,) = self._operands(*total, "abs")
        return self._operands(*self._reduced(*total, "reduce_sum"), "exp")[0]

    def _unshifted(self, value: Value, layout: Layout) -> Placed:
        if value.op == "sub":
            logits, shift = self._operands(value, layout, "sub")
            if self._is_maximum(shift, logits):
                return self._unshifted_again(*logits)
        return value, layout

    def _unshifted_again(self, value: Value, layout: Layout) -> Placed:
        """Some subtract the maximum themselves, and then call a softmax that does so too."""
        trusted = set(self.trusted)
        with contextlib.suppress(NoMatch):
            if (logits := self._unshifted(value, layout))[0] is not value:
                return logits
        self.trusted = trusted
        return value, layout

    def _is_maximum(self, shift: Placed, logits: Placed, sink: Placed | float = -math.inf) -> bool:
        """A softmax does not depend on its shift, so a `stop_gradient` there changes nothing."""
        top = self.peel(*shift, frozen=True)
        if top[0].op == "select_n":  # logsumexp shifts by zero where the maximum is not finite.
            finite, zero, top = self._operands(*top, "select_n")
            self._require(self._is(zero[0], 0) and self._same(self._operands(*finite, "is_finite")[0], top))
        if top[0].op == "max":  # jnp.max(initial=-inf), or the sink counts too.
            floor, top = sorted(self._operands(*top, "max"), key=lambda x: x[0].op == "reduce_max")
            is_sink = self._is(floor[0], sink) if isinstance(sink, float) else floor[0] is sink[0]
            self._require(is_sink or self._is(floor[0], -math.inf))
        if top[0].op != "reduce_max":
            return False
        reduced = self._reduced(*top, "reduce_max")
        self._require(self._same(reduced, logits) or self._same(self.peel(*reduced, frozen=True), logits))
        self.shifted = True
        return True

    def _operands(self, value: Value, layout: Layout, op: str) -> list[Placed]:
        """The peeled operands of an elementwise node."""
        if not value.node or value.op != op or (op == "select_n" and len(value.node.inputs) != 3):
            raise NoMatch
        return [self.peel(x, axes.of_operand(x, layout)) for x in value.node.inputs]

    def _reduced(self, value: Value, layout: Layout, op: str) -> Placed:
        node = value.node
        if not node or node.name != op:
            raise NoMatch
        (x,), kept = node.inputs, iter(layout)
        long = [x.shape[axis] for axis in node.params["axes"] if x.shape[axis] != 1]
        self._require(long == [math.prod(label.size for label in self.over)])
        self._require(set(axes.labels_of(layout)).isdisjoint(axes.atoms(self.over)))
        reduced = {axis: () if x.shape[axis] == 1 else self.over for axis in node.params["axes"]}
        return self.peel(x, tuple(reduced[i] if i in reduced else next(kept) for i in range(len(x.shape))))

    def _same(self, a: Placed, b: Placed) -> bool:
        def along(value: Value, layout: Layout) -> tuple:
            view = self.program.views[value]
            pairs = zip(view.axes, axes.signature(layout), strict=True)
            return view.term, {axis: labels for axis, labels in pairs if axis is not None}

        return along(*a) == along(*b)

    def _is(self, value: Value, number: float) -> bool:
        return constants.number(self.program, value) == number

    @staticmethod
    def _require(condition: bool) -> None:
        if not condition:
            raise NoMatch
