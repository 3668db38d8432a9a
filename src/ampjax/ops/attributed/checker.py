"""Checks the attributes of one call, and fills in the rest."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ampjax import operations
from ampjax.ops.attributed.kinds import SCALE, SCALES
from ampjax.ops.attributed.table import ATTRIBUTES, CONVOLUTIONS, DEFAULTS, EXTRA_INPUTS, QUANTIZED

_SPELLINGS = (
    ("fuse_activation", "fuse_alpha", "fuse_beta"),
    ("fuse_activation_type", "fuse_activation_alpha", "fuse_activation_beta"),
)
_SHOWN_ITEMS = 8  # Of a list of scales, in a printed jaxpr.


class Activation(NamedTuple):
    name: str
    alpha: float | None = None
    beta: float | None = None


class Attributes(Mapping[str, Any]):
    """Every attribute of an op, type-checked or filled in. It is hashable, and prints those that were given.

    >>> attributes = Attributes("conv2d", fuse_relu=True)
    >>> attributes, attributes["data_format"]
    (conv2d(fuse_relu=True), 'NCHW')
    """

    def __init__(self, op: str, /, **given: Any):
        if op not in DEFAULTS:
            raise ValueError(f"The ops with attributes are {', '.join(DEFAULTS)}, but got {op!r}.")
        self.op = op
        self._given = {}
        for name, value in sorted(given.items()):
            if name not in DEFAULTS[op]:
                raise TypeError(_unknown(op, name))
            if value is not None:
                self._given[name] = ATTRIBUTES[name].kind.parse(name, value)
        self._values = DEFAULTS[op] | self._given
        self.activation = _activation(self)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Attributes) and (self.op, self._given) == (other.op, other._given)

    def __hash__(self) -> int:
        return hash((self.op, *self._given.items()))

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(f'{name}={_shown(value)}' for name, value in self._given.items())})"

    @property
    def changed(self) -> list[str]:
        """The names of those that differ from their defaults."""
        return [name for name, value in self._given.items() if value != ATTRIBUTES[name].default]

    @property
    def int8(self) -> bool:
        return self["mkldnn_data_type"] == "int8"

    def spelled(self, *names: str, otherwise: Any = None) -> Any:
        """The value of whichever of several spellings this op takes."""
        return next((self[name] for name in names if name in self._values), otherwise)


def _shown(value: Any) -> str:
    long = isinstance(value, tuple) and len(value) > _SHOWN_ITEMS
    return f"({value[0]:.4g}, ... {len(value)} in all)" if long else repr(value)


def _unknown(op: str, name: str) -> str:
    known = [*DEFAULTS[op], *EXTRA_INPUTS[op]]
    near = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {near[0]!r}?" if near else f"It takes {', '.join(known)}."
    if name in ATTRIBUTES:
        return f"{op} does not take {name}=, which belongs to {', '.join(ATTRIBUTES[name].ops)}. {hint}"
    return f"{op} has no attribute {name!r}. {hint}"


def _activation(attributes: Attributes) -> Activation | None:
    """The one activation that the op's spellings name, with its coefficients filled in."""
    spelling, *coefficients = _SPELLINGS[attributes.op == "softplus"]
    name = attributes.get(spelling, "")
    if attributes.spelled("fuse_relu", "fuse_with_relu"):
        if name not in ("", "relu"):
            raise ValueError(f"fuse_relu=True and {spelling}={name!r} each name an activation. Give one.")
        name = "relu"
    try:
        takes = operations.operations.get(name).defaults if name else {}
    except ValueError as error:
        raise ValueError(f"{spelling}= must name an activation. {error}") from None
    given = {}
    for key, coefficient in zip(("alpha", "beta"), coefficients, strict=True):
        if key in takes:
            given[key] = attributes.get(coefficient)
        elif value := attributes.get(coefficient):  # Paddle's graphs carry a zero where there is none.
            raise ValueError(f"{coefficient}={value} needs a {spelling} that has one, but got {name!r}.")
    if not name:
        return None
    try:
        operations.activation(name, **given)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{spelling}={name!r}, with {' and '.join(coefficients)}: {error}") from None
    filled = operations.operations.get(name).parameters(**given)
    return Activation(name, filled.get("alpha"), filled.get("beta"))


def check(op: str, given: Mapping[str, Any], **extra_inputs: Any) -> Attributes:
    """The attributes of a call to `op`, if they agree with each other and with its extra inputs."""
    attributes = Attributes(op, **given)
    present = {name for name, value in extra_inputs.items() if value is not None}
    for flag, name in ("fuse_residual_connection", "residual"), ("use_addto", "addto"):
        if attributes.get(flag) not in (None, name in present):
            state = "given" if name in present else "missing"
            raise ValueError(f"{op} has {flag}={attributes[flag]}, but {name}= is {state}.")
    if attributes.int8 and op not in QUANTIZED:
        raise ValueError(f"mkldnn_data_type= must be 'float32' or 'bfloat16' for {op}, but got 'int8'.")
    for name in attributes.changed:
        if reason := _why_idle(attributes, name, present):
            category = FutureWarning if name == "use_quantizer" else UserWarning
            warnings.warn(f"{name}= has no effect on this {op}: {reason}.", category, stacklevel=3)
    return attributes


def _why_idle(attributes: Attributes, name: str, present: set[str]) -> str | None:
    value, convolves = attributes[name], attributes.op in CONVOLUTIONS
    if name == "use_quantizer":
        return "it is deprecated, so set mkldnn_data_type='int8' instead"
    if ATTRIBUTES[name].kind in (SCALE, SCALES) and not attributes.int8:
        return "scales are 1 unless mkldnn_data_type='int8'"
    if name in ("Scale_out", "scale_out") and attributes["force_fp32_output"]:
        return "force_fp32_output=True leaves the result unscaled"
    if name in ("Scale_in_eltwise", "Sum_scale") and "residual" not in present:
        return "there is no residual"
    if name == "Bias_scales" and "bias" not in present:
        return "there is no bias"
    if name == "workspace_size_MB" and not attributes["exhaustive_search"]:
        return "it bounds exhaustive_search=True, and XLA takes no limit for one op"
    if name == "use_cudnn" and convolves and value and attributes.int8:
        return "cuDNN has no convolution with an int32 result, so it runs as a matmul"
    if name == "use_mkldnn" and not (convolves or value):
        return "XLA's is the only CPU version"
    if name == "use_cudnn" and not (convolves or value):
        if attributes.int8:
            return "ampjax has no int8 kernel"
        if attributes.op == "matmul" and not (present or attributes.activation):
            return "ampjax's kernel is for a bias, a residual or an activation, and there is none"
    return None
