"""The search for a small set of ops to keep in float32."""

from __future__ import annotations

import glob
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from ampjax.core.graph import Value
from ampjax.report.render import short
from ampjax.transforms.precision import Plan
from ampjax.transforms.precision.forms import multiply_adds
from ampjax.transforms.precision.program import COPIES, operands


def candidates(plan: Plan, paths: Mapping[Value, str]) -> list[str]:
    """`keep_f32` entries that between them cover all that runs in half, the cheapest first."""
    program, cost = plan.program, Counter[str]()
    for node in program.nodes:
        entries = []
        if node in plan.forms and plan.is_half(node):
            roots = (program.root(v, COPIES) for v in operands(node))
            entries = [paths[root] for root in roots if paths.get(root)] + [short(program.origin[node].line)]
        elif node in plan.storage.half_ops:
            entries = [short(program.origin[node].line)]
        for entry in filter(None, entries):
            cost[glob.escape(entry)] += (
                multiply_adds(node) * program.repeats(node) if node in plan.forms else 0
            )
    return sorted(cost, key=cost.__getitem__)


def smallest(entries: Sequence[str], is_enough: Callable[[Sequence[str]], bool]) -> list[str] | None:
    """A subset that is enough and from which nothing can be dropped, preferring earlier entries.

    It finds the shortest prefix that is enough by bisection. The last of that prefix is needed, and
    the search repeats on what comes before it.
    """
    if not is_enough(entries):
        return None
    needed: list[str] = []
    end = len(entries)
    while end and not (needed and is_enough(needed)):
        low = 0
        while end - low > 1:
            middle = (low + end) // 2
            low, end = (low, middle) if is_enough([*needed, *entries[:middle]]) else (middle, end)
        end -= 1
        needed.append(entries[end])
    return needed
