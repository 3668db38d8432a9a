"""Follows axes by meaning through transposes, broadcasts and reshapes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence

from ampjax.core.graph import Node, Value
from ampjax.transforms.patterns.terms import source_axes


class NoMatch(Exception):
    """The nodes are not the pattern."""


@dataclasses.dataclass(eq=False)
class Label:
    """One index of a computation. A reshape may show it to be two, which then become its `parts`."""

    size: int
    parts: tuple[Label, ...] = ()


# The labels that each axis of a value runs through, major first. An axis of size 1 has none.
Layout = tuple[tuple[Label, ...], ...]


def fresh(shape: Sequence[int]) -> Layout:
    return tuple(() if size == 1 else (Label(size),) for size in shape)


def atoms(labels: Iterable[Label]) -> tuple[Label, ...]:
    """The labels, with each that has been split replaced by its parts."""
    return tuple(atom for label in labels for atom in (atoms(label.parts) if label.parts else [label]))


def labels_of(layout: Layout) -> tuple[Label, ...]:
    return atoms(label for labels in layout for label in labels)


def signature(layout: Layout) -> tuple[tuple[Label, ...], ...]:
    return tuple(map(atoms, layout))


def is_move(node: Node) -> bool:
    """Whether `through` can follow a node."""
    reshapes = node.name == "reshape" and node.params["dimensions"] is None
    return reshapes or node.name == "tile" or source_axes(node) is not None


def through(node: Node, layout: Layout) -> Layout:
    """The layout of a move's operand, given that of its result. What it broadcasts over is lost."""
    shape = node.inputs[0].shape
    if node.name == "tile":
        return regrouped(layout, [n for pair in zip(node.params["reps"], shape, strict=True) for n in pair])[
            1::2
        ]
    if (axes := source_axes(node)) is None:
        return regrouped(layout, shape)
    behind = dict(zip(axes, layout, strict=True))
    return tuple(behind.get(axis, ()) for axis in range(len(shape)))


def of_operand(operand: Value, layout: Layout) -> Layout:
    """The layout of an operand of an elementwise node, given that of its result."""
    return tuple(() if size == 1 else labels for size, labels in zip(operand.shape, layout, strict=False))


def regrouped(layout: Layout, shape: Sequence[int]) -> Layout:
    """The layout after a reshape."""
    pending, result = list(labels_of(layout)), []
    for size in shape:
        group: list[Label] = []
        while (missing := size // math.prod(label.size for label in group)) > 1:
            label = pending.pop(0)
            if missing % label.size:
                if label.size % missing:
                    raise NoMatch
                label.parts = (Label(missing), Label(label.size // missing))
                label, pending = label.parts[0], [label.parts[1], *pending]
            group.append(label)
        result.append(tuple(group))
    return tuple(result)
