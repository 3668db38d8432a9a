"""Runs a function of each token's logits, and its gradient, on a few tokens at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ampjax.ops.cpu_dot import bind_fenced, contraction_last
from ampjax.ops.scaling import lacks_range, scaled

_ALIGNMENT = 128  # A GPU's matmul is several times slower at an odd width.


def chunk_count(tokens: int, words: int) -> int:
    """Each chunk adds to the whole of the weight's gradient, and costs an accelerator some launches."""
    if jax.default_backend() == "cpu":
        return max(tokens // max(256, 2**22 // words), 1)
    return next((count for count in (1, 2, 4) if tokens * words <= count * 2**27), 8)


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
    """Cuts one token axis into chunks. Each takes a part of every group, so that if devices
    hold whole groups, no token moves between them."""

    axis: int
    groups: int
    length: int  # Of a group.
    chunks: int

    @classmethod
    def of(cls, tokens: Sequence[int], words: int) -> _Split:
        groups = [math.gcd(size, jax.device_count()) for size in tokens]
        axis = max(range(len(tokens)), key=lambda i: tokens[i] // groups[i])
        length = tokens[axis] // groups[axis]
        rows = math.ceil(length / chunk_count(math.prod(tokens), words))
        return cls(axis, groups[axis], length, math.ceil(length / rows))

    def cut(self, x: jax.Array, mode: str) -> jax.Array:
        before, after = x.shape[: self.axis], x.shape[self.axis + 1 :]
        x = _padded(x.reshape(*before, self.groups, self.length, *after), self.axis + 1, self.chunks, mode)
        x = jnp.moveaxis(x.reshape(*before, self.groups, self.chunks, -1, *after), self.axis + 1, 0)
        return x.reshape(self.chunks, *before, -1, *after)

    def join(self, x: jax.Array) -> jax.Array:
        before, after = x.shape[1 : self.axis + 1], x.shape[self.axis + 2 :]
        x = jnp.moveaxis(x.reshape(self.chunks, *before, self.groups, -1, *after), 0, self.axis + 1)
        x = lax.slice_in_dim(x.reshape(*before, self.groups, -1, *after), 0, self.length, axis=self.axis + 1)
        return x.reshape(*before, -1, *after)


def _padded(x: jax.Array, axis: int, multiple: int, mode: str = "edge") -> jax.Array:
    """Padding that repeats real data is as finite as that is, so a zero cotangent cancels it."""
    widths = [(0, -size % multiple * (i == axis % x.ndim)) for i, size in enumerate(x.shape)]
    return jnp.pad(x, widths, mode) if widths[axis][1] else x


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def wide(dtype: Any) -> Any:
    """float32 for a narrower float, and any other dtype as it is."""
    return jnp.promote_types(dtype, jnp.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype


def sweep(
    rows: Callable[..., list[jax.Array]],
    arrays: Sequence[jax.Array],
    cotangents: Mapping[int, jax.Array],
    dtype: Any,
    precision: Any,
) -> tuple[list[jax.Array], dict[int, jax.Array]]:
    """`rows(vocabulary, x @ w, *others)`, and by position the gradients of the float `arrays`.

    `arrays` are `x` (*tokens, depth), `w` (depth, words) and others that broadcast to (*tokens, words).
    `cotangents` are those of some of the results, by position. Matmul operands are rounded to `dtype`.
    """
    x, w, *others = arrays
    vocabulary = Vocabulary(w.shape[1])
    split = _Split.of(x.shape[:-1], vocabulary.size)
    padded = [x.astype(dtype), _padded(w.astype(dtype), -1, _ALIGNMENT)]
    padded += [_padded(a, -1, _ALIGNMENT) if a.shape[-1] > 1 else a for a in others]
    chunked = [0, *(i for i, a in enumerate(others, 2) if a.shape[split.axis] > 1)]
    moving = [i for i, a in enumerate(arrays) if cotangents and is_float(a)]
    tokens = tuple(range(x.ndim - 1))

    def product(lhs: jax.Array, rhs: jax.Array, left: Sequence[int], right: Sequence[int]) -> jax.Array:
        lhs, numbers = contraction_last(lhs, ((tuple(left), tuple(right)), ((), ())))
        options = {"precision": precision, "preferred_element_type": wide(dtype), "out_sharding": None}
        return bind_fenced(lax.dot_general_p, lhs, rhs, dimension_numbers=numbers, **options)

    def step(totals: dict[int, jax.Array], chunk: Any) -> Any:
        own, seeds = chunk
        x, w, *others = (own.get(i, a) for i, a in enumerate(padded))

        def run(logits: jax.Array, floats: dict[int, jax.Array]) -> Any:
            results = rows(vocabulary, logits, *(floats.get(i, a) for i, a in enumerate(others, 2)))
            return {i: results[i] for i in seeds}, results

        logits = product(x, w, [len(tokens)], [0])
        if not moving:
            return totals, (run(logits, {})[1], {})
        _, pull, results = jax.vjp(run, logits, {i: others[i - 2] for i in moving[2:]}, has_aux=True)
        d_logits, gradients = pull(seeds)
        d_logits, factor = scaled(d_logits, dtype) if lacks_range(dtype) else (d_logits.astype(dtype), 1.0)
        gradients[0] = product(d_logits, w, [len(tokens)], [1]) * factor
        gradients[1] = product(x, d_logits, tokens, tokens) * factor
        totals = {i: total + gradients.pop(i) for i, total in totals.items()}
        return totals, (results, gradients)

    zeros = {i: jnp.zeros_like(padded[i], arrays[i].dtype) for i in moving if i not in chunked}
    own = {i: split.cut(padded[i], "edge") for i in chunked}
    totals, stacked = lax.scan(
        step, zeros, (own, {i: split.cut(c, "constant") for i, c in cotangents.items()})
    )
    results, gradients = jax.tree.map(split.join, stacked)
    gradients = (gradients | totals).items()
    return results, {i: g[..., : arrays[i].shape[-1]].astype(arrays[i].dtype) for i, g in gradients}
