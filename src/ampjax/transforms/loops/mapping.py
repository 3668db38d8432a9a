"""Goes back to the scan as written if a `vmap` from outside gives its steps too many rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad, batching, mlir

from ampjax.core import compat, inlining
from ampjax.core.graph import CallPrimitive
from ampjax.core.tracing import standard_promotion


def unless_mapped(fast: Callable[..., Any], plain: Callable[..., Any], most: float, *args: Any) -> list[Any]:
    """`fast(*args)`, or `plain(*args)` under a `vmap` of over `most` examples."""
    return _scheduled_p.bind(*args, jaxpr=jax.make_jaxpr(fast)(*args), plain=plain, most=most)


@standard_promotion()
def _batch(
    mapped: Any, args: Sequence[Any], axes: Sequence[Any], *, jaxpr: Any, plain: Any, most: float
) -> Any:
    if all(axis is None for axis in axes):
        return _scheduled_p.bind(*args, jaxpr=jaxpr, plain=plain, most=most), [None] * len(jaxpr.out_avals)
    if jax.export.is_symbolic_dim(mapped.size) or mapped.size > most:
        jaxpr = jax.make_jaxpr(plain)(*jaxpr.in_avals)
    batched, out_axes = compat.batch_jaxpr(jaxpr, mapped, axes)
    return inlining.run(*args, jaxpr=batched), out_axes


_scheduled_p = CallPrimitive("scheduled_scan")
_scheduled_p.def_impl(inlining.run)
_scheduled_p.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals)
mlir.register_lowering(_scheduled_p, mlir.lower_fun(inlining.run), cacheable=False)
ad.primitive_jvps[_scheduled_p] = inlining.jvp
ad.primitive_transposes[_scheduled_p] = inlining.transpose
batching.fancy_primitive_batchers[_scheduled_p] = _batch
