"""Attention one block of scores at a time, in plain JAX, with the online softmax of flash attention.

The residuals are `shift` and `log_sum` for each row: a weight is `exp(score - shift - log_sum)`. They
stay apart because in a fully masked row the shift is so large that it would absorb the other.

Only the sequence axes are ever sliced, so a sharding of batches or heads needs no communication.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampjax.core import devices
from ampjax.core.graph import nominal
from ampjax.ops.attention_spec import Parts, Spec
from ampjax.ops.scaling import lacks_range, scaled

_MOST_STRIPS = 8
_SMALL_STRIP, _LARGE_STRIP = 2**23, 2**27  # In scores.


def block_size() -> int:
    """A CPU wants its blocks in cache. An accelerator wants few launches."""
    return 128 if devices.on_cpu() else 512


def _tiling(spec: Spec) -> tuple[list[int], bool]:
    """The sides of a block, and whether each row of blocks runs as one strip, outside any loop."""
    most, strips, (rows, _) = block_size(), False, spec.lengths
    if spec.in_strips:
        heads = math.prod(map(nominal, spec.shape(spec.residual_axes)[:-1]))
        scores, depth = heads * math.prod(spec.lengths), spec.shape((spec.depth,))[0]
        # Each strip costs launches, and a pass over the gradients of the keys and values.
        count = min(_MOST_STRIPS, scores // _SMALL_STRIP, rows // (4 * depth))
        count = max(count, math.ceil(scores / _LARGE_STRIP), 1)
        strips = count <= min(_MOST_STRIPS, rows)
        most = math.ceil(rows / count) if strips else max(most, 2 ** int(math.log2(_LARGE_STRIP / heads) / 2))
    return [math.ceil(length / math.ceil(length / most)) for length in spec.lengths], strips


class _Span(NamedTuple):
    """Part of a sequence. The last one is moved back to fit, and overlaps the others up to `new`."""

    new: Any
    size: int
    length: int

    @property
    def start(self) -> Any:
        return jnp.minimum(self.new, self.length - self.size)

    def of(self, x: jax.Array, axis: int = -2) -> jax.Array:
        if x.shape[axis] in (1, self.size):
            return x
        return lax.dynamic_slice_in_dim(x, self.start, self.size, axis, allow_negative_indices=False)

    def only_new(self, x: jax.Array, axis: int, fill: float) -> jax.Array:
        if self.length % self.size == 0:
            return x
        new = self.start + jnp.arange(self.size) >= self.new
        return jnp.where(new[:, None] if axis == -2 else new, x, fill)


def _put(whole: jax.Array, block: jax.Array, rows: _Span, columns: _Span | None = None) -> jax.Array:
    starts = [np.int32(0)] * (whole.ndim - 2) + [rows.start, columns.start if columns else np.int32(0)]
    return lax.dynamic_update_slice(whole, block, starts, allow_negative_indices=False)


def _add(whole: jax.Array, block: jax.Array, rows: _Span, columns: _Span | None = None) -> jax.Array:
    return _put(whole, (columns.of(rows.of(whole), -1) if columns else rows.of(whole)) + block, rows, columns)


def _sweep(spec: Spec, visit: Callable[..., Any], state: Any, shift: Callable[[Any], jax.Array]) -> Any:
    """Folds `visit(state, rows, columns)` over the blocks that can have weight."""
    (band, ceiling), lengths = spec.visible, spec.lengths
    sizes, strips = _tiling(spec)
    pairs = np.mgrid[: lengths[0] : sizes[0], : lengths[1] : sizes[1]].reshape(2, -1)
    offsets = pairs[1] - pairs[0]
    reached = (offsets - sizes[0] < band.high) & (offsets + sizes[1] > band.low)
    corners = jnp.asarray(pairs.T[np.argsort(~reached, kind="stable")], jnp.int32)
    visible = int(reached.sum())

    def step(n: jax.Array, state: Any) -> Any:
        return visit(state, *map(_Span, corners[n], sizes, lengths))

    for top in np.unique(pairs[0, reached]).tolist() if strips else ():
        lefts = pairs[1, reached & (pairs[0] == top)].tolist()
        rows, columns = min(sizes[0], lengths[0] - top), min(lefts[-1] + sizes[1], lengths[1]) - lefts[0]
        # XLA would merge the strips' products, and keep the forward pass's scores for the backward pass.
        start, _ = lax.optimization_barrier((np.int32(top), jax.tree.map(lambda x: x[..., :1, :1], state)))
        state = visit(state, _Span(start, rows, lengths[0]), _Span(np.int32(lefts[0]), columns, lengths[1]))
    state = state if strips else lax.fori_loop(0, visible, step, state)
    if visible < len(corners) and spec.may_mask_a_row:
        # A row with no visible key spreads its weight over the masked ones.
        stop = jnp.where(jnp.any(shift(state) <= ceiling / 2), len(corners), visible)
        state = lax.fori_loop(visible, stop, step, state)
    return state


def _block(parts: Parts, rows: _Span, columns: _Span) -> dict[Any, jax.Array]:
    return {part: columns.of(rows.of(x), -1) for part, x in parts.items()}


def _operands(spec: Spec, args: Sequence[jax.Array]) -> list[jax.Array]:
    return [spec.standard(args, i).astype(spec.dtype) for i in range(3)]


@functools.partial(jax.jit, static_argnums=0)
def forward(spec: Spec, *args: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    q, k, v = _operands(spec, args)
    parts = spec.parts(args)
    zeroes_weights = spec.may_mask_a_row and any(step.op == "mask" for step in spec.weights)

    def visit(state: Sequence[jax.Array], rows: _Span, columns: _Span) -> list[jax.Array]:
        top, total, kept, out = map(rows.of, state)
        block = _block(parts, rows, columns)
        scores = spec.apply(spec.scores, spec.product("td,sd->ts", rows.of(q), columns.of(k)), block)
        scores = rows.only_new(columns.only_new(scores, -1, -jnp.inf), -2, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        shift = jnp.where(new_top == -jnp.inf, 0, new_top)
        weights, decay = jnp.exp(scores - shift), jnp.exp(top - shift)
        total = decay * total + weights.sum(-1, keepdims=True)
        weights = spec.apply(spec.weights, weights, block).astype(spec.dtype)
        out = decay * out + spec.product("ts,se->te", weights, columns.of(v))
        if zeroes_weights:
            masks = [step for step in spec.weights if step.op == "mask"]
            kept = jnp.maximum(kept, spec.apply(masks, jnp.ones_like(scores), block).max(-1, keepdims=True))
        return [_put(whole, x, rows) for whole, x in zip(state, (new_top, total, kept, out), strict=True)]

    # Made from the operands, so as to have their sharding.
    zeros = jnp.zeros_like(q[..., :1] * k[..., :1, :1], spec.wide)
    state = [zeros - jnp.inf, zeros, zeros, jnp.zeros_like(zeros * v[..., :1, :])]
    top, total, kept, out = _sweep(spec, visit, state, lambda state: state[0])
    # A row of -inf gives NaN weights, unless a later mask zeroes every one of them.
    out = out / (jnp.where((total == 0) & (kept == 0), 1, total) if zeroes_weights else total)
    return spec.result(out), (top[..., 0], jnp.log(total[..., 0]))


def _zeros_like(x: jax.Array, after: jax.Array) -> jax.Array:
    """Zeros that depend on `after`. XLA's CPU scheduler would allocate plain ones for every layer at once."""
    zero = jnp.nan_to_num(after[..., :1, :]) * 0
    return jnp.zeros_like(x, after.dtype) + zero.sum(
        [i for i, n in enumerate(x.shape) if n == 1], keepdims=True
    )


def _narrowed(x: jax.Array, dtype: Any) -> tuple[jax.Array, Any]:
    return scaled(x, dtype) if lacks_range(dtype) else (x.astype(dtype), 1.0)


@functools.partial(jax.jit, static_argnums=(0, 5))
def backward(
    spec: Spec, args: Sequence[jax.Array], out: jax.Array, residuals: Any, cotangent: jax.Array, wanted: tuple
) -> list[jax.Array | None]:
    q, k, v = _operands(spec, args)
    parts = spec.parts(args)
    moving = [part for part in parts if part.op == "input" and wanted[part.leaf]]
    out, cotangent = (spec.arrange(x, spec.output, spec.standard_axes(None)) for x in (out, cotangent))
    cotangent, unscale = _narrowed(cotangent, spec.dtype)
    # The sum over a row of weight times weight's cotangent, which softmax's derivative subtracts.
    mean = (out.astype(spec.wide) * cotangent.astype(spec.wide)).sum(-1, keepdims=True)
    shift, log_sum = (x[..., None] for x in residuals)

    def visit(totals: dict[int, jax.Array], rows: _Span, columns: _Span) -> dict[int, jax.Array]:
        block = _block(parts, rows, columns)

        def pulled(steps: Any, x: jax.Array) -> tuple[jax.Array, Callable[..., Any]]:
            def run(x: jax.Array, arrays: Sequence[jax.Array]) -> jax.Array:
                return spec.apply(steps, x, block | dict(zip(moving, arrays, strict=True)))

            return jax.vjp(run, x, [block[part] for part in moving])

        def new(x: jax.Array) -> jax.Array:
            return rows.only_new(columns.only_new(x, -1, 0), -2, 0)

        scores, pull_scores = pulled(spec.scores, spec.product("td,sd->ts", rows.of(q), columns.of(k)))
        softmax = jnp.exp(scores - rows.of(shift) - rows.of(log_sum))
        weights, pull_weights = pulled(spec.weights, softmax)
        d_softmax, from_weights = pull_weights(
            new(spec.product("te,se->ts", rows.of(cotangent), columns.of(v)))
        )
        d_product, from_scores = pull_scores(new(softmax * (d_softmax - rows.of(mean))))
        d_product, factor = _narrowed(d_product, spec.dtype)
        totals = dict(totals)
        if wanted[0]:
            totals[0] = _add(totals[0], spec.product("ts,sd->td", d_product, columns.of(k), q) * factor, rows)
        if wanted[1]:
            totals[1] = _add(totals[1], spec.product("ts,td->sd", d_product, rows.of(q), k) * factor, columns)
        if wanted[2]:
            d_v = spec.product("ts,td->sd", new(weights).astype(spec.dtype), rows.of(cotangent), v)
            totals[2] = _add(totals[2], d_v, columns)
        for part, a, b in zip(moving, from_scores, from_weights, strict=True):
            totals[part.leaf] = _add(totals[part.leaf], a + b, rows, columns)
        return totals

    indices = [i for i, flag in enumerate(wanted) if flag]
    zeros = {i: _zeros_like(spec.standard(args, i), after=mean) for i in indices}
    totals = _sweep(spec, visit, zeros, lambda _: shift)
    found = {i: spec.arrange(x * unscale, spec.standard_axes(i), spec.inputs[i]) for i, x in totals.items()}
    return spec.gradients(args, found)
