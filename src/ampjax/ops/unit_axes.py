"""Explicit mesh axes of size 1. They split nothing, but JAX's typing rules take them to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from ampjax.ops.fused import FusedOp


def without_unit_axes(aval: Any) -> Any:
    sharding = aval.sharding
    entries = [[name for name in jax.tree.leaves(e) if sharding.mesh.shape[name] > 1] for e in sharding.spec]
    spec = sharding.spec.update(partitions=[tuple(names) or None for names in entries])
    return aval.update(sharding=sharding.update(spec=spec))


def ignoring_unit_axes(op: FusedOp) -> FusedOp:
    """`op` on arrays whose types name no such axes. Gradients get their arguments' back."""
    # Partials compare by their contents, so equal layers still share a trace.
    return FusedOp(partial(_run, op.plain), partial(_run, op.forward), partial(_pull, op.backward))


def _run(fn: Callable[..., Any], *args: Any) -> Any:
    return fn(*_retyped(args))


def _pull(backward: Callable[..., Any], args: Sequence[Any], *rest: Any) -> list[Any]:
    *arrays, wanted = rest
    pairs = zip(backward(*_retyped((args, *arrays)), wanted), args, strict=True)
    return [g if g is None else jax.reshard(g, jax.typeof(x).sharding) for g, x in pairs]


def _retyped(arrays: Any) -> Any:
    return jax.tree.map(lambda x: jax.reshard(x, without_unit_axes(jax.typeof(x)).sharding), arrays)
