"""The residual streams that are safe to store in half."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ampjax.core.graph import Node, Value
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
    for chain in _chains(program, half_operands):
        is_stream = len(chain) > 1 or _ends_a_block(program, chain[0])
        if is_stream and len(chain) <= _MOST_ADDITIONS and all(map(eligible, chain)):
            shapes.update(node.output.shape for node in chain)
            yield from chain
    for node in program.nodes:
        if node.name == "add_any" and node.output.shape in shapes and eligible(node):
            consumers = program.consumers(node.output, _PASS_ON)
            convolved = any(v.op == "conv_general_dilated" for v in node.inputs)  # cuDNN adds it for free.
            if len(consumers) > 1 and (convolved or any(other.name == "add_any" for other in consumers)):
                yield node


def _chains(program: Program, half_operands: list[Value]) -> Iterator[list[Node]]:
    def pointwise(node: Node) -> bool:
        return node.name in ELEMENTWISE or node.name in COPIES

    feeds_half_product = program.upstream(half_operands, pointwise)
    starts = [v for n in program.nodes if is_product(n) or n.name == "gather" for v in n.outputs]
    learned = set(program.downstream(starts, lambda node: node not in program.backward))

    chain_of: dict[Node, list[Node]] = {}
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
        earlier = [root.node for root in roots if root.node in chain_of and _branches(program, root)]
        chain_of[node] = chain_of[earlier[0]] if earlier else []
        chain_of[node].append(node)
        # An argument may be a large quantity that the updates refine, and a loop may be of any length.
        if any(root not in learned or root in program.carried or _is_scaled(program, root) for root in roots):
            unsafe.add(node)
    for node, chain in chain_of.items():
        if node is chain[0] and unsafe.isdisjoint(chain):
            yield chain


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
