"""Where XLA does better than a kernel, because it can fuse a group with what is round it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

import jax
from jax import lax

from ampjax.core.fused import HalfProduct
from ampjax.core.graph import Graph, Node, Value
from ampjax.core.primitives import COMPARISONS, ELEMENTWISE, MOVES, names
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
_MOST_STEPS_TO_A_MASK = 10
NARROW = "its rows are narrow, so XLA would first have to repeat its small operands"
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


def draws(graph: Graph) -> set[Node]:
    """The steps from random bits to a dropout mask. The mask is a quarter of what a kernel would read."""
    found: set[Node] = set()
    for test in (node for node in graph.nodes if node.name in COMPARISONS):
        chain = [test]
        while chain[-1].name in ELEMENTWISE and len(chain) < _MOST_STEPS_TO_A_MASK:
            large = [v for v in chain[-1].inputs if v.size == test.output.size and not is_broadcast(v)]
            if len(large) != 1 or not large[0].node:
                break
            chain.append(large[0].node)
        if chain[-1].name == "bitcast_convert_type":
            found.update(chain)
    return found


def keep_products_apart(graph: Graph, kernels: Iterable[Node]) -> None:
    """XLA joins matmuls that share an operand. It would then take a pass to slice a kernel's input out."""
    read = {_before_reshapes(value).node for kernel in kernels for value in kernel.inputs}
    dots = [node for node in graph.nodes if _product(node) == "dot_general" and not node.origin.backward]
    sharers = Counter(dot.inputs[0] for dot in dots)
    copies: dict[Value, Value] = {}
    for dot in filter(read.__contains__, dots):
        shared, weights = dot.inputs[:2]
        # With few rows, as in decoding, the slices cost less than one more matmul.
        if sharers[shared] > 1 and 16 * shared.size > weights.size and _reads_as_stored(dot):
            sharers[shared] -= 1
            last = copies.get(shared, shared)
            dot.inputs[0] = copies[shared] = splice(_apart, [last], dot.origin, graph.nodes)[0]
    graph.sort()


def _reads_as_stored(dot: Node) -> bool:
    """Otherwise products share a cast or a scaling, which a barrier would have each repeat."""
    half = dot.primitive.product if isinstance(dot.primitive, HalfProduct) else None
    return not half or (half.dtype == dot.inputs[0].dtype and half.operands[0].scaled_to is None)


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
        """Raises `Declined` if a kernel would add a pass over memory. One that normalises saves more."""
        if _normalises(group):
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
        if not any(map(self._is_stored, full)) and group.kind != Kind.ELEMENTWISE:
            raise Declined("it only reduces, which XLA too does in one pass")
        for value in full:
            readers = [(node, direct) for node, direct in self._readers(value) if node not in own]
            if value in self._sliced and not readers:
                raise Declined("XLA writes it straight into the loop's stacked result")
            if readers and not self._is_stored(value) and all(self._fuses(*pair) for pair in readers):
                raise Declined(f"XLA fuses it with the {readers[0][0].name} after it")
        elementwise = group.kind == Kind.ELEMENTWISE
        if repeats_operands(group, share=0 if elementwise else 0.25):  # Even a launch loses a tie.
            raise Declined(NARROW)
        after_product = any(_product(_before_reshapes(value).node) for value in inputs)
        if after_product and elementwise and _EPILOGUE.issuperset(operations):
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


def repeats_operands(group: Group, share: float = 0.25) -> bool:
    """Whether XLA must write more than this share of a byte for each element, to fill the kernel's rows."""
    size = math.prod(group.domain)
    return size >= tiling.THREADS and tiling.choose(group).widened_bytes(group) > share * size


def _normalises(group: Group) -> bool:
    """Whether it uses a row's statistic on the row, for which XLA reads the row again."""
    statistics: set[Value] = set()
    for member in group.members:
        if member.row or not statistics.isdisjoint(member.node.inputs):
            statistics.update(member.results)
    return any(map(group.is_full, statistics))


def _before_reshapes(value: Value) -> Value:
    while value.node and value.op in _FREE:
        value = value.node.inputs[0]
    return value
