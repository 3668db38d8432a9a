"""A jaxpr as an editable graph. Passes edit it in place and keep it well typed."""

from __future__ import annotations

import dataclasses
import functools
import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from ampjax.core import compat
from ampjax.core.origin import Origin


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An input of a graph, an output of `node`, or a constant.

    A constant belongs to no graph. It is a tracer where the traced function closed over one.
    """

    aval: Any
    node: Node | None = None
    const: Any = None

    @property
    def op(self) -> str | None:
        return self.node.name if self.node else None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def dtype(self) -> Any:
        """The dtype of an array; None for a ref or a token."""
        return self.aval.dtype if isinstance(self.aval, jax.core.ShapedArray) else None

    @property
    def size(self) -> int:
        """The number of elements, with each symbolic dimension taken to be large."""
        return _size(self.shape)

    def __repr__(self) -> str:
        return f"<{self.op or ('input' if self.const is None else 'const')}: {self.aval.str_short()}>"


@functools.lru_cache(4096)
def _size(shape: tuple[Any, ...]) -> int:
    return math.prod(map(nominal, shape))


def nominal(dim: Any) -> int:
    """A dimension as a number that rules can compare, even under `jax.export`."""
    return 1024 if jax.export.is_symbolic_dim(dim) else dim


def is_local(*avals: Any) -> bool:
    """Whether arrays are on no mesh and have no symbolic dimension, so that they can be rearranged freely."""
    return all(aval.sharding.mesh.empty and isinstance(aval.size, int) for aval in avals)


@dataclasses.dataclass(frozen=True)
class Macro:
    """A node's operation given as a JAX function: `fn(*inputs, **params)` returns a sequence."""

    name: str
    fn: Callable[..., Sequence[Any]]


class CallPrimitive(Primitive):
    """A primitive of ampjax's own that means "run `params["jaxpr"]`". Passes rewrite that body."""

    multiple_results = True

    def __init__(self, name: str):
        super().__init__(name)
        compat.check_through(self)


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One equation. `bodies` holds the sub-graphs of a call or loop; `calls.py` says how they connect."""

    primitive: Any  # A JAX primitive or a Macro.
    params: dict[str, Any]
    inputs: list[Value]
    origin: Origin
    outputs: list[Value] = dataclasses.field(default_factory=list)
    bodies: list[Graph] = dataclasses.field(default_factory=list)
    effectful: bool = False
    # Custom derivative rules are traced only if they are used, so their rewrite has to wait too.
    # It is given the rule's graph and its kind: "jvp", "fwd" or "bwd".
    rewrite_rule: Callable[[Graph, str], None] | None = None

    @classmethod
    def of(
        cls, primitive: Any, inputs: Sequence[Value], avals: Sequence[Any], origin: Origin, /, **params: Any
    ) -> Node:
        """A new node with outputs of the given types. The caller puts it into a graph."""
        node = cls(primitive, params, list(inputs), origin)
        node.outputs = [Value(aval, node) for aval in avals]
        return node

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def __repr__(self) -> str:
        return f"<{self.name} {self.inputs} -> {[v.aval.str_short() for v in self.outputs]}>"


@dataclasses.dataclass(eq=False, slots=True)
class Graph:
    """Nodes in an order in which they can run."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def walk(self, outer: Origin | None = None) -> Iterator[tuple[Node, Origin]]:
        """Every node at every depth, a call before its bodies, with its origin seen from the top."""
        for node in self.nodes:
            origin = node.origin.within(outer)
            yield node, origin
            for body in node.bodies:
                yield from body.walk(origin)

    def users(self) -> defaultdict[Value, list[Node]]:
        """The nodes of this graph that read each value, once per operand. Outputs do not count."""
        users = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                users[value].append(node)
        return users

    def substitute(self, new: Mapping[Value, Value]) -> None:
        """Makes every reader of an old value read the new one."""
        for node in self.nodes:
            node.inputs = [new.get(v, v) for v in node.inputs]
        self.outputs = [new.get(v, v) for v in self.outputs]

    def prune(self) -> None:
        """Drops the nodes that have no effect and that no output needs."""
        self.nodes = self._needed(self.outputs, set(), effects=True)

    def between(self, inputs: list[Value], outputs: list[Value]) -> Graph:
        """The part that computes some values from some others. It shares this graph's nodes."""
        return Graph(inputs, self._needed(outputs, set(inputs), effects=False), outputs)

    def _needed(self, outputs: list[Value], given: set[Value], effects: bool) -> list[Node]:
        live, kept = set(outputs) - given, []
        for node in reversed(self.nodes):
            if (effects and node.effectful) or not live.isdisjoint(node.outputs):
                kept.append(node)
                live.update([v for v in node.inputs if v not in given] if given else node.inputs)
        return kept[::-1]

    def dependencies(self) -> tuple[list[int], defaultdict[int, list[int]]]:
        """By position: how many nodes each must wait for, and which nodes wait for it."""
        position = {node: i for i, node in enumerate(self.nodes)}
        waits_for, followers, last_effect = [], defaultdict(list), None
        for i, node in enumerate(self.nodes):
            before = {position[v.node] for v in node.inputs if v.node}
            if node.effectful:
                before |= set() if last_effect is None else {last_effect}
                last_effect = i
            waits_for.append(len(before))
            for j in before:
                followers[j].append(i)
        return waits_for, followers

    def sort(self) -> None:
        """Restores a runnable order after an edit, moving nodes no more than it must."""
        waits_for, followers = self.dependencies()
        ready, order = [i for i, count in enumerate(waits_for) if not count], []
        while ready:
            i = heapq.heappop(ready)
            order.append(self.nodes[i])
            for j in followers[i]:
                waits_for[j] -= 1
                if not waits_for[j]:
                    heapq.heappush(ready, j)
        if len(order) != len(self.nodes):
            raise ValueError("An edit left a cycle in the graph.")
        self.nodes = order
