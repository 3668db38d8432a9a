"""What a kernel is asked whether it supports, and what the tuning cache is keyed by."""

from __future__ import annotations

import dataclasses
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from ampjax.operations.registry import activation, operations

_DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "float8_e4m3fn", "float8_e5m2")
_CHANNEL_AXIS = {"NCHW": 1, "NHWC": -1}
_MODES = ("identity", "relu", "clipped_relu", "elu", "sigmoid", "tanh", "swish")


@dataclasses.dataclass(frozen=True, init=False)
class TensorDescriptor:
    """The dtype, dims and strides (in elements) of a dense row-major array.

    `layout` says where the channels are: second ("NCHW") or last ("NHWC"). With `groups`, it
    describes one group: the channels are divided, and the strides stay.

    >>> TensorDescriptor("bfloat16", (8, 64, 7, 7), groups=4)
    TensorDescriptor(dtype='bfloat16', dims=(8, 16, 7, 7), strides=(3136, 49, 7, 1), layout='NCHW')
    """

    dtype: str
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    layout: str

    def __init__(self, dtype: Any, dims: Sequence[int], layout: str = "NCHW", groups: int = 1):
        name = dtype if isinstance(dtype, str) or dtype is None else jnp.dtype(dtype).name
        if name not in _DTYPES:
            raise TypeError(f"A tensor descriptor takes one of {', '.join(_DTYPES)}, but got {name}.")
        if layout not in _CHANNEL_AXIS:
            raise ValueError(f"layout= must be 'NCHW' or 'NHWC', but got {layout!r}.")
        if not all(isinstance(dim, numbers.Integral) and operator.index(dim) >= 0 for dim in dims):
            raise ValueError(f"dims must be known integers of 0 or more, but got {dims}.")
        sizes = [int(dim) for dim in dims]
        strides = tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
        if not isinstance(groups, numbers.Integral) or groups < 1:
            raise ValueError(f"groups= must be a positive integer, but got {groups!r}.")
        if groups > 1:
            if len(sizes) < 2 or sizes[_CHANNEL_AXIS[layout]] % groups:
                raise ValueError(
                    f"groups={groups} does not divide the channels of {layout} dims {tuple(sizes)}."
                )
            sizes[_CHANNEL_AXIS[layout]] //= int(groups)
        vars(self).update(dtype=name, dims=tuple(sizes), strides=strides, layout=layout)

    @classmethod
    def of(cls, array: Any, layout: str = "NCHW", groups: int = 1) -> TensorDescriptor:
        """The descriptor of anything with a dtype and a shape."""
        return cls(array.dtype, array.shape, layout, groups)

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        return self.size * jnp.dtype(self.dtype).itemsize


@dataclasses.dataclass(frozen=True)
class ActivationDescriptor:
    """One of cuDNN's activations. Calling it applies the table's entry of that name.

    `coefficient` is the ceiling of clipped_relu, or the α of relu, elu and swish. With
    `propagate_nan=False` a NaN counts as zero, as in a relu that cuDNN is told not to propagate through.

    >>> ActivationDescriptor("clipped_relu", 6.0)(jnp.array([-1.0, 7.0, jnp.nan]))
    Array([ 0.,  6., nan], dtype=float32)
    """

    mode: str = "identity"
    coefficient: float | None = None
    propagate_nan: bool = True

    def __post_init__(self) -> None:
        if self.mode not in _MODES:
            raise ValueError(f"mode must be one of {', '.join(_MODES)}, but got {self.mode!r}.")
        if not isinstance(self.coefficient, numbers.Real | None):
            raise TypeError(f"coefficient must be a number, but got {self.coefficient!r}.")
        if not isinstance(self.propagate_nan, bool):
            raise TypeError(f"propagate_nan must be True or False, but got {self.propagate_nan!r}.")
        if self.mode == "clipped_relu" and self.coefficient is None:
            raise ValueError("clipped_relu needs its ceiling as the coefficient.")
        entry = operations.get(self.mode)
        if self.coefficient and not entry.defaults:
            raise ValueError(f"{self.mode} has no coefficient, but got {self.coefficient!r}.")
        # Filled in, so that equal activations are equal keys.
        alpha = float(entry.parameters(alpha=self.coefficient)["alpha"]) if entry.defaults else None
        object.__setattr__(self, "coefficient", alpha)

    def __call__(self, x: Array) -> Array:
        x = x if self.propagate_nan else jnp.where(jnp.isnan(x), 0, x)
        return activation(self.mode, self.coefficient)(x)
