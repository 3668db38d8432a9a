"""Attention by cuDNN's kernels, with the same results and residuals as the version in blocks.

cuDNN's own dropout has other draws. So the keys are split, by a bias, into those that a row keeps and
those that it drops, and each kernel runs on both: the second set has values of zero.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ampjax.ops import attention_blockwise as blockwise
from ampjax.ops import attention_gradients
from ampjax.ops import attention_kernels as kernels
from ampjax.ops.attention_call import Call
from ampjax.ops.attention_masking import Masking, Route, by_bias, routes
from ampjax.ops.attention_spec import Spec
from ampjax.ops.scaling import lacks_range, scaled

# The kernel stores sums of thousands of cotangents in half.
_HEADROOM = 14


def forward(spec: Spec, *args: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    call, given = _merged(spec, args)
    run = functools.partial(_forward, call, given)
    out, residuals = _first(routes(call, given), run, lambda: blockwise.forward(call.spec, *given))
    return spec.arrange(out, call.spec.output, spec.output), residuals


def backward(
    spec: Spec, args: Sequence[jax.Array], out: jax.Array, residuals: Any, cotangent: jax.Array, wanted: tuple
) -> list[jax.Array | None]:
    call, given = _merged(spec, args)
    reads = [part.leaf for step in call.bias_steps for part in step.parts() if part.op == "input"]
    has_dbias = not call.plain_masks and any(wanted[i] for i in reads)
    if has_dbias and not kernels.has_bias_gradient(spec.shape(call.bias_axes), spec.shape(call.row_axes)[1]):
        return blockwise.backward(spec, args, out, residuals, cotangent, wanted)
    out, g = (spec.arrange(x, spec.output, call.spec.output) for x in (out, cotangent))
    arrays = given, out.astype(spec.dtype), residuals, g if lacks_range(spec.dtype) else g.astype(spec.dtype)
    found = _first(
        routes(call, given, has_dbias),
        functools.partial(_backward, call, *arrays, wanted, has_dbias),
        lambda: blockwise.backward(call.spec, *arrays, wanted),
    )
    moved = zip(found, call.spec.inputs, spec.inputs, strict=True)
    return spec.gradients(args, {i: spec.arrange(*each) for i, each in enumerate(moved) if wanted[i]})


def _merged(spec: Spec, args: Sequence[jax.Array]) -> tuple[Call, list[jax.Array]]:
    """The same attention on half operands with three axes: batch, sequence, and the rest.

    With heads as an axis, XLA lays out what enters a branch as the blocks like it, and transposes it back.
    """
    call = Call(spec)
    *inputs, output = (
        (b, length, heads + rest) for b, length, heads, rest in (*call.operand_axes, call.output_axes)
    )
    operands = [x.astype(spec.dtype) for x in map(spec.arrange, args, spec.inputs, inputs)]
    merged = dataclasses.replace(spec, inputs=(*inputs, *spec.inputs[3:]), output=output)
    return Call(merged), [*operands, *args[3:]]


def _forward(call: Call, args: Sequence[jax.Array], masking: Masking) -> Any:
    spec = call.spec
    q, k, v = (x.astype(spec.dtype) for x in call.operands(*args))
    (out, log_sum), *dropped = (
        kernels.forward(masking.flags, masks, _queries(masking, q), k, v)
        for masks in _key_sets(call, masking, args)
    )
    for _, rest in dropped:
        total = jnp.logaddexp(log_sum, rest)
        out, log_sum = reweighted(out, _by_row(jnp.exp(log_sum - total))), total
    shift = jnp.zeros_like(log_sum) + masking.shift
    if (empty := masking.empty) is not None:
        (fill,) = call.fills
        finite = fill > -math.inf
        if not masking.opened:
            mean = v.mean(1, spec.wide, keepdims=True).repeat(q.shape[2] // v.shape[2], 2)
            out = jnp.where(_by_row(empty), mean.astype(out.dtype) if finite else jnp.nan, out)
        shift = jnp.where(empty, fill, shift)
        log_sum = jnp.where(empty, math.log(k.shape[1]) if finite else fill, log_sum)
    out = spec.arrange(out.astype(spec.output_dtype), call.output_axes, spec.output)
    return out, tuple(spec.arrange(x, call.row_axes, spec.residual_axes) for x in (shift, log_sum))


def _backward(
    call: Call,
    args: Sequence[jax.Array],
    out: jax.Array,
    residuals: Any,
    cotangent: jax.Array,
    wanted: tuple,
    has_dbias: bool,
    masking: Masking,
) -> list[jax.Array | None]:
    spec = call.spec
    q, k, v = (x.astype(spec.dtype) for x in call.operands(*args))
    out, g = (spec.arrange(x, spec.output, call.output_axes) for x in (out, cotangent))
    g, unscale = scaled(g, spec.dtype, _HEADROOM) if lacks_range(spec.dtype) else (g, None)
    shift, log_sum = (spec.arrange(x, spec.residual_axes, call.row_axes) for x in residuals)
    level = log_sum + (shift - masking.shift)
    if (empty := masking.empty) is not None:
        (fill,) = call.fills
        uniform = log_sum + (shift - fill)  # Minus the logarithm of each weight of an empty row.
        level = jnp.minimum(
            jnp.where(empty, uniform if masking.opened else jnp.inf, level), kernels.UNWEIGHTED
        )
        out = jnp.where(_by_row(empty), 0, out) if fill == -math.inf else out
    found, *dropped = (
        attention_gradients.backward(
            masking.flags, masks, [_queries(masking, q), k, values, out, g], level, has_dbias, spec.fuse
        )
        for masks, values in zip(_key_sets(call, masking, args), (v, jnp.zeros_like(v)), strict=False)
    )
    for rest in dropped:
        found = [x if i == 2 else x + y for i, (x, y) in enumerate(zip(found, rest, strict=True))]
    found[0] = _queries(masking, found[0])
    if empty is not None and not masking.opened:
        share = (_by_row(jnp.where(empty, jnp.exp(-uniform), 0)) * g).sum(1)
        share = share.reshape(len(v), 1, v.shape[2], -1, v.shape[3]).sum(3)
        found[2] = (found[2] + share).astype(v.dtype)
    return _to_arguments(call, args, wanted, found if unscale is None else [x * unscale for x in found])


def reweighted(out: jax.Array, factor: jax.Array) -> jax.Array:
    """A row with no weight may hold NaN."""
    return jnp.where(factor == 0, 0, out * factor).astype(out.dtype)


def _first(options: Sequence[Route], run: Callable[[Masking], Any], otherwise: Callable[[], Any]) -> Any:
    """Runs the first route whose condition holds. XLA would gather the shards of a nested `cond`."""
    branches = [functools.partial(lambda masking: run(masking()), masking) for _, masking in options]
    conditions = [condition for condition, _ in options if condition is not None]
    if len(conditions) == len(options):
        branches.append(otherwise)  # type: ignore[arg-type]
    if len(conditions) < 2:
        return lax.cond(conditions[0], *branches) if conditions else branches[0]()
    return lax.switch(jnp.argmax(jnp.array([*conditions, True])), branches)


def _by_row(x: jax.Array) -> jax.Array:
    """From (batch, heads, T) to the layout of the queries."""
    return x.swapaxes(1, 2)[..., None]


def _queries(masking: Masking, q: jax.Array) -> jax.Array:
    return jnp.where(_by_row(masking.empty), 0, q) if masking.opened and masking.empty is not None else q


def _key_sets(call: Call, masking: Masking, args: Sequence[jax.Array]) -> list[kernels.Masks]:
    """The masks for each run of a kernel."""
    dtype, masks = call.spec.dtype, masking.masks
    bias = None if masks.bias is None else masks.bias.astype(dtype)
    if not call.drops:
        return [masks._replace(bias=bias)]
    kept, shown = call.kept(args), 0 if bias is None else bias
    return [masks._replace(bias=jnp.where(chosen, shown, kernels.hidden(dtype))) for chosen in (kept, ~kept)]


def _to_arguments(
    call: Call, args: Sequence[jax.Array], wanted: tuple, cotangents: list[jax.Array]
) -> list[jax.Array | None]:
    """In the cotangents' dtype, so that nothing is rounded or widened on the way to the user's layout."""
    dtype = cotangents[0].dtype
    moving = {i: args[i].astype(dtype) if i < 3 else args[i] for i, flag in enumerate(wanted) if flag}

    def prepare(moving: dict[int, jax.Array]) -> list[jax.Array]:
        given = [moving.get(i, x) for i, x in enumerate(args)]
        biases = [jnp.broadcast_to(by_bias(call, given).masks.bias, x.shape) for x in cotangents[3:]]  # type: ignore[arg-type]
        return [x.astype(dtype) for x in (*call.operands(*given), *biases)]

    return call.spec.gradients(args, *jax.vjp(prepare, moving)[1](cotangents))
