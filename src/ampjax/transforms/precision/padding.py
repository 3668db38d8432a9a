"""Pads a large matmul whose rows in memory are not a multiple of 16 bytes, which tensor cores need."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ampjax.core import devices
from ampjax.core.graph import Node

REASON = "tensor cores are slow on rows that are not a multiple of 8 long"

_ALIGNED = 8
_PADDED_TO = 64
_SHORTEST_PADDED = 512
_NARROWEST = 256  # A narrower matmul is bound by memory, so a padded copy would cost more than it saves.


class Padding(NamedTuple):
    """What is added to the end of each axis of both operands, and the shape of the result without it."""

    lhs: tuple[int, ...]
    rhs: tuple[int, ...]
    shape: tuple[int, ...]

    def wrap(self, product: Callable[..., Any]) -> Callable[..., Any]:
        def padded(*operands: Any) -> Any:
            widths = ([(0, n) for n in extra] for extra in (self.lhs, self.rhs))
            result = product(*map(jnp.pad, operands, widths))
            return lax.slice(result, (0,) * result.ndim, self.shape)

        return padded


def choose(dot: Node) -> Padding | None:
    if devices.cuda_capability() is None:
        return None
    shapes = [v.shape for v in dot.inputs]
    summed, batch = dot.params["dimension_numbers"]
    free = [[a for a in range(len(shapes[i])) if a not in (*summed[i], *batch[i])] for i in (0, 1)]
    if min(_size(shapes[0], summed[0]), *map(_size, shapes, free)) < _NARROWEST:
        return None
    # Each label is the (operand, axis) pairs that must grow together.
    labels = [[(0, a), (1, b)] for a, b in zip(*summed, strict=True)]
    labels += [[(i, a)] for i in (0, 1) for a in free[i]]
    extra = [[0] * len(shape) for shape in shapes]
    for label in labels:
        size = shapes[label[0][0]][label[0][1]]
        is_last = any(axis == len(shapes[i]) - 1 for i, axis in label) or label == [(1, free[1][-1])]
        is_sharded = any(dot.inputs[i].aval.sharding.spec[axis] for i, axis in label)
        if is_last and size % _ALIGNED and size >= _SHORTEST_PADDED and not is_sharded:
            for i, axis in label:
                extra[i][axis] = -size % _PADDED_TO
    return Padding(tuple(extra[0]), tuple(extra[1]), dot.output.shape) if any(map(any, extra)) else None


def _size(shape: Sequence[int], axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes)
