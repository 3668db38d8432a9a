"""Tells XLA how to partition an attention kernel: by batch and by heads, resharding whatever differs.

JAX's own rule for cuDNN raises at compile time if the sequence is sharded, or keys not as queries are.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

# One letter for each axis: batch, query heads, key heads, or "." for one that stays whole.
QUERIES, KEYS, ROWS, SCORES = "b.n.", "b.k.", "bn.", "bn.."


def partitioned(
    kernel: Callable[..., Sequence[jax.Array]],
    args: Sequence[jax.Array],
    roles: Sequence[str],
    results: Sequence[str],
) -> Sequence[jax.Array]:
    """Runs `kernel` on each shard. Its first two arguments are the queries and the keys."""
    (batch, _, heads, _), key_heads = args[0].shape, args[1].shape[2]
    sizes = {"b": batch, "n": heads, "k": key_heads}
    shapes = [x.shape for x in (*args, *jax.eval_shape(kernel, *args))]
    # An axis of size 1 is broadcast, and so stays whole.
    every = [
        [letter if sizes.get(letter) == size else "." for letter, size in zip(role, shape, strict=True)]
        for role, shape in zip((*roles, *results), shapes, strict=True)
    ]

    def partition(mesh: Any, operands: Any, _: Any) -> tuple:
        def if_even(axes: Any, size: int) -> Any:
            names = () if axes is None else axes if isinstance(axes, tuple) else (axes,)
            return None if size % math.prod(mesh.shape[name] for name in names) else axes

        spec = (*operands[0].sharding.spec, None, None, None)
        over = {
            "b": if_even(spec[0], batch),
            "n": if_even(spec[2], key_heads),
            "k": if_even(spec[2], key_heads),
        }
        shardings = [NamedSharding(mesh, PartitionSpec(*map(over.get, role))) for role in every]

        def on_shards(*shards: jax.Array) -> list[jax.Array]:
            found = zip(kernel(*shards), every[len(args) :], strict=True)
            return [lax.psum(x, over["b"]) if over["b"] and "b" not in role else x for x, role in found]

        return mesh, on_shards, shardings[len(args) :], tuple(shardings[: len(args)])

    count = itertools.count()
    factors = {"b": "b", "n": "n", "k": "n" if heads == key_heads else "k"}
    named = [" ".join(factors.get(letter) or f"x{next(count)}" for letter in role) for role in every]
    run = custom_partitioning(lambda *shards: list(kernel(*shards)))
    run.def_partition(
        partition, sharding_rule=f"{', '.join(named[: len(args)])} -> {', '.join(named[len(args) :])}"
    )
    return run(*args)
