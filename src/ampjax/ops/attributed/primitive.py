"""The equation of an op: its plain version, with its attributes as a static parameter.

Every transformation transforms the plain version and binds the primitive again, so the attributes
stay on the forward, tangent, backward and batched equations.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, xla
from jax.interpreters import partial_eval as pe

from ampjax.core import tracing, walker
from ampjax.core.graph import CallPrimitive
from ampjax.core.primitives import ATTRIBUTED_OP, MOVES, names
from ampjax.ops.attributed import schedules
from ampjax.ops.attributed.checker import Attributes
from ampjax.ops.fused import vary_alike
from ampjax.ops.kernel_call import kernel_p
from ampjax.policy import amp_scope

op_p = CallPrimitive(ATTRIBUTED_OP)

_VIEWS = MOVES | names("convert_element_type broadcast_in_dim")


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=jax.Inline.JAX_EARLY)
def apply(body: Callable[..., Any], attributes: Attributes, options: tuple[Any, ...], *operands: Any) -> Any:
    """`body(attributes, *options, *operands)` as one equation. An absent operand is None."""
    arrays, tree = jax.tree.flatten([x if x is None else jnp.asarray(x) for x in operands])
    # Blocking a call keeps the precision pass out of it, and leaves the layout pass free.
    with amp_scope(block=op_p) if attributes["mkldnn_data_type"] else contextlib.nullcontext():
        return _call(
            functools.partial(body, attributes, *options),
            attributes,
            *jax.tree.unflatten(tree, vary_alike(*arrays)),
        )


@tracing.standard_promotion()
def _call(fn: Callable[..., Any], attributes: Attributes, *args: Any) -> Any:
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    results = op_p.bind(*jax.tree.leaves(args), attributes=attributes, jaxpr=jaxpr)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _call_with_views_outside(fn: Callable[..., Any], attributes: Attributes, args: Sequence[Any]) -> Any:
    """`_call`, but views and casts of operands are made outside, or a scan would save a weight per step."""
    graph, tree = tracing.trace(fn, *args)
    views = set(graph.inputs)
    for node in graph.nodes:
        if node.name in _VIEWS and all(v in views or v.const is not None for v in node.inputs):
            views.update(node.outputs)
    outside = [v for v in graph.outputs if v in views or v.const is not None]
    inside = list(dict.fromkeys(v for v in graph.outputs if v not in outside))

    def compute(outputs: list[Any], *args: Any) -> list[Any]:
        return walker.evaluate(graph.between(graph.inputs, outputs), args)

    results = compute(outside, *args) + _call(functools.partial(compute, inside), attributes, *args)
    found = dict(zip(outside + inside, results, strict=True))
    return tree.unflatten(found[v] for v in graph.outputs)


def _of_some(jaxpr: Any, args: Sequence[Any], outputs: Sequence[int]) -> Callable[..., Any]:
    """A function from some operands, by position, to the chosen outputs and to all of them."""

    def run(some: dict[int, Any]) -> tuple[list[Any], list[Any]]:
        results = jaxpr_as_fun(jaxpr)(*(some.get(i, arg) for i, arg in enumerate(args)))
        return [results[i] for i in outputs], results

    return run


def _jvp(args: Sequence[Any], tangents: Sequence[Any], *, attributes: Attributes, jaxpr: Any) -> Any:
    if attributes["is_test"] or attributes.int8:
        cause = "is_test=True" if attributes["is_test"] else "mkldnn_data_type='int8'"
        raise ValueError(
            f"{attributes.op} with {cause} is for inference, and has no gradient. "
            "Drop that attribute, or pass its operands through jax.lax.stop_gradient."
        )
    moving = {i: t for i, t in enumerate(tangents) if type(t) is not ad.Zero}
    floats = [i for i, aval in enumerate(jaxpr.out_avals) if jnp.issubdtype(aval.dtype, jnp.inexact)]

    def forward(*args: Any) -> Any:
        _, push, results = jax.linearize(
            _of_some(jaxpr, args, floats), {i: args[i] for i in moving}, has_aux=True
        )
        return results, push

    results, push = _call_with_views_outside(forward, attributes, args)
    pushed = dict(zip(floats, _call(lambda push, some: push(some), attributes, push, moving), strict=True))
    return results, [pushed.get(i, ad.Zero(a.to_tangent_aval())) for i, a in enumerate(jaxpr.out_avals)]


def _transpose(cotangents: Sequence[Any], *args: Any, attributes: Attributes, jaxpr: Any) -> list[Any]:
    linear = {i: arg.aval for i, arg in enumerate(args) if ad.is_undefined_primal(arg)}
    given = [i for i, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero]
    if not given:
        return [None] * len(args)

    def backward(known: list[Any], cotangents: list[Any]) -> dict[int, Any]:
        run = _of_some(jaxpr, known, given)
        return jax.linear_transpose(lambda some: run(some)[0], linear)(cotangents)[0]

    known = [None if i in linear else arg for i, arg in enumerate(args)]
    pulled = _call(backward, attributes, known, [cotangents[i] for i in given])
    return [pulled.get(i) for i in range(len(args))]


def _batch(args: Sequence[Any], axes: Sequence[Any], *, attributes: Attributes, jaxpr: Any) -> Any:
    graph = tracing.from_jaxpr(jaxpr)
    mapped = {v for v, axis in zip(graph.inputs, axes, strict=True) if axis is not None}
    for node in graph.nodes:
        if not mapped.isdisjoint(node.inputs):
            mapped.update(node.outputs)
    out_axes = [0 if v in mapped else None for v in graph.outputs]
    return _call(jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes), out_axes), attributes, *args), out_axes


op_p.def_impl(functools.partial(xla.apply_primitive, op_p))
op_p.def_abstract_eval(lambda *_, attributes, jaxpr: jaxpr.out_avals)
for _platform in (None, "cpu", "cuda"):
    mlir.register_lowering(op_p, functools.partial(schedules.lower, _platform), platform=_platform)
ad.primitive_jvps[op_p] = _jvp
ad.primitive_transposes[op_p] = _transpose
batching.primitive_batchers[op_p] = _batch
pe.dce_rules[op_p] = pe.dce_rules[kernel_p]
