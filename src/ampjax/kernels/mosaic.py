"""The one kernel generator: load in the stored dtype, compute in float32, store in the stored dtype."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ampjax.kernels.dispatch import stored_dtype
from ampjax.kernels.formula import Formula, Result
from ampjax.kernels.group import Axes
from ampjax.kernels.tiling import Tiling
from ampjax.kernels.vocabulary import REDUCTIONS

# Barriers are needed only where memory is both written and read, and would hold up the next loads.
_PARAMS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Warpgroup, unsafe_no_auto_barriers=True
)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Applies a formula. Equal kernels are traced and lowered once. `interpret` is passed to Pallas."""

    name: str
    formula: Formula
    tiling: Tiling
    interpret: Any = None

    @functools.partial(jax.jit, static_argnums=0)
    def __call__(self, *arrays: Array) -> list[Array]:
        tiling, loads, results = self.tiling, self.formula.loads, self.formula.results
        rows = [self._as_rows(arrays[i], axes) for i, axes in loads]
        # What XLA has to widen or to finish is stacked, so that it takes one launch.
        reads = _stacks(
            (x.shape, x.dtype) if x.size > arrays[load.argument].size else i
            for i, (x, load) in enumerate(zip(rows, loads, strict=True))
        )
        writes = _stacks((r.reduction, r.axes) if r.reduction else i for i, r in enumerate(results))

        operands = [jnp.stack([rows[i] for i in stack]) for stack in reads]
        types = [self._type_of(results[stack[0]], len(stack)) for stack in writes]
        shapes = [x.shape[1:] for x in operands] + [x.shape[1:] for x in types]

        def block(*refs: Any) -> None:
            stacks = list(zip(refs, shapes, strict=True))
            self._block(_places(reads, stacks[: len(reads)]), _places(writes, stacks[len(reads) :]))

        stacked = plgpu.kernel(
            block,
            out_type=[jax.ShapeDtypeStruct((x.size,), x.dtype) for x in types],
            grid=(math.prod(tiling.blocks),),
            grid_names=("block",),
            kernel_name=self.name,
            compiler_params=_PARAMS,
            interpret=self.interpret,
        )(*(x.ravel() for x in operands))
        finished = [
            self._finish(x.reshape(like.shape), results[stack[0]])
            for x, like, stack in zip(stacked, types, writes, strict=True)
        ]
        pairs = zip(_places(writes, finished), results, strict=True)
        return [x[layer].reshape(result.shape).astype(result.dtype) for (x, layer), result in pairs]

    def _type_of(self, result: Result, layers: int) -> jax.ShapeDtypeStruct:
        if result.reduction:
            return jax.ShapeDtypeStruct((layers, *self.tiling.partials), jnp.float32)
        return jax.ShapeDtypeStruct((layers, *self.tiling.shape(result.axes)), stored_dtype(result.dtype))

    def _as_rows(self, x: Array, axes: Axes) -> Array:
        tiling = self.tiling
        *outer, width = tiling.shape(axes)
        x = x.astype(stored_dtype(x.dtype))
        if width == 1:
            return x.reshape(*outer, 1)
        own = (
            size if axis in tiling.merged(axes) else 1 for axis, size in enumerate(tiling.row, tiling.split)
        )
        x = jnp.broadcast_to(x.reshape(*outer, *own), (*outer, *tiling.row)).reshape(*outer, -1)
        return x if x.shape[-1] == width else jnp.pad(x, [(0, 0)] * len(outer) + [(0, width - x.shape[-1])])

    def _finish(self, stack: Array, result: Result) -> Array:
        tiling = self.tiling
        stack = stack[..., : math.prod(tiling.row)]
        if not result.reduction:
            return stack
        # The split axis is two here: the last outer one, and the first of the row.
        side = tiling.merged(result.axes)
        axes = [a + 1 for a in side if a <= tiling.split] + [a + 2 for a in side if a >= tiling.split]
        return REDUCTIONS[result.reduction].over_axes(stack.reshape(*stack.shape[:-1], *tiling.row), axes)

    def _block(self, sources: list[tuple[Any, int]], targets: list[tuple[Any, int]]) -> None:
        tiling, results = self.tiling, self.formula.results
        *block, tile = _unravel(lax.axis_index("block"), tiling.blocks)
        column = lax.min(tile * tiling.tile, np.int32(tiling.width - tiling.tile))
        axis = tiling.loop_axis
        sides = {i: REDUCTIONS[result.reduction] for i, result in enumerate(results) if result.reduction}

        def index(shape: tuple[int, ...], layer: int, row: Any) -> Any:
            offset = jnp.int32(layer)
            for i, (at, size) in enumerate(zip((*block, column), shape, strict=True)):
                offset = offset * size + (row if i == axis else at) if size > 1 else offset
            return pl.ds(_aligned(offset, tiling.vector), tiling.tile) if shape[-1] > 1 else offset

        def read(i: int, row: Any) -> Array:
            (ref, shape), layer = sources[i]
            x = ref[index(shape, layer, row)]
            return self._as_tile(x) if x.shape else x

        def write(i: int, row: Any, x: Array) -> None:
            (ref, shape), layer = targets[i]
            x = jnp.where(x, jnp.int32(1), jnp.int32(0)) if x.dtype == jnp.bool else x
            ref[index(shape, layer, row)] = (self._as_tile(x) if shape[-1] > 1 else x).astype(ref.dtype)

        shapes = [shape for (_, shape), _ in sources]
        moving = [i for i, shape in enumerate(shapes) if axis is None or shape[axis] > 1 or not tiling.roomy]
        held = {i: read(i, 0) for i in range(len(sources)) if i not in moving}

        def fetch(step: Any) -> list[dict[int, Array]]:
            return [{i: read(i, step * tiling.unroll + j) for i in moving} for j in range(tiling.unroll)]

        def sweep(step: Any, fetched: list[dict[int, Array]], totals: dict[int, Array]) -> dict[int, Array]:
            for j, row in enumerate(fetched):
                found = self.formula([(held | row)[i] for i in range(len(sources))], self._as_tile)
                totals = {i: side.combine(totals[i], self._as_tile(found[i])) for i, side in sides.items()}
                for i in range(len(found)):
                    if i not in sides:
                        write(i, step * tiling.unroll + j, found[i])
            return totals

        if not sides:
            step = 0 if axis is None else block[axis]
            sweep(step, fetch(step), {})
            return
        assert axis is not None
        start = block[axis] * (steps := tiling.loop_length // tiling.unroll)
        stop = lax.min(start + steps, np.int32(tiling.outer[axis] // tiling.unroll))

        def advance(step: Array, state: Any) -> Any:
            fetched, totals = state
            if not tiling.roomy:
                return None, sweep(step, fetch(step), totals)
            ahead = fetch(lax.min(step + 1, stop - 1))
            # Without a branch in between, ptxas saves registers by moving those loads to the end of the step.
            always = lax.optimization_barrier(step) >= 0
            return ahead, lax.cond(always, lambda: sweep(step, fetched, totals), lambda: totals)

        empty = {i: self._as_tile(jnp.float32(side.start)) for i, side in sides.items()}
        _, totals = lax.fori_loop(start, stop, advance, (fetch(start) if tiling.roomy else None, empty))
        for i, total in totals.items():
            write(i, block[axis], total)

    def _as_tile(self, x: Array) -> Array:
        tiling = self.tiling
        x = jnp.broadcast_to(x, (tiling.tile,))
        if self.interpret:  # It has no registers to lay out.
            return x
        return plgpu.layout_cast(x, plgpu.Layout.WG_STRIDED((tiling.tile,), vec_size=tiling.vector))


def _aligned(offset: Array, vector: int) -> Array:
    """Unless LLVM can prove an access aligned, it moves single elements. It looks only a few steps back."""
    return lax.optimization_barrier(offset) & -vector


def _stacks(keys: Iterable[Hashable]) -> list[list[int]]:
    """The positions of equal keys."""
    found: dict[Hashable, list[int]] = {}
    for i, key in enumerate(keys):
        found.setdefault(key, []).append(i)
    return list(found.values())


def _places(stacks: list[list[int]], arrays: Sequence[Any]) -> list[tuple[Any, int]]:
    """For each position, its stack's array and its layer there."""
    found = {i: (x, layer) for x, stack in zip(arrays, stacks, strict=True) for layer, i in enumerate(stack)}
    return [found[i] for i in sorted(found)]


def _unravel(index: Array, sizes: Sequence[int]) -> list[Array]:
    digits = []
    for size in map(np.int32, reversed(sizes)):
        digits.append(lax.rem(index, size))
        index = lax.div(index, size)
    return digits[::-1]
