"""The values of scales and masks that follow from constants alone. NumPy does it, so little compiles."""

from __future__ import annotations

import jax
import numpy as np

from ampjax.core import walker
from ampjax.core.graph import Graph, Node, Value
from ampjax.ops.attention_formula import OPERATIONS, compute
from ampjax.transforms.patterns.program import Program
from ampjax.transforms.patterns.terms import source_axes

SAME_VALUE = frozenset({"name", "copy", "pvary", "stop_gradient", "sharding_constraint", "reshard"})
_FOLDED = OPERATIONS | SAME_VALUE | {"iota", "slice", "reshape", "integer_pow"}
_DEEPEST = 32
_LARGEST = 2**26
_MOST_NODES = 200


def constant(program: Program, value: Value, depth: int = 0) -> np.ndarray | None:
    """A value's contents, with size 1 along the axes over which it is broadcast; None if unknown."""
    if value.const is not None:
        numeric = not isinstance(value.const, jax.core.Tracer) and isinstance(value.dtype, np.dtype)
        return np.asarray(value.const, value.dtype) if numeric else None
    node, key = value.node, (constant, program.views[value], value.shape)
    if value.op == "scatter":
        return computed(program, value)
    if not node or depth > _DEEPEST or (node.name not in _FOLDED and source_axes(node) is None):
        return None
    if key not in program.cache:
        args: list[np.ndarray] = []
        for operand in node.inputs:
            if (known := constant(program, operand, depth + 1)) is None:
                break
            args.append(known)
        with np.errstate(all="ignore"):
            program.cache[key] = _fold(node, args) if len(args) == len(node.inputs) else None
    return program.cache[key]


def computed(program: Program, value: Value) -> np.ndarray | None:
    """A value's contents, if it follows from constants by any primitives. JAX does this one, slowly."""
    key = computed, program.views[value], value.shape
    if key not in program.cache:
        program.cache[key] = None
        if (nodes := _constant_nodes(program, value)) is not None:
            graph = Graph([], sorted(nodes, key=program.order.__getitem__), [value])
            with jax.core.eval_context():
                program.cache[key] = np.asarray(jax.jit(lambda: walker.evaluate(graph, [])[0])())
    return program.cache[key]


def _constant_nodes(program: Program, result: Value) -> set[Node] | None:
    nodes: set[Node] = set()
    pending = [result]
    for value in pending:
        node = value.node
        if isinstance(value.const, jax.core.Tracer) or value.size > _LARGEST:
            return None
        if value.const is None and node not in nodes:
            if not node or node not in program.real or node.effectful or len(nodes) > _MOST_NODES:
                return None
            with node.origin.context.manager:
                on_a_mesh = not jax.sharding.get_abstract_mesh().empty
            if on_a_mesh or node.name == "rng_uniform" or any(map(jax.export.is_symbolic_dim, value.shape)):
                return None
            nodes.add(node)
            pending += node.inputs
    return nodes


def number(program: Program, value: Value) -> float | None:
    """The one number that a value holds everywhere, if that is known."""
    if any(axis is not None for axis in program.views[value].axes):
        return None
    known = constant(program, value)
    return None if known is None else known.item()


def _fold(node: Node, args: list[np.ndarray]) -> np.ndarray | None:
    out, params = node.output, node.params
    if node.name in SAME_VALUE:
        return args[0]
    if (axes := source_axes(node)) is not None:
        kept = [axis for axis in axes if axis is not None]
        x = args[0].transpose(kept + [axis for axis in range(args[0].ndim) if axis not in kept])
        return x.reshape([1 if axis is None else args[0].shape[axis] for axis in axes])
    if any(map(jax.export.is_symbolic_dim, (*out.shape, *(n for v in node.inputs for n in v.shape)))):
        return None
    if node.name == "iota":
        shape = [size if axis == params["dimension"] else 1 for axis, size in enumerate(out.shape)]
        return np.arange(out.shape[params["dimension"]]).astype(out.dtype).reshape(shape)
    if node.name == "slice":
        bounds = params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(out.shape)
        return args[0][
            tuple(slice(*b) if n > 1 else slice(1) for n, *b in zip(args[0].shape, *bounds, strict=True))
        ]
    if node.name == "reshape":
        small = out.size <= _LARGEST and params["dimensions"] is None
        return np.broadcast_to(args[0], node.inputs[0].shape).reshape(out.shape) if small else None
    if np.broadcast(*args).size > _LARGEST or (node.name == "select_n" and len(args) != 3):
        return None
    if node.name == "integer_pow":
        return np.asarray(args[0] ** params["y"], out.dtype)
    return compute(np, node.name, args, out.dtype)
