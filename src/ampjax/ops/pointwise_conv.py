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


def project_onto(x: jax.Array, matrix: jax.Array, bias: jax.Array, axis: int) -> jax.Array:
    """`x @ matrix + bias` in half. The bias's gradient is summed in float32."""
    y = project(x, matrix, axis)
    return y + jnp.broadcast_to(lax.expand_dims(bias, _others(y, axis)), y.shape).astype(BF16)


def correction(x: jax.Array, matrix: jax.Array, bias: jax.Array, axis: int) -> jax.Array:
    """A small `x @ matrix + bias`, for a larger convolution to accumulate onto.

    Added to a result that is already rounded, much of it would be lost.
    """
    return lax.optimization_barrier(project_onto(x, matrix, bias, axis))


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
        return [direct + correction(stored, matrix, of_mean * share - (mean[:, None] * matrix).sum(0), axis)]

    return FusedOp(plain, lambda x: (plain(x), ()), backward)(x)


def _half(fn: Any, x: jax.Array, y: jax.Array, role: Operand, rounds: bool) -> jax.Array:
    x, y = vary_alike(x, y)
    (node,) = trace(fn, *(jax.typeof(v).update(dtype=F32) for v in (x, y)))[0].nodes
    return Product.of(node, BF16, rounds, (_ACTIVATION, role))(x, y)


def _others(x: jax.Array, axis: int) -> tuple[int, ...]:
    return tuple(i for i in range(x.ndim) if i != axis)
