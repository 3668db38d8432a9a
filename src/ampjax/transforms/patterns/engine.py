"""Runs patterns over a program, and swaps each match that is allowed and proved."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ampjax.core import calls
from ampjax.core.graph import Graph, Value
from ampjax.core.origin import Decision, Origin
from ampjax.globs import Globs
from ampjax.policy import Policy, user_scopes
from ampjax.transforms.context import Context
from ampjax.transforms.patterns import proof
from ampjax.transforms.patterns.match import Declined, Match, Pattern
from ampjax.transforms.patterns.program import Program
from ampjax.transforms.patterns.swap import Edits, Swap


def run(patterns: Sequence[Pattern], graph: Graph, context: Context) -> None:
    """Where two matches overlap, the earlier pattern wins."""
    anchors = frozenset().union(*(pattern.anchors for pattern in patterns))
    if not any(n.name in anchors and context.policy.at(origin).fuses for n, origin in graph.walk()):
        return
    program, edits = Program(graph, context.paths), Edits()
    differentiated = any(node.origin.backward for node in program.real)
    taken: set[Value] = set()
    replaced = program.replaced
    matched = False
    for pattern in patterns:
        tried = set()
        for node in program.nodes:
            if node.name not in pattern.anchors or node not in program.real:
                continue
            policy, term = context.policy.at(node.origin), program.views[node.output].term
            if not policy.fuses or term in tried or term in replaced or node.output in taken:
                continue
            tried.add(term)  # What remat recomputes is swapped along with the original.
            try:
                match = pattern.match(
                    program, node, replace(policy, fuse=True) if policy.is_fused_op else policy
                )
                if not match or not any(program.equals(program.views[v].term) for v in match.hidden):
                    continue
                matched = True
                region = proof.region_of(program, match)
                _check_allowed(program, match, region, context.policy)
                hidden = [*match.hidden, *(n.output for n in proof.downstream(region.nodes, match.hidden))]
                if not taken.isdisjoint(hidden) or program.views[match.output].term in replaced:
                    raise Declined("it overlaps a region that was swapped")
                pulls_back = differentiated and (match.op or match.pulls_back)
                proved = proof.backward_passes(program, region) if pulls_back else []
                proof.check_hidden_values_die(program, match, region, proved)
                edits.include(Swap(program, pattern.name, match, proved, policy).edits)
                taken.update(hidden)
                replaced.add(program.views[match.output].term)
                choice, reason = "fused", match.reason + "; its backward pass is proved" * bool(proved)
            except Declined as declined:
                choice, reason = "as written", str(declined)
            context.decisions.append(Decision("pattern", pattern.name, choice, reason, node.origin))
    if matched:
        edits.commit(program)
    vars(program).clear()  # An op that holds on to it lives as long as the compiled function.


def _check_allowed(program: Program, match: Match, region: Graph, policy: Policy) -> None:
    for node in proof.downstream(region.nodes, match.inputs):
        if node.name in {"stop_gradient", *calls.CUSTOM_DERIVATIVES} and node not in match.trusted:
            raise Declined(f"{node.name} at {node.origin.source} changes its derivative")
    values = [*match.hidden, *(node.output for node in proof.downstream(region.nodes, match.hidden))]
    nodes = [node for value in values for node in program.definitions(program.views[value].term)]
    if len({policy.at(node.origin) for node in nodes}) > 1:
        raise Declined("its equations are under different amp_scopes")
    if policy.keep_f32 and len({is_kept(policy, node.origin) for node in nodes}) > 1:
        raise Declined("keep_f32 matches only part of it")
    if any(program.homes[value].loops < program.homes[match.output].loops for value in match.hidden):
        raise Declined("part of it is computed once, outside the loop that holds the rest")


def is_kept(policy: Policy, origin: Origin) -> bool:
    globs = Globs(policy.keep_f32)
    return bool(
        globs.match("/".join(user_scopes(origin))) or (globs.names_lines and globs.match(origin.line))
    )
