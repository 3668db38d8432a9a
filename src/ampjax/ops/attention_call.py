"""An attention in cuDNN's terms: four axes, a scale, flags, and whatever is left as masks or a bias."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp

from ampjax.ops import attention_kernels as kernels
from ampjax.ops.attention_formula import Formula
from ampjax.ops.attention_spec import MASKED, Axes, Band, Spec, Step

# A branch makes the host wait for the GPU. With fewer queries, as in decoding, that costs too much.
_FEWEST_TO_BRANCH = 17
# A bias for each head and a mask for each example are joined in half, up to the memory that blocks take.
_LARGEST_NEW_BIAS = 2**29


@dataclasses.dataclass(frozen=True)
class Call:
    spec: Spec

    def why_not(self) -> str | None:
        """Why cuDNN cannot run it, or None if it can."""
        spec = self.spec
        queries, _, values = map(spec.shape, self.operand_axes)
        if reason := kernels.why_not(spec.dtype, queries, values):
            return reason
        if self.boost is None:
            return "cuDNN cannot change the weights in that way"
        masked = False
        for step in spec.scores:
            masked |= step.op == "mask"
            if step in self.gains and (masked or spec.column in self.labels([step])):
                return "cuDNN cannot scale the scores in that way"
            if step.op not in ("mul", "div", "add", "sub", "mask", "penalty", "promise"):
                return f"cuDNN cannot apply {step.op} to the scores"
        if any(fill > MASKED for fill in self.fills):
            return f"cuDNN cannot fill masked scores with {max(self.fills)}"
        in_q, in_k, in_v = ({*spec.batch} & {*sum(axes, ())} for axes in spec.inputs[:3])
        if in_q != {*spec.batch} or in_k != in_v:
            return "cuDNN cannot broadcast its operands in that way"
        size = math.prod(spec.shape(self.bias_axes))
        largest = max([_LARGEST_NEW_BIAS, *(math.prod(spec.shape(x)) for x in spec.inputs[3:])])
        if all(self.bias_axes[:2]) and size > largest:
            return "cuDNN would need too large a mask, for every head of every example"
        if self.offsets and not self.plain_masks and spec.lengths[0] < _FEWEST_TO_BRANCH:
            return "it has too few queries to be worth checking its bias for cuDNN"
        return None

    @functools.cached_property
    def operand_axes(self) -> tuple[Axes, Axes, Axes]:
        """Batch, sequence, heads and features. Heads are what follows the sequence in q, so nothing moves."""
        spec = self.spec
        order, in_k = sum(spec.inputs[0], ()), sum(spec.inputs[1], ())
        shared = tuple(label for label in spec.batch if label in in_k)
        groups = tuple(label for label in spec.batch if label not in in_k)
        leading = order[: order.index(spec.row)] if spec.row in order else order
        batch = tuple(label for label in shared if label in leading)
        batch = batch[:-1] if batch == shared and len(batch) > 1 else batch
        heads = tuple(label for label in shared if label not in batch)
        keys = batch, (spec.column,), heads
        return (batch, (spec.row,), heads + groups, spec.depth), (*keys, spec.depth), (*keys, spec.features)

    @property
    def output_axes(self) -> Axes:
        return (*self.operand_axes[0][:3], self.spec.features)

    @property
    def row_axes(self) -> Axes:
        batch, rows, heads, _ = self.operand_axes[0]
        return batch, heads, rows

    @property
    def bias_axes(self) -> Axes:
        return self.matrix_axes([*self.bias_steps, *self.spec.weights])

    def matrix_axes(self, steps: Iterable[Step]) -> Axes:
        """Batch and heads where the steps vary along them, and then rows and columns."""
        varies, (batch, heads, rows) = self.labels(steps), self.row_axes
        return (*(axis if varies & {*axis} else () for axis in (batch, heads)), rows, (self.spec.column,))

    @functools.cached_property
    def gains(self) -> list[Step]:
        """The multiplications that are not known beforehand, and so are applied to q."""
        return [step for step in self.spec.scores if step.op in ("mul", "div") and not step.factor]

    @functools.cached_property
    def offsets(self) -> list[Step]:
        """The masks and biases, unless the flags say all there is to say."""
        steps = [step for step in self.spec.scores if step.op not in ("mul", "div")]
        return [] if all(map(self.is_flagged, steps)) else steps

    @property
    def bias_steps(self) -> Sequence[Step]:
        """Those that turn a score of zero into the bias."""
        return self.spec.scores[self.spec.scores.index(self.offsets[0]) :] if self.offsets else ()

    @functools.cached_property
    def flags(self) -> kernels.Flags:
        spec = self.spec
        scale = math.prod((step.factor or 1.0 for step in spec.scores), start=1.0)
        (band, _), (rows, columns) = spec.visible, spec.lengths
        if band.high != 0 or band.low > 0 or not 1 < rows <= columns:
            return kernels.Flags(scale)
        return kernels.Flags(scale, True, None if band == Band(high=0) else int(1 - band.low))

    def is_flagged(self, step: Step) -> bool:
        return self.flags.causal and self.spec.in_band(step)

    @functools.cached_property
    def fills(self) -> set[float]:
        """What the masks leave in a score, once it has been scaled."""
        fills: set[float] = set()
        for step in self.spec.scores:
            fills = fills | {step.fill} if step.op == "mask" else {x * (step.factor or 1) for x in fills}
        return {fill if fill >= float(jnp.finfo(jnp.float32).min) else -math.inf for fill in fills}

    @property
    def plain_masks(self) -> bool:
        """Whether a row with no visible key has one score throughout."""
        return all(step.op == "mask" for step in self.offsets) and len(self.fills) == 1

    @functools.cached_property
    def boost(self) -> float | None:
        """What dropout multiplies the weights that it keeps by. None if they are changed in another way."""
        levels = [_level(step) for step in self.spec.weights]
        return math.prod(filter(None, levels), start=1.0) if all(levels) else None

    @property
    def drops(self) -> bool:
        return not all(step.factor for step in self.spec.weights)

    def labels(self, steps: Iterable[Step]) -> set[int]:
        return set().union(*(self.spec.labels(part) for step in steps for part in step.parts()))

    def spread(self, x: jax.Array, want: Axes) -> jax.Array:
        """From an array that broadcasts against the standard scores."""
        spec = self.spec
        every = (*spec.batch, spec.row, spec.column)
        have = tuple((label,) if label in sum(want, ()) else () for label in every)
        return spec.arrange(jnp.broadcast_to(x, spec.shape(have)), have, want)

    def operands(self, *args: jax.Array) -> list[jax.Array]:
        spec = self.spec
        q, k, v = map(spec.arrange, args, spec.inputs, self.operand_axes)
        if self.gains:
            gain = spec.apply(self.gains, jnp.ones((), spec.wide), spec.parts(args))
            q = q * self.spread(gain, self.operand_axes[0][:3])[..., None]
        return [q, k, v.astype(spec.wide) * self.boost if self.boost and self.boost != 1 else v]

    def kept(self, args: Sequence[jax.Array]) -> jax.Array:
        """Which weights survive dropout."""
        spec = self.spec
        gate = spec.apply(spec.weights, jnp.ones((), spec.wide), spec.parts(args))
        return self.spread(gate != 0, self.matrix_axes(spec.weights))


def _level(step: Step) -> float | None:
    """`c`, if a step multiplies each weight by either 0 or `c`."""
    if step.op == "mask":
        return 1.0
    return step.factor or (_height(step.operand) if step.op == "mul" and step.operand else None)


def _height(formula: Formula | Band) -> float | None:
    """`c`, if a formula is either 0 or `c` everywhere."""
    assert isinstance(formula, Formula)
    if formula.dtype == jnp.bool_:
        return 1.0
    if formula.op == "number":
        return formula.leaf if 0 < formula.leaf < math.inf else None
    heights = [_height(arg) for arg in formula.args]
    if not jnp.issubdtype(formula.dtype, jnp.floating):
        return None
    if formula.op == "select_n":
        zero = [arg.op == "number" and arg.leaf == 0 for arg in formula.args[1:]]
        return heights[1 + zero[0]] if any(zero) else None
    if formula.op == "convert_element_type":
        return heights[0]
    if formula.op == "mul" or (formula.op == "div" and formula.args[1].op == "number"):
        a, b = heights
        return a and b and (a * b if formula.op == "mul" else a / b)
    return None
