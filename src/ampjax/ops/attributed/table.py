"""The extra attributes. This one table drives the checker, the defaults and the reference in the docs."""

from __future__ import annotations

import enum
from types import MappingProxyType
from typing import Any, NamedTuple

from ampjax.ops.attributed.kinds import COUNT, FLAG, INTEGERS, NAME, NUMBER, SCALE, SCALES, Kind, one_of


class Property(enum.Flag):
    """A set of an attribute's properties, with `|`, `&`, `-`, `^` and `in`. DEPRECATED is the empty set.

    >>> both = Property.ONEDNN | Property.GPUDNN
    >>> Property.GPUDNN in both, both - Property.GPUDNN, both & Property.SCHEDULE
    (True, <Property.ONEDNN: 2>, <Property.DEPRECATED: 0>)
    """

    DEPRECATED = 0
    SCHEDULE = 1
    ONEDNN = 2
    GPUDNN = 4

    def __sub__(self, other: Property) -> Property:
        return self & ~other


class Attribute(NamedTuple):
    name: str
    properties: Property
    kind: Kind
    default: Any  # None is unset.
    ops: tuple[str, ...]
    meaning: str


EXTRA_INPUTS = MappingProxyType(
    {
        "conv2d": ("bias", "residual"),
        "conv2d_transpose": ("bias",),
        "conv2d_grad": ("bias", "addto"),
        "matmul": ("bias", "residual"),
        "batch_norm": (),
        "softplus": (),
        "add": (),
        "mul": (),
    }
)
OPS = tuple(EXTRA_INPUTS)
CONVOLUTIONS = ("conv2d", "conv2d_transpose", "conv2d_grad")
_FORWARD, _BINARY, _MATMUL, _SOFTPLUS = CONVOLUTIONS[:2], ("add", "mul"), ("matmul",), ("softplus",)
QUANTIZED = (*_FORWARD, *_MATMUL, *_BINARY)
_RESIDUAL = ("conv2d", "matmul")
_LAYOUT, _OPERAND_LAYOUT = one_of("NCHW", "NHWC"), one_of("", "NCHW", "NHWC")

# fmt: off
_ROWS: dict[Property, list[tuple[str, Kind, Any, tuple[str, ...], str]]] = {
    Property.DEPRECATED: [
        ("use_quantizer", FLAG, False, OPS, "Warns. Use `mkldnn_data_type`."),
    ],
    Property.SCHEDULE: [
        ("use_cudnn", FLAG, None, OPS, "On a GPU, True is the library through XLA; False is ampjax's own."),
        ("use_mkldnn", FLAG, None, OPS, "The same choice on a CPU."),
    ],
    Property.ONEDNN: [
        ("data_format", _LAYOUT, "NCHW", (*CONVOLUTIONS, "batch_norm"), "The layout of the activations."),
        ("x_data_format", _OPERAND_LAYOUT, "", _BINARY, "The layout of x and of the result."),
        ("y_data_format", _OPERAND_LAYOUT, "", _BINARY, "The layout of y."),
        ("mkldnn_data_type", one_of("float32", "bfloat16", "int8"), None, OPS,
         "What to compute in. It beats the level, which decides when it is unset."),
        ("force_fp32_output", FLAG, False, OPS, "A bfloat16 or int8 op returns float32, with no S_out."),
        ("fuse_activation", NAME, "", QUANTIZED, "The activation."),
        ("fuse_alpha", NUMBER, None, QUANTIZED, "Its α."),
        ("fuse_beta", NUMBER, None, QUANTIZED, "Its β."),
        ("fuse_activation_type", NAME, "", _SOFTPLUS, "The activation after softplus."),
        ("fuse_activation_alpha", NUMBER, None, _SOFTPLUS, "Its α."),
        ("fuse_activation_beta", NUMBER, None, _SOFTPLUS, "Its β."),
        ("fuse_activation_scale", NUMBER, 1.0, _SOFTPLUS, "Multiplies after the activation."),
        ("fuse_relu", FLAG, False, _FORWARD, "A trailing relu."),
        ("fuse_with_relu", FLAG, False, ("batch_norm",), "A trailing relu."),
        ("fuse_residual_connection", FLAG, None, _RESIDUAL, "Must agree with whether `residual` is given."),
        ("fused_output_scale", NUMBER, 1.0, (*_MATMUL, *_BINARY), "Multiplies after the activation."),
        ("fused_reshape_X", INTEGERS, (), _MATMUL, "Reshapes x. A 0 keeps a dimension, and -1 infers one."),
        ("fused_transpose_X", INTEGERS, (), _MATMUL, "Then transposes x."),
        ("fused_reshape_Y", INTEGERS, (), _MATMUL, "Reshapes y."),
        ("fused_transpose_Y", INTEGERS, (), _MATMUL, "Then transposes y."),
        ("fused_transpose_Out", INTEGERS, (), _MATMUL, "Transposes the result, after the epilogue."),
        ("fused_reshape_Out", INTEGERS, (), _MATMUL, "Then reshapes it."),
        ("Scale_in", SCALE, 1.0, _FORWARD, "S_in, the scale of x."),
        ("Scale_weights", SCALES, (1.0,), _FORWARD, "S_w: one scale, or one per output channel."),
        ("Scale_in_eltwise", SCALE, 1.0, _RESIDUAL, "S_r, the scale of the residual."),
        ("Scale_out", SCALE, 1.0, (*_FORWARD, *_MATMUL), "S_out, the scale of the result."),
        ("Scale_x", SCALE, 1.0, _MATMUL, "S_x, the scale of x."),
        ("Scale_y", SCALES, (1.0,), _MATMUL, "S_y: one scale, or one per column of the product."),
        ("scale_x", SCALE, 1.0, _BINARY, "S_x, the scale of x."),
        ("scale_y", SCALE, 1.0, _BINARY, "S_y, the scale of y."),
        ("scale_out", SCALE, 1.0, _BINARY, "S_out, the scale of the result."),
        ("Bias_scales", SCALES, None, _FORWARD, "Quantises the bias to int32. Unset: S_in · S_w."),
        ("Output_shift_scale", SCALES, None, _FORWARD,
         "Multiplies the accumulator and the bias. Unset: S' / (S_in · S_w)."),
        ("Sum_scale", SCALE, None, ("conv2d",), "Multiplies the residual. Unset: S' / S_r."),
        ("Activation_scale", SCALE, None, _FORWARD, "Multiplies after the activation. Unset: S_out / S'."),
    ],
    Property.GPUDNN: [
        ("exhaustive_search", FLAG, False, CONVOLUTIONS, "Times each schedule, and caches the fastest."),
        ("workspace_size_MB", COUNT, 512, CONVOLUTIONS,
         "The search drops schedules that need more temporary memory."),
        ("use_addto", FLAG, False, ("conv2d_grad",), "Adds x's gradient to `addto`, in place if donated."),
        ("fuse_relu_before_depthwise_conv", FLAG, False, ("conv2d", "conv2d_grad"),
         "Convolves relu(x), and does not save it for the backward pass."),
    ],
    Property.ONEDNN | Property.GPUDNN: [
        ("is_test", FLAG, False, OPS, "Inference: running statistics are used, and a gradient is an error."),
    ],
}
# fmt: on

ATTRIBUTES = MappingProxyType(
    {row[0]: Attribute(row[0], properties, *row[1:]) for properties, rows in _ROWS.items() for row in rows}
)
DEFAULTS = MappingProxyType(
    {op: MappingProxyType({a.name: a.default for a in ATTRIBUTES.values() if op in a.ops}) for op in OPS}
)


def reference() -> str:
    """The table in Markdown, as docs/attributes.md has it."""
    rows = [("attribute", "properties", "type", "default", "ops", "meaning"), ("---",) * 6]
    for name, properties, kind, default, ops, meaning in ATTRIBUTES.values():
        sets = str(properties.name).replace("|", ", ")
        shown = "unset" if default is None else f"`{default!r}`"
        rows.append(
            (f"`{name}`", sets, kind.expected, shown, "all" if ops == OPS else ", ".join(ops), meaning)
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
