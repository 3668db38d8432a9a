"""Casting a weight before it enters a loop or crosses devices, while its gradient stays float32."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ampjax.core import calls, compat, walker
from ampjax.core.graph import Graph, Macro, Node, Value
from ampjax.core.primitives import ATTRIBUTED_OP
from ampjax.core.tracing import splice
from ampjax.ops.lent_derivative import with_derivative_of


def cast_on_its_mesh(x: jax.Array, dtype: Any) -> jax.Array:
    """At the edge of `auto_axes`, an array's mesh is not the current one."""
    with jax.sharding.use_abstract_mesh(jax.typeof(x).sharding.mesh):
        return lax.convert_element_type(x, dtype)


def gather_in_half(dtype: Any, gather: Callable[[Any], Any]) -> Callable[[Any], list[Any]]:
    @jax.custom_jvp
    def gathered(x: Any) -> Any:
        return cast_on_its_mesh(gather(cast_on_its_mesh(x, dtype)), x.dtype)

    gathered.defjvp(lambda primals, tangents: (gathered(*primals), gather(*tangents)))
    return lambda x: [gathered(x)]


def stand_in(half: jax.Array, wide: jax.Array) -> jax.Array:
    """The value of `half` with the type and derivative of `wide`. XLA cancels the cast against the next."""
    return with_derivative_of(jnp.asarray, half.astype(wide.dtype), wide)


STAND_IN = Macro("cast_earlier", lambda half, wide: [stand_in(half, wide)])


def cast_before_loop(loop: Node, inside: Value, dtype: Any, nodes: list[Node]) -> None:
    """Appends to `nodes` a cast of one of a loop's constants, and makes its body read that."""
    body = loop.bodies[-1]
    outside = next(old for old, new in calls.loop_constants(loop) if new is inside)
    (cast,) = splice(lambda x: lax.stop_gradient(x).astype(dtype), [outside], loop.origin, nodes)
    half = calls.add_loop_constant(loop, cast)
    replacement = Node.of(STAND_IN, [half, inside], [inside.aval], body.nodes[0].origin)
    body.substitute({inside: replacement.output})
    body.nodes.insert(0, replacement)


def save_once(graph: Graph) -> None:
    """Has backward passes read a loop's cast constant again, where JAX would save a copy from each step."""
    for node in () if compat.SCAN_HOISTS_INVARIANTS else graph.nodes:
        for body in node.bodies:
            save_once(body)
        sources = {i: v.node for i, v in enumerate(node.inputs) if v.node and v.node.primitive is STAND_IN}
        if sources and node.name in ("half_product", ATTRIBUTED_OP):
            run = functools.partial(_unsaved, dataclasses.replace(node, inputs=[]), tuple(sources))
            wide = [sources[i].inputs[1] if i in sources else v for i, v in enumerate(node.inputs)]
            node.inputs = wide + [source.inputs[0] for source in sources.values()]
            node.primitive, node.params, node.bodies = Macro(node.name, run), {}, []


def _unsaved(reader: Node, positions: tuple[int, ...], *args: Any) -> Any:
    def run(*args: Any) -> Any:
        operands = list(args[: -len(positions)])
        for position, half in zip(positions, args[len(operands) :], strict=True):
            operands[position] = stand_in(half, operands[position])
        return walker.bind(reader, operands)

    def is_saved(primitive: Any, *_: Any, **__: Any) -> bool:
        return primitive.name == ATTRIBUTED_OP

    return jax.checkpoint(run, prevent_cse=False, policy=is_saved)(*args)
