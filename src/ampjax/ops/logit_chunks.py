"""Runs a function of each token's logits, and its gradient, on a few tokens at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampjax.core import devices
from ampjax.ops import float8_dot
from ampjax.ops.cpu_dot import bind_fenced, contraction_last
from ampjax.ops.float8_dot import Quantised
from ampjax.ops.gathered_weight import as_multiplied
from ampjax.ops.scaling import lacks_range, scaled

Some = Mapping[int, jax.Array]  # Some of a list's arrays, by position.

_ALIGNMENT = 128  # A GPU's matmul is several times slower at an odd width.


def chunk_count(tokens: int, bytes_each: int) -> int:
    """Each chunk adds to the whole of the weight's gradient, and costs an accelerator some launches."""
    if devices.on_cpu():
        return max(tokens // max(256, 2**24 // bytes_each), 1)
    return next((n for n, most in {1: 2**28, 2: 2**29, 4: 2**31}.items() if tokens * bytes_each <= most), 8)


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """Reductions over the last axis, which leave out its padding and keep the axis."""

    size: int

    def positions(self, like: jax.Array) -> jax.Array:
        return lax.broadcasted_iota(jnp.int32, (1,) * (like.ndim - 1) + like.shape[-1:], like.ndim - 1)

    def sum(self, x: jax.Array) -> jax.Array:
        return self._padded_with(0, x).sum(-1, x.dtype, keepdims=True)

    def max(self, x: jax.Array) -> jax.Array:
        return self._padded_with(-jnp.inf, x).max(-1, keepdims=True)

    def argmax(self, x: jax.Array, dtype: Any) -> jax.Array:
        """The padding repeats the last word, and the first of equals wins."""
        return lax.argmax(x, x.ndim - 1, dtype)[..., None]

    def pick(self, x: jax.Array, index: jax.Array) -> jax.Array:
        """`x[index]` for an index in range. Unlike a gather, this fuses, and so does its gradient."""
        return jnp.where(self.positions(x) == index.astype(jnp.int32), x, 0).sum(-1, x.dtype, keepdims=True)

    def _padded_with(self, fill: Any, x: jax.Array) -> jax.Array:
        return x if x.shape[-1] == self.size else jnp.where(self.positions(x) < self.size, x, fill)


class _Split(NamedTuple):
    """Cuts one token axis into chunks.

    Each takes `rows` from every group, so that if devices hold whole groups, no token moves between them.
    The last is moved back to fit, and so repeats some tokens, to which it gives no cotangent.
    """

    axis: int
    groups: int
    length: int  # Of a group.
    rows: int

    @classmethod
    def of(cls, x: jax.Array, bytes_each: int, multiple: int) -> _Split:
        """A chunk's tokens are a `multiple`, if there are enough."""
        tokens, mesh = x.shape[:-1], jax.typeof(x).sharding.mesh
        sharers = math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)
        count = chunk_count(math.prod(tokens) // sharers, bytes_each)
        groups = [math.gcd(size, jax.device_count() if mesh.empty else sharers) for size in tokens]
        lengths = [size // group for size, group in zip(tokens, groups, strict=True)]
        # Chunks of the first axis need no transpose to be joined.
        axis = lengths.index(max(lengths)) if lengths[0] % count else 0
        if math.prod(tokens) // count % multiple:
            axis = lengths.index(max(lengths))
        step = multiple // math.gcd(multiple, math.prod(tokens) // tokens[axis])
        rows = min(step * math.ceil(lengths[axis] / count / step), lengths[axis])
        return cls(axis, groups[axis], lengths[axis], rows)

    @property
    def starts(self) -> np.ndarray:
        return np.minimum(np.arange(0, self.length, self.rows), self.length - self.rows).astype(np.int32)

    @property
    def _repeated(self) -> tuple[int, int]:
        """Where the repeats are, once the chunks are joined."""
        first = (len(self.starts) - 1) * self.rows
        return first, first + -self.length % self.rows

    def take(self, x: jax.Array, start: jax.Array) -> jax.Array:
        x = lax.dynamic_slice_in_dim(self._grouped(x, -1), start, self.rows, self.axis + 1)
        return lax.collapse(x, self.axis, self.axis + 2)

    def cut(self, cotangent: jax.Array) -> jax.Array:
        """Stacks the chunks of a cotangent."""
        x, axis, (first, end) = self._grouped(cotangent, -1), self.axis + 1, self._repeated
        before, after = jnp.split(x, [first], axis)
        x = jnp.concatenate(
            [before, jnp.zeros_like(lax.slice_in_dim(x, 0, end - first, axis=axis)), after], axis
        )
        x = self._grouped(lax.collapse(x, self.axis, axis + 1), -1, self.rows)
        return lax.collapse(jnp.moveaxis(x, axis, 0), axis, axis + 2)

    def join(self, stacked: jax.Array) -> jax.Array:
        axis = self.axis + 1
        x = jnp.moveaxis(jax.vmap(lambda x: self._grouped(x, -1))(stacked), 0, axis)
        before, _, after = jnp.split(lax.collapse(x, axis, axis + 2), self._repeated, axis)
        return lax.collapse(jnp.concatenate([before, after], axis), self.axis, axis + 1)

    def _grouped(self, x: jax.Array, *sizes: int) -> jax.Array:
        return x.reshape(*x.shape[: self.axis], self.groups, *sizes, *x.shape[self.axis + 1 :])


def _aligned(x: jax.Array, axis: int = -1) -> jax.Array:
    """Pads with copies of the last word. They are as finite as it is, so a zero cotangent cancels them."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % _ALIGNMENT if x.shape[axis] > 1 else 0)
    return jnp.pad(x, widths, "edge") if any(widths[axis]) else x


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def wide(dtype: Any) -> Any:
    """float32 for a narrower float, and any other dtype as it is."""
    return jnp.promote_types(dtype, jnp.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype


class Projection(NamedTuple):
    """How the matmuls run."""

    dtype: Any  # Of their operands.
    precision: Any
    words_first: bool  # The weight is stored as (words, depth), as an embedding is.
    float8: bool = False  # Whether the gradients' matmuls may be.
    copies: int = 1  # How many projections run side by side, under `vmap`.


class Chunks:
    """The loop over chunks, and the three matmuls of each.

    `arrays` are `x` (*tokens, depth), `w` (depth, words) and others that broadcast to (*tokens, words).
    """

    def __init__(self, arrays: Sequence[jax.Array], projection: Projection):
        x, w = arrays[:2]
        self.arrays, self.projection, self.vocabulary = arrays, projection, Vocabulary(w.shape[1])
        self.x = x.astype(projection.dtype)
        self.table = as_multiplied(_aligned(w.T.astype(projection.dtype), 0), self.x)
        if projection.float8:  # Out here, so that it is not made for each chunk.
            values, factor = float8_dot.quantised(self.table, float8_dot.FLOAT8_FORWARD)
            self._float8_weight = Quantised(float8_dot.summed_last(values, [0]), factor)
        self._tokens = tuple(range(x.ndim - 1))
        # A CPU's library would have to transpose the logits to put their words first.
        self._words_first = projection.words_first and not devices.on_cpu()

    def logits(self, x: jax.Array, table: jax.Array, dtype: Any = None) -> jax.Array:
        return self._product(x, table, [len(self._tokens)], [1], dtype)

    def x_gradient(self, d_logits: Any) -> jax.Array:
        if isinstance(d_logits, Quantised):
            return self._product(d_logits, self._float8_weight, [len(self._tokens)], [1])
        return self._product(d_logits, self.table, [len(self._tokens)], [0])

    def w_gradient(self, x: Any, d_logits: Any) -> jax.Array:
        operands = (d_logits, x) if self._words_first else (x, d_logits)
        return self._product(*operands, self._tokens, self._tokens)

    def _product(
        self, lhs: Any, rhs: Any, left: Sequence[int], right: Sequence[int], dtype: Any = None
    ) -> jax.Array:
        if isinstance(lhs, Quantised):
            return float8_dot.float8_dot(lhs, rhs, jnp.float32, ((left, right), ((), ())))
        lhs, numbers = contraction_last(lhs, ((tuple(left), tuple(right)), ((), ())))
        options = {"precision": self.projection.precision, "preferred_element_type": dtype or wide(lhs.dtype)}
        return bind_fenced(
            lax.dot_general_p, lhs, rhs, dimension_numbers=numbers, out_sharding=None, **options
        )

    def run(
        self, step: Callable[..., tuple[Any, dict[int, jax.Array]]], cotangents: Some, itemsize: int
    ) -> tuple[Any, Some]:
        """Joins what `step(x, others, seeds)` gives for each chunk: results, and gradients by position.

        `seeds` are the chunk's part of `cotangents`. If there are any, each float array needs a gradient.
        `itemsize` is that of the logits that the step stores.
        """
        arrays = self.arrays
        multiple = float8_dot.ALIGNMENT if self.projection.float8 else 1
        split = _Split.of(self.x, itemsize * self.vocabulary.size * self.projection.copies, multiple)
        shared = {i: _aligned(a) for i, a in enumerate(arrays) if i > 1 and a.shape[split.axis] == 1}

        def body(totals: dict[int, jax.Array], chunk: Any) -> Any:
            start, seeds = chunk
            others = [
                shared[i] if i in shared else _aligned(split.take(arrays[i], start))
                for i in range(2, len(arrays))
            ]
            results, gradients = step(split.take(self.x, start), others, seeds)
            return {i: total + gradients.pop(i) for i, total in totals.items()}, (results, gradients)

        summed = shared | {1: self.table if self._words_first else self.table.T} if cotangents else {}
        zeros = {i: jnp.zeros_like(a, arrays[i].dtype) for i, a in summed.items() if is_float(a)}
        totals, stacked = lax.scan(body, zeros, (split.starts, jax.tree.map(split.cut, cotangents)))
        results, gradients = jax.tree.map(split.join, stacked)
        return results, gradients | totals

    def to_every_word(self, gradient: jax.Array, row: jax.Array) -> jax.Array:
        """Adds one (depth,) vector to each word's part of the weight's gradient from `run`."""
        return gradient + (row if self._words_first else row[:, None])

    def unpadded(self, gradients: Some) -> Some:
        """The gradients from `run`, with the types of the arrays."""
        upright = {i: g.T if i == 1 and self._words_first else g for i, g in gradients.items()}
        return {
            i: g[..., : self.arrays[i].shape[-1]].astype(self.arrays[i].dtype) for i, g in upright.items()
        }


def floats(arrays: Sequence[jax.Array], start: int = 0) -> dict[int, jax.Array]:
    return {i: x for i, x in enumerate(arrays, start) if is_float(x)}


def replaced(arrays: Sequence[jax.Array], new: Some, start: int = 0) -> list[jax.Array]:
    return [new.get(i, x) for i, x in enumerate(arrays, start)]


def sweep(rows: Callable[..., list[jax.Array]], chunks: Chunks, cotangents: Some) -> tuple[Any, Some]:
    """`rows(vocabulary, x @ w, *others)`, and the pullback of the `cotangents` of some of those."""
    dtype = chunks.projection.dtype

    def step(x: jax.Array, others: Sequence[jax.Array], seeds: Some) -> Any:
        def run(logits: jax.Array, moving: Some) -> Any:
            results = rows(chunks.vocabulary, logits, *replaced(others, moving, 2))
            return {i: results[i] for i in seeds}, results

        logits = chunks.logits(x, chunks.table)
        if not seeds:
            return run(logits, {})[1], {}
        _, pull, results = jax.vjp(run, logits, floats(others, 2), has_aux=True)
        d_logits, gradients = pull(seeds)
        d_logits, factor = scaled(d_logits, dtype) if lacks_range(dtype) else (d_logits.astype(dtype), 1.0)
        gradients[0] = chunks.x_gradient(d_logits) * factor
        gradients[1] = chunks.w_gradient(x, d_logits) * factor
        return results, gradients

    return chunks.run(step, cotangents, wide(dtype).itemsize)
