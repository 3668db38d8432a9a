"""How a kernel covers its domain: as rows, of which each block of 128 threads takes a tile."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

from ampjax.kernels.group import MAX_ROW, Axes, Domain, Group, loop_axes

THREADS = 128
MULTIPROCESSORS = 132  # Of an H100 or H200.
_MAX_TILE = 1024
_MAX_FOLD = 4096
_ACCESS_BYTES = 16  # The most that a thread moves in one instruction.
# Full bandwidth needs some 16 KiB in flight for each multiprocessor. Four blocks like this have twice that.
_STEP_BYTES = 8192
_MAX_UNROLL = 4
_REGISTERS = 512  # For one thread of each block on a multiprocessor. One thread can have half.
# Guesses at how much time, relative to full bandwidth, short vector accesses and small tiles take.
_SLOWDOWN = {8: 1.0, 4: 1.01, 2: 1.05, 1: 1.3}
_BLOCK_OVERHEAD = 64  # In elements.
_LAUNCH = 5e6  # The bytes that could be moved in the time of one more launch.


class Declined(Exception):
    """Why a group gets no kernel."""


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A row is `fold` steps along axis `split`, with all of the later axes. The rest are `outer`.

    A last tile that would overhang is moved back, and writes some elements a second time.
    """

    domain: Domain  # The group's, with the axes merged that no value tells apart.
    firsts: Axes  # The group's axis at which each of those starts.
    split: int
    fold: int
    tile: int
    vector: int  # Elements per access. It divides the width, so every access is aligned.
    loop_axis: int | None = None  # The outer axis along which a block takes several rows.
    loop_length: int = 1
    unroll: int = 1  # Rows that are loaded together. It divides the loop's length and its axis.
    roomy: bool = True  # Whether registers can hold the loop's invariants, and the next step's rows.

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

    def merged(self, axes: Axes) -> Axes:
        """The group's axes as those of `domain`."""
        return tuple(axis for axis, first in enumerate(self.firsts) if first in axes)

    def shape(self, axes: Axes) -> tuple[int, ...]:
        """The shape in which the kernel sees a value. One that varies within a row gets the whole row."""
        axes = self.merged(axes)
        outer = (size if axis in axes else 1 for axis, size in enumerate(self.outer))
        return (*outer, self.width if axes and axes[-1] >= self.split else 1)

    def widened_bytes(self, group: Group) -> int:
        """What XLA must add to the group's small inputs, for each to fill a row."""
        added = ((math.prod(self.shape(axes)) - v.size) * v.dtype.itemsize for v, axes in group.loads)
        return sum(max(count, 0) for count in added)

    @property
    def partials(self) -> tuple[int, ...]:
        """The shape of a side output, before XLA has combined what the blocks found."""
        return (*self.blocks[:-1], self.width)


def choose(group: Group) -> Tiling:
    """The tiling that should take least time."""
    size, sides = math.prod(group.domain), len(group.sides)
    moved = [v.dtype.itemsize for v in (*group.inputs, *group.outputs) if group.is_full(v)]
    swept = max(sum(moved), 2) * size
    vectors = [vector for vector in _SLOWDOWN if vector * max(moved, default=2) <= _ACCESS_BYTES]
    tilings = list(_row_tilings(group, vectors) if group.row else _elementwise_tilings(group, vectors))
    tilings = [looped for tiling in tilings if (looped := _with_loop(tiling, group, swept))]
    if not tilings:
        raise Declined(
            f"{group.domain} does not divide into rows of {THREADS} or more along the reduced axes"
        )

    def cost(tiling: Tiling) -> float:
        covered = tiling.blocks[-1] * (tiling.tile + _BLOCK_OVERHEAD / tiling.unroll) / math.prod(tiling.row)
        copied = tiling.widened_bytes(group)
        # Having too few blocks is no saving.
        partials = 4 * sides * max(math.prod(tiling.partials), 3 * MULTIPROCESSORS * tiling.tile)
        starved = max(_MAX_TILE / (tiling.tile * tiling.unroll), 1) if sides else 1
        return (
            swept * covered * starved * _SLOWDOWN[tiling.vector]
            + 2 * (copied + partials)
            + _LAUNCH * bool(copied)
        )

    return min(tilings, key=cost)


def _merged_domain(group: Group) -> tuple[Domain, Axes]:
    uses = {axes for m in group.members for axes in (*m.reads, *m.results.values(), m.row, m.side)}
    rank = len(group.domain)
    firsts = [a for a in range(rank) if not a or any((a in axes) != (a - 1 in axes) for axes in uses)]
    sizes = (math.prod(group.domain[a:b]) for a, b in zip(firsts, [*firsts[1:], rank], strict=True))
    return tuple(sizes), tuple(firsts)


def _row_tilings(group: Group, vectors: Sequence[int]) -> Iterator[Tiling]:
    width = math.prod(group.domain[axis] for axis in group.row)
    if width % THREADS or width > MAX_ROW:
        raise Declined(f"it reduces rows of {width}, and needs a multiple of {THREADS} up to {MAX_ROW}")
    domain, firsts = _merged_domain(group)
    split = firsts.index(group.row[0])
    vector = next(vector for vector in vectors if width % (vector * THREADS) == 0)
    yield Tiling(domain, firsts, split, domain[split], width, vector)


def _elementwise_tilings(group: Group, vectors: Sequence[int]) -> Iterator[Tiling]:
    domain, firsts = _merged_domain(group)
    if math.prod(domain) < THREADS:
        yield Tiling(domain, firsts, 0, domain[0], THREADS, 1)
    for split, size in enumerate(domain):
        inner = math.prod(domain[split + 1 :])
        folds = [fold for fold in range(2, min(size, _MAX_FOLD)) if size % fold == 0]
        for fold in (*folds, size):
            for vector in vectors:
                width, step = fold * inner, vector * THREADS
                if width % vector == 0 and width >= step:
                    tiles = range(step, min(width, _MAX_TILE) + 1, step)
                    tile = min(tiles, key=lambda tile: -(-width // tile) * (tile + _BLOCK_OVERHEAD))
                    yield Tiling(domain, firsts, split, fold, tile, vector)


def _with_loop(tiling: Tiling, group: Group, swept: int) -> Tiling | None:
    """A block takes enough rows at a time to keep memory busy, and goes on if it has side outputs."""
    axes = tiling.merged(tuple(loop_axes(group.members, group.domain)))
    lengths = {axis: size for axis, size in enumerate(tiling.outer) if axis in axes and size > 1}
    sides = len(group.sides)
    if not lengths:
        return None if sides else tiling
    axis = max(lengths, key=lengths.__getitem__)
    length, tiles = lengths[axis], math.prod(tiling.blocks)
    shapes = [(tiling.shape(axes), value.dtype.itemsize) for value, axes in group.loads]
    streamed = sum(item for shape, item in shapes if shape[-1] > 1 and shape[axis] > 1)
    most = min(_STEP_BYTES // max(streamed * tiling.tile, 1), tiles // (4 * MULTIPROCESSORS), _MAX_UNROLL)
    unroll = max(n for n in range(1, max(most, 1) + 1) if length % n == 0)
    if not sides:
        return dataclasses.replace(tiling, loop_axis=axis, loop_length=unroll, unroll=unroll)
    held = sum(shape[-1] > 1 and shape[axis] == 1 for shape, _ in shapes) + sides
    registers = tiling.tile // THREADS * (held + unroll * streamed / 2 + 4) + 16
    # As many blocks as run at once, so that none is left to finish alone. A small array gets fewer.
    resident = 2 if registers > _REGISTERS / 3 else 3 if unroll * tiling.tile >= _MAX_TILE else 4
    if 16 * resident * MULTIPROCESSORS * 4 * sides * tiling.tile > swept:
        resident = 2
    blocks = max(resident * MULTIPROCESSORS * length // tiles, 1)
    steps = max(-(-length // unroll // blocks), min(4, length // unroll))
    return dataclasses.replace(
        tiling, loop_axis=axis, loop_length=steps * unroll, unroll=unroll, roomy=registers < _REGISTERS / 2
    )
