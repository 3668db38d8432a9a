"""Runs a graph, with a kernel for each of its groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ampjax.core import walker
from ampjax.core.graph import Graph, Macro
from ampjax.kernels import dispatch, epilogues, grouping, projections, swapping, tiling, vocabulary
from ampjax.kernels.formula import Formula
from ampjax.kernels.group import Group


def prepare(graph: Graph, fuse: str | bool = True) -> tuple[Graph, list[Group]]:
    """The flattened graph and its groups. Raises `Declined` unless each of them gets a kernel."""
    flat = vocabulary.flatten(graph)
    flat.prune()
    groups = grouping.find(flat)
    # XLA can fuse a stray operation into a neighbour.
    kernels = [group for group in groups if len(group.operations) > 1] or groups
    if not kernels:
        raise tiling.Declined("it does not work on arrays of float32, bfloat16 or float16 with known shapes")
    for group in kernels:
        dispatch.check(group, fuse)
    return flat, kernels


def run(
    graph: Graph,
    args: Sequence[Any],
    fuse: str | bool = True,
    step: walker.Step | None = None,
    interpret: Any = None,
) -> list[Any]:
    """Raises `Declined` before it runs anything."""
    flat, groups = prepare(graph, fuse)
    from ampjax.kernels.dense import Dense  # Pallas is slow to import.
    from ampjax.kernels.matmul import Matmul
    from ampjax.kernels.mosaic import Kernel

    def macro(group: Group) -> Macro:
        name = f"ampjax_{group.kind.name.lower()}"
        return Macro("kernel", Kernel(name, Formula.of(group), tiling.choose(group), interpret))

    made = swapping.swap(flat, groups, groups, macro)
    epilogues.join(flat, made, lambda found, _: Macro("kernel", Dense.of(found, interpret)))
    projections.join(flat, made, lambda found, _: Macro("kernel", Matmul.of(found, interpret)))
    return walker.evaluate(flat, args, step)
