"""The fused op for a spec: cuDNN or blocks, under vmap, explicit shardings and export, with sinks on top."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from ampjax.core import devices
from ampjax.ops import attention_blockwise as blockwise
from ampjax.ops import attention_cudnn as cudnn
from ampjax.ops.attention_call import Call
from ampjax.ops.attention_spec import Spec, plain
from ampjax.ops.fused import FusedOp


def fused_attention(spec: Spec) -> FusedOp:
    """The op that a spec describes."""
    forward, backward = (
        (_forward_with_sink, _backward_with_sink) if spec != _sinkless(spec) else (_forward, _backward)
    )
    return FusedOp(
        functools.partial(plain, spec), functools.partial(forward, spec), functools.partial(backward, spec)
    )


def _sinkless(spec: Spec) -> Spec:
    return dataclasses.replace(spec, sink=None, cleans=False)


def _forward_with_sink(spec: Spec, *args: jax.Array) -> Any:
    """A sink only adds to each row's sum. The backward kernels then need nothing but the new sums."""
    out, residuals = _forward(_sinkless(spec), *args)
    old, mass = (x[..., None] for x in residuals)
    shift, log_sum = old, mass
    if spec.sink:
        sink = spec.operand(spec.sink, spec.parts(args)).astype(spec.wide)
        shift = jnp.maximum(old, sink)
        mass += old - shift
        log_sum = jnp.logaddexp(mass, sink - shift)
    factor = jnp.exp(mass - log_sum)
    if spec.cleans:
        finite = jnp.isfinite(shift) & jnp.isfinite(log_sum)
        factor, shift = jnp.where(finite, factor, 0), jnp.where(finite, shift, 0)
        log_sum = jnp.where(finite, log_sum, jnp.inf)
    out = cudnn.reweighted(spec.arrange(out, spec.output, spec.standard_axes(None)), factor)
    return spec.result(out), (shift[..., 0], log_sum[..., 0])


def _backward_with_sink(
    spec: Spec, args: Sequence, out: jax.Array, residuals: Any, g: jax.Array, wanted: tuple
) -> Any:
    results = list(_backward(_sinkless(spec), args, out, residuals, g, wanted))
    moving = {p.leaf: args[p.leaf] for p in spec.sink.parts() if p.op == "input"} if spec.sink else {}
    if moving := {i: x for i, x in moving.items() if wanted[i]}:
        shift, log_sum = (x[..., None] for x in residuals)
        out, g = (spec.arrange(x, spec.output, spec.standard_axes(None)).astype(spec.wide) for x in (out, g))

        def share(moving: dict[int, jax.Array]) -> jax.Array:
            assert spec.sink
            parts = spec.parts([moving.get(i, x) for i, x in enumerate(args)])
            return jnp.exp(spec.operand(spec.sink, parts) - shift - log_sum)

        for i, x in jax.vjp(share, moving)[1](-(out * g).sum(-1, keepdims=True))[0].items():
            results[i] += x
    return results


# JAX's batching rules for cuDNN take only some layouts. So under vmap, the spec gains a label instead.


def _forward(spec: Spec, *args: jax.Array) -> Any:
    if Call(spec).why_not():
        return blockwise.forward(_without_cudnn(spec), *args)

    @custom_vmap
    def run(*args: jax.Array) -> Any:
        return _by_platform(lambda version, *args: version.forward(spec, *args), *args)

    @run.def_vmap
    def run_mapped(size: int, mapped: Sequence[bool], *args: jax.Array) -> Any:
        flags = [flag or i < 3 for i, flag in enumerate(mapped)]
        return _forward(spec.mapped(size, flags), *_spread(size, args, mapped, flags)), (True, (True, True))

    return run(*args)


def _backward(spec: Spec, args: Sequence, out: jax.Array, residuals: Any, g: jax.Array, wanted: tuple) -> Any:
    if Call(spec).why_not():
        return blockwise.backward(_without_cudnn(spec), args, out, residuals, g, wanted)

    @custom_vmap
    def run(*arrays: Any) -> Any:
        return _by_platform(lambda version, *arrays: version.backward(spec, *arrays, wanted), *arrays)

    @run.def_vmap
    def run_mapped(size: int, mapped: Sequence[Any], args: Sequence, *others: Any) -> Any:
        flags = [flag or wanted[i] or i < 3 for i, flag in enumerate(mapped[0])]
        out, *residuals, g = _spread(size, jax.tree.leaves(others), jax.tree.leaves(mapped[1:]), [True] * 4)
        args = _spread(size, args, mapped[0], flags)
        results = _backward(spec.mapped(size, flags), args, out, tuple(residuals), g, wanted)
        return results, jax.tree.map(lambda _: True, results)

    return run(list(args), out, residuals, g)


def _without_cudnn(spec: Spec) -> Spec:
    return dataclasses.replace(spec, in_strips=not devices.on_cpu())


def _spread(size: int, arrays: Sequence[jax.Array], have: Sequence[bool], want: Sequence[bool]) -> list:
    return [
        lax.broadcast(x, (size,)) if w and not h else x for x, h, w in zip(arrays, have, want, strict=True)
    ]


def _by_platform(run: Callable[..., Any], *args: Any) -> Any:
    """`run(version, *args)`, where the version is the module `cudnn` or `blockwise`."""
    portable, like = jax.make_jaxpr(functools.partial(run, blockwise), return_shape=True)(*args)
    tree, fast = jax.tree.structure(like), functools.partial(run, cudnn)
    if axes := jax.sharding.get_abstract_mesh().explicit_axes:  # The kernels' results carry no sharding.
        specs = jax.tree.unflatten(tree, [aval.sharding.spec for aval in portable.out_avals])
        fast = jax.sharding.auto_axes(fast, axes=axes, out_sharding=specs)
    cuda = functools.partial(_unless_exported_p.bind, jaxpr=portable, fast=jax.make_jaxpr(fast)(*args))
    leaves = jax.tree.leaves(args)
    return jax.tree.unflatten(
        tree, lax.platform_dependent(*leaves, cuda=cuda, default=jaxpr_as_fun(portable))
    )


def _lower(ctx: Any, *args: Any, jaxpr: Any, fast: Any) -> Any:
    exported = ctx.module_context.lowering_parameters.for_export
    return mlir.lower_fun(jaxpr_as_fun(jaxpr if exported else fast))(ctx, *args)


# `jax.export` can serialise neither cuDNN's calls nor the rule that partitions them.
_unless_exported_p = Primitive("unless_exported")
_unless_exported_p.multiple_results = True
_unless_exported_p.def_impl(lambda *args, jaxpr, fast: jax.jit(jaxpr_as_fun(fast))(*args))
_unless_exported_p.def_abstract_eval(lambda *avals, jaxpr, fast: jaxpr.out_avals)
mlir.register_lowering(_unless_exported_p, _lower)
