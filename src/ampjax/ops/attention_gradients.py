"""Where ampjax's own backward kernel takes the place of cuDNN's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from ampjax.core.graph import is_local
from ampjax.kernels import dispatch
from ampjax.kernels.group import Kind
from ampjax.ops import attention_kernels as cudnn
from ampjax.ops.kernel_call import is_unpartitioned, lower_with_pallas


def backward(
    flags: cudnn.Flags,
    masks: cudnn.Masks,
    arrays: Sequence[jax.Array],
    log_sum: jax.Array,
    has_dbias: bool,
    fuse: str | bool,
) -> list[jax.Array]:
    """As `attention_kernels.backward`."""
    if all(mask is None for mask in masks) and _has_kernel(flags, arrays, fuse):
        return _gradients_p.bind(*arrays, log_sum, flags=flags)
    return cudnn.backward(flags, masks, arrays, log_sum, has_dbias)


def _has_kernel(flags: cudnn.Flags, arrays: Sequence[jax.Array], fuse: str | bool) -> bool:
    q, avals = arrays[0], list(map(jax.typeof, arrays))
    return (
        is_local(*avals)
        and {(x.shape, x.dtype) for x in arrays} == {((*q.shape[:3], 64), jnp.dtype(jnp.bfloat16))}
        and 0 < q.size <= dispatch.MAX_ELEMENTS
        and flags.window is None
        and flags.scale > 0
        and dispatch.is_hopper()
        and dispatch.has_earned(Kind.ATTENTION, avals, fuse)
    )


def _lower(context: Any, *args: Any, flags: cudnn.Flags) -> Any:
    def run(*arrays: jax.Array) -> list[jax.Array]:
        if not is_unpartitioned(context):
            return cudnn.backward(flags, cudnn.Masks(), arrays[:-1], arrays[-1], has_dbias=False)
        from ampjax.kernels.attention import AttentionGradients  # Pallas is slow to import.

        return AttentionGradients(flags.scale, flags.causal)(*arrays)

    return lower_with_pallas(run, context, *args)


# Only on lowering is it known whether XLA will partition the program.
_gradients_p = Primitive("attention_gradients")
_gradients_p.multiple_results = True
_gradients_p.def_abstract_eval(lambda *avals, flags: avals[:3])
mlir.register_lowering(_gradients_p, _lower)
