"""The backward pass of attention with heads of 64 features, whole or causal.

A warpgroup holds one block of queries or of keys, and streams the other side past it. So scores are
computed twice, but nothing is summed across blocks: there are no atomics, and no float32 gradient in memory.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ampjax.core import compat
from ampjax.kernels.matmul import SWIZZLED

_SIDE = 64  # Rows in a block, and features in a head.
_STAGES = 3  # Three warpgroups then fit into a multiprocessor's shared memory.
_HELD = _STAGES


@dataclasses.dataclass(frozen=True)
class AttentionGradients:
    """Equal ones are traced and lowered once."""

    scale: float
    causal: bool
    interpret: Any = None

    @functools.partial(jax.jit, static_argnums=0)
    def __call__(self, q: Array, k: Array, v: Array, out: Array, g: Array, log_sum: Array) -> list[Array]:
        """`log_sum` is (batch, heads, length), and the rest are (batch, length, heads, features)."""
        batch, length, heads, _ = q.shape
        spare = -length % _SIDE
        mean = (out.astype(jnp.float32) * g.astype(jnp.float32)).sum(-1).swapaxes(1, 2)
        # What the two products of each query start from. A query past the end gets no weight.
        starts = [
            jnp.pad(x, [(0, 0), (0, 0), (0, spare)], constant_values=fill).reshape(-1, _SIDE)
            for x, fill in ((log_sum / -self.scale, -np.inf), (-mean, 0))
        ]
        operands = [x.reshape(batch, length, -1) for x in (q, k, v, g)]
        if self.interpret:  # A GPU reads zeros past the end.
            operands = [jnp.pad(x, [(0, 0), (0, spare), (0, 0)]) for x in operands]

        def body(*refs: Any, tiles: Any, rows: Any, loaded: Any) -> None:
            tiled, untiled = (tiles, tiles) if self.interpret else tiles
            _Block(self, length, refs[:4], refs[4], refs[5:], tiled, untiled, rows, loaded).run()

        shape = (_HELD + 1 + bool(self.interpret), 2, _SIDE, _SIDE)
        tiled = plgpu.SMEM(shape, q.dtype, transforms=SWIZZLED)
        # The same bytes with no tiling, which a copy needs if the length is no multiple of eight.
        untiled = plgpu.SMEM(shape, q.dtype, transforms=SWIZZLED[1:])
        found = plgpu.kernel(
            body,
            out_type=[jax.ShapeDtypeStruct(operands[0].shape, q.dtype)] * 3,
            scratch_types={
                "tiles": tiled if self.interpret else compat.ref_union(tiled, untiled),
                "rows": plgpu.SMEM(((_HELD + 1) * 2 * _SIDE,), jnp.float32),
                "loaded": plgpu.Barrier(num_arrivals=3, num_barriers=_HELD + 1),
            },
            grid=(batch * heads * (length + spare) // _SIDE,),
            grid_names=("block",),
            kernel_name="ampjax_attention",
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Warpgroup, approx_math=True
            ),
            interpret=self.interpret,
        )(*operands, jnp.concatenate(starts, 1).ravel())
        return [x[:, :length].reshape(q.shape) for x in found]


@dataclasses.dataclass
class _Block:
    """The refs of one warpgroup. A slot has two tiles, and the `starts` of a block of queries.

    One slot has the block that is held, and then its gradients. The others are a ring.
    """

    kernel: AttentionGradients
    length: int
    operands: Sequence[Any]
    starts: Any
    gradients: Sequence[Any]
    tiles: Any
    untiled: Any
    rows: Any
    loaded: Any

    def run(self) -> None:
        """Its queries and then its keys. Under a causal mask, the two add up to the same work everywhere."""
        (q, k, v, g), index = self.operands, lax.axis_index("block")
        self.count, heads = np.int32(-(-self.length // _SIDE)), np.int32(q.shape[-1] // _SIDE)
        self.own, head = lax.rem(index, self.count), lax.div(index, self.count)
        self.example, self.features = lax.div(head, heads), pl.ds(lax.rem(head, heads) * _SIDE, _SIDE)
        self.first = index - self.own
        for i, refs in enumerate(
            [((q, g), (k, v), self.gradients[:1]), ((k, v), (q, g), self.gradients[1:])]
        ):
            # Without a branch between them, the sweeps share masks, in registers that a third block needs.
            pl.when(lax.optimization_barrier(index + i) >= 0)(functools.partial(self._sweep, *refs))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _sweep(self, held: Sequence[Any], streamed: Sequence[Any], targets: Sequence[Any]) -> None:
        kernel, of_keys = self.kernel, len(targets) == 2
        # The block that needs a mask comes first.
        start = self.own if kernel.causal else jnp.int32(0 if of_keys else self.count - 1)
        steps = self.count - start if of_keys else start + 1

        def stream(step: Array) -> None:
            other = start + step if of_keys else start - step
            pl.when(step < steps)(lambda: self._load(streamed, other, _slot(step)))

        def advance(totals: Sequence[Any], step: Array, first: bool = False) -> None:
            plgpu.barrier_wait(self.loaded.at[slot := _slot(step)])
            scores, pulled = self._products(slot, of_keys, first)
            weights = jnp.exp2(scores * (kernel.scale * math.log2(math.e)))
            factors = list(map(self._as_operand, [weights * pulled, weights], range(len(totals))))
            for layer, total in enumerate(totals):
                plgpu.wgmma(total, factors[layer], self.tiles.at[slot, layer])
            plgpu.wgmma_wait(0)  # It frees the factors' registers for the next scores.
            stream(step + _STAGES)

        def accumulate(*totals: Any) -> list[Array]:
            advance(totals, jnp.int32(0), first=True)
            pl.loop(1, steps)(functools.partial(advance, totals))
            return [total[...] for total in totals]

        pl.loop(0, _STAGES)(stream)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        self._load(held, self.own, _HELD)
        plgpu.barrier_wait(self.loaded.at[_HELD])
        found = pl.run_scoped(accumulate, *[plgpu.ACC((_SIDE, _SIDE), jnp.float32)] * len(targets))
        for layer, x in enumerate([found[0] * kernel.scale, *found[1:]]):
            self.tiles[_HELD, layer] = x.astype(self.tiles.dtype)
        plgpu.commit_smem()
        for layer, target in enumerate(targets):
            plgpu.copy_smem_to_gmem(self.untiled.at[_HELD, layer], self._part(target, self.own))

    def _part(self, ref: Any, block: Array) -> Any:
        return ref.at[self.example, pl.ds(block * _SIDE, _SIDE), self.features]

    def _load(self, sources: Sequence[Any], block: Array, slot: Any) -> None:
        arrival, size = self.loaded.at[slot], 2 * _SIDE
        for layer, source in enumerate(sources):
            plgpu.copy_gmem_to_smem(self._part(source, block), self.untiled.at[slot, layer], arrival)
        starts = self.starts.at[pl.ds((self.first + block) * size, size)]
        plgpu.copy_gmem_to_smem(starts, self.rows.at[pl.ds(slot * size, size)], arrival)

    def _products(self, slot: Array, of_keys: bool, masked: bool) -> Sequence[Array]:
        """The scores less their row's level, and the weights' cotangent less its mean. Rows are held ones."""

        def start(layer: int) -> Array:
            vector = self.rows[pl.ds((2 * (slot if of_keys else _HELD) + layer) * _SIDE, _SIDE)]
            x = self._as_tile(lax.broadcast_in_dim(vector, (_SIDE, _SIDE), (int(of_keys),)))
            return self._masked(x, of_keys) if masked and not layer else x

        def multiply(*totals: Any) -> list[Array]:
            late = self.kernel.interpret  # It cannot store to an accumulator.
            for layer, total in enumerate(() if late else totals):
                total[...] = start(layer)
            for layer, total in enumerate(totals):
                plgpu.wgmma(total, self.tiles.at[_HELD, layer], self.tiles.at[slot, layer].transpose((1, 0)))
            return [total[...] + start(layer) if late else total[...] for layer, total in enumerate(totals)]

        return pl.run_scoped(multiply, *[plgpu.ACC((_SIDE, _SIDE), jnp.float32)] * 2)

    def _masked(self, scores: Array, of_keys: bool) -> Array:
        queries, keys = (
            self._as_tile(lax.broadcasted_iota(jnp.int32, scores.shape, axis))
            for axis in ((1, 0) if of_keys else (0, 1))
        )
        if self.kernel.causal:
            return jnp.where(keys <= queries, scores, -np.inf)
        overhangs = self.length % _SIDE and not of_keys
        return jnp.where(keys < self.length % _SIDE, scores, -np.inf) if overhangs else scores

    def _as_operand(self, x: Array, layer: int) -> Any:
        x = self._as_tile(x.astype(self.tiles.dtype))
        if not self.kernel.interpret:
            return x
        spare = self.tiles.at[_HELD + 1, layer]  # The interpreter multiplies only what is in shared memory.
        spare[...] = x
        plgpu.commit_smem()
        return spare

    def _as_tile(self, x: Array) -> Array:
        return x if self.kernel.interpret else plgpu.layout_cast(x, plgpu.Layout.WGMMA)


def _slot(step: Array) -> Array:
    return lax.rem(step.astype(jnp.int32), np.int32(_STAGES))
