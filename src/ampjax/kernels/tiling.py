"""How a kernel covers its domain: as rows, of which each block of 128 threads takes a tile."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from ampjax.kernels.group import MAX_ROW, Axes, Domain, Group, loop_axes

THREADS = 128
_MAX_TILE = 2048
_MAX_FOLD = 4096
_BLOCKS = 1024  # About eight for each multiprocessor of an H100.
_MIN_LOOP, _MAX_LOOP = 8, 128
# Guesses at how much time, relative to full bandwidth, short vector accesses and small tiles take.
_SLOWDOWN = {4: 1.0, 2: 1.05, 1: 1.3}
_BLOCK_OVERHEAD = 64  # In elements.


class Declined(Exception):
    """Why a group gets no kernel."""


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A row is `fold` steps along axis `split`, with all of the later axes. The rest are `outer`.

    A last tile that would overhang is moved back, and writes some elements a second time.
    """

    domain: Domain
    split: int
    fold: int
    tile: int
    vector: int  # Elements per access. It divides the width, so every access is aligned.
    loop_axis: int | None = None  # The outer axis along which a block accumulates its side outputs.
    loop_length: int = 1

    @property
    def outer(self) -> tuple[int, ...]:
        return (*self.domain[: self.split], self.domain[self.split] // self.fold)

    @property
    def row(self) -> tuple[int, ...]:
        return (self.fold, *self.domain[self.split + 1 :])

    @property
    def width(self) -> int:
        """The length of a row. Only an array smaller than one tile is padded."""
        return max(math.prod(self.row), self.tile)

    @property
    def blocks(self) -> tuple[int, ...]:
        """How many blocks there are along each outer axis, and along a row."""
        steps = [self.loop_length if axis == self.loop_axis else 1 for axis in range(len(self.outer))]
        return tuple(
            -(-n // step) for n, step in zip((*self.outer, self.width), (*steps, self.tile), strict=True)
        )

    def shape(self, axes: Axes) -> tuple[int, ...]:
        """The shape in which the kernel sees a value. One that varies within a row gets the whole row."""
        outer = (size if axis in axes else 1 for axis, size in enumerate(self.outer))
        return (*outer, self.width if axes and axes[-1] >= self.split else 1)

    @property
    def partials(self) -> tuple[int, ...]:
        """The shape of a side output, before XLA has combined what the blocks found."""
        return (*self.blocks[:-1], self.width)


def choose(group: Group) -> Tiling:
    """The tiling that should take least time."""
    domain, size = group.domain, math.prod(group.domain)
    loads = [(axes, value.dtype.itemsize) for value, axes in group.loads]
    if group.row:
        width = math.prod(domain[axis] for axis in group.row)
        if width % THREADS or width > MAX_ROW:
            raise Declined(f"it reduces rows of {width}, and needs a multiple of {THREADS} up to {MAX_ROW}")
        vector = next(vector for vector in _SLOWDOWN if width % (vector * THREADS) == 0)
        tilings = [Tiling(domain, group.row[0], domain[group.row[0]], width, vector)]
    else:
        tilings = list(_elementwise_tilings(domain)) or [Tiling(domain, 0, domain[0], THREADS, 1)]
    if sides := len(group.sides):
        axes = loop_axes(group.members, domain)
        tilings = [looped for tiling in tilings if (looped := _with_loop(tiling, axes))]
        if not tilings:
            raise Declined(f"{domain} does not divide into rows of {THREADS} or more along the reduced axes")
    swept = (
        max(sum(math.prod(domain[axis] for axis in axes) * item for axes, item in loads), 2 * size) + 2 * size
    )

    def cost(tiling: Tiling) -> Any:
        covered = tiling.blocks[-1] * (tiling.tile + _BLOCK_OVERHEAD) / math.prod(tiling.row)
        copied = sum(
            item * max(math.prod(tiling.shape(axes)) - math.prod(domain[axis] for axis in axes), 0)
            for axes, item in loads
        )
        return swept * covered * _SLOWDOWN[tiling.vector] + 2 * (
            copied + 4 * sides * math.prod(tiling.partials)
        )

    return min(tilings, key=cost)


def _elementwise_tilings(domain: Domain) -> Iterator[Tiling]:
    for split, size in enumerate(domain):
        folds = [fold for fold in range(2, min(size, _MAX_FOLD)) if size % fold == 0]
        for fold in (*folds, size):
            width = fold * math.prod(domain[split + 1 :])
            for vector in _SLOWDOWN:
                step = vector * THREADS
                if width % vector == 0 and width >= step:
                    tiles = range(step, min(width, _MAX_TILE) + 1, step)
                    tile = min(tiles, key=lambda tile: -(-width // tile) * (tile + _BLOCK_OVERHEAD))
                    yield Tiling(domain, split, fold, tile, vector)


def _with_loop(tiling: Tiling, axes: set[int]) -> Tiling | None:
    """Longer loops write fewer partial results, but leave fewer blocks to fill the GPU."""
    lengths = {axis: size for axis, size in enumerate(tiling.outer) if axis in axes and size > 1}
    if not lengths:
        return None
    axis = max(lengths, key=lengths.__getitem__)
    length = min(max(math.prod(tiling.blocks) // _BLOCKS, _MIN_LOOP), _MAX_LOOP, lengths[axis])
    return dataclasses.replace(tiling, loop_axis=axis, loop_length=length)
