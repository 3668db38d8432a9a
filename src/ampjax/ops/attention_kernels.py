"""cuDNN's two flash kernels, which compute `softmax(scale * q · k + bias) · v` in half, and their limits.

Queries, keys and values are (batch, length, heads, features). `jax.nn` will not do: it rounds the
kernel's statistics to half, and has no backward kernel without a forward one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from ampjax.core import compat, devices
from ampjax.ops.attention_sharding import partitioned

# One letter for each axis: batch, query heads, key heads, or "." for one that stays whole.
_QUERIES, _KEYS, _ROWS, _SCORES, _LENGTHS = "btn.", "bsk.", "bnt", "bn..", "b"
_OLDEST = 91002  # Earlier ones have no window beside a bias, and two of them no attention at all.
_ANY_BIAS_GRADIENT = 91800
_LARGEST_GRID = 65535

# As a row's statistic, this makes all its weights zero.
UNWEIGHTED = 2.0**41


class Flags(NamedTuple):
    scale: float
    causal: bool = False
    window: int | None = None  # How many keys a query sees, up to its own.


class Masks(NamedTuple):
    """Past its lengths, an example is skipped, and its results and gradients are zero."""

    bias: jax.Array | None = None  # (batch or 1, heads or 1, T, S)
    query_lengths: jax.Array | None = None
    key_lengths: jax.Array | None = None


def why_not(dtype: Any, queries: Sequence[int], values: Sequence[int]) -> str | None:
    """Why the kernels cannot take operands of these shapes. cuDNN itself would raise, on compiling."""
    try:
        version = cudnn.check_cudnn_version()
    except RuntimeError:
        return "cuDNN is not installed"
    if version < _OLDEST:
        return "cuDNN is older than 9.10.2"
    generation = int(devices.cuda_capability() or 8)
    if generation < 8:
        return "cuDNN's attention needs an Ampere or later GPU"
    if dtype not in (jnp.bfloat16, jnp.float16):
        return "cuDNN needs half operands"
    mesh = jax.sharding.get_abstract_mesh()
    if 0 < len(mesh.manual_axes) < len(mesh.axis_names):
        return "JAX cannot partition cuDNN's calls inside a shard_map over only some axes"
    (batch, _, heads, depth), (_, keys, _, features) = queries, values
    if depth == features:
        fits = depth <= (256 if generation == 9 else 128)
    else:
        fits = generation in (9, 10) and (max(depth, features) <= 128 or (depth, features) == (192, 128))
    if not fits or depth % 8 or features % 8:
        return f"cuDNN has no kernel on this GPU for keys of size {depth} with values of size {features}"
    if keys == 1 or max(batch, heads) > _LARGEST_GRID:
        return f"cuDNN needs two keys or more, and at most {_LARGEST_GRID} examples or heads"
    return None


def has_bias_gradient(bias: Sequence[int], heads: int) -> bool:
    return tuple(bias[:2]) == (1, heads) or cudnn.check_cudnn_version() >= _ANY_BIAS_GRADIENT


def hidden(dtype: Any) -> jax.Array:
    """The bias that masks a key. The kernels are inexact with any other that is so large."""
    return cudnn.get_large_negative_number(dtype)


def forward(flags: Flags, masks: Masks, q: jax.Array, k: jax.Array, v: jax.Array) -> list[jax.Array]:
    """The output, and the logarithm of each row's sum."""
    rows = q.shape[1]
    masks, (q, k, v) = _even(masks, q, k, v)
    kernel = functools.partial(_run, cudnn._dot_product_attention_fwd_p_wrapper, flags, is_training=True)
    out, log_sum = _launch(kernel, masks, [q, k, v], [_QUERIES, _ROWS])
    return [out[:, :rows], log_sum[..., :rows]]


def backward(
    flags: Flags, masks: Masks, arrays: Sequence[jax.Array], log_sum: jax.Array, has_dbias: bool
) -> list[jax.Array]:
    """The gradients of q, k, v and perhaps the bias. `arrays` are q, k, v, the output and its cotangent."""
    likes: list[Any] = [*arrays[:3], *[masks.bias] * has_dbias]
    masks, (q, k, v, out, g) = _even(masks, *arrays)
    log_sum = _padded(log_sum, {2: q.shape[1]}, UNWEIGHTED)
    kernel = functools.partial(_run, cudnn._dot_product_attention_bwd_p_wrapper, flags, has_dbias=has_dbias)
    found = _launch(
        kernel, masks, [q, k, v, log_sum, out, g], [_QUERIES, _KEYS, _KEYS, _SCORES][: len(likes)]
    )
    return [x[tuple(map(slice, jnp.shape(like)))] for x, like in zip(found, likes, strict=True)]


def _even(masks: Masks, *arrays: jax.Array) -> tuple[Masks, Sequence[jax.Array]]:
    """With a bias, both lengths must be even."""
    if masks.bias is None:
        return masks, arrays
    rows, columns = (n + n % 2 for n in masks.bias.shape[2:])
    bias = _padded(_padded(masks.bias, {2: rows}), {3: columns}, hidden(masks.bias.dtype))
    return masks._replace(bias=bias), [_padded(x, {1: x.shape[1] + x.shape[1] % 2}) for x in arrays]


def _padded(x: jax.Array, sizes: dict[int, int], fill: Any = 0) -> jax.Array:
    widths = [(0, sizes.get(axis, n) - n, 0) for axis, n in enumerate(x.shape)]
    return jax.lax.pad(x, jnp.asarray(fill, x.dtype), widths) if any(map(any, widths)) else x


def _launch(kernel: Any, masks: Masks, arrays: list[jax.Array], results: list[str]) -> Sequence[jax.Array]:
    given, tree = jax.tree.flatten((arrays, masks))
    roles = [_QUERIES, _KEYS, _KEYS, _ROWS, _QUERIES, _QUERIES][: len(arrays)]
    roles += [_SCORES if x.ndim == 4 else _LENGTHS for x in given[len(arrays) :]]
    return partitioned(lambda *shards: kernel(*jax.tree.unflatten(tree, shards)), given, roles, results)


def _run(
    wrapper: Any, flags: Flags, arrays: list[jax.Array], masks: Masks, has_dbias: bool = False, **params: Any
) -> Sequence[jax.Array]:
    """The kernel inside one of JAX's wrapper primitives. The operands that it does not use are empty."""
    unused = jnp.zeros(0, arrays[0].dtype)
    kind = "_".join(["PADDING"] * (masks.key_lengths is not None) + ["CAUSAL"] * flags.causal)
    return wrapper.impl(
        *arrays[:3],
        *(unused if x is None else x for x in (*masks, None, None, None, None)),
        *arrays[3:],
        scale=flags.scale,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(masks.bias is not None, has_dbias),
        mask_type=cudnn.MaskType[kind or "NO_MASK"],
        layout=cudnn.AttentionLayout.BTNH.value,
        sliding_window_length=flags.window,
        **params,
        **compat.CUDNN_ATTENTION_DEFAULTS,
    )
