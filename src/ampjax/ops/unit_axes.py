"""Explicit mesh axes of size 1. They split nothing, but JAX's typing rules take them to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from ampjax.ops.fused import Flags, FusedOp


def without_unit_axes(aval: Any) -> Any:
    sharding = aval.sharding
    entries = [[name for name in jax.tree.leaves(e) if sharding.mesh.shape[name] > 1] for e in sharding.spec]
    spec = sharding.spec.update(partitions=[tuple(names) or None for names in entries])
    return aval.update(sharding=sharding.update(spec=spec))


def ignoring_unit_axes(op: FusedOp) -> FusedOp:
    """`op` on arrays whose types name no such axes. Gradients get their arguments' back."""

    def backward(args: Sequence[Any], out: Any, residuals: Any, cotangent: Any, wanted: Flags) -> list[Any]:
        found = op.backward(*_retyped((args, out, residuals, cotangent)), wanted)
        return [
            g if g is None else jax.reshard(g, jax.typeof(x).sharding)
            for g, x in zip(found, args, strict=True)
        ]

    return FusedOp(
        lambda *args: op.plain(*_retyped(args)), lambda *args: op.forward(*_retyped(args)), backward
    )


def _retyped(arrays: Any) -> Any:
    return jax.tree.map(lambda x: jax.reshard(x, without_unit_axes(jax.typeof(x)).sharding), arrays)
