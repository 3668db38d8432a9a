"""Which of a scan's matmuls run before it, in it and after it.

A step with few rows spends its time reading its weights, and adding to their gradients. One matmul for all
the steps does each of those once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import jax.numpy as jnp

from ampjax.core import calls, devices
from ampjax.core.fused import HalfProduct
from ampjax.core.graph import Node, Value
from ampjax.core.primitives import MOVES, PRODUCTS, names
from ampjax.ops.scaling import lacks_range
from ampjax.transforms.precision.program import is_inexact
from ampjax.transforms.recompute import is_cheap

_SMALLEST_WEIGHT = 1024
# A step's operand and result, for each element of the weight. A CPU has no launches to save.
_MOST_ACTIVATIONS, _MOST_ON_A_CPU = 2, 0.5
_MOST_GROWTH = 2  # What is kept for all steps, for each byte that the scan already reads or writes so.

_PRODUCTS = PRODUCTS | {"half_product"}
_PLAIN = _PRODUCTS | names("gather iota pvary recomputed cast_earlier")
_ADDITIONS = names("add add_any")
_CASTS = names("convert_element_type reduce_precision")
_LINEAR = _ADDITIONS | (MOVES - names("pad dynamic_slice stop_gradient")) | names("convert_element_type neg")


class Schedule:
    """`early`, `late` and `summed` products leave the loop. So may a `recurrent` one's weight gradient.

    The loop emits `stacked`, and no longer carries the `totals`, whose terms are the `summed` nodes.
    """

    def __init__(self, scan: Node, may_move: Callable[[Node], bool], differentiated: bool):
        (self.body,) = scan.bodies
        self.options = {key: scan.params[key] for key in ("length", "reverse", "unroll")}
        self.constants = [inside for _, inside in calls.loop_constants(scan)]
        self.state = dict(calls.loop_state(scan))
        self.xs = self.body.inputs[len(self.constants) + len(self.state) :]
        self.ys = self.body.outputs[len(self.state) :]
        self._may_move, self._users = may_move, self.body.users()
        self.invariant = self._reach(self.constants, _is_plain)

        known = self._reach([*self.invariant, *self.xs], self._is_movable)
        self.early = [node for node in self.body.nodes if self._is_thin(node) and node.output in known]
        if not self._fits(
            self._upstream((n.output for n in self.early), self.invariant), [*self.xs, *self.ys]
        ):
            self.early, known = [], self._reach([*self.invariant, *self.xs], is_cheap)
        self._defer(known)
        self.carried = [v for v in self.state if v not in self.totals]
        self.series = [*self.xs, *(node.output for node in self.early)]
        staying = [n for n in self.body.nodes if self._is_thin(n) and n not in (*self.early, *self.late)]
        worthwhile = not differentiated and self._fits(staying, [*self.series, *self.ys])
        self.recurrent = {node: self._operands(node) for node in staying if worthwhile}

    @property
    def room(self) -> float:
        """How many examples a `vmap` may add."""
        products = filter(self._is_thin, self.body.nodes)
        return min(
            _room(next(filter(self._is_fixed, n.inputs)), [self._operands(n)[0], n.output]) for n in products
        )

    def _operands(self, product: Node) -> tuple[Value, set[Value]]:
        """Its rows, and all that its weight is made from."""
        (rows,) = (v for v in product.inputs if not self._is_fixed(v))
        weights = [v for v in product.inputs if v is not rows]
        return rows, {*weights, *(v for node in self._upstream(weights, set()) for v in node.inputs)}

    def _defer(self, known: set[Value]) -> None:
        """Plans what follows the loop. The `known` values can be computed outside it."""
        terms = {before: found for before in self.state if (found := self._terms(before))}
        self.totals, self.summed = list(terms), list(dict.fromkeys(n for t in terms.values() for n in t))
        operands = dict.fromkeys(v for node in self.summed for v in node.inputs)
        needed = self._upstream([*self.ys, *operands], known)
        carried = (after for before, after in self.state.items() if before not in terms)
        stuck = (v for node in needed if not self._is_movable(node) for v in node.outputs)
        inside = set(self._upstream([*carried, *stuck], known))
        after: list[Node] = []
        made_after: set[Value] = set()
        for node in (node for node in needed if node not in inside):
            follows = not made_after.isdisjoint(node.inputs) or (
                node.name in _CASTS and node.inputs[0] in operands
            )
            if follows or self._is_thin(node):
                after.append(node)
                made_after.update(node.outputs)
        if not self._fits([*after, *self.summed], [*self.xs, *self.ys]):
            self.totals, self.summed, after, made_after, operands = [], [], [], set(), {}
        self.late = list(filter(self._is_thin, after))
        read = dict.fromkeys([*self.ys, *operands, *(v for node in after for v in node.inputs)])
        self.stacked = [v for v in read if v.const is None and v not in known and v not in made_after]

    def _terms(self, before: Value) -> list[Node]:
        """The products that a carry is the sum of, if nothing reads it on the way."""
        total, pending = before, list[Value]()
        while total is not self.state[before]:
            users = self._users[total]
            if len(users) != 1 or users[0].name not in _ADDITIONS or total in self.body.outputs:
                return []
            pending += (v for v in users[0].inputs if v is not total)
            total = users[0].output
        if self._users[total] or self.body.outputs.count(total) > 1:
            return []
        terms = []
        for value in pending:
            if not (node := value.node) or not _has_room_for_a_sum(value):
                return []
            rounds = (
                node.name == "convert_element_type" and value.dtype.itemsize < node.inputs[0].dtype.itemsize
            )
            if self._is_summable(node) or self._sums_an_operand(node):
                terms.append(node)
            elif node.name in _LINEAR and not rounds:
                pending += (v for v in dict.fromkeys(node.inputs) if v not in pending)
            else:
                return []
        return terms

    def _is_summable(self, node: Node) -> bool:
        product = (
            node.primitive.product.primitive if isinstance(node.primitive, HalfProduct) else node.primitive
        )
        varies = not any(map(self._is_fixed, node.inputs))
        return product.name == "dot_general" and varies and self._pays(node, node.output, node.inputs)

    def _sums_an_operand(self, node: Node) -> bool:
        """Whether it is a bias's gradient, from the cotangent that is kept for the weight's."""
        value = node.inputs[0] if node.name == "reduce_sum" else None
        while value and not any(map(self._is_summable, self._users[value])):
            value = value.node.inputs[0] if value.node and value.op in _CASTS else None
        return value is not None

    def _is_thin(self, node: Node) -> bool:
        """Whether a node multiplies a few rows by a weight."""
        if node.name not in _PRODUCTS or not all(map(is_inexact, node.inputs)):  # vmap refuses a ragged dot.
            return False
        rows, weights = ([v for v in node.inputs if self._is_fixed(v) == fixed] for fixed in (False, True))
        return len(rows) == 1 and bool(weights) and self._pays(node, weights[0], [*rows, node.output])

    def _pays(self, product: Node, weight: Value, activations: list[Value]) -> bool:
        return _room(weight, activations) >= 1 and weight.size >= _SMALLEST_WEIGHT and self._may_move(product)

    def _is_fixed(self, value: Value) -> bool:
        return value in self.invariant or value.const is not None

    def _is_movable(self, node: Node) -> bool:
        return self._is_thin(node) if node.name in _PRODUCTS else _is_plain(node)

    def _fits(self, nodes: list[Node], held: list[Value]) -> bool:
        """Whether there is room for all steps of some nodes, beside what is `held` for all steps anyway."""
        products = [n for n in nodes if self._is_thin(n) or self._is_summable(n)]
        stored = {v for n in products for v in (*n.inputs, *n.outputs * self._is_thin(n))}
        between = (_bytes(n.outputs) for n in nodes if n not in products)
        new = _bytes(v for v in stored.difference(held) if not self._is_fixed(v))
        return max(new, *between, 0) <= _MOST_GROWTH * _bytes(set(held))

    def _reach(self, given: Iterable[Value], through: Callable[[Node], bool]) -> set[Value]:
        """`given`, and what nodes that pass `through` compute from nothing else."""
        found = set(given)
        for node in self.body.nodes:
            if all(v in found or v.const is not None for v in node.inputs) and through(node):
                found.update(node.outputs)
        return found

    def _upstream(self, values: Iterable[Value], given: set[Value]) -> list[Node]:
        return self.body.between(list(given), list(values)).nodes


def _room(weight: Value, activations: list[Value]) -> float:
    """How many times as many rows would still be few."""
    most = _MOST_ON_A_CPU if devices.on_cpu() else _MOST_ACTIVATIONS
    return most * weight.size / max(sum(v.size for v in activations), 1)


def _is_plain(node: Node) -> bool:
    """Anything else may hide a custom backward rule, which must see each step's cotangent on its own."""
    return is_cheap(node) or node.name in _PLAIN


def _has_room_for_a_sum(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating) and not lacks_range(value.dtype)


def _bytes(values: Iterable[Value]) -> int:
    return sum(v.size * v.dtype.itemsize for v in values)
