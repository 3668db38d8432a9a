"""A bias's gradient sums the half cotangent that its matmul reads, so that no other is stored.

XLA drops a cast to half that is followed by a cast back. It would then store the cotangent in float32 for
the sum, and round it in a second pass.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ampjax.core.graph import Macro, Node, Value
from ampjax.core.tracing import splice
from ampjax.transforms.precision.plan import Plan
from ampjax.transforms.precision.program import F32, LARGE
from ampjax.transforms.precision.storage import BF16


def share_cotangents(plan: Plan) -> None:
    """Edits the graph that `plan` has been applied to."""
    program = plan.program
    for graph in program.graphs:
        halves = [v for node in graph.nodes if node.name == "half_product" for v in node.inputs]
        rounded = {_source(v): v for v in halves if _is_cast(v, F32, BF16)}
        nodes: list[Node] = []
        moved = False
        for node in graph.nodes:
            if node in plan.user.wide or node not in program.policy:
                pass
            elif node.name == "reduce_sum" and node in program.backward and node.inputs[0] in rounded:
                half = rounded[node.inputs[0]]
                node.inputs = splice(lambda x: kept_half(x).astype(F32), [half], node.origin, nodes)
                moved = True
            elif node.name == "add" and node not in program.differentiated:
                bias, wide = sorted(node.inputs, key=lambda v: v.size)
                if bias.size < wide.size and _is_cast(wide, BF16, F32) and _source(wide).op == "half_product":
                    node.primitive, node.inputs = _ADD_BIAS, [_source(wide), bias]
            nodes.append(node)
        graph.nodes = nodes
        if moved:
            graph.sort()


def _is_cast(value: Value, source: jnp.dtype, target: jnp.dtype) -> bool:
    is_large_cast = value.op == "convert_element_type" and value.size >= LARGE
    return is_large_cast and (_source(value).dtype, value.dtype) == (source, target)


def _source(cast: Value) -> Value:
    assert cast.node
    return cast.node.inputs[0]


def broadcast_and_cast(x: jax.Array, aval: Any) -> jax.Array:
    """In that order, a gradient is summed in float32, and with that sharding it is not gathered first."""
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    return jnp.broadcast_to(x, aval.shape, out_sharding=sharding).astype(aval.dtype)


def kept_half(x: jax.Array) -> jax.Array:
    """A rounding that rounds nothing. XLA removes it only after it has looked for pairs of casts."""
    info = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, info.nexp, info.nmant)


@jax.custom_jvp
def _add_bias(half: jax.Array, bias: jax.Array) -> jax.Array:
    """A float32 sum with a half derivative, for when that is taken from outside."""
    return lax.add(half.astype(F32), bias)


@_add_bias.defjvp
def _add_bias_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    half, bias = tangents
    return _add_bias(*primals), (half + kept_half(broadcast_and_cast(bias, jax.typeof(half)))).astype(F32)


_ADD_BIAS = Macro("add_bias", lambda half, bias, **params: [_add_bias(half, bias)])
