"""From Python functions and jaxprs to graphs."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Literal

from ampjax.core import compat
from ampjax.core.graph import CallPrimitive, Graph, Node, Value
from ampjax.core.keys import Identity
from ampjax.core.origin import Origin

_JAX = os.path.dirname(jax.__file__) + os.sep

# The parameters that hold each call's bodies. Any other primitive with a jaxpr inside is opaque.
_BODIES = {
    "jit": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "remat2": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
}


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Round ampjax's own JAX code, to which the user's strict promotion settings do not apply."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """The passes make many small objects, for which Python would search its whole heap again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def trace(fn: Callable[..., Any], *args: Any) -> tuple[Graph, Any]:
    """The graph of `fn` on arrays or avals, and the structure of its result."""
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    return from_jaxpr(jaxpr), jax.tree.structure(shapes)


def from_jaxpr(jaxpr: Any, library_call: Origin | None = None) -> Graph:
    """The graph of a jaxpr, with plain calls inlined."""
    inputs = [Value(v.aval) for v in jaxpr.invars]
    nodes: list[Node] = []
    return Graph(inputs, nodes, _inline(jaxpr, inputs, nodes, None, library_call))


def splice(
    fn: Callable[..., Any],
    inputs: Sequence[Value],
    origin: Origin,
    nodes: list[Node],
    traces: dict | None = None,
    as_traced: bool = False,
) -> list[Value]:
    """Appends to `nodes` what `fn` does to `inputs`, as if written at `origin`. Returns its results.

    A pass that splices the same functions many times keeps one dictionary of `traces` for them.
    With `as_traced`, the nodes keep the lines and name stacks under which `fn` binds them.
    """
    traces = {} if traces is None else traces
    if (key := (Identity(fn), origin.context, *(v.aval for v in inputs))) not in traces:
        traces[key] = _trace_at(fn, inputs, origin)
    at = None if as_traced else origin
    return _inline(traces[key], inputs, nodes, at, at)


def _trace_at(fn: Callable[..., Any], inputs: Sequence[Value], origin: Origin) -> Any:
    arrays = [v.aval for v in inputs if v.dtype is not None]
    varying = {axis: x.sharding.mesh.shape[axis] for x in arrays for axis in x.manual_axis_type.varying}
    in_shard_map = compat.manual_axes(tuple(varying.items()), True) if varying else contextlib.nullcontext()
    with origin.context.manager, in_shard_map:
        return jax.make_jaxpr(fn)(*(v.aval for v in inputs))


def _inline(
    jaxpr: Any, args: Sequence[Value], nodes: list[Node], call: Origin | None, library_call: Origin | None
) -> list[Value]:
    env = dict(zip(jaxpr.invars, args, strict=True))
    env.update((v, Value(v.aval, const=c)) for v, c in zip(jaxpr.constvars, jaxpr.consts, strict=True))

    def read(atom: Any) -> Value:
        return Value(atom.aval, const=atom.val) if isinstance(atom, Literal) else env[atom]

    for eqn in jaxpr.eqns:
        stack = eqn.source_info.name_stack
        # JAX caches the bodies of its own functions, whose tracebacks then show their first caller.
        traceback = library_call.traceback if library_call else eqn.source_info.traceback
        origin = Origin(traceback, call.name_stack + stack if call else stack, eqn.ctx)
        inputs = [read(atom) for atom in eqn.invars]
        if (body := _plain_call(eqn)) is None:
            node = _node(eqn, inputs, origin, library_call)
            nodes.append(node)
            outputs = node.outputs
        elif library_call or is_from_jax(body):
            outputs = _inline(body, inputs, nodes, origin, origin)
        else:
            if eqn.primitive.name == "jit":
                stack = origin.name_stack.transform("jit").extend(eqn.params["name"])
                origin = Origin(traceback, stack, eqn.ctx)
            outputs = _inline(body, inputs, nodes, origin, None)
        env.update(zip(eqn.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _node(eqn: Any, inputs: list[Value], origin: Origin, library_call: Origin | None) -> Node:
    name = eqn.primitive.name
    node = Node.of(eqn.primitive, inputs, [v.aval for v in eqn.outvars], origin, **eqn.params)
    node.effectful = bool(eqn.effects) or any(v.dtype is None for v in (*inputs, *node.outputs))
    own = isinstance(eqn.primitive, CallPrimitive)
    for key in ("jaxpr",) if own else _BODIES.get(name, ()):
        for body in eqn.params[key] if name == "cond" else [eqn.params[key]]:
            hidden = library_call or own or (name.startswith("custom_") and is_from_jax(body))
            node.bodies.append(from_jaxpr(body, origin if hidden else None))
    if name == "scan":
        consts, carry = compat.scan_counts(eqn.params)
        node.params = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
        node.params.update(num_consts=consts, num_carry=carry)
    return node


def _plain_call(eqn: Any) -> Any:
    """The body of a call that means nothing but "run this", or None."""
    params = eqn.params
    if eqn.primitive.name in ("closed_call", "eval_jaxpr"):
        return params["call_jaxpr"] if "call_jaxpr" in params else params["jaxpr"]
    if eqn.primitive.name != "jit" or params["inline"].name.startswith("XLA"):  # The user chose when.
        return None
    shardings = (*params["in_shardings"], *params["out_shardings"])
    placed = any(isinstance(s, jax.sharding.Sharding) for s in shardings)
    laid_out = any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
    return None if placed or laid_out or params["compiler_options_kvs"] else params["jaxpr"]


def is_from_jax(jaxpr: Any) -> bool:
    return (jaxpr.debug_info.func_filename or "").startswith(_JAX)
