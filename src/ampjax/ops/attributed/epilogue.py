"""What all ops share: the dtype that they compute in, and the steps after the product."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ampjax import operations
from ampjax.ops import fusion
from ampjax.ops.attributed.checker import Attributes
from ampjax.ops.attributed.quantization import along, as_bytes, saturate, times

F32 = jnp.dtype("float32")


def floats(attributes: Attributes, **operands: Array) -> list[Array]:
    """The operands in the dtype that `mkldnn_data_type` names, or else in the one that they promote to."""
    for name, x in operands.items():
        if not (jnp.issubdtype(x.dtype, jnp.floating) or (x.weak_type and not x.shape)):
            hint = (
                " For int8 or uint8, set mkldnn_data_type='int8'." if "fuse_activation" in attributes else ""
            )
            raise TypeError(f"{attributes.op} needs a float array as {name}, but got {x.dtype}.{hint}")
    dtype = attributes["mkldnn_data_type"] or jnp.result_type(*operands.values(), 0.0)
    return [x.astype(dtype) for x in operands.values()]


def result_dtype(attributes: Attributes, operand: Array) -> Any:
    """The dtype in which a product accumulates, or of a float op's result."""
    if attributes.int8:
        return jnp.dtype("int32")
    return F32 if attributes["force_fp32_output"] else operand.dtype


def converted(x: Array, dtype: Any) -> Array:
    """`x` in `dtype`. XLA may skip a rounding to half that is undone at once, but not this one."""
    info, y = jnp.finfo(x.dtype), x.astype(dtype)
    return lax.reduce_precision(y, info.nexp, info.nmant) if x.dtype == jnp.bfloat16 != y.dtype else y


def precision(attributes: Attributes) -> lax.Precision | None:
    """Without it, a GPU would take "float32" for TF32."""
    return lax.Precision.HIGHEST if attributes["mkldnn_data_type"] == "float32" else None


def on_chosen_backend(attributes: Attributes, fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, which `use_cudnn=False` makes a generated kernel on a GPU."""
    if attributes["use_cudnn"] is False and not attributes.int8:
        return fusion.call(fn, args, {}, fuse=True)
    return fn(*args)


def epilogue(
    attributes: Attributes,
    y: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    scale: Any = 1.0,
    channel_axis: int = -1,
) -> Array:
    """Bias, residual, activation, output scale and requantisation. In int8, `y` is real · `scale`."""
    if residual is not None and residual.shape != y.shape:
        raise ValueError(f"residual= must have the product's shape {y.shape}, but has {residual.shape}.")
    after = attributes.spelled("fused_output_scale", "fuse_activation_scale", otherwise=1.0)
    if attributes.int8:
        y, activation_scale = _rescale(attributes, y, bias, residual, scale, channel_axis)
        after *= activation_scale
    else:
        for name, term in ("bias", bias), ("residual", residual):
            if term is not None:
                floats(attributes, **{name: term})
                y = y + term.astype(y.dtype)
    if activation := attributes.activation:
        y = operations.activation(*activation)(y)
    y = times(y, after)
    if not attributes.int8 or attributes["force_fp32_output"]:
        return y
    unsigned = activation and activation[:2] in (("relu", 0), ("relu6", 0)) and after > 0
    return saturate(y, jnp.uint8 if unsigned else jnp.int8)


def _rescale(
    attributes: Attributes, y: Array, bias: Array | None, residual: Array | None, scale: Any, axis: int
) -> tuple[Array, float]:
    """The activation's float32 input, and the scale that is left to apply after it."""

    def given(name: str, derived: Any) -> Any:
        value = attributes.get(name)
        return along(name, value, y.shape, axis) if isinstance(value, tuple) else value or derived

    out = 1.0 if attributes["force_fp32_output"] else attributes.spelled("Scale_out", "scale_out")
    before = 1.0 if attributes.activation else out
    y = y.astype(F32)
    if bias is not None and not jnp.issubdtype(bias.dtype, jnp.floating):
        if bias.dtype != jnp.int32:
            raise TypeError(f"bias= must be float, or int32 if it is quantised, but is {bias.dtype}.")
        y = y + bias.astype(F32)
    elif bias is not None:
        bias = times(bias.astype(F32), given("Bias_scales", scale))
        y = y + (saturate(bias, jnp.int32).astype(F32) if "Bias_scales" in attributes else bias)
    y = times(y, given("Output_shift_scale", before / scale))
    if residual is not None:
        residual_scale = attributes["Scale_in_eltwise"]
        if residual_scale != 1 or not jnp.issubdtype(residual.dtype, jnp.floating):
            residual = as_bytes("residual", residual, residual_scale)
        y = y + times(residual.astype(F32), given("Sum_scale", before / residual_scale))
    return y, given("Activation_scale", out / before)
