"""A graph and all its bodies as one flat graph, which is what patterns are matched on.

JAX scatters a differentiated function: invariants are hoisted out of a scan, and residuals leave one
scan, cond or shard_map to enter another. Here a value that crosses such a boundary is simply itself.
"""

from __future__ import annotations

import dataclasses
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from ampjax.core import calls
from ampjax.core.graph import CallPrimitive, Graph, Macro, Node, Value
from ampjax.core.origin import Origin
from ampjax.transforms.patterns.rectifiers import is_relu
from ampjax.transforms.patterns.terms import Terms, View, source_axes

_JAX = os.path.dirname(jax.__file__) + os.sep

# What happens to a value at a boundary that it cannot simply cross. These never run.
_STACK, _SLICE, _GATHER, _SHARD, _BRANCHES, RESULT = (
    Macro(name, list) for name in ("scan", "scan input", "shard_map", "shard_map input", "cond", "result")
)


@dataclasses.dataclass(eq=False)
class Scope:
    """One graph of the real program: the top one, or body number `branch` of `call`."""

    graph: Graph
    parent: Scope | None = None
    call: Any = None
    branch: int = 0
    origin: Any = None  # Of the call, seen from the top.
    loops: int = 0  # How many loops enclose it.
    selector: View | None = None  # The index of a cond.
    positions: dict[Node, int] = dataclasses.field(default_factory=dict)
    values: defaultdict[int, list[tuple[Value, View]]] = dataclasses.field(
        default_factory=lambda: defaultdict(list)
    )

    def ancestry(self) -> list[Scope]:
        """This scope and those round it, innermost first."""
        return [self, *self.parent.ancestry()] if self.parent else [self]


class Program:
    """Flat copies of a graph's nodes, with origins seen from the top. Patterns only read it."""

    def __init__(self, graph: Graph, paths: Mapping[Value, str]):
        self.terms = Terms()
        self.views: dict[Value, View] = {}
        self.scopes: list[Scope] = []
        self.homes: dict[Value, Scope] = {}
        self.real: dict[Node, Node] = {}
        self.cache: dict[Any, Any] = {}  # For what patterns work out about terms.
        self.replaced: set[int] = set()  # The terms of the outputs of the matches that were swapped.
        self._inside: dict[Value, Value] = {}
        self.nodes: list[Node] = []  # Dead ones too: a gradient may leave only part of a region live.
        top = Scope(graph)
        inputs = {v: self._fresh(v, top) for v in graph.inputs}
        self.paths = {flat: paths[v] for v, flat in inputs.items() if v in paths}  # Of the weights.
        outputs = self._add_scope(top, list(inputs.values()))
        self._keep(outputs, None)
        live = Graph([], self.nodes, [])
        live.prune()
        self.order = {node: i for i, node in enumerate(self.nodes)}
        self._users, self._dead_or_live_users = live.users(), Graph([], self.nodes, []).users()
        self._equals: defaultdict[int, list[Value]] = defaultdict(list)
        for value in self._users:
            self._equals[self.views[value].term].append(value)

    def users(self, value: Value, dead: bool = False) -> list[Node]:
        """The nodes that read a value, in any scope, forward and backward: live ones, unless `dead`."""
        return (self._dead_or_live_users if dead else self._users).get(value, [])

    def sole_use(self, value: Value) -> Node | None:
        """The one forward use of a node's output. If there are more, their cotangents are summed at it."""
        assert value.node
        backward = value.node.origin.backward
        for users in self._users, self._dead_or_live_users:
            if uses := [n for n in users.get(value, ()) if not n.outputs or n.origin.backward == backward]:
                # What remat recomputes is the same use again.
                distinct = {self.views[n.output].term if n.outputs else n for n in uses}
                return uses[0] if len(distinct) == 1 else None
        return None

    def equals(self, term: int) -> list[Value]:
        """Every live value that is a view of `term`."""
        return self._equals.get(term, [])

    def definitions(self, term: int) -> list[Node]:
        """The live nodes that compute a term, as opposed to rearranging it."""
        return [v.node for v in self.equals(term) if v.node in self.real and source_axes(v.node) is None]

    def inside(self, value: Value) -> Value:
        """Steps into a `custom_jvp` of JAX's own, such as softmax, whose rule is its true derivative.

        The values in there have terms but no users. Any other value is returned as it is.
        """
        return self._inside.get(value, value)

    def _add_scope(self, scope: Scope, args: Sequence[Value]) -> list[Value]:
        self.scopes.append(scope)
        env: dict[Value, Value] = {}

        def define(real: Sequence[Value], flat: Sequence[Value]) -> None:
            for value, copy in zip(real, flat, strict=True):
                env[value] = copy
                scope.values[self.views[copy].term].append((value, self.views[copy]))

        define(scope.graph.inputs, args)
        for position, node in enumerate(scope.graph.nodes):
            scope.positions[node] = position
            origin = node.origin.within(scope.origin) if scope.origin else node.origin
            define(node.outputs, self._add(node, [self._read(v, env) for v in node.inputs], origin, scope))
        return [self._read(v, env) for v in scope.graph.outputs]

    def _read(self, value: Value, env: dict[Value, Value]) -> Value:
        if value.const is None:
            return env[value]
        self.views[value] = self.terms.constant(value)
        return value

    def _add(self, node: Node, args: list[Value], origin: Origin, scope: Scope) -> list[Value]:
        if not node.bodies:
            return self._add_whole(node, args, origin, scope)

        def body(branch: int = 0) -> Scope:
            loops = scope.loops + (node.name in calls.LOOPS)
            return Scope(node.bodies[branch], scope, node, branch, origin, loops)

        if node.name in ("jit", "remat2"):
            return self._add_scope(body(), args)
        if node.name == "scan":
            return self._add_scan(body(), args)
        if node.name == "shard_map":
            return self._add_shard_map(body(), args)
        if node.name == "cond":
            return self._add_cond([body(i) for i in range(len(node.bodies))], args)
        outputs = self._add_whole(node, args, origin, scope)
        if not (isinstance(node.primitive, CallPrimitive) or jax_rule(node)):
            for inner in map(body, range(len(node.bodies))):
                known = _constant_inputs(inner, args)
                inputs = [known.get(v) or self._fresh(v, inner) for v in inner.graph.inputs]
                self._keep(self._add_scope(inner, inputs), origin)
        return outputs

    def _add_whole(self, node: Node, args: list[Value], origin: Origin, scope: Scope) -> list[Value]:
        flat = self._copy(node, args, origin)
        self.real[flat] = node
        for value in flat.outputs:
            self.homes[value] = scope
        self.nodes.append(flat)
        return flat.outputs

    def _copy(self, node: Node, args: list[Value], origin: Origin) -> Node:
        flat = Node(node.primitive, dict(node.params), args, origin, [], node.bodies, node.effectful)
        flat.outputs = [Value(v.aval, flat) for v in node.outputs]
        if node.bodies and jax_rule(node):
            (body,) = node.bodies
            env = dict(zip(body.inputs, args, strict=True))
            for inner in body.nodes:
                copy = self._copy(inner, [self._read(v, env) for v in inner.inputs], origin)
                env.update(zip(inner.outputs, copy.outputs, strict=True))
            self._inside.update(zip(flat.outputs, (self._read(v, env) for v in body.outputs), strict=True))
        self.views.update(zip(flat.outputs, self.number(flat, [self.views[v] for v in args]), strict=True))
        return flat

    def number(self, node: Node, views: Sequence[View]) -> list[View]:
        """The views of a node's outputs, were its operands `views`."""
        if rule := node.bodies and jax_rule(node):
            (body,) = node.bodies
            env = dict(zip(body.inputs, views, strict=True))
            for inner in body.nodes:
                operands = [env.get(v) or self.terms.constant(v) for v in inner.inputs]
                env.update(zip(inner.outputs, self.number(inner, operands), strict=True))
            results = [env.get(v) or self.terms.constant(v) for v in body.outputs]
            return [View(self.terms.named((rule, term), ()).term, axes) for term, axes in results]
        # Two custom rules may differ where their values agree.
        if node.effectful or node.bodies or node.name == "rng_uniform":
            return [self.terms.fresh(v) for v in node.outputs]
        return self.terms.results(node, views)

    def _add_scan(self, body: Scope, args: list[Value]) -> list[Value]:
        scan, origin = body.call, body.origin
        consts, carry = scan.params["num_consts"], scan.params["num_carry"]
        inputs = args[:consts] + [self._fresh(v, body) for v in body.graph.inputs[consts : consts + carry]]
        # Iteration i of one scan sees what iteration i of another stacked, if they are nested as deeply.
        for outside, inside in zip(args[consts + carry :], body.graph.inputs[consts + carry :], strict=True):
            inputs.append(
                self._enter(_SLICE, _STACK, outside, inside, body, (body.loops, scan.params["length"]))
            )
        outputs = self._add_scope(body, inputs)
        self._keep(args[consts : consts + carry] + outputs[:carry], origin)
        assert body.parent
        return [self._fresh(v, body.parent) for v in scan.outputs[:carry]] + [
            self._boundary(
                _STACK, [inside], outside, body.parent, origin, (body.loops, scan.params["length"])
            )
            for inside, outside in zip(outputs[carry:], scan.outputs[carry:], strict=True)
        ]

    def _add_shard_map(self, body: Scope, args: list[Value]) -> list[Value]:
        params = body.call.params
        mesh = params["mesh"], params["newly_manual_axes"]
        operands = zip(args, body.graph.inputs, params["in_specs"], strict=True)
        inputs = [self._enter(_SHARD, _GATHER, x, inside, body, (mesh, spec)) for x, inside, spec in operands]
        results = zip(self._add_scope(body, inputs), body.call.outputs, params["out_specs"], strict=True)
        assert body.parent
        return [
            self._boundary(_GATHER, [x], outside, body.parent, body.origin, (mesh, spec))
            for x, outside, spec in results
        ]

    def _add_cond(self, branches: list[Scope], args: list[Value]) -> list[Value]:
        index, *operands = args
        self._keep([index], branches[0].origin)
        results = []
        for body in branches:
            body.selector = self.views[index]
            # A cond on the same index took the same branch.
            chosen = [_made_by(v, _BRANCHES, (body.selector, len(branches))) for v in operands]
            inputs = [n.inputs[body.branch] if n else v for n, v in zip(chosen, operands, strict=True)]
            results.append(self._add_scope(body, inputs))
        assert body.parent
        return [
            self._boundary(_BRANCHES, each, outside, body.parent, body.origin, (body.selector, len(branches)))
            for outside, *each in zip(body.call.outputs, *results, strict=True)
        ]

    def _enter(
        self, kind: Macro, inverse: Macro, outside: Value, inside: Value, body: Scope, how: Any
    ) -> Value:
        if node := _made_by(outside, inverse, how):
            return node.inputs[0]
        return self._boundary(kind, [outside], inside, body, body.origin, how)

    def _boundary(
        self, kind: Macro, args: list[Value], real: Value, scope: Scope, origin: Origin, how: Any
    ) -> Value:
        node = Node.of(kind, args, [real.aval], origin, how=how)
        key = (kind, how, *((self.views[v], v.shape) for v in args))
        self.views[node.output] = self.terms.named(key, real.shape)
        self.homes[node.output] = scope
        self.nodes.append(node)
        return node.output

    def _fresh(self, real: Value, scope: Scope) -> Value:
        value = Value(real.aval)
        self.views[value], self.homes[value] = self.terms.fresh(value), scope
        return value

    def _keep(self, values: list[Value], origin: Any) -> None:
        self.nodes.append(Node(RESULT, {}, values, origin, effectful=True))


def _made_by(value: Value, kind: Macro, how: Any) -> Node | None:
    node = value.node
    return node if node and node.primitive is kind and node.params["how"] == how else None


def _constant_inputs(body: Scope, args: list[Value]) -> dict[Value, Value]:
    """The inputs of a while loop's body that never change, each with its operand."""
    if body.call.name != "while" or body.branch == 0:
        return {}
    start, count = body.call.params["cond_nconsts"], body.call.params["body_nconsts"]
    return dict(zip(body.graph.inputs, args[start : start + count], strict=False))


def jax_rule(node: Node) -> str | None:
    """Where the rule of a `custom_jvp` is defined, if JAX itself wrote both that and the function."""
    if node.name != "custom_jvp_call" or node.effectful:
        return None
    function = node.params["call_jaxpr"].debug_info.func_filename or ""
    info = node.params["jvp_jaxpr_fun"].debug_info
    rule = info.func_filename or ""
    # `defjvps` hides anyone's rule behind a function of JAX's.
    own = function.startswith(_JAX) and rule.startswith(_JAX) and not rule.endswith("custom_derivatives.py")
    return info.func_src_info if own else "relu" if is_relu(node) else None
