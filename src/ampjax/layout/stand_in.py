"""A copy of a graph that does the same arithmetic, and is safe to run on made-up data on one device."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from ampjax.core.fused import FusedProduct
from ampjax.core.graph import Graph, Macro, Node, Value
from ampjax.core.origin import Origin
from ampjax.core.primitives import names
from ampjax.core.tracing import trace
from ampjax.core.walker import evaluate

_KEPT_CALLS = names("scan remat2 custom_jvp_call custom_vjp_call")
# Without a mesh, each of these is the identity.
_PLACEMENTS = names(
    "sharding_constraint layout_constraint reshard device_put pvary psum psum_invariant pmax pmin"
)


class StandIn:
    """It prints nothing, writes no refs, waits for no other device and always ends.

    The operands of what is left out are still computed, and its results are made up. Its `graph` has the
    original's inputs. To be run, it must have been made outside any mesh context.
    """

    def __init__(self, original: Graph):
        self._nowhere = trace(jax.lax.neg, 0.0)[0].nodes[0].origin
        self._made_up: list[Node] = []
        self._kept_alive: list[Value] = []
        self._copies: dict[Node, Node] = {}
        copy = self._graph(original, [*map(_like, original.inputs)])
        outputs = [value for value in (*copy.outputs, *self._kept_alive) if value.node and _is_array(value)]
        self.graph = Graph(copy.inputs, self._made_up + copy.nodes, outputs)
        self.arguments = [value.aval for value in copy.inputs if _is_array(value)]
        self.arguments += [node.output.aval for node in self._made_up]

    def __call__(self, *arguments: Any) -> list[Any]:
        remaining = iter(arguments)
        inputs = [next(remaining) if _is_array(value) else None for value in self.graph.inputs]
        self._data = list(remaining)
        return evaluate(self.graph, inputs)

    def _make_up(self, like: Value) -> Value:
        if not _is_array(like):
            return _like(like)
        macro = Macro("made-up data", lambda index: [self._data[index]])
        self._made_up.append(Node.of(macro, [], [_like(like).aval], self._nowhere, index=len(self._made_up)))
        return self._made_up[-1].output

    def _graph(self, graph: Graph, inputs: list[Value], call: Origin | None = None) -> Graph:
        """`call` is given for a body that is being laid out in line."""
        env = dict(zip(graph.inputs, inputs, strict=True))

        def read(value: Value) -> Value:
            if value not in env:
                env[value] = (
                    Value(_like(value).aval, const=value.const)
                    if _is_literal(value)
                    else self._make_up(value)
                )
            return env[value]

        nodes: list[Node] = []
        for node in graph.nodes:
            origin = node.origin.within(call) if call else node.origin
            copy = self._copy if _can_copy(node) else self._leave_out
            env.update(zip(node.outputs, copy(node, [*map(read, node.inputs)], origin, nodes), strict=True))
        return Graph(inputs, nodes, [*map(read, graph.outputs)])

    def _copy(self, node: Node, operands: list[Value], origin: Origin, nodes: list[Node]) -> list[Value]:
        primitive = node.primitive
        if isinstance(primitive, FusedProduct) and primitive.forward:
            primitive = dataclasses.replace(primitive, forward=self._copies.get(primitive.forward))
        params = node.params | {key: None for key in ("sharding", "out_sharding") if key in node.params}
        origin = dataclasses.replace(origin, context=self._nowhere.context)
        copy = Node.of(primitive, operands, [_like(value).aval for value in node.outputs], origin, **params)
        copy.bodies = [self._graph(body, [*map(_like, body.inputs)]) for body in node.bodies]
        nodes.append(self._copies.setdefault(node, copy))
        return copy.outputs

    def _leave_out(self, node: Node, operands: list[Value], origin: Origin, nodes: list[Node]) -> list[Value]:
        """Each of its bodies runs once."""
        results = operands if node.name in _PLACEMENTS else []
        self._kept_alive += [] if node.bodies or results else operands
        for body in node.bodies:
            self._kept_alive += results
            given = operands[len(operands) - len(body.inputs) :]
            inlined = self._graph(body, self._connect(body.inputs, given), origin)
            nodes += inlined.nodes
            results = inlined.outputs
        return self._connect(node.outputs, results)

    def _connect(self, wanted: Sequence[Value], given: Sequence[Value]) -> list[Value]:
        """Each given value that has the wanted type, and made-up data for the rest."""
        if not given:
            return [*map(self._make_up, wanted)]
        connected = []
        for want, have in zip(wanted, given, strict=True):
            if (want.shape, want.dtype) == (have.shape, have.dtype):
                connected.append(have)
            else:
                self._kept_alive.append(have)
                connected.append(self._make_up(want))
        return connected


def _is_array(value: Value) -> bool:
    return value.dtype is not None


def _is_literal(value: Value) -> bool:
    """A JAX array may be a tracer, or live on other devices."""
    return _is_array(value) and not isinstance(value.const, jax.Array)


def _like(value: Value) -> Value:
    """A new value of this type, on no mesh."""
    if not _is_array(value):
        return Value(value.aval)
    return Value(jax.core.ShapedArray(value.shape, value.dtype, weak_type=value.aval.weak_type))


def _can_copy(node: Node) -> bool:
    if node.effectful or node.name in _PLACEMENTS or "axis_name" in node.params:
        return False
    if node.bodies:
        read = (value for body in node.bodies for inner in body.nodes for value in inner.inputs)
        returned = (value for body in node.bodies for value in body.outputs)
        closed = not any(isinstance(value.const, jax.Array) for value in (*read, *returned))
        return node.name in _KEPT_CALLS and closed and all(_can_copy(n) for b in node.bodies for n in b.nodes)
    if node.name == "custom_linear_solve":  # It may hide a while loop.
        return False
    # Code that cannot be edited has the mesh in its types.
    opaque = isinstance(node.primitive, Macro) or any("jaxpr" in key for key in node.params)
    return not opaque or all(value.aval.sharding.mesh.empty for value in (*node.inputs, *node.outputs))
