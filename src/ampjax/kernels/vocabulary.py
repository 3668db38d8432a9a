"""Which nodes a kernel can hold, and the table entry that each stands for."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ampjax.core import compat, primitives, tracing
from ampjax.core.graph import Graph, Macro, Node, Value
from ampjax.operations import Operation, activations, arithmetic, operations


class Reduction(NamedTuple):
    over_axes: Callable[..., Any]
    combine: Callable[[Any, Any], Any]
    start: float


REDUCTIONS = {
    "reduce_sum": Reduction(jnp.sum, jnp.add, 0.0),
    "reduce_max": Reduction(jnp.max, jnp.maximum, -jnp.inf),
    "reduce_min": Reduction(jnp.min, jnp.minimum, jnp.inf),
}
# These cost a kernel nothing. A reshape counts only if it adds or drops dimensions of size 1.
VIEWS = primitives.names("broadcast_in_dim reshape squeeze")
KERNEL_CALL = "ampjax_kernel"
CALLS = ("custom_jvp_call", KERNEL_CALL)
EQUALITIES = primitives.names("eq ne")
FLOATS = ("float16", "bfloat16", "float32")
MASKS = ("bool", "int8")  # In registers, and in memory.

_ENTRY_NAMES = {
    "logistic": "sigmoid",
    "convert_element_type": "cast",
    "select_n": "select",
    "copy": "identity",
}
_PASS_VALUES = ("pvary", "lent_derivative")  # They change only a type inside a shard_map, or a derivative.
_BUILT_IN = frozenset((*arithmetic.ENTRIES, *activations.ENTRIES))
_TAKE_MASKS = primitives.names("and or not select_n convert_element_type copy stop_gradient") | VIEWS
# Any other parameter, such as `accuracy`, must be unset.
_UNDERSTOOD = primitives.names("y new_dtype weak_type axes shape broadcast_dimensions new_sizes")


def entry_of(node: Node) -> Operation | None:
    """The entry that has the name and the operand count of an elementwise primitive."""
    name = _ENTRY_NAMES.get(node.name, node.name)
    if (
        isinstance(node.primitive, Macro)
        or node.name not in primitives.ELEMENTWISE
        or not operations.has(name)
    ):
        return None
    entry = operations.get(name)
    return entry if entry.takes(len(node.inputs)) else None


def arguments(node: Node, operands: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """A node's operands and parameters, as its entry takes them."""
    if node.name == "select_n":
        return [operands[0], operands[2], operands[1]], {}
    if node.name == "convert_element_type":
        return list(operands), {"dtype": node.params["new_dtype"]}
    return list(operands), {"y": node.params["y"]} if node.name == "integer_pow" else {}


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(dim for dim in shape if dim != 1)


def is_structural(node: Node) -> bool:
    """Whether it is a reduction or a view, which kernels have besides the table."""
    return not isinstance(node.primitive, Macro) and (node.name in REDUCTIONS or node.name in VIEWS)


def is_known(node: Node) -> bool:
    """Whether its primitive can be part of a kernel, given the right dtypes, parameters and body."""
    return node.name in (*CALLS, *_PASS_VALUES) or is_structural(node) or entry_of(node) is not None


def is_view(node: Node) -> bool:
    """A reduction over dimensions of size 1 is one too."""
    reduces_nothing = node.name in REDUCTIONS and all(
        node.inputs[0].shape[a] == 1 for a in node.params["axes"]
    )
    return node.name in VIEWS or reduces_nothing


def is_broadcast(value: Value) -> bool:
    """Whether it is a smaller array spread out, and perhaps cast. Whatever reads it can make it."""
    while value.node and value.op == "convert_element_type":
        value = value.node.inputs[0]
    return bool(value.node and value.op == "broadcast_in_dim" and value.node.inputs[0].size < value.size)


def is_instruction(node: Node) -> bool:
    """Whether the generator can emit this very node, with its dtypes and parameters."""
    if not (is_structural(node) or entry_of(node) in _BUILT_IN) or not is_plain(node):
        return False
    dtypes = [value.dtype.name for value in node.inputs]
    if node.name == "convert_element_type" and {dtypes[0], node.output.dtype.name} == set(MASKS):
        return True
    if node.name in ("and", "or", "not") and dtypes[0] != "bool":
        return False
    if not all(name in FLOATS or (name == "bool" and node.name in _TAKE_MASKS) for name in dtypes):
        return False
    if node.name == "reshape" and squeezed(node.inputs[0].shape) != squeezed(node.output.shape):
        return False
    understood = _UNDERSTOOD | ({"dimensions"} if node.name == "squeeze" else set())
    return node.output.dtype.name in (*FLOATS, "bool") and all(
        value is None or name in understood or name.endswith("sharding")
        for name, value in node.params.items()
    )


def is_plain(node: Node) -> bool:
    """Whether it is pure, works on arrays of known shapes, and was not given a place or XLA hints."""
    shapes = (value.shape for value in (*node.inputs, *node.outputs))
    symbolic = any(jax.export.is_symbolic_dim(dim) for shape in shapes for dim in shape)
    return not (node.effectful or symbolic or compat.is_annotated(node.origin.context))


def expansion(node: Node) -> Graph | None:
    """What a node computes, if it is a call or a user's entry for a primitive."""
    if node.name in CALLS:
        return flatten(node.bodies[0])
    entry = entry_of(node)
    if entry is None or entry in _BUILT_IN or any(value is not None for value in node.params.values()):
        return None
    forward = functools.partial(entry.forward, **entry.parameters())
    inputs, nodes = [Value(value.aval) for value in node.inputs], list[Node]()
    outputs = tracing.splice(forward, inputs, node.origin, nodes)
    same_type = [(v.shape, v.dtype) for v in outputs] == [(node.output.shape, node.output.dtype)]
    return flatten(Graph(inputs, nodes, outputs), entries=False) if same_type else None


def flatten(graph: Graph, entries: bool = True) -> Graph:
    """A copy with every expansion inlined. It has the same values, but not the same derivatives.

    Without `entries`, users' entries stay, since one may be written with its own primitive.
    """
    flat = Graph([Value(value.aval) for value in graph.inputs], [], [])
    env = dict(zip(graph.inputs, flat.inputs, strict=True))
    for node in graph.nodes:
        if node.name in _PASS_VALUES:
            body: Graph | None = Graph(node.inputs, [], node.inputs[: len(node.outputs)])
        elif node.name in CALLS:
            body = flatten(node.bodies[0], entries)
        else:
            body = expansion(node) if entries else None
        body = body or Graph(node.inputs, [node], node.outputs)
        env.update(
            zip(node.outputs, _copy(body, [env.get(v, v) for v in node.inputs], flat.nodes), strict=True)
        )
    flat.outputs = [env.get(value, value) for value in graph.outputs]
    return flat


def _copy(graph: Graph, args: Sequence[Value], nodes: list[Node]) -> list[Value]:
    env = dict(zip(graph.inputs, args, strict=True))
    for node in graph.nodes:
        nodes.append(
            copy := dataclasses.replace(node, inputs=[env.get(value, value) for value in node.inputs])
        )
        copy.outputs = [Value(value.aval, copy) for value in node.outputs]
        env.update(zip(node.outputs, copy.outputs, strict=True))
    return [env.get(value, value) for value in graph.outputs]
