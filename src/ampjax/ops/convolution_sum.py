"""A half convolution whose sum crosses devices, as that of a filter's gradient does over a sharded batch.

XLA adds the shards in the dtype of the result, and widens the operands if that is float32. So each
device convolves in half, and the parts are added in float32. It takes explicit axes to know the shards.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P


def summed_axes(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> tuple[str, ...]:
    """The explicit mesh axes over which both operands' input features are split."""
    numbers = params["dimension_numbers"]
    left, right = (jax.typeof(x).sharding.spec[spec[1]] for x, spec in zip((lhs, rhs), numbers, strict=False))
    if left is None or left != right or params["feature_group_count"] != 1 or params["out_sharding"] is None:
        return ()
    return left if isinstance(left, tuple) else (left,)


def convolve(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> jax.Array:
    """The float32 result of a convolution of half operands that has `summed_axes`."""
    axes, numbers, target = summed_axes(lhs, rhs, params), params["dimension_numbers"], params["out_sharding"]
    rest = [tuple(a for a in jax.tree.leaves(entry) if a not in axes) or None for entry in target.spec]

    def part(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        local = jax.NamedSharding(jax.sharding.get_abstract_mesh(), P(*rest))
        changes = {"out_sharding": local, "preferred_element_type": None}
        return lax.psum(
            lax.conv_general_dilated_p.bind(lhs, rhs, **params | changes).astype(jnp.float32), axes
        )

    specs = tuple(P(*[None] * spec[1], axes) for spec in numbers[:2])
    total = jax.shard_map(part, mesh=target.mesh, in_specs=specs, out_specs=P(), axis_names=set(axes))(
        lhs, rhs
    )
    return jax.reshard(total, target)
