"""Whether a group gets a kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp

from ampjax.core import devices
from ampjax.kernels import tiling
from ampjax.kernels.group import Group, Kind
from ampjax.kernels.tiling import Declined
from ampjax.operations import TensorDescriptor

# The kernels that fuse="auto" uses, each from this many bytes in its largest input.
# An entry needs `pytest -m gpu` to pass, and `python -m benchmarks.kernels` to show a win, on a GPU.
EARNED: dict[Kind, int] = {}

MAX_ELEMENTS = 2**31 - 1  # Indices are 32-bit.


def may_use_kernels(fuse: str | bool) -> bool:
    return bool(EARNED) if fuse == "auto" else bool(fuse)


def has_earned(kind: Kind, inputs: Iterable[Any], fuse: str | bool) -> bool:
    largest = max((value.size * value.dtype.itemsize for value in inputs), default=0)
    return largest >= EARNED.get(kind, math.inf) if fuse == "auto" else bool(fuse)


def check(group: Group, fuse: str | bool = True) -> None:
    """Raises `Declined` if a flattened group is to have no kernel."""
    if not is_hopper():
        raise Declined(f"the kernels are for Hopper GPUs, and this is {devices.target().device_kind}")
    values = [value for member in group.members for value in (*member.node.inputs, *member.node.outputs)]
    if any(_is_partitioned(value.aval) for value in values):
        raise Declined("XLA would gather a kernel's operands from the mesh; use it inside shard_map")
    check_tensors([TensorDescriptor(stored_dtype(v.dtype), v.shape) for v in values])
    if not has_earned(group.kind, group.inputs, fuse):
        raise Declined("this kernel has not been shown to beat XLA at this size; fuse=True uses it anyway")
    tiling.choose(group)


def stored_dtype(dtype: Any) -> Any:
    """Masks pass in and out as bytes."""
    return jnp.int8 if dtype == jnp.bool else dtype


def check_tensors(tensors: Sequence[TensorDescriptor]) -> None:
    for tensor in tensors:
        if not 0 < tensor.size <= MAX_ELEMENTS:
            raise Declined(
                f"an array of shape {tensor.dims} is {'too large to index' if tensor.size else 'empty'}"
            )


def is_hopper() -> bool:
    """With no GPU in sight the kernel is staged, since the program may be lowered for one."""
    return devices.target().platform != "gpu" or int(devices.cuda_capability() or 0) == 9


def _is_partitioned(aval: Any) -> bool:
    mesh = aval.sharding.mesh
    return any(size > 1 for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
