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
from ampjax.ops.cpu_dot import bind_fenced, contraction_last
from ampjax.ops.scaling import lacks_range, scaled

_ALIGNMENT = 128  # A GPU's matmul is several times slower at an odd width.


def chunk_count(tokens: int, words: int) -> int:
    """Each chunk adds to the whole of the weight's gradient, and costs an accelerator some launches."""
    if devices.on_cpu():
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
    """Cuts one token axis into chunks.

    Each takes `rows` from every group, so that if devices hold whole groups, no token moves between them.
    The last is moved back to fit, and so repeats some tokens, to which it gives no cotangent.
    """

    axis: int
    groups: int
    length: int  # Of a group.
    rows: int

    @classmethod
    def of(cls, tokens: Sequence[int], words: int) -> _Split:
        groups = [math.gcd(size, jax.device_count()) for size in tokens]
        axis = max(range(len(tokens)), key=lambda i: tokens[i] // groups[i])
        length = tokens[axis] // groups[axis]
        return cls(axis, groups[axis], length, math.ceil(length / chunk_count(math.prod(tokens), words)))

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


def _aligned(x: jax.Array) -> jax.Array:
    """Pads with copies of the last word. They are as finite as it is, so a zero cotangent cancels them."""
    missing = -x.shape[-1] % _ALIGNMENT if x.shape[-1] > 1 else 0
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)], "edge") if missing else x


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
    chunked = {0: x.astype(dtype)} | {i: a for i, a in enumerate(others, 2) if a.shape[split.axis] > 1}
    shared = {i: _aligned(a) for i, a in enumerate([w.astype(dtype), *others], 1) if i not in chunked}
    moving = [i for i, a in enumerate(arrays) if cotangents and is_float(a)]
    tokens = tuple(range(x.ndim - 1))

    def product(lhs: jax.Array, rhs: jax.Array, left: Sequence[int], right: Sequence[int]) -> jax.Array:
        lhs, numbers = contraction_last(lhs, ((tuple(left), tuple(right)), ((), ())))
        options = {"precision": precision, "preferred_element_type": wide(dtype), "out_sharding": None}
        return bind_fenced(lax.dot_general_p, lhs, rhs, dimension_numbers=numbers, **options)

    def step(totals: dict[int, jax.Array], chunk: Any) -> Any:
        start, seeds = chunk
        own = {i: split.take(a, start) for i, a in chunked.items()}
        x, w = own[0], shared[1]
        others = [shared[i] if i in shared else _aligned(own[i]) for i in range(2, len(arrays))]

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

    zeros = {i: jnp.zeros_like(shared[i], arrays[i].dtype) for i in moving if i in shared}
    totals, stacked = lax.scan(step, zeros, (split.starts, jax.tree.map(split.cut, cotangents)))
    results, gradients = jax.tree.map(split.join, stacked)
    gradients = (gradients | totals).items()
    return results, {i: g[..., : arrays[i].shape[-1]].astype(arrays[i].dtype) for i, g in gradients}
