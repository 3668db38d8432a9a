"""A matmul with scaled float8 operands, spelled so that XLA adds no pass of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from ampjax.core import devices
from ampjax.ops.memory_order import stored_as
from ampjax.ops.scaling import factor_for, magnitudes

FLOAT8_FORWARD, FLOAT8_BACKWARD = jnp.dtype("float8_e4m3fn"), jnp.dtype("float8_e5m2")
ALIGNMENT = 16  # cuBLAS takes float8 only in multiples of this.
_FIRST_CAPABLE_GPU = 8.9


def device_has_float8() -> bool:
    """A CPU counts: it gives the same numbers."""
    return (devices.cuda_capability() or _FIRST_CAPABLE_GPU) >= _FIRST_CAPABLE_GPU


def pays(multiply_adds: int, extra_bytes: int) -> bool:
    """On an H100, float8 saves 41% of a matmul's time, and takes some eight more kernels."""
    saved_ms, spent_ms = 0.41 * 2 * multiply_adds / 750e9, extra_bytes / 2.8e9 + 8 * 0.002
    return saved_ms > spent_ms


class Quantised(NamedTuple):
    """The array `values * factor`."""

    values: jax.Array
    factor: Any


def quantised(x: jax.Array, dtype: Any, largest: jax.Array | None = None) -> Quantised:
    """Products that read one array each call this, and XLA does the work once."""
    if x.dtype == jnp.bfloat16:  # Otherwise XLA drops the cast before this, and stores float32.
        x = lax.reduce_precision(x, 8, 7)
    x = x.astype(jnp.float32)
    # The first reduction joins a kernel that is there anyway: a bias's gradient, or whatever makes the rows.
    if largest is None:
        largest = magnitudes(x).max(range(x.ndim - 1) if dtype == FLOAT8_BACKWARD else -1)
    factors = factor_for(largest, dtype)
    return Quantised((x * (1 / factors).min()).astype(dtype), factors.max())


def float8_dot(
    lhs: Quantised, rhs: Quantised, dtype: Any, dimension_numbers: Any, **params: Any
) -> jax.Array:
    """`dot_general`, with a result in `dtype`."""
    summed, batch = dimension_numbers
    left, right = map(summed_last, (lhs.values, rhs.values), summed, batch)
    last = [tuple(range(x.ndim - len(summed[0]), x.ndim)) for x in (left, right)]
    first = tuple(range(len(batch[0])))
    # By default tensor cores keep some 14 bits of a float8 sum: too few for a gradient's sum over tokens.
    precision = "highest" if FLOAT8_BACKWARD in (left.dtype, right.dtype) else None
    numbers = (last[0], last[1]), (first, first)
    product = lax.dot_general(left, right, numbers, precision, dtype, out_sharding=params.get("out_sharding"))
    # cuBLAS takes over one scalar factor, if it has the result's dtype. A power of two is exact in that.
    return product * jnp.asarray(lhs.factor * rhs.factor, dtype)


def summed_last(x: jax.Array, summed: Sequence[int], batch: Sequence[int] = ()) -> jax.Array:
    """`x` in the one order in which Hopper reads float8."""
    free = (axis for axis in range(x.ndim) if axis not in (*summed, *batch))
    return _transpose_p.bind(x, order=(*batch, *free, *summed))


def _transposed(x: jax.Array, order: tuple[int, ...]) -> jax.Array:
    return lax.transpose(x, order)


def _transposed_in_memory(x: jax.Array, order: tuple[int, ...]) -> jax.Array:
    """The kernel that casts an operand then writes it in every order that is needed.

    Without the constraints XLA transposes something wider, or nothing. Without the barrier it leaves the
    transpose to the matmul, which takes a pass for it.
    """
    moved = lax.transpose(stored_as(x, range(x.ndim)), order)
    return lax.optimization_barrier(stored_as(moved, range(x.ndim)))


def _batch(args: Any, axes: Any, order: tuple[int, ...]) -> tuple[jax.Array, int]:
    (x,), (axis,) = args, axes
    return _transpose_p.bind(x, order=(axis, *(i + (i >= axis) for i in order))), 0


_transpose_p = Primitive("transpose_in_memory")
_transpose_p.def_impl(_transposed)
_transpose_p.def_abstract_eval(lambda x, order: lax.transpose_p.abstract_eval(x, permutation=order)[0])
mlir.register_lowering(_transpose_p, mlir.lower_fun(_transposed, multiple_results=False))
mlir.register_lowering(_transpose_p, mlir.lower_fun(_transposed_in_memory, multiple_results=False), "cuda")
batching.primitive_batchers[_transpose_p] = _batch
