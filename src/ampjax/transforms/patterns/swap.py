"""Puts a proved match, and its pullbacks, into the real graphs."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.interpreters import ad

from ampjax.core import tracing
from ampjax.core.fused import FusedProduct
from ampjax.core.graph import Macro, Node, Value
from ampjax.core.keys import key_of
from ampjax.core.origin import Origin
from ampjax.core.primitives import PRODUCTS
from ampjax.ops.fused import FusedOp
from ampjax.policy import Level, Policy
from ampjax.transforms.patterns import routing
from ampjax.transforms.patterns.match import Declined, Match
from ampjax.transforms.patterns.program import Program, Scope
from ampjax.transforms.patterns.proof import Addend, Backward
from ampjax.transforms.patterns.terms import View, relayout


class Place(NamedTuple):
    """Just before the node at `position`, whose origin new nodes take."""

    scope: Scope
    position: int
    origin: Origin


@dataclasses.dataclass
class Edits:
    """What to change in the real graphs. Until `commit`, new nodes and routes are dead code."""

    nodes: list[tuple[Place, Node]] = dataclasses.field(default_factory=list)
    values: dict[Value, Value] = dataclasses.field(default_factory=dict)
    operands: list[tuple[Node, int, Value]] = dataclasses.field(default_factory=list)
    unsorted: set[Scope] = dataclasses.field(default_factory=set)

    def include(self, other: Edits) -> None:
        self.nodes += other.nodes
        self.values |= other.values
        self.operands += other.operands
        self.unsorted |= other.unsorted

    def commit(self, program: Program) -> None:
        for node, index, value in self.operands:
            node.inputs[index] = value
        inserted: defaultdict[tuple[Scope, int], list[Node]] = defaultdict(list)
        for place, node in self.nodes:
            inserted[place.scope, place.position].append(node)
        for scope in program.scopes:
            graph = scope.graph
            graph.nodes = [
                n for i, old in enumerate(graph.nodes) for n in (*inserted.get((scope, i), ()), old)
            ]
            graph.substitute(self.values)
            if scope in self.unsorted:
                graph.sort()
        routing.prune(program.scopes[0].graph)


class Swap:
    """The edits for one match. Raises `Declined` if a value cannot be brought to where it is needed."""

    def __init__(self, program: Program, name: str, match: Match, proved: Sequence[Backward], policy: Policy):
        self.edits = Edits()
        self._program, self._name, self._match = program, name, match
        self._saves = bool(proved)
        self._likely_dtype = None if policy.level == Level.O0 else policy.dtype
        self._op = match.op and functools.cache(match.op)
        self._traces = program.cache.setdefault(_traced_once, {})
        self._forwards: list[tuple[Place, Node]] = []
        view = program.views[match.output]
        for nodes in self._by_scope(program.definitions(view.term)).values():
            place = self._place(nodes)
            if match.written_at:
                named = self._by_scope(program.definitions(program.views[match.written_at].term))
                place = place._replace(origin=self._place(named[place.scope]).origin)
            self._replace(nodes, self._forward(place), view, place)
        if proved and match.op and not self._forwards:
            # The gradient needs the intermediates, but not the output.
            assert match.output.node
            self._forward(self._place([match.output.node]))
        for backward in proved:
            sites = [n for view in backward.whole.values() for n in program.definitions(view.term)]
            sites += [addend.add for addends in backward.split.values() for addend in addends]
            for nodes in self._by_scope(sites).values():
                self._pullback(backward, self._place(nodes))

    def _forward(self, place: Place) -> Value:
        match = self._match
        inputs = [self._fetch(x, place) for x in match.inputs]
        if match.op is None:
            assert match.rewrite
            return self._splice_all(match.rewrite, inputs, place, as_traced=not match.written_at)[0]
        more = self._residual_types(inputs, place) if self._saves else [x.aval for x in match.extras]
        avals = [match.output.aval, *more]
        run = functools.partial(_first, len(avals), self._runner(_run_forward))
        macro = self._macro(self._name, run, match.operands, (0,) * match.half_output, match.multiply_adds)
        node = self._insert(macro, inputs, avals, place)
        self._forwards.append((place, node))
        if match.extras:
            self._replace_extras(node, place)
        return node.output

    def _residual_types(self, inputs: Sequence[Value], place: Place) -> list[Any]:
        """They are the same in any dtype. Tracing in the likely one spares a second trace on emitting."""
        operands = self._match.operands
        dtype = self._likely_dtype if operands else None
        avals = [
            x.aval.update(dtype=dtype, weak_type=False)
            if dtype and i in operands and x.dtype == jnp.float32
            else x.aval
            for i, x in enumerate(inputs)
        ]
        with routing.tracing_at(place.origin, [self._match.output, *inputs]):
            return jax.make_jaxpr(functools.partial(self._runner(_run_forward), dtype=dtype))(
                *avals
            ).out_avals[1:]

    def _replace_extras(self, forward: Node, place: Place) -> None:
        """An extra may be read before `place`. Its readers then move down, unless the op waits for them."""
        program, scope = self._program, place.scope
        moved = program.cache.setdefault((Swap, scope), set())  # Those of earlier matches too.
        for extra, new in zip(self._match.extras, forward.outputs[1:], strict=False):
            view = program.views[extra]
            nodes = self._by_scope(program.definitions(view.term))[scope]
            self._replace(nodes, new, view, place)
            moved.update(map(program.real.get, nodes))
        first = min(map(scope.positions.__getitem__, moved), default=place.position)
        stack, seen = [forward], set[Node]()
        while stack:
            node = stack.pop()
            if node in moved or node.effectful:
                raise Declined("one of its operands may depend on its own results")
            before = {v.node for v in node.inputs if v.node and scope.positions.get(v.node, first) >= first}
            stack += before - seen
            seen |= before
        self.edits.unsorted.add(scope)

    def _pullback(self, backward: Backward, place: Place) -> None:
        match, program = self._match, self._program
        whole = {
            x: self._by_scope(program.definitions(v.term))[place.scope] for x, v in backward.whole.items()
        }
        split = {x: parts for x, parts in backward.split.items() if self._scope(parts[0].add) is place.scope}
        targets = [x for x, nodes in whole.items() if nodes] + list(split)
        pull = self._pull_by_op if match.op else self._pull_by_rewrite
        for x, result in zip(targets, pull(backward, targets, place), strict=True):
            if x in split:
                self._replace_addends(split[x], result, place)
            else:
                self._replace(whole[x], result, backward.whole[x], place)

    def _operands(self, backward: Backward, place: Place) -> list[Value]:
        """The inputs, and the output's cotangent."""
        cotangent = self._fetch(backward.seed, place, backward.cotangent, self._match.output)
        return [*(self._fetch(x, place) for x in self._match.inputs), cotangent]

    def _slots(self, targets: list[Value]) -> tuple[int | None, ...]:
        """For each input, the result of the pullback that is its cotangent."""
        return tuple(targets.index(x) if x in targets else None for x in self._match.inputs)

    def _pull_by_rewrite(self, backward: Backward, targets: list[Value], place: Place) -> list[Value]:
        """What the VJP needs of the forward pass is computed again, as by remat. XLA merges the two."""
        match = self._match
        written = match.written_at and match.written_at.node and self._program.real[match.written_at.node]
        origin = written.origin if written else None
        operands = self._operands(backward, place)
        first = len(self.edits.nodes)
        run = functools.partial(_run_vjp, match.rewrite, origin, self._slots(targets))
        results = self._splice_all(run, operands, place, as_traced=True)
        for _, node in self.edits.nodes[first:]:
            if node.origin.transforms[:1] != ("transpose",):
                node.origin = node.origin.as_recomputed()
        return results

    def _pull_by_op(self, backward: Backward, targets: list[Value], place: Place) -> list[Value]:
        match = self._match
        forward, saved = self._residuals(place)
        inputs = [*self._operands(backward, place), *saved]
        count = len(match.inputs)
        operands = match.operands + (count, count + 1) * match.half_output
        narrow = set(match.operands) - set(match.weights)
        results = tuple(i for i, x in enumerate(targets) if match.inputs.index(x) in narrow)
        run = self._runner(_run_pullback, self._slots(targets))
        macro = self._macro(
            f"{self._name}_pullback", run, operands, results, 2 * match.multiply_adds, forward
        )
        return self._insert(macro, inputs, [x.aval for x in targets], place).outputs

    def _residuals(self, place: Place) -> tuple[Node, list[Value]]:
        """The forward node for a pullback, and its outputs as the pullback sees them."""
        hidden = (
            n for v in self._match.hidden for n in self._program.definitions(self._program.views[v].term)
        )
        recomputed = self._by_scope(list(hidden))[place.scope]
        if recomputed and not any(p.scope is place.scope for p, _ in self._forwards):
            # remat dropped the region's last steps, since only its intermediates were needed.
            self._forward(place._replace(origin=self._place(recomputed).origin))
        for source, node in reversed(sorted(self._forwards, key=lambda f: f[0].scope is place.scope)):  # noqa: C413
            saved = [self._carry(value, source, place) for value in node.outputs]
            if all(saved):
                return node, list(filter(None, saved))
        raise Declined("its residuals cannot reach its backward pass")

    def _carry(self, value: Value, source: Place, place: Place) -> Value | None:
        ends = source.position - 0.5, source.scope, place.scope, place.position
        if (routed := routing.route(value, *ends)) or value.shape:
            return routed
        # Shards leave a shard_map joined along an axis, so a scalar needs one.
        routed = routing.route(self._splice(lambda x: x[None], [value], source), *ends)
        return routed and self._splice(lambda x: x[0], [routed], place)

    def _fetch(self, flat: Value, place: Place, view: View | None = None, like: Value | None = None) -> Value:
        """A real value at `place` that equals `flat`, or that is `view` of it with the type of `like`."""
        program = self._program
        view, like = view or program.views[flat], like or flat
        if flat.const is not None:
            return self._relayout(flat, program.views[flat], view, like, place)
        sources = [place.scope, *(p.scope for p, _ in reversed(self._forwards)), program.homes[flat]]
        for scope in dict.fromkeys(outer for source in sources for outer in source.ancestry()):
            # A larger view is a broadcast that should die with the region.
            found = [
                pair for pair in scope.values.get(view.term, ()) if pair[0].size <= max(like.size, flat.size)
            ]
            for value, have in sorted(found, key=lambda pair: (pair[1], pair[0].shape) != (view, like.shape)):
                position = scope.positions[value.node] if value.node else -1
                if routed := routing.route(value, position, scope, place.scope, place.position):
                    return self._relayout(routed, have, view, like, place)
        raise Declined("one of its operands cannot reach the place where it is needed")

    def _replace(self, nodes: Sequence[Node], new: Value, view: View, place: Place) -> None:
        for node in nodes:
            for flat, old in zip(node.outputs, self._program.real[node].outputs, strict=True):
                if (want := self._program.views[flat]).term == view.term:
                    self.edits.values[old] = self._relayout(new, view, want, old, place)
        for old, have in place.scope.values[view.term]:  # Spares a transpose and its inverse.
            later = old.node and not old.node.bodies and place.scope.positions[old.node] >= place.position
            if later and (have, old.aval) == (view, new.aval):
                self.edits.values[old] = new

    def _replace_addends(self, addends: Sequence[Addend], total: Value, place: Place) -> None:
        first = addends[0].add.inputs[addends[0].index]
        total = self._relayout(total, addends[0].view, self._program.views[first], first, place)
        zeros = self._splice(lambda: ad.zeros_like_aval(first.aval), [], place)  # XLA drops these.
        for addend in addends:
            new = total if addend is addends[0] else zeros
            self.edits.operands.append((self._program.real[addend.add], addend.index, new))

    def _relayout(self, value: Value, have: View, want: View, like: Value, place: Place) -> Value:
        if (have, value.shape) != (want, like.shape):
            value = self._splice(lambda x: relayout(jnp.asarray(x), have, want, like.shape), [value], place)
        if value.aval.sharding.spec != like.aval.sharding.spec and any(like.aval.sharding.spec):
            value = self._splice(lambda x: jax.sharding.reshard(x, like.aval.sharding), [value], place)
        return value

    def _runner(self, run: Callable[..., Any], *static: Hashable) -> Callable[..., list[jax.Array]]:
        return functools.partial(_traced_once, self._traces, run, self._op, static)

    def _macro(
        self,
        name: str,
        run: Any,
        operands: tuple,
        results: tuple,
        multiply_adds: int,
        forward: Node | None = None,
    ) -> Macro:
        if not self._match.operands:
            return Macro(name, run)
        return FusedProduct(name, run, operands, results, self._match.width, multiply_adds, forward)

    def _insert(self, macro: Macro, inputs: Sequence[Value], avals: Sequence[Any], place: Place) -> Node:
        node = Node.of(macro, inputs, avals, place.origin, dtype=None)
        self.edits.nodes.append((place, node))
        return node

    def _splice(self, fn: Callable[..., Any], inputs: Sequence[Value], place: Place) -> Value:
        return self._splice_all(fn, inputs, place, as_traced=False)[0]

    def _splice_all(self, fn: Any, inputs: Sequence[Value], place: Place, as_traced: bool) -> list[Value]:
        nodes: list[Node] = []
        with routing.tracing_at(place.origin, [self._match.output, *inputs]):
            results = tracing.splice(fn, inputs, place.origin, nodes, as_traced=as_traced)
        self.edits.nodes += [(place, node) for node in nodes]
        return results

    def _scope(self, node: Node) -> Scope:
        return self._program.homes[node.output]

    def _by_scope(self, nodes: Sequence[Node]) -> defaultdict[Scope, list[Node]]:
        groups = defaultdict(list)
        for node in sorted(nodes, key=self._program.order.__getitem__):
            groups[self._scope(node)].append(node)
        return groups

    def _place(self, nodes: Sequence[Node]) -> Place:
        """Before the first of these nodes of one scope. Reports name a product's line, if there is one."""
        scope, real = self._scope(nodes[0]), self._program.real
        named = next((node for node in nodes if node.name in PRODUCTS), nodes[0])
        return Place(scope, scope.positions[real[nodes[0]]], real[named].origin)


def _traced_once(traces: dict, run: Any, make_op: Any, static: tuple, *args: Any, dtype: Any) -> Any:
    """`run(op, *static, *args)`. The layers of one program that have equal ops share a trace."""
    op = make_op(dtype)
    key = run, static, type(op), key_of(vars(op))
    if key not in traces:
        traces[key] = jax.jit(functools.partial(run, op, *static), inline=jax.Inline.JAX_EARLY)
    return traces[key](*args)


def _first(count: int, fn: Callable[..., list[jax.Array]], *args: Any, **params: Any) -> list[jax.Array]:
    return fn(*args, **params)[:count]


def _run_forward(op: FusedOp, *inputs: jax.Array) -> list[jax.Array]:
    out, residuals = op.with_residuals(*inputs)
    return [out, *residuals]


def _run_vjp(
    rewrite: Any, origin: Origin | None, slots: Sequence[int | None], *args: jax.Array
) -> list[jax.Array]:
    *inputs, cotangent = args

    def run(moving: dict[int, jax.Array]) -> jax.Array:
        given = [x if slot is None else moving[slot] for slot, x in zip(slots, inputs, strict=True)]
        if origin is None:
            return rewrite(*given)
        stack = source_info_util.current_name_stack() + origin.name_stack
        with source_info_util.user_context(origin.traceback, name_stack=stack):
            return rewrite(*given)

    moving = {slot: x for slot, x in zip(slots, inputs, strict=True) if slot is not None}
    return jax.tree.leaves(jax.vjp(run, moving)[1](cotangent))


def _run_pullback(op: FusedOp, slots: tuple[int | None, ...], *args: jax.Array) -> list[jax.Array]:
    """`slots` gives, for each of the op's inputs, the result that its cotangent adds to."""
    inputs, (cotangent, out, *residuals) = args[: len(slots)], args[len(slots) :]
    wanted = tuple(slot is not None for slot in slots)
    parts = op.pullback(inputs, out, tuple(residuals), cotangent, wanted)
    totals: dict[int, jax.Array] = {}
    for slot, part in zip((slot for slot in slots if slot is not None), parts, strict=True):
        totals[slot] = totals[slot].astype(jnp.float32) + part if slot in totals else part
    return [totals[slot] for slot in sorted(totals)]
