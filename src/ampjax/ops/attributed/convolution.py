"""conv2d, its transpose and its gradient."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ampjax import operations
from ampjax.ops.attributed.checker import Attributes, check
from ampjax.ops.attributed.epilogue import converted, epilogue, floats, precision, result_dtype
from ampjax.ops.attributed.geometry import Geometry
from ampjax.ops.attributed.primitive import apply
from ampjax.ops.attributed.quantization import along, as_bytes, signed


class Gradients(NamedTuple):
    x: Array
    w: Array
    bias: Array | None


def conv2d(
    x: ArrayLike,
    w: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    **attributes: Any,
) -> Array:
    """act(conv(x, w) + bias + residual), with `w` in OIHW. docs/attributes.md lists the attributes.

    >>> x, w = jnp.ones((1, 2, 3, 3)), jnp.ones((2, 2, 3, 3))
    >>> conv2d(x, w, bias=jnp.array([1.0, -20.0]), fuse_activation="relu").ravel()
    Array([19.,  0.], dtype=float32)
    """
    checked = check("conv2d", attributes, bias=bias, residual=residual)
    return apply(_conv2d, checked, (Geometry.parse(stride, padding, dilation, groups),), x, w, bias, residual)


def conv2d_transpose(
    x: ArrayLike,
    w: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    **attributes: Any,
) -> Array:
    """The transpose of `conv2d` with the same filter, whose first axis is therefore the channels of `x`.

    >>> conv2d_transpose(jnp.ones((1, 4, 5, 5)), jnp.ones((4, 3, 2, 2)), stride=2).shape
    (1, 3, 10, 10)
    """
    checked = check("conv2d_transpose", attributes, bias=bias)
    geometry = Geometry.parse(stride, padding, dilation, groups, output_padding)
    return apply(_conv2d_transpose, checked, (geometry,), x, w, bias)


def conv2d_grad(
    x: ArrayLike,
    w: ArrayLike,
    cotangent: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    addto: ArrayLike | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    **attributes: Any,
) -> Gradients:
    """The gradients of `conv2d(x, w, bias=bias)`, given that of its result. Without a bias, the last is None.

    >>> x, w, cotangent = jnp.ones((1, 1, 2, 2)), jnp.full((1, 1, 2, 2), 3.0), jnp.ones((1, 1, 1, 1))
    >>> conv2d_grad(x, w, cotangent, addto=x, use_addto=True).x.ravel()
    Array([4., 4., 4., 4.], dtype=float32)
    """
    checked = check("conv2d_grad", attributes, bias=bias, addto=addto)
    if checked["is_test"]:
        raise ValueError("conv2d_grad is a gradient, which is_test=True rules out.")
    geometry = Geometry.parse(stride, padding, dilation, groups)
    return apply(_conv2d_grad, checked, (geometry,), x, w, cotangent, bias, addto)


def _channel_axis(attributes: Attributes) -> int:
    return attributes["data_format"].index("C")


def _pixels(attributes: Attributes, x: Array) -> tuple[int, ...]:
    return x.shape[2:] if _channel_axis(attributes) == 1 else x.shape[1:3]


def _check_shapes(attributes: Attributes, x: Array, w: Array, groups: int) -> None:
    op, layout = attributes.op, attributes["data_format"]
    if x.ndim != 4 or w.ndim != 4:
        raise ValueError(f"{op} needs x in {layout} and w in OIHW, but got shapes {x.shape} and {w.shape}.")
    if w.shape[0] % groups:
        raise ValueError(f"groups={groups} must divide the first axis of w, which has shape {w.shape}.")
    channels = w.shape[0] if op == "conv2d_transpose" else w.shape[1] * groups
    if x.shape[_channel_axis(attributes)] != channels:
        raise ValueError(
            f"{op} with w of shape {w.shape} and groups={groups} needs {channels} channels, "
            f"but x has shape {x.shape} and data_format={layout!r}."
        )


def _check_bias(bias: Array | None, channels: int) -> None:
    if bias is not None and bias.shape != (channels,):
        raise ValueError(
            f"bias= must have shape ({channels},), one per output channel, but has {bias.shape}."
        )


def _per_channel(attributes: Attributes, vector: Array) -> Array:
    return lax.expand_dims(vector, [axis for axis in range(4) if axis != _channel_axis(attributes)])


def _convolve(attributes: Attributes, geometry: Geometry, x: Array, w: Array) -> Array:
    layout, dtype = attributes["data_format"], result_dtype(attributes, x)
    geometry = geometry.explicit(_pixels(attributes, x), w)
    geometry.check_fits(_pixels(attributes, x), w)
    if attributes.get("fuse_relu_before_depthwise_conv"):
        x = operations.activation("relu")(x)
    if x.dtype == jnp.uint8:  # Zeros are padded in first, so that the offset is the same everywhere.
        edges = [(*pads, d - 1) for pads, d in zip(geometry.padding, geometry.input_dilation, strict=True)]
        config: Any = [dict(zip("HW", edges, strict=True)).get(axis, (0, 0, 0)) for axis in layout]
        x = lax.pad(x, jnp.zeros((), x.dtype), config)
        geometry = geometry._replace(padding="VALID", input_dilation=(1, 1)).explicit(
            _pixels(attributes, x), w
        )
    elif not attributes.int8:  # JAX cannot differentiate a convolution with a wider result.
        x, w = converted(x, dtype), converted(w, dtype)
    x, offset = signed(x)
    y = lax.conv_general_dilated(
        x,
        w,
        geometry.stride,
        geometry.padding,
        geometry.input_dilation,
        geometry.dilation,
        (layout, "OIHW", layout),
        geometry.groups,
        precision=precision(attributes),
        preferred_element_type=dtype if attributes.int8 else None,
    )
    return y + _per_channel(attributes, offset * w.sum((1, 2, 3), dtype)) if offset else y


def _with_epilogue(
    attributes: Attributes, geometry: Geometry, x: Array, w: Array, bias: Array | None, residual: Array | None
) -> Array:
    _check_bias(bias, len(w))
    axis, scale = _channel_axis(attributes), 1.0
    if attributes.int8:
        if w.dtype == jnp.uint8:
            raise TypeError("With mkldnn_data_type='int8', w must be int8 or float, but is uint8.")
        x = as_bytes("x", x, attributes["Scale_in"])
        w = as_bytes("w", w, along("Scale_weights", attributes["Scale_weights"], w.shape, 0))
    else:
        x, w = floats(attributes, x=x, w=w)
    convolve = functools.partial(_convolve, attributes, geometry)
    if attributes.get("fuse_relu_before_depthwise_conv"):
        convolve = jax.checkpoint(convolve, prevent_cse=False)  # type: ignore[assignment]
    y = convolve(x, w)
    if attributes.int8:
        scale = attributes["Scale_in"] * along("Scale_weights", attributes["Scale_weights"], y.shape, axis)
    bias = None if bias is None else _per_channel(attributes, bias)
    return epilogue(attributes, y, bias, residual, scale, axis)


def _conv2d(attributes: Attributes, geometry: Geometry, x: Array, w: Array, *extra: Any) -> Array:
    _check_shapes(attributes, x, w, geometry.groups)
    return _with_epilogue(attributes, geometry, x, w, *extra)


def _conv2d_transpose(attributes: Attributes, geometry: Geometry, x: Array, w: Array, bias: Any) -> Array:
    groups = geometry.groups
    _check_shapes(attributes, x, w, groups)
    inputs, outputs, *window = w.shape
    w = w.reshape(groups, inputs // groups, outputs, *window).swapaxes(1, 2)
    w = jnp.flip(w.reshape(groups * outputs, inputs // groups, *window), (2, 3))
    return _with_epilogue(attributes, geometry.transposed(_pixels(attributes, x), w), x, w, bias, None)


def _conv2d_grad(
    attributes: Attributes, geometry: Geometry, x: Array, w: Array, cotangent: Array, bias: Any, addto: Any
) -> Gradients:
    _check_shapes(attributes, x, w, geometry.groups)
    _check_bias(bias, len(w))
    x, w, cotangent = floats(attributes, x=x, w=w, cotangent=cotangent)
    dtype = result_dtype(attributes, x)
    x, w, cotangent = (converted(a, dtype) for a in (x, w, cotangent))
    y, pull = jax.vjp(functools.partial(_convolve, attributes, geometry), x, w)
    if cotangent.shape != y.shape:
        raise ValueError(f"cotangent must have the result's shape {y.shape}, but has {cotangent.shape}.")
    dx, dw = pull(cotangent)
    if addto is not None:
        if addto.shape != x.shape:
            raise ValueError(f"addto= must have the shape of x, {x.shape}, but has {addto.shape}.")
        floats(attributes, addto=addto)
        dx = (addto + dx).astype(addto.dtype)
    others = [axis for axis in range(4) if axis != _channel_axis(attributes)]
    return Gradients(dx, dw, None if bias is None else cotangent.sum(others))
