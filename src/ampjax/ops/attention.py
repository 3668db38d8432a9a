"""Attention that never stores its matrix of scores: cuDNN's where it applies, and else in blocks."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ampjax.core.tracing import standard_promotion
from ampjax.ops.attention_dispatch import fused_attention
from ampjax.ops.attention_formula import Formula
from ampjax.ops.attention_spec import Axes, Band, Spec, Step, plain
from ampjax.policy import fused_by_caller

_FILL = -2e38  # Finite, and below the biases that people use as masks.
_BATCH, _ROW, _HEAD, _GROUP, _DEPTH, _COLUMN, _FEATURE = range(7)


@standard_promotion()
def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    scale: float | jax.Array | None = None,
    causal: bool = False,
    window: tuple[int, int] | None = None,
) -> jax.Array:
    """`softmax(scale * query · key + bias) · value`, in the dtype of its operands with float32 sums.

    Args:
        query: (batch, T, heads, depth).
        key: (batch, S, key heads, depth). Consecutive heads share a key head if there are fewer.
        value: (batch, S, key heads, features).
        bias: floats that broadcast to (batch, heads, T, S).
        mask: booleans that broadcast to the same, true where a query may look. A query that may look
            nowhere gets the mean of the values.
        scale: a scalar; `depth ** -0.5` by default.
        causal: query `i` sees only the keys up to `i`.
        window: `(left, right)`; query `i` sees only the keys from `i - left` to `i + right`.

    >>> x = jnp.arange(3.0).reshape(1, 3, 1, 1)
    >>> attention(0 * x, x, x, causal=True).ravel().tolist()
    [0.0, 0.5, 1.0]
    """
    args = [jnp.asarray(x) for x in (query, key, value)]
    sizes = _sizes(*args)
    keys = (_BATCH,), (_COLUMN,), (_HEAD,)
    queries = (_BATCH,), (_ROW,), (_HEAD, _GROUP)
    inputs: list[Axes] = [(*queries, (_DEPTH,)), (*keys, (_DEPTH,)), (*keys, (_FEATURE,))]

    def operand(name: str, x: Any, kind: Any) -> Formula:
        args.append(jnp.asarray(x))
        inputs.append(_matrix_axes(name, args[-1], kind, sizes))
        return Formula("input", args[-1].dtype, leaf=len(args) - 1)

    scale = sizes[_DEPTH] ** -0.5 if scale is None else scale
    if jnp.ndim(scale):
        raise ValueError(f"scale= must be a scalar, but has shape {jnp.shape(scale)}.")
    if isinstance(scale, jax.Array):
        steps = [Step("mul", operand("scale", scale * 1.0, jnp.floating))]
    else:
        steps = [Step("mul", Formula("number", jnp.result_type(float), leaf=float(scale)))]
    if bias is not None:
        steps.append(Step("add", operand("bias", bias, jnp.floating)))
    if mask is not None:
        steps.append(Step("mask", operand("mask", mask, jnp.bool_), _FILL))
    if (band := _band(causal, window)) != Band():
        steps.append(Step("mask", band, _FILL))
    dtype = jnp.result_type(*args[:3])
    spec = Spec(
        sizes=sizes,
        inputs=tuple(inputs),
        output=(*queries, (_FEATURE,)),
        batch=(_BATCH, _HEAD, _GROUP),
        row=_ROW,
        column=_COLUMN,
        depth=(_DEPTH,),
        features=(_FEATURE,),
        scores=tuple(steps),
        weights=(),
        dtype=dtype,
        output_dtype=dtype,
    )
    if spec.is_split([jax.typeof(x) for x in args]):
        sharding = jax.typeof(args[0]).sharding
        run = functools.partial(_run, spec)
        return jax.sharding.auto_axes(run, axes=sharding.mesh.explicit_axes, out_sharding=sharding)(*args)
    return _run(spec, *args)


def _run(spec: Spec, *args: jax.Array) -> jax.Array:
    if spec.dtype == jnp.float32 and (scope := fused_by_caller()):
        with scope:
            return plain(spec, *args)
    return (fused_attention(spec) if all(spec.sizes) else functools.partial(plain, spec))(*args)


def _sizes(query: jax.Array, key: jax.Array, value: jax.Array) -> tuple[int, ...]:
    shapes = f"but got query {query.shape}, key {key.shape} and value {value.shape}."
    if any(x.ndim != 4 for x in (query, key, value)):
        raise ValueError(f"attention takes arrays of shape (batch, length, heads, depth), {shapes}")
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (query, key, value)):
        raise TypeError(f"attention takes floats, but got {query.dtype}, {key.dtype} and {value.dtype}.")
    (batch, rows, heads, depth), (_, columns, key_heads, features) = query.shape, value.shape
    if key.shape != (batch, columns, key_heads, depth) or value.shape[0] != batch:
        raise ValueError(
            f"key must have query's batch and depth, and value's batch, length and heads, {shapes}"
        )
    if not key_heads or not depth or heads % key_heads:
        raise ValueError(f"depth must be positive, and the heads a multiple of the key heads, {shapes}")
    return batch, rows, key_heads, heads // key_heads, depth, columns, features


def _matrix_axes(name: str, x: jax.Array, kind: Any, sizes: Sequence[int]) -> Axes:
    if not jnp.issubdtype(x.dtype, kind):
        raise TypeError(f"{name}= takes {kind.__name__} values, but got {x.dtype}.")
    axes = (_BATCH,), (_HEAD, _GROUP), (_ROW,), (_COLUMN,)
    full = tuple(math.prod(sizes[label] for label in labels) for labels in axes)
    if x.ndim > 4 or any(n not in (1, m) for n, m in zip(x.shape[::-1], full[::-1], strict=False)):
        raise ValueError(
            f"{name}= has shape {x.shape}, which does not broadcast to (batch, heads, T, S) {full}."
        )
    return tuple(() if n == 1 else labels for n, labels in zip(x.shape, axes[4 - x.ndim :], strict=True))


def _band(causal: bool, window: Any) -> Band:
    if window is None:
        return Band(high=0) if causal else Band()
    pair = isinstance(window, Sequence) and len(window) == 2
    if not pair or not all(isinstance(n, int | np.integer) and n >= 0 for n in window):
        raise ValueError(f"window= takes (left, right), two integers of at least 0, but got {window!r}.")
    return Band(-int(window[0]), 0 if causal else int(window[1]))
