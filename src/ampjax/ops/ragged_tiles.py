"""A ragged dot as one batched matmul of tiles, each of which holds rows of one group.

On a CPU or a GPU, JAX multiplies every row by every group's weight. Tiles waste only the end of each group,
but each needs its own copy of the weight, or of the weight's gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ampjax.core import compat, devices

_H100_BYTE, _CPU_BYTE = 130, 30  # The multiply-adds that take as long as moving one byte.
_SMALLEST = 2**24  # Multiply-adds as written.


def tile_rows(lhs: Any, rhs: Any, sizes: Any, params: dict[str, Any]) -> int | None:
    """The fastest height for a tile, or None if the dot should run as written."""
    numbers, avals = params["ragged_dot_dimension_numbers"], [jax.typeof(x) for x in (lhs, rhs, sizes)]
    (summed, other), (batch, _) = numbers.dot_dimension_numbers
    form = tuple(numbers.lhs_ragged_dimensions), tuple(summed), tuple(numbers.rhs_group_dimensions), rhs.ndim
    is_gradient = form == ((0,), (0,), (), 2) and tuple(other) == (0,)
    mesh = avals[0].sharding.mesh
    plain = all(isinstance(x.size, int) for x in avals) and len(mesh.manual_axes) == len(mesh.axis_names)
    if batch or lhs.ndim != 2 or not (is_gradient or form == ((0,), (1,), (0,), 3)):
        return None
    if not plain or params["group_offset"] is not None or compat.has_ragged_kernel():
        return None
    (rows, depth), groups = lhs.shape, sizes.size
    width = rhs.shape[1 if is_gradient else 3 - other[0]]
    weight = depth * width
    if groups * rows * weight < _SMALLEST:
        return None

    byte = _CPU_BYTE if devices.on_cpu() else _H100_BYTE

    def cost(height: int) -> int:
        moved = weight * (8 if is_gradient else 4) + 4 * height * (depth + width)
        return _count(rows, groups, height) * (max(height, 2 * byte) * weight + byte * moved)

    best = min((2**n for n in range(rows.bit_length())), key=cost)
    as_written = groups * (max(rows, 2 * byte) * weight + byte * 4 * rows * depth)
    return best if cost(best) < as_written else None


def _count(rows: int, groups: int, height: int) -> int:
    """The most tiles that any sizes need."""
    return (rows + min(groups, rows) * (height - 1)) // height


class _Tiles(NamedTuple):
    group: jax.Array  # Of each tile.
    source: jax.Array  # (tiles, height): the row in each place, or one out of range.
    place: jax.Array  # Of each row. Out of range if it is in no group.

    @classmethod
    def of(cls, sizes: jax.Array, rows: int, height: int) -> _Tiles:
        ends = jnp.minimum(sizes.cumsum(dtype=jnp.int32), rows)
        lengths = jnp.diff(ends, prepend=0)
        spans = -(-lengths // height) * height
        shift = spans.cumsum() - spans - (ends - lengths)  # From a row of each group to its place.
        places = jnp.arange(_count(rows, len(sizes), height) * height, dtype=jnp.int32).reshape(-1, height)
        group = (places[:, :1] >= spans.cumsum()[:-1]).sum(1)
        source = places - shift[group, None]
        row = jnp.arange(rows, dtype=jnp.int32)
        place = row + shift[(row[:, None] >= ends[:-1]).sum(1)]
        return cls(
            group,
            jnp.where(source < ends[group, None], source, rows),
            jnp.where(row < ends[-1], place, places.size),
        )


def multiply(
    dot: Callable[..., jax.Array], lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, params: dict[str, Any]
) -> jax.Array:
    """`dot(lhs, rhs, params)` stands for `dot_general`."""
    height, dtype = tile_rows(lhs, rhs, sizes, params), params["preferred_element_type"]
    assert height
    tiles = _Tiles.of(sizes, len(lhs), height)

    def batched(a: jax.Array, b: jax.Array, summed: Any, dtype: Any) -> jax.Array:
        options = {"precision": params["precision"], "preferred_element_type": dtype, "out_sharding": None}
        return dot(a, b, {"dimension_numbers": (summed, ((0,), (0,))), **options}).astype(dtype)

    if rhs.ndim == 2:
        parts = batched(_rows(lhs, tiles.source), _rows(rhs, tiles.source), ((1,), (1,)), jnp.float32)
        return jax.ops.segment_sum(parts, tiles.group, len(sizes), indices_are_sorted=True).astype(dtype)
    (_, summed), _ = params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    weights = jnp.take(rhs, tiles.group, 0, mode="clip")
    results = batched(_rows(lhs, tiles.source), weights, ((2,), tuple(summed)), dtype)
    return _rows(lax.collapse(results, 0, 2), tiles.place)


def _rows(x: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take(x, indices, 0, mode="fill", fill_value=0)
