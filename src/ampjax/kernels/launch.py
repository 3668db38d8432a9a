"""Runs a graph, with a kernel for each of its groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ampjax.core import walker
from ampjax.core.graph import Graph, Macro
from ampjax.kernels import dispatch, grouping, swapping, tiling, vocabulary
from ampjax.kernels.group import Group


def prepare(graph: Graph, fuse: str | bool = True) -> tuple[Graph, list[Group]]:
    """The flattened graph and its groups. Raises `Declined` unless each of them gets a kernel."""
    flat = vocabulary.flatten(graph)
    flat.prune()
    groups = grouping.find(flat)
    # XLA can fuse a stray operation into a neighbour.
    groups = [group for group in groups if len(group.operations) > 1] or groups
    if not groups:
        raise tiling.Declined("it does not work on arrays of float32, bfloat16 or float16 with known shapes")
    for group in groups:
        dispatch.check(group, fuse)
    return flat, groups


def run(
    graph: Graph,
    args: Sequence[Any],
    fuse: str | bool = True,
    step: walker.Step | None = None,
    interpret: Any = None,
) -> list[Any]:
    """Raises `Declined` before it runs anything."""
    flat, groups = prepare(graph, fuse)
    from ampjax.kernels.mosaic import Kernel  # Pallas is slow to import.

    swapping.swap(flat, groups, lambda group: Macro("kernel", Kernel(group, tiling.choose(group), interpret)))
    return walker.evaluate(flat, args, step)
