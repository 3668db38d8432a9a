"""Gathers a sharded weight before a loop that multiplies by it. XLA would do so on every trip.

Under automatic mesh axes, no sharding is known while tracing. So the weight is cut off from its own, and
takes the one that XLA's partitioner gives to the product's columns.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import batching, mlir


def as_multiplied(table: jax.Array, x: jax.Array) -> jax.Array:
    """`table`, sharded as `x @ table.T` needs it."""
    return _as_multiplied_p.bind(table, x)


def _like_the_columns(table: jax.Array, x: jax.Array) -> jax.Array:
    """This only guides the partitioner, and is then dead code."""
    columns = jnp.tensordot(x, table, (-1, -1)).max(range(x.ndim - 1))
    return jnp.broadcast_to(columns[..., None], table.shape)


def _lower(context: Any, table: Any, x: Any) -> Any:
    # The context inside a `shard_map` has no such count, and a sharding group may not span two of those.
    devices = getattr(context.module_context.axis_context, "num_devices", 1)
    if devices == 1 or not jax.config.jax_use_shardy_partitioner:
        return [table]
    neither_way = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), sdy.PropagationDirection.NONE)
    cut_off = sdy.PropagationBarrierOp(table, neither_way).result
    # That barrier is dropped if it ends up replicated, so something else must hold the gathered weight.
    stored = stablehlo.OptimizationBarrierOp([cut_off]).results[0]
    (guide,) = mlir.lower_fun(_like_the_columns, multiple_results=False)(context, table, x)
    group = context.module_context.new_channel()
    for member in (stored, guide):
        sdy.ShardingGroupOp(member, group)
    return [stored]


def _batch(args: Any, axes: Any) -> tuple[jax.Array, int | None]:
    table, x = args
    return as_multiplied(table, jnp.moveaxis(x, axes[1], 0)) if axes[0] is None else table, axes[0]


_as_multiplied_p = Primitive("as_multiplied")
_as_multiplied_p.def_impl(lambda table, x: table)
_as_multiplied_p.def_abstract_eval(lambda table, x: table)
mlir.register_lowering(_as_multiplied_p, _lower, cacheable=False)  # Each use needs a group of its own.
batching.primitive_batchers[_as_multiplied_p] = _batch
