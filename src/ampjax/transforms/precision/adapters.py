"""Low-rank adapters, `x @ W + s * (x @ A) @ B`, whose narrow matmuls are part of a large one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from ampjax.core.graph import Node, Value
from ampjax.core.primitives import contraction
from ampjax.transforms.precision.program import COPIES, Program


def adapters(program: Program, narrow: set[Node]) -> Iterator[Node]:
    """Both matmuls of each. In float32 they would have the large one's operand and result stored so too."""

    def scales(node: Node) -> bool:
        by_scalar = node.name in ("mul", "div") and any(program.root(v).size == 1 for v in node.inputs)
        return by_scalar or node.name in COPIES

    def adds_a_bias(node: Node) -> bool:
        return node.name in COPIES or (
            node.name == "add" and any(program.is_broadcast(v, node) for v in node.inputs)
        )

    def dots(values: Iterable[Value], through: Callable[[Node], bool]) -> set[Node]:
        return {v.node for v in program.upstream(values, through) if v.node and v.op == "dot_general"}

    for up in narrow:
        for down in dots(up.inputs, scales) & narrow:
            readers = (n for v in program.downstream(up.outputs, scales) for n in program.users.get(v, ()))
            large = dots((v for n in readers if n.name == "add" for v in n.inputs), adds_a_bias) - narrow
            if contraction(down) in map(contraction, large):
                yield from (down, up)
