"""matmul, with the reshapes and transposes that split and merge attention's heads."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ampjax.ops.attributed.checker import Attributes, check
from ampjax.ops.attributed.epilogue import epilogue, floats, on_chosen_backend, precision, result_dtype
from ampjax.ops.attributed.primitive import apply
from ampjax.ops.attributed.quantization import along, as_bytes, signed


def matmul(
    x: ArrayLike,
    y: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    **attributes: Any,
) -> Array:
    """act(x @ y + bias + residual), by NumPy's rules. docs/attributes.md lists the attributes.

    >>> x, y = jnp.ones((1, 4)), jnp.ones((4, 2))
    >>> matmul(x, y, bias=jnp.array([1.0, 5.0]), fuse_activation="relu6", fused_output_scale=0.5)
    Array([[2.5, 3. ]], dtype=float32)
    """
    return apply(_matmul, check("matmul", attributes, bias=bias, residual=residual), (), x, y, bias, residual)


def _matmul(attributes: Attributes, x: Array, y: Array, bias: Array | None, residual: Array | None) -> Array:
    x, y = (
        _transposed(attributes, f"fused_transpose_{side}", _reshaped(attributes, f"fused_reshape_{side}", a))
        for side, a in (("X", x), ("Y", y))
    )
    if not (x.ndim and y.ndim) or x.shape[-1] != y.shape[-min(y.ndim, 2)]:
        raise ValueError(f"matmul cannot multiply shapes {x.shape} and {y.shape}.")
    scale = 1.0
    if attributes.int8:
        columns = along("Scale_y", attributes["Scale_y"], y.shape[-1:] if y.ndim > 1 else (), -1)
        scale = attributes["Scale_x"] * columns
        product = _of_bytes(as_bytes("x", x, attributes["Scale_x"]), as_bytes("y", y, columns))
    else:
        x, y = floats(attributes, x=x, y=y)
        dtype = result_dtype(attributes, x)
        widest = jnp.promote_types(dtype, x.dtype)
        product = jnp.matmul(x, y, precision=precision(attributes), preferred_element_type=widest).astype(
            dtype
        )
    if bias is not None:
        trailing = zip(bias.shape[::-1], product.shape[::-1], strict=False)
        if bias.ndim > product.ndim or any(n not in (1, size) for n, size in trailing):
            raise ValueError(
                f"bias= must broadcast to the product's shape {product.shape}, but has {bias.shape}."
            )
    result = on_chosen_backend(
        attributes, functools.partial(epilogue, attributes, scale=scale), product, bias, residual
    )
    return _reshaped(attributes, "fused_reshape_Out", _transposed(attributes, "fused_transpose_Out", result))


def _of_bytes(x: Array, y: Array) -> Array:
    """The exact int32 product: (x + a)(y + b) = xy + a Σy + b Σx + abk."""
    (x, a), (y, b) = signed(x), signed(y)
    product = jnp.matmul(x, y, preferred_element_type=jnp.int32)
    both = x.ndim > 1 and y.ndim > 1
    if a:
        product += a * y.sum(-min(y.ndim, 2), jnp.int32, keepdims=both)
    if b:
        product += b * (x.sum(-1, jnp.int32, keepdims=both) + np.int32(a) * x.shape[-1])
    return product


def _reshaped(attributes: Attributes, name: str, x: Array) -> Array:
    if not (dims := attributes[name]):
        return x
    try:
        if min(dims) < -1:
            raise TypeError
        return x.reshape([x.shape[axis] if dim == 0 else dim for axis, dim in enumerate(dims)])
    except (IndexError, TypeError):
        raise ValueError(
            f"{name}= must be a shape for an array of shape {x.shape}, where 0 keeps a dimension and "
            f"one -1 takes the rest, but got {dims}."
        ) from None


def _transposed(attributes: Attributes, name: str, x: Array) -> Array:
    if (axes := attributes[name]) and sorted(axes) != list(range(x.ndim)):
        raise ValueError(f"{name}= must list each axis of shape {x.shape} once, but got {axes}.")
    return x.transpose(axes) if axes else x
