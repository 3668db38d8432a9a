"""The primitive that means "run this jaxpr, with kernels where they apply".

Kernels are generated from the jaxpr when it is lowered for cuda. So they follow every transformation
of it, other platforms pay nothing for them, and the choice can see whether the program is sharded.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from ampjax.core import inlining, tracing, walker
from ampjax.core.graph import CallPrimitive, Graph, Node
from ampjax.kernels import backward, launch
from ampjax.kernels.projections import as_product
from ampjax.kernels.tiling import Declined
from ampjax.kernels.vocabulary import KERNEL_CALL
from ampjax.ops.fused import linear, vary_alike

kernel_p = CallPrimitive(KERNEL_CALL)


def call(graph: Graph, *args: Any, fuse: str | bool = True) -> list[Any]:
    """Runs a graph that closes over no tracer."""
    return _bind(lambda *args: walker.evaluate(graph, args), args, fuse=fuse)


def _bind(fn: Any, args: Sequence[Any], **params: Any) -> list[Any]:
    jaxpr = jax.make_jaxpr(fn)(*args)
    if jaxpr.effects:  # From a derivative rule that prints, say.
        return fn(*args)
    jaxpr, used = _pruned(jaxpr, [True] * len(jaxpr.out_avals))
    return kernel_p.bind(*(arg for arg, keep in zip(args, used, strict=True) if keep), jaxpr=jaxpr, **params)


def _pruned(jaxpr: Any, used_outputs: Sequence[bool]) -> tuple[Any, list[bool]]:
    body, used_inputs = pe.dce_jaxpr(jaxpr, used_outputs)
    return ClosedJaxpr(body, list(jaxpr.consts)), used_inputs


def _with_kernels(*args: Any, jaxpr: Any, fuse: str | bool) -> list[Any]:
    with contextlib.suppress(Declined):
        return launch.run(tracing.from_jaxpr(jaxpr), args, fuse, _bind_alike)
    return inlining.run(*args, jaxpr=jaxpr)


def _bind_alike(node: Node, args: list[Any]) -> Sequence[Any]:
    """Inside a shard_map, neither a flattened graph nor a kernel says which values vary between devices."""
    return walker.bind(node, vary_alike(*args))


def is_unpartitioned(context: Any) -> bool:
    """XLA cannot partition a kernel, and would gather its operands. `context` is a lowering rule's."""
    placement = context.module_context.axis_context
    if isinstance(placement, mlir.SPMDAxisContext):
        return all(size == 1 or axis in placement.manual_axes for axis, size in placement.mesh.shape.items())
    return placement.num_devices == 1


def _lower_for_cuda(context: Any, *args: Any, **params: Any) -> Any:
    run = _with_kernels if is_unpartitioned(context) and params["fuse"] else inlining.run
    return lower_with_pallas(run, context, *args, **params)


def lower_with_pallas(fn: Any, context: Any, *args: Any, **params: Any) -> Any:
    with jax.check_tracer_leaks(False):  # No Pallas kernel passes that check.
        return mlir.lower_fun(fn)(context, *args, **params)


def _jvp(args: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[list[Any], list[Any]]:
    """One backward kernel serves the outputs that the loss uses. The others may have infinite derivatives."""
    graph = tracing.from_jaxpr(params["jaxpr"])
    if any(as_product(node)[0] for node in graph.nodes):  # A backward kernel would have to repeat it.
        return inlining.jvp(args, tangents, **params)
    results = kernel_p.bind(*args, **params)
    sources = backward.moved_by(graph, [i for i, t in enumerate(tangents) if type(t) is not ad.Zero])
    outputs, inputs = [i for i, found in enumerate(sources) if found], sorted(set().union(*sources))

    @tracing.standard_promotion()
    def push(saved: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        def plain(*moving: Any) -> list[Any]:
            given = dict(zip(inputs, moving, strict=True))
            results = walker.evaluate(graph, [given.get(i, saved[i]) for i in range(len(graph.inputs))])
            return [results[i] for i in outputs]

        return jax.jvp(plain, [saved[i] for i in inputs], list(tangents))[1]

    @tracing.standard_promotion()
    def pull(saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        used = {i: c for i, c in zip(outputs, cotangents, strict=True) if c is not None}
        reached = sorted(set().union(*(sources[i] for i in used)))
        pullback = backward.pullback(graph, reached, list(used))
        pulled = dict(zip(reached, call(pullback, *saved, *used.values(), fuse=params["fuse"]), strict=True))
        return list(map(pulled.get, inputs))

    saved = [*args, *(results[i] for i in backward.worth_saving(graph))]
    pushed = linear(push, pull, saved, [tangents[i] for i in inputs]) if outputs else []
    found = dict(zip(outputs, pushed, strict=True))
    return results, [found.get(i, ad.Zero(jax.typeof(x).to_tangent_aval())) for i, x in enumerate(results)]


def _batch(args: Sequence[Any], axes: Sequence[Any], *, jaxpr: Any, **params: Any) -> tuple[Any, Any]:
    args = [arg if axis is None else jnp.moveaxis(arg, axis, 0) for arg, axis in zip(args, axes, strict=True)]
    batched = jax.vmap(jaxpr_as_fun(jaxpr), [None if axis is None else 0 for axis in axes])
    results = _bind(batched, args, **params)
    return results, [0] * len(results)


def _drop_unused(used_outputs: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """XLA cannot remove an output from a kernel."""
    eqn = rest[-1]  # From jax 0.12, the liveness of refs comes before it.
    if not any(used_outputs):
        return [False] * len(eqn.invars), None
    jaxpr, used_inputs = _pruned(eqn.params["jaxpr"], used_outputs)
    return used_inputs, eqn.replace(
        invars=[var for var, used in zip(eqn.invars, used_inputs, strict=True) if used],
        outvars=[var for var, used in zip(eqn.outvars, used_outputs, strict=True) if used],
        params={**eqn.params, "jaxpr": jaxpr},
    )


kernel_p.def_impl(inlining.run)
kernel_p.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals)
mlir.register_lowering(kernel_p, mlir.lower_fun(inlining.run, multiple_results=True))
mlir.register_lowering(kernel_p, _lower_for_cuda, platform="cuda")
ad.primitive_jvps[kernel_p] = _jvp
ad.primitive_transposes[kernel_p] = inlining.transpose
batching.primitive_batchers[kernel_p] = _batch
pe.dce_rules[kernel_p] = _drop_unused
