"""A 1 x 1 convolution as a matrix, and the moments of its input. Operands are rounded to bfloat16.

`axis` is that of the channels. The batch comes first among the other axes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ampjax.core import devices
from ampjax.core.tracing import trace
from ampjax.ops.fused import FusedOp, vary_alike
from ampjax.ops.product import F32, Operand, Product

BF16 = jnp.dtype("bfloat16")
_ACTIVATION, _WEIGHT = Operand(round_gradient=True), Operand()


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def project(x: jax.Array, matrix: jax.Array, axis: int) -> jax.Array:
    """`x @ matrix` in half, as a convolution: cuDNN adds a bias, a residual and a relu in the same call."""
    x, matrix = vary_alike(x, matrix)
    batch, *pixels = _others(x, axis)
    image = (batch, axis, *pixels)
    numbers = lax.ConvDimensionNumbers(image, (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2)), image)
    weights = lax.expand_dims(matrix, range(len(pixels)))
    options: Any = {"window_strides": (1,) * len(pixels), "padding": "VALID", "dimension_numbers": numbers}
    return _half(functools.partial(lax.conv_general_dilated, **options), x, weights, _WEIGHT, rounds=True)


@functools.partial(project.defjvp, symbolic_zeros=True)
def _project_jvp(axis: int, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """The matrix's gradient is a dot, since no convolution has half operands and a float32 result."""
    (x, matrix), (x_dot, matrix_dot), terms = primals, tangents, []
    if not isinstance(x_dot, SymbolicZero):
        terms.append(project.fun(x_dot, matrix, axis))
    if not isinstance(matrix_dot, SymbolicZero):
        dot = functools.partial(lax.dot_general, dimension_numbers=(((axis,), (0,)), ((), ())))
        terms.append(jnp.moveaxis(_half(dot, x.astype(BF16), matrix_dot, _WEIGHT, rounds=True), -1, axis))
    return project(x, matrix, axis), functools.reduce(jnp.add, terms)


def plus_bias(y: jax.Array, bias: jax.Array, axis: int) -> jax.Array:
    """In `y`'s dtype. The bias's gradient is summed in float32."""
    return y + jnp.broadcast_to(lax.expand_dims(bias, _others(y, axis)), y.shape).astype(y.dtype)


def rounding_error(x: jax.Array) -> jax.Array:
    """What `x` loses in bfloat16."""
    return lax.stop_gradient(x - lax.reduce_precision(x, jnp.finfo(BF16).nexp, jnp.finfo(BF16).nmant))


def times(row: jax.Array, matrix: jax.Array) -> jax.Array:
    """`row @ matrix`, in float32 on any platform."""
    return (row[:, None] * matrix).sum(0)


def mean_projection(mean: jax.Array, matrix: jax.Array) -> jax.Array:
    """The mean of what `project` gives. Every pixel has the same error from rounding the matrix."""
    return times(mean, matrix - rounding_error(matrix))


def corrected(large: jax.Array, x: jax.Array, matrix: jax.Array, bias: jax.Array, axis: int) -> jax.Array:
    """`large + x @ matrix + bias`, where cuDNN adds the last two before it rounds `large`, a convolution.

    They would be lost if added later. The bias cancels the mean of `large`, so it goes in two half parts.
    """
    if devices.on_cpu():  # It would round each half sum.
        return plus_bias(large.astype(F32) + project(x, matrix, axis), bias, axis).astype(BF16)
    fine = rounding_error(bias)
    small = lax.optimization_barrier(plus_bias(project(x, matrix, axis), fine, axis))
    return plus_bias(large, bias - fine, axis) + small


def centred(x: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """A half array less the mean of its middle row, and that mean. It takes no pass to find."""
    rows = _others(x, axis)[1]
    sample = lax.index_in_dim(lax.stop_gradient(x), x.shape[rows] // 2, rows)
    centre = sample.astype(F32).mean(_others(x, axis))
    centre -= rounding_error(centre)
    return plus_bias(x, -centre, axis), centre


def mean_outer(x: jax.Array, y: jax.Array, axis: int) -> jax.Array:
    """The mean product of each channel of `x` with each of `y`, in float32."""
    others = _others(x, axis)
    dot = functools.partial(lax.dot_general, dimension_numbers=((others, others), ((), ())))
    return _half(dot, x, y, _ACTIVATION, rounds=False) * (x.shape[axis] / x.size)


def with_moments(x: jax.Array, axis: int) -> tuple[jax.Array, ...]:
    """A half array as it is stored, the mean of each channel, and their covariance matrix."""

    def plain(x: jax.Array) -> tuple[jax.Array, ...]:
        # The mean is found by the pass that makes the array. XLA might make a copy for each later reader.
        mean, stored = x.astype(F32).mean(_others(x, axis)), lax.optimization_barrier(x)
        return stored, mean, mean_outer(stored, stored, axis) - jnp.outer(mean, mean)

    def backward(args: Any, out: Any, _: Any, cotangents: Any, wanted: Any) -> list[jax.Array]:
        (stored, mean, _), (direct, of_mean, of_covariance) = out, cotangents
        share = stored.shape[axis] / stored.size
        matrix = (of_covariance + of_covariance.T) * share
        return [corrected(direct, stored, matrix, of_mean * share - mean_projection(mean, matrix), axis)]

    return FusedOp(plain, lambda x: (plain(x), ()), backward)(x)


def _half(fn: Any, x: jax.Array, y: jax.Array, role: Operand, rounds: bool) -> jax.Array:
    x, y = vary_alike(x, y)
    (node,) = trace(fn, *(jax.typeof(v).update(dtype=F32) for v in (x, y)))[0].nodes
    return Product.of(node, BF16, rounds, (_ACTIVATION, role))(x, y)


def _others(x: jax.Array, axis: int) -> tuple[int, ...]:
    return tuple(i for i in range(x.ndim) if i != axis)
