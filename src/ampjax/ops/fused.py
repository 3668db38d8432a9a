"""A fused op with its own pullback, which still works under every transformation.

`custom_vjp` refuses forward mode. So the op is a `custom_jvp` whose tangent is one linear primitive.
Evaluated or differentiated, that primitive is the plain version's JVP. Transposed, it is the pullback.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, batching, mlir

from ampjax.core import inlining
from ampjax.core.graph import CallPrimitive
from ampjax.core.tracing import standard_promotion
from ampjax.ops.lent_derivative import with_derivative_of

Flags = tuple[bool, ...]


@dataclasses.dataclass(frozen=True)
class FusedOp:
    """Three functions of the same positional arrays. They must not close over tracers.

    - `plain(*args) -> out` is ordinary JAX. Forward mode and higher derivatives use it.
    - `forward(*args) -> (out, residuals)` is the fast version. Both results may be pytrees.
    - `backward(args, out, residuals, cotangent, wanted)` gives one cotangent per argument, in any float
      dtype. `wanted` has a flag per argument; where it is false, the cotangent may be None.

    `forward` and `backward` are never differentiated, so they may hold kernels and while loops.

    >>> exp = FusedOp(jnp.exp, lambda x: (jnp.exp(x), ()), lambda args, out, _, g, wanted: [g * out])
    >>> float(jax.grad(exp)(0.0)), float(jax.hessian(exp)(0.0))
    (1.0, 1.0)
    """

    plain: Callable[..., Any]
    forward: Callable[..., tuple[Any, Any]]
    backward: Callable[..., Sequence[Any]]

    def __call__(self, *args: Any) -> Any:
        return self.with_residuals(*args)[0]

    def with_residuals(self, *args: Any) -> tuple[Any, Any]:
        """`forward`, made differentiable. Residuals have no derivative: only `pullback` may read them."""

        @jax.custom_jvp
        @standard_promotion()
        def fused(*args: Any) -> tuple[Any, Any]:
            out, residuals = self.forward(*lax.stop_gradient(args))
            return with_derivative_of(self.plain, out, *args), residuals

        @functools.partial(fused.defjvp, symbolic_zeros=True)
        def fused_jvp(args: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
            out, residuals = fused(*args)
            return (out, residuals), (self._tangent(args, out, residuals, tangents), _no_tangent(residuals))

        return fused(*vary_alike(*map(jnp.asarray, args)))

    def pullback(self, args: Sequence[Any], out: Any, residuals: Any, cotangent: Any, wanted: Flags) -> list:
        """The wanted cotangents from `backward`, made differentiable."""

        @standard_promotion()
        def plain(args: Sequence[Any], cotangent: Any) -> list[Any]:
            out, pull = jax.vjp(_of_some(self.plain, args, wanted), *_chosen(args, wanted))
            return list(pull(_cast_like(cotangent, out)))

        args = vary_alike(*args)
        with standard_promotion():
            found = self.backward(*lax.stop_gradient((args, out, residuals, cotangent)), wanted)
        leaves, tree = jax.tree.flatten((args, cotangent))
        return with_derivative_of(
            lambda *leaves: plain(*jax.tree.unflatten(tree, leaves)), _chosen(found, wanted), *leaves
        )

    def _tangent(self, args: Sequence[Any], out: Any, residuals: Any, tangents: Sequence[Any]) -> Any:
        wanted = tuple(not isinstance(t, SymbolicZero) and _is_float(t) for t in tangents)
        if not any(wanted):
            return _no_tangent(out)
        known, known_tree = jax.tree.flatten((list(args), out, residuals))
        results, out_tree = jax.tree.flatten(out)
        floats = tuple(map(_is_float, results))

        @standard_promotion()
        def push(known: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
            args, out, _ = jax.tree.unflatten(known_tree, known)
            _, pushed = jax.jvp(_of_some(self.plain, args, wanted), _chosen(args, wanted), list(tangents))
            return _cast_like(*(_chosen(jax.tree.leaves(x), floats) for x in (pushed, out)))

        def pull(known: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            args, out, residuals = jax.tree.unflatten(known_tree, known)
            given = zip(cotangents, _chosen(jax.tree.leaves(out), floats), strict=True)
            cotangents = [ad.zeros_like_aval(jax.typeof(x)) if c is None else c for c, x in given]
            cotangent = jax.tree.unflatten(out_tree, _merged([None] * len(floats), floats, cotangents))
            return _cast_like(self.pullback(args, out, residuals, cotangent, wanted), _chosen(args, wanted))

        pushed = linear(push, pull, known, _chosen(tangents, wanted))
        return jax.tree.unflatten(out_tree, _merged(_no_tangent(results), floats, pushed))


def vary_alike(*arrays: Any) -> list[jax.Array]:
    """Inside `shard_map`, marks each array as varying over every mesh axis over which any of them does."""
    own = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    missing = [tuple(sorted(frozenset().union(*own) - axes)) for axes in own]
    return [lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(arrays, missing, strict=True)]


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _chosen(items: Sequence[Any], flags: Flags) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def _merged(items: Sequence[Any], flags: Flags, chosen: Sequence[Any]) -> list[Any]:
    new = iter(chosen)
    return [next(new) if flag else item for item, flag in zip(items, flags, strict=True)]


def _of_some(fn: Callable[..., Any], args: Sequence[Any], flags: Flags) -> Callable[..., Any]:
    return lambda *chosen: fn(*_merged(args, flags, chosen))


def _cast_like(tree: Any, like: Any) -> Any:
    return jax.tree.map(lambda x, y: x.astype(y.dtype), tree, like)


def _no_tangent(tree: Any) -> Any:
    return jax.tree.map(lambda x: SymbolicZero(jax.typeof(x).to_tangent_aval()), tree)


# Its operands are `known` values and then tangents. `jaxpr` maps them to the output's tangents.
_tangent_p = CallPrimitive("fused_tangent")


def linear(push: Callable[..., Any], pull: Callable[..., Any], known: Sequence, tangents: Sequence) -> list:
    """`push(known, tangents)`, whose transpose is `pull(known, cotangents)`. There, None stands for zero."""
    jaxpr = jax.make_jaxpr(push)(known, tangents)
    return _tangent_p.bind(*known, *tangents, jaxpr=jaxpr, pull=pull, known=len(known))


def _transpose(cotangents: Sequence[Any], *args: Any, jaxpr: Any, pull: Any, known: int) -> list[Any]:
    if all(type(c) is ad.Zero for c in cotangents):
        return [None] * len(args)
    pulled = pull(args[:known], [None if type(c) is ad.Zero else c for c in cotangents])
    unknown = map(ad.is_undefined_primal, args[known:])
    return [None] * known + [c if flag else None for c, flag in zip(pulled, unknown, strict=True)]


def _batch(mapped: Any, args: Sequence[Any], axes: Sequence[Any], jaxpr: Any, pull: Any, known: int) -> Any:
    if all(axis is None for axis in axes):
        out = _tangent_p.bind(*args, jaxpr=jaxpr, pull=pull, known=known)
        return out, [None] * len(out)
    size = mapped.size
    # A shared tangent is broadcast out here, so that transposition sums its cotangents.
    tangents = [batching.bdim_at_front(x, a, size) for x, a in zip(args[known:], axes[known:], strict=True)]
    in_axes = (list(axes[:known]), 0)
    push = jax.vmap(lambda known, tangents: inlining.run(*known, *tangents, jaxpr=jaxpr), in_axes)
    pull_all = jax.vmap(pull, in_axes)
    out = linear(push, lambda known, cotangents: pull_all(list(known), cotangents), [*args[:known]], tangents)
    return out, [0] * len(out)


_tangent_p.def_impl(inlining.run)
_tangent_p.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals)
mlir.register_lowering(_tangent_p, mlir.lower_fun(inlining.run, multiple_results=True))
ad.primitive_jvps[_tangent_p] = inlining.jvp
ad.primitive_transposes[_tangent_p] = _transpose
batching.fancy_primitive_batchers[_tangent_p] = _batch
