"""The kernel of a `Projection`: prologue, tensor cores and statistics, on one tile of pixels."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ampjax.kernels.formula import Formula
from ampjax.kernels.projections import CHANNELS, ROWS, Projection, as_product
from ampjax.kernels.vocabulary import REDUCTIONS

_BF16 = jnp.bfloat16
SWIZZLED = (plgpu.TilingTransform((8, CHANNELS)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
_STAGE_BYTES = 72 * 1024  # With the staging of results, two blocks fit into a multiprocessor.


@dataclasses.dataclass(frozen=True)
class Matmul:
    """Called as `projections.join` says. Equal ones are traced and lowered once."""

    prologue: Formula | None
    epilogue: Formula
    transposed: bool  # Whether the weights have their output channels first.
    interpret: Any = None

    @classmethod
    def of(cls, projection: Projection, interpret: Any = None) -> Matmul:
        prologue, convolution, epilogue = projection
        outputs, inputs, *_ = as_product(convolution)[1]["dimension_numbers"].rhs_spec
        return cls(
            Formula.of(prologue) if prologue else None, Formula.of(epilogue), outputs < inputs, interpret
        )

    @functools.partial(jax.jit, static_argnums=0)
    def __call__(self, *arrays: Array) -> list[Array]:
        *operands, weights = arrays
        source = max(range(len(operands)), key=lambda i: operands[i].size)
        *pixels, k = (x := operands.pop(source)).shape
        m, n = x.size // k, weights.size // k
        weights = (weights.reshape(n, k).T if self.transposed else weights.reshape(k, n)).astype(_BF16)
        tile_n = 2 * CHANNELS if n % (2 * CHANNELS) == 0 else CHANNELS
        # A prologue needs the registers of half the accumulator.
        tile_m = ROWS // 2 if self.prologue and tile_n > CHANNELS else ROWS
        statistics = self.epilogue.results
        *stored, partials = plgpu.kernel(
            functools.partial(self._block, source=source, tile_m=tile_m, tile_n=tile_n),
            out_type=[
                *[jax.ShapeDtypeStruct((m, k), _BF16)] * bool(self.prologue),
                jax.ShapeDtypeStruct((m, n), _BF16),
                jax.ShapeDtypeStruct((len(statistics), m // tile_m, n), jnp.float32),
            ],
            scratch_types={
                "staged": plgpu.SMEM((tile_n // CHANNELS, tile_m, CHANNELS), _BF16, transforms=SWIZZLED)
            },
            grid=(m // tile_m * (n // tile_n),),
            grid_names=("block",),
            kernel_name="ampjax_projection",
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
            interpret=self.interpret,
        )(x.reshape(m, k), weights, *(vector.reshape(k) for vector in operands))
        return [y.reshape(*pixels, -1) for y in stored] + [
            REDUCTIONS[result.reduction].over_axes(partials, 1)[i].reshape(result.shape).astype(result.dtype)
            for i, result in enumerate(statistics)
        ]

    def _block(
        self, x: Any, weights: Any, *refs: Any, staged: Any, source: int, tile_m: int, tile_n: int
    ) -> None:
        *vectors, y, partials = refs
        activations: Any = vectors.pop() if self.prologue else None
        block, across = lax.axis_index("block"), jnp.int32(y.shape[1] // tile_n)
        i, j = lax.div(block, across), lax.rem(block, across)
        rows, steps = pl.ds(i * tile_m, tile_m), x.shape[1] // CHANNELS

        def spread(vector: Array) -> Array:
            return self._as_tile(lax.broadcast_in_dim(vector, (tile_m, CHANNELS), (1,)))

        def multiply(total: Any) -> Array:
            def step(index: Any, lhs: Any, rhs: Any, *pieces: Any) -> None:
                if self.prologue:
                    loaded = [spread(piece[...]) for piece in pieces]
                    loaded.insert(source, self._as_tile(lhs[...]))
                    (made,) = self.prologue(
                        [loaded[load.argument] for load in self.prologue.loads], self._as_tile
                    )
                    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                    (lhs := staged.at[0])[...] = made.astype(_BF16)
                    plgpu.commit_smem()
                    target = activations.at[rows, pl.ds(index[0] * CHANNELS, CHANNELS)]
                    pl.when(j == 0)(lambda: plgpu.copy_smem_to_gmem(lhs, target))
                plgpu.wgmma(total, lhs, rhs)
                plgpu.wgmma_wait(0)

            plgpu.emit_pipeline(
                step,
                grid=(steps,),
                in_specs=[
                    plgpu.BlockSpec((tile_m, CHANNELS), lambda k: (i, k), transforms=SWIZZLED),
                    plgpu.BlockSpec((CHANNELS, tile_n), lambda k: (k, j), transforms=SWIZZLED),
                    *[plgpu.BlockSpec((CHANNELS,), lambda k: (k,))] * len(vectors),
                ],
                max_concurrent_steps=min(steps, _STAGE_BYTES // (2 * CHANNELS * (tile_m + tile_n))),
            )(x, weights, *vectors)
            return total[...].astype(_BF16)

        result = pl.run_scoped(multiply, plgpu.ACC((tile_m, tile_n), jnp.float32))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for part in range(tile_n // CHANNELS):
            piece = self._as_tile(result[:, part * CHANNELS : (part + 1) * CHANNELS])
            columns = pl.ds(j * tile_n + part * CHANNELS, CHANNELS)
            staged[part] = piece
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staged.at[part], y.at[rows, columns])
            terms = self.epilogue([piece], self._as_tile)
            for layer, (term, statistic) in enumerate(zip(terms, self.epilogue.results, strict=True)):
                partials[layer, i, columns] = REDUCTIONS[statistic.reduction].over_axes(term, 0)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _as_tile(self, x: Array) -> Array:
        return x if self.interpret else plgpu.layout_cast(x, plgpu.Layout.WGMMA)
