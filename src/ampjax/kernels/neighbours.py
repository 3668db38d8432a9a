"""Where XLA does better than a kernel, because it can fuse a group with what is round it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

import jax
from jax import lax

from ampjax.core.graph import Graph, Node, Value
from ampjax.core.primitives import ELEMENTWISE, MOVES, names
from ampjax.core.tracing import splice
from ampjax.kernels import tiling
from ampjax.kernels.group import Group, Kind
from ampjax.kernels.projections import as_product
from ampjax.kernels.tiling import Declined
from ampjax.kernels.vocabulary import REDUCTIONS, flatten, is_broadcast

_FUSIBLE = (
    ELEMENTWISE
    | (MOVES - names("sharding_constraint reshard"))
    | names("broadcast_in_dim iota gather scatter-add dynamic_update_slice argmax argmin custom_jvp_call")
    | REDUCTIONS.keys()
)
_FREE = names("reshape squeeze")
# What cuBLAS and cuDNN apply to a result before they store it: a bias, a residual and a relu.
_EPILOGUE = names("add max convert_element_type")


def updates(graph: Graph) -> set[Node]:
    """The optimizer's elementwise work. XLA does it in place, and a kernel would need copies."""
    found: set[Node] = set()
    gradients: set[Value] = set()
    for node in graph.nodes:
        if node.origin.backward or any(origin.backward for body in node.bodies for _, origin in body.walk()):
            gradients.update(node.outputs)
        elif node.name in _FUSIBLE and not (node.origin.differentiated or gradients.isdisjoint(node.inputs)):
            found.add(node)
            gradients.update(node.outputs)
    return found


def epilogues(graph: Graph) -> set[Node]:
    """The bias, residual and relu that cuDNN applies as it writes a convolution's result."""
    users, found = graph.users(), set[Node]()
    for convolution in graph.nodes:
        if _product(convolution) != "conv_general_dilated":
            continue
        value, terms = convolution.output, 0
        while len(users[value]) == 1 and (node := users[value][0]) not in found:
            is_sum = node.name in ("add", "add_any")
            if (terms := terms + is_sum) > 2 or not (is_sum or (terms and _is_relu(node))):
                break
            found.add(node)
            value = node.output
            if not is_sum:
                break
    return found


def keep_products_apart(graph: Graph, kernels: Iterable[Node]) -> None:
    """XLA joins matmuls that share an operand. It would then take a pass to slice a kernel's input out."""
    read = {_before_reshapes(value).node for kernel in kernels for value in kernel.inputs}
    dots = [node for node in graph.nodes if _product(node) == "dot_general" and not node.origin.backward]
    sharers = Counter(dot.inputs[0] for dot in dots)
    copies: dict[Value, Value] = {}
    for dot in filter(read.__contains__, dots):
        if sharers[shared := dot.inputs[0]] > 1:
            sharers[shared] -= 1
            last = copies.get(shared, shared)
            dot.inputs[0] = copies[shared] = splice(_apart, [last], dot.origin, graph.nodes)[0]
    graph.sort()


@jax.custom_jvp
def _apart(x: jax.Array) -> jax.Array:
    return lax.optimization_barrier(x)


_apart.defjvps(lambda tangent, *_: tangent)  # With no barrier, cuBLAS sums the cotangents as it writes them.


def _is_relu(node: Node) -> bool:
    body = flatten(node.bodies[0]).nodes if node.name == "custom_jvp_call" else [node]
    return [inner.name for inner in body] == ["max"]


def _product(node: Node | None) -> str | None:
    """The primitive of a matmul or convolution, or of the first one inside a custom derivative."""
    if node and node.name == "custom_jvp_call":
        return next(filter(None, map(_product, node.bodies[0].nodes)), None)
    return as_product(node)[0] if node else None


def _is_fusible(node: Node) -> bool:
    return node.name in _FUSIBLE and not _product(node)


class Neighbours:
    """`sliced` are the inputs and outputs that a loop takes from, or puts into, a larger array."""

    def __init__(self, graph: Graph, groups: Iterable[Group], sliced: Collection[Value]):
        self._users, self._outputs, self._sliced = graph.users(), set(graph.outputs), sliced
        self._grouped = {member.node for group in groups for member in group.members}

    def check(self, group: Group, operations: Iterable[str]) -> None:
        """Raises `Declined` if a kernel would add a pass over memory. One that reduces rows saves more."""
        if group.row:
            return
        inputs = [value for value in group.inputs if group.is_full(value)]
        for value in inputs:
            source = _before_reshapes(value)
            if is_broadcast(source) or self._is_stored(source):
                continue
            if source in self._sliced or (source.node and self._fuses(source.node, source is value)):
                raise Declined(f"XLA fuses it with the {source.op or 'slice'} before it")
        own = {member.node for member in group.members}
        full = list(filter(group.is_full, group.axes))
        if not any(map(self._is_stored, full)) and group.sides:
            raise Declined("it only reduces, which XLA too does in one pass")
        for value in full:
            readers = [(node, direct) for node, direct in self._readers(value) if node not in own]
            if value in self._sliced and not readers:
                raise Declined("XLA writes it straight into the loop's stacked result")
            if readers and not self._is_stored(value) and all(self._fuses(*pair) for pair in readers):
                raise Declined(f"XLA fuses it with the {readers[0][0].name} after it")
        if group.kind != Kind.ELEMENTWISE:
            return
        if math.prod(group.domain) >= tiling.THREADS and tiling.choose(group).widened_bytes(group):
            raise Declined("its rows are narrow, so a kernel would take two launches to XLA's one")
        after_product = any(_product(_before_reshapes(value).node) for value in inputs)
        if after_product and _EPILOGUE.issuperset(operations):
            raise Declined("the library can do it as part of the product before it")

    def _fuses(self, node: Node, direct: bool) -> bool:
        """Two groups that touch were parted by a reduction or a cycle, which would stop XLA too."""
        return _is_fusible(node) and not (direct and node in self._grouped)

    def _is_stored(self, value: Value) -> bool:
        leaves = value in self._outputs and value not in self._sliced
        return leaves or any(not _is_fusible(node) for node, _ in self._readers(value))

    def _readers(self, value: Value) -> Iterator[tuple[Node, bool]]:
        """Each with whether it reads the value itself, and not a reshaped one."""
        pending = [value]
        for view in pending:
            for node in self._users[view]:
                if node.name in _FREE:
                    pending.append(node.output)
                else:
                    yield node, view is value


def _before_reshapes(value: Value) -> Value:
    while value.node and value.op in _FREE:
        value = value.node.inputs[0]
    return value
