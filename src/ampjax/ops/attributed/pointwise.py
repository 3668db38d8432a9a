"""batch_norm, softplus, add and mul."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ampjax.operations import operations
from ampjax.ops.attributed.checker import Attributes, check
from ampjax.ops.attributed.epilogue import F32, converted, epilogue, floats, on_chosen_backend, result_dtype
from ampjax.ops.attributed.kinds import FRACTION, NUMBER, SCALE
from ampjax.ops.attributed.primitive import apply
from ampjax.ops.attributed.quantization import as_bytes, times


class Normalized(NamedTuple):
    y: Array
    mean: Array
    variance: Array


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    mean: ArrayLike,
    variance: ArrayLike,
    *,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    **attributes: Any,
) -> Normalized:
    """`x` normalised for each channel, and the new running `mean` and (biased) `variance`.

    With `is_test=True` it uses the running statistics, and returns them as they were.

    >>> one, zero = jnp.ones(1), jnp.zeros(1)
    >>> y, mean, _ = batch_norm(jnp.array([[0.0], [4.0]]), one, zero, zero, one, fuse_with_relu=True)
    >>> y.ravel().round(3), mean
    (Array([0., 1.], dtype=float32), Array([0.2], dtype=float32))
    """
    options = FRACTION.parse("momentum", momentum), NUMBER.parse("epsilon", epsilon)
    if epsilon < 0:
        raise ValueError(f"epsilon= must be 0 or more, but got {epsilon}.")
    return apply(_batch_norm, check("batch_norm", attributes), options, x, scale, bias, mean, variance)


def softplus(x: ArrayLike, *, beta: float = 1.0, threshold: float = 20.0, **attributes: Any) -> Array:
    """scale · act(log(1 + exp(β x)) / β). Where β x is over `threshold`, softplus is taken to be x.

    >>> softplus(jnp.array([30.0]), fuse_activation_type="relu6", fuse_activation_scale=2.0)
    Array([12.], dtype=float32)
    """
    options = SCALE.parse("beta", beta), NUMBER.parse("threshold", threshold)
    return apply(_softplus, check("softplus", attributes), options, x)


def add(x: ArrayLike, y: ArrayLike, **attributes: Any) -> Array:
    """act(x + y), with NumPy's broadcasting. docs/attributes.md lists the attributes.

    >>> add(jnp.int8(100), jnp.int8(10), mkldnn_data_type="int8", scale_x=50.0, scale_y=10.0, scale_out=20.0)
    Array(60, dtype=int8)
    """
    return apply(_binary, check("add", attributes), (), x, y)


def mul(x: ArrayLike, y: ArrayLike, **attributes: Any) -> Array:
    """act(x · y), with NumPy's broadcasting. docs/attributes.md lists the attributes.

    >>> mul(jnp.ones((1, 3, 4, 5)), jnp.ones((1, 4, 5, 3)), x_data_format="NCHW", y_data_format="NHWC").shape
    (1, 3, 4, 5)
    """
    return apply(_binary, check("mul", attributes), (), x, y)


def _batch_norm(attributes: Attributes, momentum: float, epsilon: float, x: Array, *vectors: Array) -> Any:
    layout = attributes["data_format"]
    if x.ndim < 2:
        raise ValueError(f"batch_norm needs x with a batch and a channel axis, but got shape {x.shape}.")
    axis = 1 if layout == "NCHW" else x.ndim - 1
    for name, vector in zip(("scale", "bias", "mean", "variance"), vectors, strict=True):
        floats(attributes, **{name: vector})
        if vector.shape != (x.shape[axis],):
            raise ValueError(
                f"{name} must have shape ({x.shape[axis]},) for x of shape {x.shape} and "
                f"data_format={layout!r}, but has {vector.shape}."
            )
    others = tuple(i for i in range(x.ndim) if i != axis)
    (x,) = floats(attributes, x=x)
    dtype, wide = result_dtype(attributes, x), jnp.promote_types(x.dtype, F32)

    def normalize(x: Array, scale: Array, bias: Array, *running: Array) -> Normalized:
        x = x.astype(wide)
        mean, variance = (a.astype(wide) for a in running)
        if not attributes["is_test"]:
            mean = x.mean(others)
        centred = x - lax.expand_dims(mean, others)
        if not attributes["is_test"]:
            variance = jnp.square(centred).mean(others)
            updates = zip(running, (mean, variance), strict=True)
            running = tuple((momentum * old + (1 - momentum) * new).astype(old.dtype) for old, new in updates)
        factor = scale.astype(wide) * lax.rsqrt(variance + epsilon)
        y = epilogue(attributes, centred * lax.expand_dims(factor, others), lax.expand_dims(bias, others))
        return Normalized(y.astype(dtype), *running)

    return on_chosen_backend(attributes, normalize, converted(x, dtype), *vectors)


def _softplus(attributes: Attributes, beta: float, threshold: float, x: Array) -> Array:
    def activate(x: Array) -> Array:
        scaled = times(x, beta)
        smooth = times(operations.get("softplus")(scaled), 1 / beta)
        return epilogue(attributes, jnp.where(scaled > threshold, x, smooth))

    (x,) = floats(attributes, x=x)
    return on_chosen_backend(attributes, activate, converted(x, result_dtype(attributes, x)))


def _binary(attributes: Attributes, x: Array, y: Array) -> Array:
    y = _in_layout_of_x(attributes, x, y)
    try:
        jnp.broadcast_shapes(x.shape, y.shape)
    except (TypeError, ValueError):
        raise ValueError(
            f"{attributes.op} cannot broadcast x of shape {x.shape} with y of {y.shape}."
        ) from None
    if attributes.int8:
        x, y = (
            times(as_bytes(name, a, attributes[f"scale_{name}"]).astype(F32), 1 / attributes[f"scale_{name}"])
            for name, a in (("x", x), ("y", y))
        )
    else:
        x, y = (converted(a, result_dtype(attributes, a)) for a in floats(attributes, x=x, y=y))
    combine = operations.get(attributes.op).forward
    return on_chosen_backend(attributes, lambda x, y: epilogue(attributes, combine(x, y)), x, y)


def _in_layout_of_x(attributes: Attributes, x: Array, y: Array) -> Array:
    ours, theirs = attributes["x_data_format"], attributes["y_data_format"]
    if ours == theirs:
        return y
    if not (ours and theirs):
        raise ValueError(
            f"Set both x_data_format= and y_data_format= or neither, but got {ours!r} and {theirs!r}."
        )
    if x.ndim != 4 or y.ndim != 4:
        raise ValueError(
            f"x_data_format={ours!r} and y_data_format={theirs!r} need 4-D operands, "
            f"but got shapes {x.shape} and {y.shape}."
        )
    return y.transpose([theirs.index(axis) for axis in ours])
