"""Everything about one attention but its arrays, and the plain version that defines what it means."""

from __future__ import annotations

import dataclasses
import functools
import math
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ampjax.ops.attention_formula import Formula, compute
from ampjax.ops.cpu_dot import bind_fenced, contraction_last
from ampjax.ops.scaling import lacks_range

# For each axis of an array, the labels that it runs through, major first. An axis of size 1 has none.
Axes = tuple[tuple[int, ...], ...]
Parts = Mapping[Formula, jax.Array]

# A score under this is taken to be masked: beside any ordinary score, its weight is exactly zero.
MASKED = -4096.0


class Band(NamedTuple):
    """Key `j` is visible to query `i` if `low <= j - i <= high`. Causal is `Band(-inf, 0)`."""

    low: float = -math.inf
    high: float = math.inf

    def visible(self, rows: Any, columns: Any) -> Any:
        offsets = columns - rows
        limit = 2**31 - 1
        return (offsets >= int(max(self.low, -limit))) & (offsets <= int(min(self.high, limit)))


@dataclasses.dataclass(frozen=True)
class Step:
    """One elementwise change to the scores or to the weights.

    `op` is an operation of `Formula`, applied to them and to `operand` if there is one; or "mask",
    which puts `fill` wherever `operand` is false; or "penalty", which adds `fill` there; or
    "promise", which does nothing but say that the next step adds `fill` there.
    """

    op: str
    operand: Formula | Band | None = None
    fill: float = 0.0

    def parts(self) -> list[Formula]:
        return list(self.operand.parts()) if isinstance(self.operand, Formula) else []

    def with_parts(self, change: Callable[[Formula], Formula]) -> Step:
        if isinstance(self.operand, Formula):
            return dataclasses.replace(self, operand=self.operand.with_parts(change))
        return self

    @property
    def factor(self) -> float | None:
        """What it multiplies by, if that is a known positive number."""
        if self.op in ("mul", "div") and isinstance(self.operand, Formula) and self.operand.op == "number":
            number = self.operand.leaf
            return None if not 0 < number < math.inf else number if self.op == "mul" else 1 / number
        return None


@dataclasses.dataclass(frozen=True)
class Spec:
    """`weights(softmax(scores(q · k))) · v`, for arguments `(q, k, v, *others)` in any layout."""

    sizes: tuple[int, ...]  # Of each label.
    inputs: tuple[Axes, ...]
    output: Axes
    batch: tuple[int, ...]  # Batches, heads and groups of heads. Any argument may lack some.
    row: int
    column: int
    depth: tuple[int, ...]  # What q and k are contracted over.
    features: tuple[int, ...]  # Of v.
    scores: tuple[Step, ...]
    weights: tuple[Step, ...]  # Linear: dropout, or a mask.
    dtype: Any  # Of the matmuls' operands.
    output_dtype: Any
    precision: Any = None
    gradient_dtype: Any = None  # Of q, k and v, if not their own.
    sink: Step | None = None  # Its operand is one more score in each row, of a key whose value is zero.
    cleans: bool = False  # Whether weights that would be NaN are zero.
    in_strips: bool = False  # Whether blocks may be large. They are small on a CPU, and beside cuDNN.
    fuse: str | bool = "auto"  # Whether ampjax's own backward kernel may replace cuDNN's.

    @property
    def steps(self) -> tuple[Step, ...]:
        return (*self.scores, *self.weights, *([self.sink] if self.sink else []))

    def with_parts(self, change: Callable[[Formula], Formula]) -> Spec:
        scores, weights = (
            tuple(s.with_parts(change) for s in steps) for steps in (self.scores, self.weights)
        )
        sink = self.sink and self.sink.with_parts(change)
        return dataclasses.replace(self, scores=scores, weights=weights, sink=sink)

    def labels(self, part: Formula) -> set[int]:
        """Those that a leaf of a formula varies along."""
        return set(sum(self.inputs[part.leaf], ()) if part.op == "input" else part.leaf)

    @property
    def wide(self) -> Any:
        """The dtype of scores and of sums."""
        return jnp.promote_types(self.dtype, jnp.float32)

    @property
    def lengths(self) -> tuple[int, int]:
        return self.sizes[self.row], self.sizes[self.column]

    def is_split(self, avals: Sequence[Any]) -> bool:
        """Whether an explicit mesh axis splits the arguments by anything but examples and heads."""
        return any(
            entry and next((label for label in labels if self.sizes[label] > 1), None) not in self.batch
            for aval, axes in zip(avals, self.inputs, strict=True)
            for entry, labels in zip(aval.sharding.spec, axes, strict=True)
        )

    def lowered(self, dtype: Any) -> Spec:
        """With half operands. A float16 result would force a float16 cotangent, which nothing has scaled."""
        stored = jnp.dtype(jnp.float32 if lacks_range(dtype) else dtype)
        return dataclasses.replace(self, dtype=jnp.dtype(dtype), output_dtype=stored, gradient_dtype=stored)

    def mapped(self, size: int, flags: Sequence[bool]) -> Spec:
        """With a leading batch axis on the output and on the flagged arguments."""
        label = (len(self.sizes),)
        return dataclasses.replace(
            self,
            sizes=(*self.sizes, size),
            inputs=tuple(
                (label, *axes) if flag else axes for axes, flag in zip(self.inputs, flags, strict=True)
            ),
            output=(label, *self.output),
            batch=label + self.batch,
        )

    @property
    def residual_axes(self) -> Axes:
        return tuple((label,) for label in (*self.batch, self.row))

    def gradients(self, args: Sequence[jax.Array], found: Mapping[int, jax.Array]) -> list[jax.Array | None]:
        """One entry for each argument, in the dtype that the caller expects."""
        dtypes = [
            x.dtype if i >= 3 or self.gradient_dtype is None else self.gradient_dtype
            for i, x in enumerate(args)
        ]
        return [found[i].astype(dtype) if i in found else None for i, dtype in enumerate(dtypes)]

    def shape(self, axes: Axes) -> tuple[int, ...]:
        return tuple(math.prod(self.sizes[label] for label in labels) for labels in axes)

    def arrange(self, x: jax.Array, have: Axes, want: Axes) -> jax.Array:
        """`x` in another layout. Labels that it lacks get size 1; those that `want` lacks must have it."""
        flat = [label for labels in have for label in labels if any(label in group for group in want)]
        present = tuple(tuple(label for label in labels if label in flat) for labels in want)
        order = [flat.index(label) for labels in present for label in labels]
        if order != sorted(order):
            x = x.reshape([self.sizes[label] for label in flat]).transpose(order)
        return x.reshape(self.shape(present))

    def standard_axes(self, index: int | None) -> Axes:
        """The batch labels and then two matrix axes, for an argument or (None) the output."""
        rows, columns = (self.row,), (self.column,)
        matrices = {0: (rows, self.depth), 1: (columns, self.depth), 2: (columns, self.features)}
        matrix = (rows, self.features) if index is None else matrices.get(index, (rows, columns))
        own = {label for labels in (self.output if index is None else self.inputs[index]) for label in labels}
        every = (*((label,) for label in self.batch), *matrix)
        return tuple(tuple(label for label in labels if label in own) for labels in every)

    def standard(self, args: Sequence[jax.Array], index: int) -> jax.Array:
        return self.arrange(args[index], self.inputs[index], self.standard_axes(index))

    def parts(self, args: Sequence[jax.Array]) -> dict[Formula, jax.Array]:
        """Each array that the steps read, broadcastable to the scores in standard layout."""
        matrix = tuple((label,) for label in (*self.batch, self.row, self.column))
        parts = {}
        for part in (*self.positions, *(part for step in self.steps for part in step.parts())):
            if part.op == "input":
                parts[part] = self.standard(args, part.leaf)
            else:
                count = jnp.arange(self.shape((part.leaf,))[0], dtype=part.dtype)
                parts[part] = self.arrange(count, (part.leaf,), matrix)
        return parts

    @property
    def positions(self) -> tuple[Formula, Formula]:
        index = jnp.dtype("int32")
        return Formula("position", index, leaf=(self.row,)), Formula("position", index, leaf=(self.column,))

    def operand(self, step: Step, parts: Parts) -> jax.Array:
        if isinstance(step.operand, Band):
            return step.operand.visible(*(parts[position] for position in self.positions))
        assert step.operand
        return step.operand.evaluate(jnp, parts.__getitem__)

    def apply(self, steps: Sequence[Step], x: jax.Array, parts: Parts) -> jax.Array:
        for step in (step for step in steps if step.op != "promise"):
            operands = [] if step.operand is None else [self.operand(step, parts)]
            if step.op == "mask":
                x = jnp.where(operands[0], x, step.fill)
            elif step.op == "penalty":
                x = x + jnp.where(operands[0], 0, step.fill).astype(x.dtype)
            else:
                x = compute(jnp, step.op, [x, *operands], x.dtype)
        return x

    @functools.cached_property
    def visible(self) -> tuple[Band, float]:
        """A band outside which every score is masked, and the most that such a score can be."""
        band, ceiling = Band(), -math.inf
        for step in self.scores:
            if isinstance(step.operand, Band) and step.fill <= MASKED:
                band = Band(max(band.low, step.operand.low), min(band.high, step.operand.high))
            if band == Band() or step.op in ("add", "sub"):
                continue
            if step.op in ("mask", "penalty", "promise"):
                ceiling = max(ceiling, step.fill)
            else:
                ceiling = ceiling * step.factor if step.factor else math.inf
        return (band, ceiling) if ceiling <= MASKED else (Band(), -math.inf)

    @property
    def may_mask_a_row(self) -> bool:
        """Whether some query could be left with no visible key."""
        (band, _), (rows, columns) = self.visible, self.lengths
        if band.low > band.high or band.high < 0 or rows - 1 + band.low >= columns:
            return True
        return not all(step.factor or step.op == "tanh" or self.in_band(step) for step in self.scores)

    def in_band(self, step: Step) -> bool:
        """Whether `visible` accounts for a step."""
        return isinstance(step.operand, Band) and step.fill <= MASKED and self.visible[0] != Band()

    def product(self, matrices: str, a: jax.Array, b: jax.Array, like: jax.Array | None = None) -> jax.Array:
        """An einsum of the last two axes. Batch axes broadcast, and are summed where `like` lacks them."""
        batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if like is None else like.shape[:-2]

        def letters(shape: Sequence[int]) -> str:
            return "".join(c for c, size in zip(string.ascii_uppercase, shape, strict=False) if size != 1)

        sharding = None
        if like is not None and jax.typeof(like).sharding.mesh.explicit_axes:  # A sum may be over shards.
            sharding = jax.typeof(like.squeeze([i for i, size in enumerate(batch) if size == 1])).sharding
        first, second, result = matrices.replace("->", ",").split(",")
        out = jnp.einsum(
            f"{letters(a.shape[:-2])}{first},{letters(b.shape[:-2])}{second}->{letters(batch)}{result}",
            *(x.squeeze([i for i, size in enumerate(x.shape[:-2]) if size == 1]) for x in (a, b)),
            precision=self.precision,
            preferred_element_type=self.wide,
            _dot_general=_dot,
            out_sharding=sharding,
        )
        return jnp.expand_dims(out, [i for i, size in enumerate(batch) if size == 1])

    def result(self, out: jax.Array) -> jax.Array:
        """From the standard layout to the caller's."""
        return self.arrange(out.astype(self.output_dtype), self.standard_axes(None), self.output)


def _dot(lhs: jax.Array, rhs: jax.Array, numbers: Any, precision: Any, **options: Any) -> jax.Array:
    if lhs.dtype != jnp.bfloat16:
        return lax.dot_general(lhs, rhs, numbers, precision, **options)
    lhs, numbers = contraction_last(lhs, [[tuple(axes) for axes in pair] for pair in numbers])
    params = {"out_sharding": None, **options}
    return bind_fenced(lax.dot_general_p, lhs, rhs, dimension_numbers=numbers, precision=precision, **params)


def plain(spec: Spec, *args: jax.Array) -> jax.Array:
    """Attention with the whole matrix in memory and nothing rounded to half."""
    q, k, v = (spec.standard(args, i).astype(spec.wide) for i in range(3))
    parts = spec.parts(args)
    scores = spec.apply(spec.scores, spec.product("td,sd->ts", q, k), parts)
    if spec.sink:
        sink = jnp.zeros_like(scores[..., :1]) + spec.operand(spec.sink, parts).astype(spec.wide)
        weights = jax.nn.softmax(jnp.concatenate([scores, sink], -1))[..., :-1]
    else:
        weights = jax.nn.softmax(scores)
    weights = jnp.nan_to_num(weights) if spec.cleans else weights
    return spec.result(spec.product("ts,se->te", spec.apply(spec.weights, weights, parts), v))
