"""Keeping bfloat16 dots on the CPU backend's fast path.

Before 0.12, XLA decides early that its matmul library will take a bfloat16 dot, and may later fold a
neighbouring transpose into it. The library then refuses it, and the fallback is a hundred times
slower or fails with "Unsupported element type for DotThunk".
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def bind_fenced(primitive: Primitive, lhs: jax.Array, *rest: Any, **params: Any) -> jax.Array:
    """Binds a product. Round a bfloat16 dot it puts fences, which lower to nothing except on a CPU."""
    if lhs.dtype != jnp.bfloat16 or primitive.name == "conv_general_dilated":
        return primitive.bind(lhs, *rest, **params)
    order = _library_order(lhs, params["dimension_numbers"]) if primitive is lax.dot_general_p else None
    return fence(primitive.bind(fence(lhs, order), *rest, **params))


def contraction_last(lhs: jax.Array, dimension_numbers: Any) -> tuple[jax.Array, Any]:
    """The left operand of a dot in the one order that the library takes, and the dot's new numbers."""
    (contracted, rhs_contracted), (batch, rhs_batch) = dimension_numbers
    last = tuple(range(lhs.ndim - len(contracted), lhs.ndim))
    numbers = (last, rhs_contracted), (tuple(range(len(batch))), rhs_batch)
    return lax.transpose(lhs, _library_order(lhs, dimension_numbers)), numbers


def _library_order(lhs: jax.Array, dimension_numbers: Any) -> tuple[int, ...]:
    (contracted, _), (batch, _) = dimension_numbers
    return *batch, *(axis for axis in range(lhs.ndim) if axis not in (*contracted, *batch)), *contracted


def fence(x: jax.Array, order: Sequence[int] | None = None) -> jax.Array:
    """`x`. On a CPU it is stored with its axes in `order`, and XLA folds nothing across it."""
    return _fence_p.bind(x, order=tuple(range(x.ndim) if order is None else order))


def _on_cpu(x: jax.Array, order: tuple[int, ...]) -> jax.Array:
    # The barrier stops XLA moving transposes, but is gone by the time it folds them. The no-op is not.
    info = jnp.finfo(x.dtype)
    stored = lax.reduce_precision(lax.optimization_barrier(lax.transpose(x, order)), info.nexp, info.nmant)
    return lax.transpose(stored, tuple(np.argsort(order)))


def _batch(args: Any, axes: Any, order: tuple[int, ...]) -> tuple[jax.Array, int]:
    return fence(args[0], (axes[0], *(axis + (axis >= axes[0]) for axis in order))), axes[0]


_fence_p = Primitive("cpu_fence")
_fence_p.def_impl(lambda x, order: x)
_fence_p.def_abstract_eval(lambda aval, order: aval)
mlir.register_lowering(_fence_p, lambda context, x, order: [x])
mlir.register_lowering(_fence_p, mlir.lower_fun(_on_cpu, multiple_results=False), "cpu")
ad.deflinear2(_fence_p, lambda cotangent, x, order: [fence(cotangent, order)])
batching.primitive_batchers[_fence_p] = _batch
