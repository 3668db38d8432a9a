"""The one kernel generator: load in the stored dtype, compute in float32, store in the stored dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ampjax.core.graph import Node, Value
from ampjax.kernels import vocabulary
from ampjax.kernels.dispatch import stored_dtype
from ampjax.kernels.group import Axes, Group, Member, is_literal
from ampjax.kernels.spellings import SPELLINGS
from ampjax.kernels.tiling import Tiling
from ampjax.kernels.vocabulary import EQUALITIES, REDUCTIONS


class Kernel:
    """Maps the `inputs` of a flattened group to its `outputs`. `interpret` is passed to Pallas."""

    def __init__(self, group: Group, tiling: Tiling, interpret: Any = None):
        self.tiling, self.interpret, self.name = tiling, interpret, f"ampjax_{group.kind.name.lower()}"
        self.members, self.inputs, self.outputs = group.members, group.inputs, group.outputs
        self.loads, self.sides = group.loads, group.sides
        self.stores = {value: axes for value, axes in group.axes.items() if value in group.outputs}

    def __call__(self, *arrays: Array) -> list[Array]:
        tiling, given = self.tiling, dict(zip(self.inputs, arrays, strict=True))
        types = [
            jax.ShapeDtypeStruct(tiling.shape(axes), stored_dtype(v.dtype)) for v, axes in self.stores.items()
        ]
        results = plgpu.kernel(
            self._block,
            out_type=types + [jax.ShapeDtypeStruct(tiling.partials, jnp.float32)] * len(self.sides),
            grid=(math.prod(tiling.blocks),),
            grid_names=("block",),
            kernel_name=self.name,
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
            interpret=self.interpret,
        )(*(self._as_rows(given[value], axes) for value, axes in self.loads))
        found = dict(zip((*self.stores, *self.sides), results, strict=True))
        return [self._from_rows(found[value], value) for value in self.outputs]

    def _as_rows(self, x: Array, axes: Axes) -> Array:
        tiling = self.tiling
        *outer, width = tiling.shape(axes)
        x = jnp.asarray(x).astype(stored_dtype(x.dtype))
        if width == 1:
            return x.reshape(*outer, 1)
        own = (size if axis in axes else 1 for axis, size in enumerate(tiling.row, tiling.split))
        x = jnp.broadcast_to(x.reshape(*outer, *own), (*outer, *tiling.row)).reshape(*outer, -1)
        return x if x.shape[-1] == width else jnp.pad(x, [(0, 0)] * len(outer) + [(0, width - x.shape[-1])])

    def _from_rows(self, x: Array, value: Value) -> Array:
        tiling = self.tiling
        x = x[..., : math.prod(tiling.row)]
        if member := self.sides.get(value):
            # The split axis is two here: the last outer one, and the first of the row.
            axes = [a for a in member.side if a <= tiling.split] + [
                a + 1 for a in member.side if a >= tiling.split
            ]
            x = REDUCTIONS[member.node.name].over_axes(x.reshape(*x.shape[:-1], *tiling.row), axes)
        return x.reshape(value.shape).astype(value.dtype)

    def _block(self, *refs: Any) -> None:
        tiling = self.tiling
        ref_of = dict(zip((*self.loads, *self.stores, *self.sides), refs, strict=True))
        *block, tile = _unravel(lax.axis_index("block"), tiling.blocks)
        columns = pl.ds(lax.min(tile * tiling.tile, np.int32(tiling.width - tiling.tile)), tiling.tile)
        axis = tiling.loop_axis

        def load(position: Sequence[Any], in_loop: bool) -> dict[tuple[Value, Axes], Array]:
            keys = (key for key in self.loads if (axis in key[1]) == in_loop)
            return {key: self._load(ref_of[key], position, columns) for key in keys}

        invariants = load(block, in_loop=False)

        def sweep(position: Sequence[Any]) -> dict[Value, Array]:
            env = self._compute(invariants | load(position, in_loop=True))
            for value in self.stores:
                self._store(ref_of[value], position, columns, env[value])
            return env

        def accumulate(step: Array, totals: list[Array]) -> list[Array]:
            env = sweep([step if i == axis else index for i, index in enumerate(block)])
            pairs = zip(self.sides.items(), totals, strict=True)
            return [REDUCTIONS[m.node.name].combine(total, env[value]) for (value, m), total in pairs]

        if axis is None:
            sweep(block)
            return
        start = block[axis] * tiling.loop_length
        stop = lax.min(start + tiling.loop_length, np.int32(tiling.outer[axis]))
        empty = [self._as_tile(jnp.float32(REDUCTIONS[m.node.name].start)) for m in self.sides.values()]
        for value, total in zip(self.sides, lax.fori_loop(start, stop, accumulate, empty), strict=True):
            self._store(ref_of[value], block, columns, total)

    def _load(self, ref: Any, position: Sequence[Any], columns: Any) -> Array:
        x = ref[_index(ref, position, columns)]
        x = self._as_tile(x) if x.shape else x
        return x.astype(jnp.int32) != 0 if x.dtype == jnp.int8 else x.astype(jnp.float32)

    def _store(self, ref: Any, position: Sequence[Any], columns: Any, x: Array) -> None:
        x = jnp.where(x, jnp.int32(1), jnp.int32(0)) if x.dtype == jnp.bool else x
        ref[_index(ref, position, columns)] = (self._as_tile(x) if ref.shape[-1] > 1 else x).astype(ref.dtype)

    def _as_tile(self, x: Array) -> Array:
        tiling = self.tiling
        x = jnp.broadcast_to(x, (tiling.tile,))
        if self.interpret:  # It has no registers to lay out, and on jax 0.10 no rule for the cast.
            return x
        return plgpu.layout_cast(x, plgpu.Layout.WG_STRIDED((tiling.tile,), vec_size=tiling.vector))

    def _compute(self, loaded: dict[tuple[Value, Axes], Array]) -> dict[Value, Array]:
        """Every member's value: a tile, or a scalar if it is the same along the row."""
        env: dict[Value, Array] = {}
        exact = any(member.node.name in EQUALITIES for member in self.members)

        def read(value: Value, axes: Axes) -> Array:
            if is_literal(value):
                return jnp.asarray(np.asarray(value.const, value.dtype).item(), _register_dtype(value))
            return env[value] if value in env else loaded[value, axes]

        for member in self.members:
            node, result = member.node, member.node.output
            x = self._evaluate(member, list(map(read, node.inputs, member.reads)))
            # Readers inside and outside the kernel must see the same number, and so must a test for equality.
            if x.dtype != jnp.bool and (
                exact or node.name == "convert_element_type" or result in self.stores
            ):
                x = x.astype(result.dtype).astype(jnp.float32)
            env[result] = x
        return env

    def _evaluate(self, member: Member, operands: list[Array]) -> Array:
        name = member.node.name
        if member.row:
            return REDUCTIONS[name].over_axes(self._as_tile(operands[0]))
        if member.side:
            return self._as_tile(operands[0])
        return operands[0] if vocabulary.is_view(member.node) else _apply(member.node, operands)


def _apply(node: Node, operands: list[Array]) -> Array:
    entry = vocabulary.entry_of(node)
    assert entry is not None
    operands, params = vocabulary.arguments(node, jnp.broadcast_arrays(*operands))
    return SPELLINGS.get(entry.name, entry.forward)(*operands, **params)


def _register_dtype(value: Value) -> Any:
    return jnp.bool if value.dtype == jnp.bool else jnp.float32


def _index(ref: Any, position: Sequence[Any], columns: Any) -> tuple[Any, ...]:
    return tuple(
        index if size > 1 else 0 for index, size in zip((*position, columns), ref.shape, strict=True)
    )


def _unravel(index: Array, sizes: Sequence[int]) -> list[Array]:
    digits = []
    for size in map(np.int32, reversed(sizes)):
        digits.append(lax.rem(index, size))
        index = lax.div(index, size)
    return digits[::-1]
