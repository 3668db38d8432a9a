"""The kernel of an `Epilogue`: one block on each multiprocessor, which goes through its share of the tiles.

A block has three warpgroups. One loads operands into a ring of stages. The other two take tiles in
turn, so that the tensor cores work for one while the other evaluates the formula.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ampjax.core import devices
from ampjax.kernels.epilogues import MOST_ARRAYS, STEP, TILE, Epilogue
from ampjax.kernels.formula import Formula
from ampjax.kernels.matmul import SWIZZLED
from ampjax.kernels.projections import as_product
from ampjax.kernels.vocabulary import REDUCTIONS

_BF16 = jnp.bfloat16
_STAGES = 5
_TEAMS = 2  # The warpgroups that compute.
_PIECE = 64  # The formula takes a square of this side at a time, down one column of them and then the next.
_CORNERS = [(row, column) for column, row in itertools.product(range(0, TILE, _PIECE), repeat=2)]


@dataclasses.dataclass(frozen=True)
class Dense:
    """Called as `epilogues.join` says. Equal ones are traced and lowered once."""

    formula: Formula
    source: int  # The formula's argument that is the matmul's result.
    dtype: Any  # Of that result.
    stores_result: bool
    transposed: bool  # Whether the weights have their output features first.
    blocks: int
    interpret: Any = None

    @classmethod
    def of(cls, found: Epilogue, interpret: Any = None) -> Dense:
        (_, (summed,)), _ = as_product(found.matmul)[1]["dimension_numbers"]
        result, group = found.matmul.output, found.group
        source, blocks = group.inputs.index(result), devices.multiprocessors()
        return cls(
            Formula.of(group), source, result.dtype, found.stores_result, summed == 1, blocks, interpret
        )

    @functools.partial(jax.jit, static_argnums=0)
    def __call__(self, x: Array, weights: Array, *others: Array) -> list[Array]:
        *rows, k = x.shape
        m, n, results = x.size // k, weights.size // k, self.formula.results
        others = tuple(y.reshape(m, n) if y.size > n else jnp.broadcast_to(y.ravel(), n) for y in others)
        whole, partials = jax.ShapeDtypeStruct((m, n), _BF16), jax.ShapeDtypeStruct((m // TILE, n), "float32")
        types = [whole] * self.stores_result + [partials if r.reduction else whole for r in results]
        read = sum(y.ndim == 2 for y in others)
        arrays = max(read, types.count(whole), 1)
        slots = MOST_ARRAYS // arrays
        blocks = min(self.blocks, m * n // TILE**2)
        tiled = functools.partial(plgpu.SMEM, dtype=_BF16, transforms=SWIZZLED)

        def body(x: Any, weights: Any, *refs: Any, **scratch: Any) -> None:
            _Block(self, blocks, x, weights, refs[: len(others)], refs[len(others) :], **scratch).run()

        found = plgpu.kernel(
            body,
            out_type=types,
            scratch_types={
                "left": tiled((_STAGES, TILE, STEP)),
                "right": tiled((_STAGES, TILE, STEP) if self.transposed else (_STAGES, STEP, TILE)),
                "pieces": tiled((_TEAMS, slots, arrays, _PIECE, _PIECE)),
                # Each team has its own, since a thread must see every phase of a barrier that it waits on.
                "loaded": plgpu.Barrier(num_arrivals=2, num_barriers=_TEAMS * _STAGES),
                "released": plgpu.Barrier(num_barriers=_STAGES),
                "fetched": plgpu.Barrier(num_arrivals=max(read, 1), num_barriers=_TEAMS * slots),
            },
            grid=(blocks,),
            grid_names=("block",),
            num_threads=_TEAMS + 1,
            thread_name="team",
            kernel_name="ampjax_epilogue",
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Warpgroup, approx_math=self._may_approximate
            ),
            interpret=self.interpret,
        )(x.reshape(m, k).astype(_BF16), weights.astype(_BF16), *others)
        stored = [y.reshape(*rows, n) for y in found[: self.stores_result]]
        return stored + [
            (REDUCTIONS[r.reduction].over_axes(y, 0) if r.reduction else y).reshape(r.shape).astype(r.dtype)
            for y, r in zip(found[self.stores_result :], results, strict=True)
        ]

    @property
    def _may_approximate(self) -> bool:
        """The hardware's exp and tanh are finer than bfloat16. Its logarithm is not, near 1."""
        return {"log", "log1p"}.isdisjoint(step.name for step in self.formula.steps)


@dataclasses.dataclass
class _Block:
    """The refs of one block. `turn` counts its tiles."""

    kernel: Dense
    blocks: int
    x: Any
    weights: Any
    others: Sequence[Any]
    targets: Sequence[Any]
    left: Any
    right: Any
    pieces: Any
    loaded: Any
    released: Any
    fetched: Any

    def run(self) -> None:
        self.first, self.team = lax.axis_index("block"), lax.axis_index("team")
        self.steps = self.x.shape[1] // STEP
        self.across = self.weights.size // self.x.shape[1] // TILE
        turns = _div(self.x.shape[0] // TILE * self.across - self.first + self.blocks - 1, self.blocks)

        @pl.when(self.team == _TEAMS)
        def _() -> None:
            self._claim_registers(40, "decrease")
            pl.loop(0, turns)(self._load)
            last = lax.min(turns * self.steps, np.int32(_STAGES))
            pl.loop(0, last)(lambda stage: plgpu.barrier_wait(self.released.at[stage]))

        @pl.when(self.team < _TEAMS)
        def _() -> None:
            self._claim_registers(232, "increase")
            own = _div(turns - self.team + _TEAMS - 1, _TEAMS)
            pl.loop(0, own)(lambda i: self._compute(i * _TEAMS + self.team))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _tile(self, turn: Array) -> tuple[Array, Array]:
        tile = self.first + turn * self.blocks
        return _div(tile, self.across), _rem(tile, self.across)

    def _load(self, turn: Array) -> None:
        rows, columns = (pl.ds(index * TILE, TILE) for index in self._tile(turn))

        @pl.loop(0, self.steps)
        def _(step: Array) -> None:
            count, terms = turn * self.steps + step, pl.ds(step * STEP, STEP)
            stage = _rem(count, _STAGES)
            pl.when(count >= _STAGES)(lambda: plgpu.barrier_wait(self.released.at[stage]))
            done = self.loaded.at[_rem(turn, _TEAMS) * _STAGES + stage]
            weights = self.weights.at[(columns, terms) if self.kernel.transposed else (terms, columns)]
            plgpu.copy_gmem_to_smem(self.x.at[rows, terms], self.left.at[stage], done)
            plgpu.copy_gmem_to_smem(weights, self.right.at[stage], done)

    def _multiply(self, turn: Array, total: Any) -> Array:
        def release(step: Any) -> None:
            plgpu.barrier_arrive(self.released.at[_rem(turn * self.steps + step, _STAGES)])

        @pl.loop(0, self.steps)
        def _(step: Array) -> None:
            stage = _rem(turn * self.steps + step, _STAGES)
            plgpu.barrier_wait(self.loaded.at[self.team * _STAGES + stage])
            right = self.right.at[stage]
            plgpu.wgmma(
                total, self.left.at[stage], right.transpose((1, 0)) if self.kernel.transposed else right
            )
            plgpu.wgmma_wait(1)
            pl.when(step > 0)(lambda: release(step - 1))

        result = total[...]
        release(self.steps - 1)
        return result

    def _compute(self, turn: Array) -> None:
        """A piece's results overwrite its operands in their slot."""
        kernel, (i, j), slots = self.kernel, self._tile(turn), self.pieces.shape[1]
        reductions = [""] * kernel.stores_result + [result.reduction for result in kernel.formula.results]
        arrays = [ref for ref in self.others if ref.ndim == 2]

        def place(piece: int) -> tuple[Any, Any]:
            row, column = _CORNERS[piece]
            return pl.ds(i * TILE + row, _PIECE), pl.ds(j * TILE + column, _PIECE)

        def arrival(piece: int) -> Any:
            return self.fetched.at[self.team * slots + piece % slots]

        def fetch(pieces: Sequence[int]) -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for piece, (n, ref) in itertools.product(pieces, enumerate(arrays)):
                slot = self.pieces.at[self.team, piece % slots, n]
                plgpu.copy_gmem_to_smem(ref.at[place(piece)], slot, arrival(piece))

        if arrays:
            fetch(range(slots))
        tile = pl.run_scoped(functools.partial(self._multiply, turn), plgpu.ACC((TILE, TILE), jnp.float32))
        totals: dict[int, Array] = {}
        for piece, (row, column) in enumerate(_CORNERS):
            slot, (_, columns) = self.pieces.at[self.team, piece % slots], place(piece)
            if arrays:
                plgpu.barrier_wait(arrival(piece))
            found = self._evaluate(tile[row : row + _PIECE, column : column + _PIECE], slot, columns)
            if not arrays:
                plgpu.wait_smem_to_gmem(slots - 1, wait_read_only=True)
            stored = [n for n, name in enumerate(reductions) if not name]
            for layer, n in enumerate(stored):
                slot[layer] = self._as_piece(found[n]).astype(_BF16)
            plgpu.commit_smem()
            for layer, n in enumerate(stored):
                plgpu.copy_smem_to_gmem(slot.at[layer], self.targets[n].at[place(piece)], commit_group=False)
            plgpu.commit_smem_to_gmem_group()
            for n, side in ((n, REDUCTIONS[name]) for n, name in enumerate(reductions) if name):
                totals[n] = side.combine(totals[n], found[n]) if row else found[n]
                if row + _PIECE == TILE:
                    self.targets[n][i, columns] = side.over_axes(self._as_piece(totals[n]), 0)
            if arrays and piece + slots < len(_CORNERS):
                fetch([piece + slots])

    def _evaluate(self, result: Array, slot: Any, columns: Any) -> list[Array]:
        kernel, layers = self.kernel, itertools.count()

        def read(ref: Any) -> Array:
            if ref.ndim == 2:
                return slot[next(layers)]
            vector = ref[columns] if kernel.interpret else _load_across_columns(ref.at[columns])
            return lax.broadcast_in_dim(vector, (_PIECE, _PIECE), (1,))

        args = [self._as_piece(read(ref)) for ref in self.others]
        args.insert(kernel.source, result := result.astype(kernel.dtype))
        found = kernel.formula([args[load.argument] for load in kernel.formula.loads], self._as_piece)
        return [result] * kernel.stores_result + found

    def _as_piece(self, x: Array) -> Array:
        x = jnp.broadcast_to(x, (_PIECE, _PIECE))
        return x if self.kernel.interpret else plgpu.layout_cast(x, plgpu.Layout.WGMMA)

    def _claim_registers(self, count: int, action: Any) -> None:
        if not self.kernel.interpret:
            plgpu.set_max_registers(count, action=action)


def _load_across_columns(ref: Any) -> Array:
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)


def _div(x: Array, y: int) -> Array:
    return lax.div(x, np.int32(y))


def _rem(x: Array, y: int) -> Array:
    return lax.rem(x, np.int32(y))
