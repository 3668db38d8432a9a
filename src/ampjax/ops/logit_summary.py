"""A softmax loss and its gradient from one pass over half logits: two bytes of each read, and two written.

Everything is measured from the label's logit, which a row-wise dot gives exactly and beforehand:

- The matmul subtracts it before it rounds, so the logits that matter are small and lose little in half.
- It stands in for the maximum as the origin of the exponentials, so the pass that sums them can write them.
- Those, unnormalised, are the operand of both gradient matmuls. Each token's factor goes on the small side.

The pass finds the true maximum too. If that is out of reach for any token, the exact sweep runs instead.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ampjax.core import devices
from ampjax.ops.float8_dot import FLOAT8_BACKWARD, FLOAT8_FORWARD, Quantised, quantised
from ampjax.ops.logit_chunks import Chunks, Some, Vocabulary, floats, is_float, replaced, wide

Arrays = Sequence[jax.Array]

# The largest exponent may be this far either side of zero, which leaves room for a factor of 1e-20.
_REACH = 40.0
_HEADROOM = 20.0  # No word is likelier than the likeliest, so the label starts below zero.
_BANNED = 1e4  # A score this far from its logit is a mask's.
_COLUMNS = 64  # Added to the contraction to carry the shift. Fewer would misalign a GPU's tiles.


@dataclasses.dataclass(frozen=True)
class AtLabel(Vocabulary):
    """Stands for the vocabulary where arrays hold only the label's word."""

    label: jax.Array

    def positions(self, like: jax.Array) -> jax.Array:
        return self.label

    def pick(self, x: jax.Array, index: jax.Array) -> jax.Array:
        return x


class Rest(NamedTuple):
    """What is known, for each token, of the words other than its label."""

    logits: Any  # Their sum.
    others: Any  # The sum of each float input that has words, by position.
    peak: Any  # The highest score.
    exponentials: Any  # The sum of exp(score - origin).
    origin: Any
    counts: Any  # The results of `Softmax.counts`.


class Softmax(NamedTuple):
    """A function of each token's logits that needs only its label's, and the `Rest`.

    Each function takes `(vocabulary, logits, *others)`, and `rows` takes the `Rest` before those.
    """

    label: int  # Its position among the others.
    scores: Callable[..., jax.Array]  # What is exponentiated, but for a shift. It is elementwise.
    counts: Callable[..., list[jax.Array]]  # Reductions with no derivative, such as an argmax.
    rows: Callable[..., list[jax.Array]]
    sums_logits: bool


def summarised_sweep(
    softmax: Softmax, chunks: Chunks, cotangents: Some, exact: Callable[[], Any]
) -> tuple[Any, Some]:
    """What `exact()`, which is a `sweep`, gives."""
    words = chunks.table[: chunks.vocabulary.size]
    word_sum = words.sum(0, wide(words.dtype)) if softmax.sums_logits else None
    itemsize = (wide(words.dtype) if devices.on_cpu() else words.dtype).itemsize
    step = functools.partial(_step, softmax, chunks, _shifted_logits(chunks), word_sum)
    (rows, reached, d_sums), gradients = chunks.run(step, cotangents, itemsize)
    if d_sums is not None:
        d_word = (d_sums * chunks.x).sum(range(d_sums.ndim - 1))
        gradients = {**gradients, 1: chunks.to_every_word(gradients[1], d_word)}
    # For a GPU, XLA gathers the sharded results of a branch on a boolean, and copies what any branch but the
    # first passes through.
    return lax.switch(_any(~reached), [lambda: (rows, gradients), exact])


def _shifted_logits(chunks: Chunks) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """`(x, near) -> logits`, which are stored in the operands' dtype as their distance from `near`."""
    table, dtype = chunks.table, chunks.table.dtype
    if dtype == wide(dtype):
        return lambda x, near: chunks.logits(x, table)
    if devices.on_cpu():  # Its library writes only float32.
        return lambda x, near: (chunks.logits(x, table) - near).astype(dtype) + near
    # A bias after the matmul would be added after the rounding, unless XLA chose to fuse it.
    table = jnp.pad(table, ((0, 0), (0, _COLUMNS)), constant_values=1)

    def logits(x: jax.Array, near: jax.Array) -> jax.Array:
        shift = lax.reduce_precision(near, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
        columns = jnp.where(jnp.arange(_COLUMNS) == 0, -shift, 0).astype(dtype)
        return chunks.logits(jnp.concatenate([x, columns], -1), table, dtype) + shift

    return logits


def _step(
    softmax: Softmax, chunks: Chunks, logits_of: Any, word_sum: Any, x: jax.Array, others: Arrays, seeds: Some
) -> Any:
    vocabulary, dtype, wide_x = chunks.vocabulary, x.dtype, x.astype(wide(x.dtype))
    label = jnp.clip(others[softmax.label].astype(jnp.int32), 0, vocabulary.size - 1)
    label = jnp.broadcast_to(label, (*x.shape[:-1], 1))
    at_label = AtLabel(vocabulary.size, label)

    def picked(arrays: Arrays) -> list[jax.Array]:
        return [jnp.take_along_axis(a, label, -1, mode="clip") if a.shape[-1] > 1 else a for a in arrays]

    own = (wide_x * jnp.take(chunks.table, label[..., 0], 0, mode="clip")).sum(-1, keepdims=True)
    score = softmax.scores(at_label, own, *picked(others))
    origin = jnp.where(abs(score - own) < _BANNED, score, own) + _HEADROOM
    logits = logits_of(x, own)
    is_label = vocabulary.positions(logits) == label

    def summed(logits: jax.Array, moving: Some) -> tuple[jax.Array, jax.Array]:
        scores = softmax.scores(vocabulary, logits, *replaced(others, moving, 2))
        scores = jnp.where(is_label, -jnp.inf, scores)
        return vocabulary.sum(jnp.exp(scores - origin)), vocabulary.max(lax.stop_gradient(scores))

    exponentials, pull_words, peak = jax.vjp(summed, logits, floats(others, 2), has_aux=True)
    reached = abs(jnp.maximum(peak, score) - origin) <= _REACH
    counts = softmax.counts(vocabulary, logits, *others)

    def finish(own: jax.Array, total: Any, peak: jax.Array, exponentials: jax.Array, moving: Some) -> Any:
        arrays = replaced(others, moving, 2)
        at = picked(arrays)
        sums = {i: vocabulary.sum(a) - at[i] for i, a in enumerate(arrays) if a.shape[-1] > 1 and is_float(a)}
        rest = Rest(None if total is None else total - own, sums, peak, exponentials, origin, counts)
        rows = [jnp.broadcast_to(row, own.shape) for row in softmax.rows(rest, at_label, own, *at)]
        return {i: rows[i] for i in seeds}, rows

    total = None if word_sum is None else (wide_x * word_sum).sum(-1, keepdims=True)
    _, pull, rows = jax.vjp(finish, own, total, peak, exponentials, floats(others, 2), has_aux=True)
    if not seeds:
        return (rows, reached, None), {}
    d_own, d_total, d_peak, factor, gradients = pull(seeds)
    gradients = jax.tree.map(jnp.add, gradients, pull_words(factor)[1])
    entry = jnp.where(d_own == 0, 0, d_own / factor)
    d_logits = pull_words(jnp.ones_like(factor))[0]
    if chunks.projection.float8:
        gradients[0], gradients[1] = _in_float8(chunks, wide_x, d_logits, factor, is_label, entry)
    else:
        d_logits = _with_entry(d_logits.astype(dtype), label, is_label, entry.astype(dtype))
        gradients[0] = chunks.x_gradient(d_logits) * factor
        gradients[1] = chunks.w_gradient((wide_x * factor).astype(dtype), d_logits)
    if d_total is not None:
        gradients[0] += d_total * word_sum
    # The derivative of a maximum that only shifts the exponentials is rounding error.
    only_shifts = abs(d_peak) <= 1e-4 * (abs(factor) * (exponentials + jnp.exp(score - origin)))
    return (rows, reached & only_shifts & (abs(entry) < 1e30), d_total), gradients


def _in_float8(
    chunks: Chunks,
    x: jax.Array,
    d_logits: jax.Array,
    factor: jax.Array,
    is_label: jax.Array,
    entry: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Both gradients, after a second pass. Each token's largest entry, as a rule its label's, stays exact."""
    largest = jnp.maximum(abs(d_logits).max(-1, keepdims=True), abs(entry))
    unit = jnp.maximum(largest * 2.0**-15, jnp.finfo(largest.dtype).tiny)
    narrow = Quantised((jnp.where(is_label, entry, d_logits) * (1 / unit)).astype(FLOAT8_BACKWARD), 1.0)
    factor *= unit
    return chunks.x_gradient(narrow) * factor, chunks.w_gradient(
        quantised(x * factor, FLOAT8_FORWARD), narrow
    )


def _with_entry(d_logits: jax.Array, label: jax.Array, is_label: jax.Array, entry: jax.Array) -> jax.Array:
    if devices.on_cpu():  # It would widen the whole array for a scatter.
        return jnp.where(is_label, entry, d_logits)
    return jnp.put_along_axis(d_logits, label, entry, -1, inplace=False, mode="promise_in_bounds")


@jax.custom_batching.custom_vmap
def _any(flags: jax.Array) -> jax.Array:
    """Under `vmap` too it is one flag. A flag for each example would have both branches run."""
    return flags.astype(jnp.int32).max()


_any.def_vmap(lambda size, batched, flags: (_any(flags), False))
