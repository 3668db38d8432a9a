"""Tells XLA how to partition an attention kernel: by batch and by heads, resharding whatever differs.

JAX's own rule for cuDNN raises at compile time if the sequence is sharded, or keys not as queries are.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec


def partitioned(
    kernel: Callable[..., Sequence[jax.Array]],
    args: Sequence[jax.Array],
    roles: Sequence[str],
    results: Sequence[str],
) -> Sequence[jax.Array]:
    """Runs `kernel` on each shard. Its first two arguments are the queries and the keys.

    A role has a letter for each axis: "b" batch, "n" query heads, "k" key heads, "t" queries, "s" keys,
    "." any other. The kernel gets the last three whole.
    """
    (batch, queries, heads, _), (_, keys, key_heads, _) = args[0].shape, args[1].shape
    given = len(args)  # The program keeps `partition`, which must hold no tracer.
    sizes = {"b": batch, "n": heads, "k": key_heads, "t": queries, "s": keys}
    shapes = [x.shape for x in (*args, *jax.eval_shape(kernel, *args))]
    # An axis of size 1 is broadcast, and so stays whole.
    every = [
        [letter if sizes.get(letter) == size else "." for letter, size in zip(role, shape, strict=True)]
        for role, shape in zip((*roles, *results), shapes, strict=True)
    ]

    def partition(mesh: Any, operands: Any, _: Any) -> tuple:
        def count(names: Sequence[str]) -> int:
            return math.prod(mesh.shape[name] for name in names)

        entries = (*operands[0].sharding.spec, None, None, None)[:3]
        by_batch, by_row, by_head = (tuple(jax.tree.leaves(entry)) for entry in entries)
        for name in by_row:  # Devices that share a sequence trade it for heads or examples, all to all.
            if key_heads % count((*by_head, name)) and batch % count((*by_batch, name)) == 0:
                by_batch += (name,)
            elif _divides_heads(count((*by_head, name)), heads, key_heads):
                by_head += (name,)
        parts = count(by_head)
        # With fewer key heads than shards, each shard is given them all and picks its own.
        picks = parts > key_heads and _divides_heads(parts, heads, key_heads)
        by_key = None if key_heads % parts else by_head
        over = {
            "b": None if batch % count(by_batch) else by_batch,
            "n": by_head if picks else by_key,
            "k": by_key,
        }
        shardings = [
            NamedSharding(mesh, PartitionSpec(*(over.get(letter) or None for letter in role)))
            for role in every
        ]

        # Under an explicit mesh, JAX would annotate these with shardings, which XLA cannot take so late.
        @_without_mesh
        def on_shards(q: jax.Array, k: jax.Array, v: jax.Array, *others: jax.Array) -> list[jax.Array]:
            own = lax.axis_index(by_head) // (parts // key_heads) if picks else 0
            k, v = (lax.dynamic_slice_in_dim(x, own, 1, 2) if picks else x for x in (k, v))
            found = list(kernel(q, k, v, *others))
            for i, role in enumerate(every[given:]):
                x, shared = (
                    found[i],
                    [over.get(letter) for letter in "bn" if letter in results[i] and letter not in role],
                )
                if picks and "k" in role:
                    x, shared = jnp.where((jnp.arange(key_heads) == own)[:, None], x, 0), [by_head]
                for axes in [axes for axes in shared if axes]:  # The gradient of what shards share is a sum.
                    x = lax.psum(x.astype(jnp.float32), axes).astype(x.dtype)
                found[i] = x
            return found

        return mesh, on_shards, shardings[given:], tuple(shardings[:given])

    numbers = itertools.count()
    factors = {"b": "b", "n": "n", "k": "n" if heads == key_heads else "k", "t": "t", "s": "s"}
    named = [" ".join(factors.get(letter) or f"x{next(numbers)}" for letter in role) for role in every]
    run = custom_partitioning(lambda *shards: list(kernel(*shards)))
    run.def_partition(partition, sharding_rule=f"{', '.join(named[:given])} -> {', '.join(named[given:])}")
    return run(*args)


def _divides_heads(parts: int, heads: int, key_heads: int) -> bool:
    return key_heads % parts == 0 or (parts % key_heads == 0 and heads % parts == 0)


def _without_mesh(fn: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: jax.Array) -> Any:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return fn(*args)

    return run
