"""A value that was computed one way, with the derivative of another.

`custom_jvp` is not enough for that. Before 0.12, differentiating a scan drops those rules from its body, so
the next derivative is taken of the fast version itself, which may have none or a wrong one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ampjax.core.tracing import standard_promotion


def with_derivative_of(fn: Callable[..., Any], value: Any, *args: Any, anew_on: tuple[str, ...] = ()) -> Any:
    """`value`, which stands for `fn(*args)` and has no derivative yet. `fn` must close over no tracer.

    On the platforms in `anew_on`, `fn` is called after all, and XLA drops what made `value`.
    """
    values, tree = jax.tree.flatten(value)
    return jax.tree.unflatten(tree, _lent_p.bind(*values, *args, fn=fn, count=len(values), anew=anew_on))


def _jvp(
    operands: Sequence[Any], tangents: Sequence[Any], *, fn: Any, count: int, anew: Any
) -> tuple[Any, Any]:
    values = _lent_p.bind(*operands, fn=fn, count=count, anew=anew)
    moving = [i for i in range(count, len(operands)) if type(tangents[i]) is not ad.Zero]

    @standard_promotion()
    def run(new: dict[int, Any]) -> list[Any]:
        results = jax.tree.leaves(fn(*(new.get(i, operands[i]) for i in range(count, len(operands)))))
        return [result.astype(value.dtype) for result, value in zip(results, values, strict=True)]

    return values, jax.jvp(run, [{i: operands[i] for i in moving}], [{i: tangents[i] for i in moving}])[1]


def _batch(
    mapped: Any, operands: Sequence[Any], axes: Sequence[Any], *, fn: Any, count: int, anew: Any
) -> Any:
    if all(axis is None for axis in axes):
        return _lent_p.bind(*operands, fn=fn, count=count, anew=anew), [None] * count
    pairs = list(zip(operands[:count], axes, strict=False))
    values = [batching.bdim_at_front(x, None, mapped.size) if axis is None else x for x, axis in pairs]
    out_axes = [axis or 0 for _, axis in pairs]
    each = jax.vmap(lambda *args: jax.tree.leaves(fn(*args)), axes[count:], out_axes, axis_size=mapped.size)
    return _lent_p.bind(*values, *operands[count:], fn=each, count=count, anew=anew), out_axes


def _values(*operands: Any, fn: Any, count: int, anew: Any) -> list[Any]:
    return list(operands[:count])


def _lower(context: Any, *operands: Any, fn: Any, count: int, anew: Any) -> Any:
    if not set(anew).issuperset(context.platforms or context.module_context.platforms):
        return operands[:count]
    return mlir.lower_fun(lambda *args: jax.tree.leaves(fn(*args[count:])))(context, *operands)


_lent_p = Primitive("lent_derivative")
_lent_p.multiple_results = True
_lent_p.def_impl(_values)
_lent_p.def_abstract_eval(_values)
mlir.register_lowering(_lent_p, _lower, cacheable=False)
ad.primitive_jvps[_lent_p] = _jvp
batching.fancy_primitive_batchers[_lent_p] = _batch
