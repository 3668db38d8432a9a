"""The residual streams that are safe to store in half."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator

from ampjax.core import calls
from ampjax.core.graph import Node, Value, nominal
from ampjax.core.primitives import ELEMENTWISE, MOVES, names
from ampjax.transforms.precision.program import COPIES, LARGE, Program, is_product

# Each addition rounds the whole stream, and the errors grow as the root of their number.
_MOST_ADDITIONS = 64

_PASS_ON = MOVES | names("max select_n convert_element_type reduce_precision")  # relu and dropout too
_NORMALISES = names("add sub mul div")


def stream_additions(
    program: Program, half_operands: list[Value], eligible: Callable[[Node], bool]
) -> Iterator[Node]:
    """The additions of `x = x + f(x)` chains, and of their cotangents, that may run in half."""
    shapes: set[tuple[int, ...]] = set()
    for chain, additions in _chains(program, half_operands):
        is_stream = additions > 1 or _ends_a_block(program, chain[0])
        if is_stream and additions <= _MOST_ADDITIONS:
            shapes.update(
                node.output.shape for node in chain
            )  # A router needs the stream, not its cotangent.
            yield from chain if all(map(eligible, chain)) else ()
    for node in program.nodes:
        if node.name == "add_any" and node.output.shape in shapes and eligible(node):
            consumers = program.consumers(node.output, _PASS_ON)
            for loop in (call for call in program.enclosing[node] if call.name in calls.LOOPS):
                consumers = [other for other in consumers if loop in program.enclosing[other]]  # Not a total.
            convolved = any(v.op == "conv_general_dilated" for v in node.inputs)  # cuDNN adds it for free.
            if len(consumers) > 1 and (convolved or any(other.name == "add_any" for other in consumers)):
                yield node


def carried_streams(program: Program, additions: Container[Node]) -> Iterator[tuple[Value, Value]]:
    """The carries of scans that come from those additions: as the body takes each, and as it is returned."""
    for scan in (call for call in program.calls if call.name == "scan"):
        for (before, after), result in zip(calls.loop_state(scan), scan.outputs, strict=False):
            if program.root(after, MOVES).node in additions:
                yield before, result


def _chains(program: Program, half_operands: list[Value]) -> Iterator[tuple[list[Node], int]]:
    """Each safe chain, and how often it rounds its stream."""

    def pointwise(node: Node) -> bool:
        return node.name in ELEMENTWISE or node.name in COPIES

    feeds_half_product = program.upstream(half_operands, pointwise)
    starts = [v for n in program.nodes if is_product(n) or n.name == "gather" for v in n.outputs]
    learned = set(program.downstream(starts, lambda node: node not in program.backward))
    # A scaled embedding is where a stream starts, and no update to it.
    computed = set(program.downstream((v for v in starts if v.op != "gather"), lambda node: True))

    # A scan has a known length, so what it carries is as safe as it would be unrolled.
    carries: dict[Value, tuple[Node, Value, Value]] = {}
    for scan in (call for call in program.calls if call.name == "scan"):
        firsts = scan.inputs[scan.params["num_consts"] :]
        for (before, after), start, result in zip(calls.loop_state(scan), firsts, scan.outputs, strict=False):
            carries[before] = carries[result] = (
                scan,
                program.root(start, _PASS_ON),
                program.root(after, _PASS_ON),
            )

    chain_of: dict[Node, list[Node]] = {}
    crossed: dict[Node, list[tuple[Node, Value, Value]]] = {}
    unsafe: set[Node] = set()
    normalised: dict[Value, Value] = {}  # A stream may pass through a norm, as in BERT.
    for node in program.nodes:
        if node.name not in _NORMALISES or node in program.backward or node.output.size < LARGE:
            continue
        roots = [program.root(v, _PASS_ON - {"select_n"}) for v in node.inputs]
        if node.name != "add" or any(program.is_broadcast(v, node) for v in node.inputs):
            for root in roots:
                if root in normalised or (root.node in chain_of and _has_statistics(program, root)):
                    normalised[node.output] = normalised.get(root, root)
            continue
        if node.output not in feeds_half_product:
            continue
        roots = [normalised.get(root, root) for root in roots]
        crossed[node] = [carries[root] for root in roots if root in carries]
        sources = [*roots, *(normalised.get(v, v) for _, *ends in crossed[node] for v in ends)]
        earlier = [root.node for root in sources if root.node in chain_of and _branches(program, root)]
        chain_of[node] = chain_of[earlier[0]] if earlier else []
        chain_of[node].append(node)
        # An argument may be a large quantity that the updates refine, and a loop may be of any length.
        origins = [carries[root][1] if root in carries else root for root in roots]
        if any(root not in learned or root in program.carried for root in origins):
            unsafe.add(node)
        if any(root in computed and _is_scaled(program, root) for root in roots):
            unsafe.add(node)
    for node, chain in chain_of.items():
        if node is chain[0] and unsafe.isdisjoint(chain):
            scans = {scan for add in chain for scan, _, _ in crossed[add]}
            ends = (normalised.get(end, end).node for add in chain for _, _, end in crossed[add])
            if all(end and chain_of.get(end) is chain for end in ends):
                yield chain, sum(_roundings(program, add, scans) for add in chain) or len(chain)


def _roundings(program: Program, add: Node, scans: set[Node]) -> int:
    if program.origin[add].recomputed:
        return 0
    return math.prod(nominal(call.params["length"]) for call in program.enclosing[add] if call in scans)


def _ends_a_block(program: Program, add: Node) -> bool:
    """A convolutional stream starts again at each projection, so it may have one addition."""

    def is_affine(node: Node) -> bool:
        return node.name in _NORMALISES and any(program.is_broadcast(v, node) for v in node.inputs)

    affine = program.upstream(add.inputs, is_affine, lambda value: value.size == add.output.size)
    return any(v.op == "conv_general_dilated" for v in affine) and _branches(program, add.output)


def _has_statistics(program: Program, value: Value) -> bool:
    squares = COPIES | names("square integer_pow mul")
    return any(node.name == "reduce_sum" for node in program.consumers(value, squares))


def _branches(program: Program, value: Value) -> bool:
    """Whether a value goes anywhere but into the next addition, and so has to be stored."""
    return len(program.consumers(value, _PASS_ON)) > 1


def _is_scaled(program: Program, update: Value) -> bool:
    """A layer scale, a gate or a step size can make updates smaller than the stream's rounding."""
    node = program.producer(update)
    return (
        node is not None
        and node.name in ("mul", "div")
        and any(program.is_broadcast(v, node) for v in node.inputs)
    )
