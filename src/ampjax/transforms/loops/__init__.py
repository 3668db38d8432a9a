"""Takes out of a scan the matmuls that its state does not wait for, as a hand-written RNN does."""

from __future__ import annotations

import dataclasses
import functools

from ampjax.core import walker
from ampjax.core.graph import Graph, Macro, Node
from ampjax.core.origin import Decision, Origin
from ampjax.ops.scaling import lacks_range
from ampjax.transforms.context import Context
from ampjax.transforms.loops import running
from ampjax.transforms.loops.mapping import unless_mapped
from ampjax.transforms.loops.schedule import Schedule

_FEWEST_STEPS = 4


def apply(graph: Graph, context: Context, outer: Origin | None = None) -> None:
    """It comes last, since a scan that it changes can no longer be edited."""
    for node in graph.nodes:
        origin = node.origin.within(outer)
        for body in node.bodies:
            apply(body, context, origin)
        if node.name == "scan" and context.policy.at(origin).fuses and _may_reschedule(node):
            _reschedule(node, origin, context)


def _may_reschedule(scan: Node) -> bool:
    length, avals = scan.params["length"], [v.aval for v in (*scan.inputs, *scan.outputs)]
    long = isinstance(length, int) and length >= _FEWEST_STEPS
    return long and not scan.effectful and not any(any(aval.sharding.spec) for aval in avals)


def _reschedule(scan: Node, origin: Origin, context: Context) -> None:
    def may_move(product: Node) -> bool:
        """A scaled operand keeps its own scale for each step."""
        policy = context.policy.at(product.origin.within(origin))
        return policy.fuses and not (lacks_range(policy.dtype) or policy.matmul)

    schedule = Schedule(scan, may_move, origin.differentiated)
    moved = {
        "its operands are known before the loop, so it runs once for all steps": schedule.early,
        "the loop's state does not depend on it, so it runs once after the loop": schedule.late,
        "it is summed over the steps, so it runs once after the loop": [
            n for n in schedule.summed if n.name != "reduce_sum"
        ],
    }
    for reason, products in moved.items():
        origins = (node.origin.within(origin) for node in products)
        context.decisions += (Decision("pattern", "loop_matmul", "fused", reason, at) for at in origins)
    if any(moved.values()) or schedule.recurrent:
        run = functools.partial(running.run, schedule)
        if not schedule.summed:  # Each example's own gradient gains the more, the more there are.
            written = dataclasses.replace(scan, inputs=[], outputs=[])
            run = functools.partial(
                unless_mapped, run, lambda *args: walker.bind(written, args), schedule.room
            )
        scan.primitive, scan.params, scan.bodies = Macro("scheduled_scan", run), {}, []
