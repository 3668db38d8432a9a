"""`fuse`: a function of table operations as kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

from ampjax.core import tracing
from ampjax.core.graph import Graph, Value
from ampjax.kernels import vocabulary
from ampjax.kernels.group import is_literal
from ampjax.operations import operations
from ampjax.ops import kernel_call
from ampjax.ops.fused import vary_alike


def fuse(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit(fn)`, with generated kernels for its forward and backward passes on a Hopper GPU.

    `fn` may use the operation table, broadcasts, and sum, max and min over any axes. Where no kernel
    applies, such as on a CPU, it runs as written.

    >>> import jax.numpy as jnp
    >>> rms_norm = fuse(lambda x: x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True)))
    >>> float(rms_norm(jnp.full((4, 128), 2.0))[0, 0])
    1.0
    """
    if not callable(fn):
        raise TypeError(f"fuse takes a function, but got {fn!r}.")

    @jax.jit
    @functools.wraps(fn)
    def fused(*args: Any, **kwargs: Any) -> Any:
        return call(fn, args, kwargs, True, check=True)

    return fused


def call(fn: Callable[..., Any], args: Any, kwargs: Any, fuse: str | bool, check: bool = False) -> Any:
    """`fn(*args, **kwargs)` as one kernel call, with one backward pass."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    leaves = vary_alike(*leaves)

    def flat(*leaves: Any) -> Any:
        args, kwargs = jax.tree.unflatten(tree, leaves)
        return fn(*args, **kwargs)

    graph, out_tree = tracing.trace(flat, *leaves)
    graph.prune()
    if check:
        _check_vocabulary(graph)
    read = [*(value for node in graph.nodes for value in node.inputs), *graph.outputs]
    closed_over = {
        value: Value(value.aval) for value in read if value.const is not None and not is_literal(value)
    }
    graph.inputs += closed_over.values()
    graph.substitute(closed_over)
    results = kernel_call.call(graph, *leaves, *(value.const for value in closed_over), fuse=fuse)
    return out_tree.unflatten(results)


def _check_vocabulary(graph: Graph) -> None:
    for node in graph.nodes:
        if node.name == "custom_jvp_call":
            if not operations.has(node.params["call_jaxpr"].jaxpr.debug_info.func_name):
                _check_vocabulary(node.bodies[0])
        elif not vocabulary.is_known(node):
            raise ValueError(
                f"fuse cannot take {node.name!r}, used at {node.origin.source}: it is not in the operation "
                "table. Move it out of the function or, if it is elementwise, add it with operations.insert."
            )
