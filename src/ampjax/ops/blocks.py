"""The memory-bound blocks of a transformer. Each computes in float32 and keeps its input's dtype."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ampjax import operations
from ampjax.core.tracing import standard_promotion
from ampjax.kernels import dispatch
from ampjax.operations import ActivationDescriptor, Operation
from ampjax.ops import fusion
from ampjax.policy import one_of

# A name in the table, a descriptor, or an operation of one operand.
Activation = str | ActivationDescriptor | Operation


@functools.partial(jax.jit, static_argnames=("activation", "alpha", "beta", "fuse"))
def bias_activation(
    x: Array,
    bias: Array,
    activation: Activation = "gelu",
    *,
    alpha: float | None = None,
    beta: float | None = None,
    fuse: str | bool = "auto",
) -> Array:
    """activation(x + bias), for a bias along the last axis.

    >>> bias_activation(jnp.array([[1.0, -3.0]]), jnp.ones(2), "relu")
    Array([[2., 0.]], dtype=float32)
    """
    apply = _resolve(activation, alpha, beta)
    if bias is None:
        raise TypeError("bias_activation needs an array as bias, but got None.")
    _check(x, along_last_axis={"bias": bias})
    return _run(lambda x, bias: apply(_wide(x) + _wide(bias)).astype(x.dtype), (x, bias), fuse)


@functools.partial(jax.jit, static_argnames=("activation", "alpha", "beta", "fuse"))
def gated_activation(
    gate: Array,
    value: Array,
    activation: Activation = "swish",
    *,
    alpha: float | None = None,
    beta: float | None = None,
    fuse: str | bool = "auto",
) -> Array:
    """activation(gate) · value: SwiGLU, or GeGLU with "gelu".

    >>> gated_activation(jnp.array([2.0, -2.0]), jnp.array([3.0, 3.0]), "relu")
    Array([6., 0.], dtype=float32)
    """
    apply = _resolve(activation, alpha, beta)
    _check(gate, alike={"value": value})
    dtype = jnp.result_type(gate, value)
    return _run(lambda gate, value: (apply(_wide(gate)) * _wide(value)).astype(dtype), (gate, value), fuse)


@functools.partial(jax.jit, static_argnames=("eps", "fuse"))
def residual_layer_norm(
    x: Array,
    residual: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    fuse: str | bool = "auto",
) -> tuple[Array, Array]:
    """(LayerNorm(h), h) over the last axis, where h = x + residual is the new residual stream.

    >>> residual_layer_norm(jnp.array([0.0, 2.0]), jnp.ones(2), eps=0.0)
    (Array([-1.,  1.], dtype=float32), Array([1., 3.], dtype=float32))
    """
    return _residual_norm(x, residual, scale, bias, eps, fuse, centred=True)


@functools.partial(jax.jit, static_argnames=("eps", "fuse"))
def residual_rms_norm(
    x: Array, residual: Array, scale: Array | None = None, *, eps: float = 1e-6, fuse: str | bool = "auto"
) -> tuple[Array, Array]:
    """(RMSNorm(h), h) over the last axis, where h = x + residual is the new residual stream.

    >>> residual_rms_norm(jnp.array([1.0, -3.0]), jnp.ones(2), eps=0.0)
    (Array([ 1., -1.], dtype=float32), Array([ 2., -2.], dtype=float32))
    """
    return _residual_norm(x, residual, scale, None, eps, fuse, centred=False)


def _residual_norm(
    x: Array, residual: Array, scale: Any, bias: Any, eps: float, fuse: str | bool, centred: bool
) -> tuple[Array, Array]:
    _check(x, alike={"residual": residual}, along_last_axis={"scale": scale, "bias": bias})
    if not x.ndim or not eps >= 0:
        raise ValueError(
            f"A norm needs an axis and an eps of 0 or more, but got shape {x.shape} and eps={eps}."
        )

    def norm(x: Array, residual: Array, scale: Array | None, bias: Array | None) -> tuple[Array, Array]:
        stream = x + residual
        y = _wide(stream)
        y = y - jnp.mean(y, -1, keepdims=True) if centred else y
        y = y * lax.rsqrt(jnp.mean(jnp.square(y), -1, keepdims=True) + eps)
        y = y if scale is None else y * _wide(scale)
        y = y if bias is None else y + _wide(bias)
        return y.astype(x.dtype), stream

    return _run(norm, (x, residual, scale, bias), fuse)


def _run(fn: Callable[..., Any], args: tuple[Any, ...], fuse: str | bool) -> Any:
    one_of("fuse", fuse, ("auto", True, False))
    with standard_promotion():
        return fusion.call(fn, args, {}, fuse) if dispatch.may_use_kernels(fuse) else fn(*args)


def _wide(x: Array) -> Array:
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def _resolve(activation: Activation, alpha: float | None, beta: float | None) -> Callable[[Array], Array]:
    if isinstance(activation, str):
        return operations.activation(activation, alpha, beta)
    if isinstance(activation, Operation):
        return functools.partial(activation, alpha=alpha, beta=beta)
    if not isinstance(activation, ActivationDescriptor):
        raise TypeError(
            "activation= takes a name in the table, an Operation or an ActivationDescriptor, "
            f"but got {activation!r}."
        )
    if alpha is not None or beta is not None:
        raise ValueError("An ActivationDescriptor holds its own coefficient, so it takes no alpha= or beta=.")
    return activation


def _check(
    x: Array, alike: dict[str, Any] | None = None, along_last_axis: dict[str, Any] | None = None
) -> None:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"The input must have a float dtype, but has {x.dtype}.")
    for arrays, shape in (alike, x.shape), (along_last_axis, x.shape[-1:]):
        for name, array in (arrays or {}).items():
            if array is not None and array.shape != shape:
                raise ValueError(
                    f"For an input of shape {x.shape}, {name} must have shape {shape}, but has {array.shape}."
                )
