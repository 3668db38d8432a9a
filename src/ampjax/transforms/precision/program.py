"""A graph and all its bodies as one dataflow network, for analyses that see through calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from ampjax.core import calls
from ampjax.core.fused import FusedProduct
from ampjax.core.graph import Graph, Node, Value, nominal
from ampjax.core.origin import Origin
from ampjax.core.primitives import MOVES, PRODUCTS, names
from ampjax.policy import Policy

F32 = jnp.dtype("float32")

# Storing a smaller array in half saves nothing worth a rounding.
LARGE = 4096

# These keep the values of their first operand, though not how often each appears.
COPIES = MOVES | names("broadcast_in_dim convert_element_type reduce_precision pvary tile")
_SAME_ELEMENTS = COPIES - names("slice dynamic_slice split concatenate stack unstack pad")


def is_product(node: Node) -> bool:
    return node.name in PRODUCTS or isinstance(node.primitive, FusedProduct)


def operand_positions(product: Node) -> tuple[int, ...]:
    return product.primitive.operands if isinstance(product.primitive, FusedProduct) else (0, 1)


def operands(product: Node) -> list[Value]:
    """The inputs of a product that would be rounded to half."""
    return [product.inputs[i] for i in operand_positions(product)]


def is_inexact(value: Value) -> bool:
    return value.dtype is not None and jnp.issubdtype(value.dtype, jnp.inexact)


class Program:
    """`nodes` holds the nodes without bodies. A call is just the flows into and out of its bodies."""

    def __init__(self, graph: Graph, policy: Policy, outer: Origin | None = None):
        self.graph = graph
        self.nodes: list[Node] = []
        self.calls: list[Node] = []
        self.origin: dict[Node, Origin] = {}
        self.policy: dict[Node, Policy] = {}
        self.enclosing: dict[Node, tuple[Node, ...]] = {}
        self.users: dict[Value, list[Node]] = defaultdict(list)
        self.sources: dict[Value, list[Value]] = defaultdict(list)
        self.targets: dict[Value, list[Value]] = defaultdict(list)
        self.carried: set[Value] = set()
        self.backward: set[Node] = set()
        self.differentiated: set[Node] = set()
        by_stack: dict[Any, tuple[Policy, bool, bool]] = {}
        for node, origin in graph.walk(outer):
            if origin.name_stack not in by_stack:
                by_stack[origin.name_stack] = policy.at(origin), origin.backward, origin.differentiated
            self.policy[node], backward, differentiated = by_stack[origin.name_stack]
            self.origin[node] = origin
            if backward:
                self.backward.add(node)
            if differentiated:
                self.differentiated.add(node)
            self._connect(node)
        self.products = [node for node in self.nodes if is_product(node)]

    def _connect(self, node: Node) -> None:
        enclosing = self.enclosing.setdefault(node, ())
        if not node.bodies:
            self.nodes.append(node)
            for value in node.inputs:
                self.users[value].append(node)
            return
        self.calls.append(node)
        for body in node.bodies:
            self.enclosing.update(dict.fromkeys(body.nodes, (*enclosing, node)))
        for source, target, carried in calls.flows(node):
            self.sources[target].append(source)
            self.targets[source].append(target)
            if carried:
                self.carried.add(target)

    @property
    def graphs(self) -> list[Graph]:
        return [self.graph, *(body for call in self.calls for body in call.bodies)]

    def producer(self, value: Value) -> Node | None:
        return value.node if value.node and not value.node.bodies else None

    def upstream(
        self,
        seeds: Iterable[Value],
        through: Callable[[Node], bool],
        within: Callable[[Value], bool] = lambda value: True,
    ) -> set[Value]:
        """`seeds`, and what they are computed from by nodes that pass `through`."""

        def before(value: Value) -> Iterable[Value]:
            node = self.producer(value)
            return self.sources.get(value, ()) if node is None else node.inputs if through(node) else ()

        return set(_search(seeds, before, within))

    def downstream(
        self,
        seeds: Iterable[Value],
        through: Callable[[Node], bool],
        within: Callable[[Value], bool] = lambda value: True,
    ) -> Iterator[Value]:
        """`seeds`, and what is computed from them by nodes that pass `through`, lazily."""

        def after(value: Value) -> Iterator[Value]:
            yield from self.targets.get(value, ())
            for node in self.users.get(value, ()):
                if through(node):
                    yield from node.outputs

        return _search(seeds, after, within)

    def consumers(self, value: Value, ignoring: frozenset[str] = COPIES) -> list[Node]:
        """The nodes that do something with a value, past calls and the ops in `ignoring`."""
        copies = self.downstream([value], lambda node: node.name in ignoring)
        return [node for copy in copies for node in self.users.get(copy, ()) if node.name not in ignoring]

    def root(self, value: Value, ignoring: frozenset[str] = _SAME_ELEMENTS) -> Value:
        """The value that this one is a view of, past calls and the ops in `ignoring`."""
        while value not in self.carried:
            if value.op in ignoring and value.node and value.node.inputs:
                value = value.node.inputs[0]
            elif len(self.sources.get(value, ())) == 1:
                (value,) = self.sources[value]
            else:
                break
        return value

    def scalar(self, value: Value) -> float | None:
        """The number that fills a value, if that is known while tracing."""
        const = self.root(value).const
        known = isinstance(const, int | float | np.ndarray | np.generic) and np.ndim(const) == 0
        return float(const) if known and np.isrealobj(const) else None

    def is_broadcast(self, value: Value, node: Node) -> bool:
        """Whether an operand of an elementwise node repeats fewer numbers than the result has."""
        return (
            self.root(value, names("broadcast_in_dim reshape convert_element_type")).size < node.output.size
        )

    def repeats(self, node: Node) -> int:
        """How often a node runs, counting a loop of unknown length once."""
        count = 1
        for call in self.enclosing[node]:
            count *= nominal(call.params["length"]) if call.name == "scan" else 1
        return count


def _search(
    seeds: Iterable[Value], neighbours: Callable[[Value], Iterable[Value]], within: Callable[[Value], bool]
) -> Iterator[Value]:
    pending = list(dict.fromkeys(seeds))
    seen = set(pending)
    for value in pending:
        yield value
        for other in neighbours(value):
            if other not in seen and within(other):
                seen.add(other)
                pending.append(other)
