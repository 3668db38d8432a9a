"""Carries values between the bodies of calls and loops, and drops those that nothing needs any more."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import unmapped_aval
from jax.interpreters import ad
from jax.sharding import PartitionSpec

from ampjax.core import calls, compat, tracing
from ampjax.core.graph import Graph, Node, Value
from ampjax.core.origin import Origin
from ampjax.transforms.patterns.program import Scope

_PLAIN = ("jit", "remat2")
_OPEN = (*_PLAIN, "scan", "cond", "shard_map")

# The parameters with one entry for each input, and for each output.
_PER_INPUT = {
    "jit": ("in_shardings", "in_layouts", "donated_invars"),
    "remat2": ("prevent_cse",),
    "shard_map": ("in_specs",),
}
_PER_OUTPUT = {"jit": ("out_shardings", "out_layouts"), "shard_map": ("out_specs",)}


@contextlib.contextmanager
def tracing_at(origin: Origin, values: Sequence[Value]) -> Iterator[None]:
    """Lets code on `values` be traced as if inside the `shard_map`, if any, that enclosed an equation."""
    varying = any(v.aval.manual_axis_type.varying for v in values)
    with origin.context.manager:
        mesh = jax.sharding.get_abstract_mesh()
        with compat.manual_axes([(name, mesh.shape[name]) for name in mesh.manual_axes], varying):
            yield


def route(value: Value, position: float, source: Scope, target: Scope, before: float) -> Value | None:
    """`value`, made at `position` in `source`, as `target` sees it before position `before`.

    None if there is no way: it may leave a scan, cond or shard_map only to enter a later one.
    """
    ups, downs = source.ancestry(), target.ancestry()
    while ups and downs and ups[-1] is downs[-1]:
        common = ups.pop()
        downs.pop()
    leaves = common.positions[ups[-1].call] if ups else position
    if leaves >= (common.positions[downs[-1].call] if downs else before):
        return None
    packed = [scope for scope in ups if scope.call.name not in _PLAIN]
    unpacked = [scope for scope in downs if scope.call.name not in _PLAIN]
    free, paired = unpacked[: len(unpacked) - len(packed)], unpacked[len(unpacked) - len(packed) :]
    if len(packed) > len(unpacked) or not all(map(_mirrors, packed, paired)):
        return None
    if not all(s.call.name in ("scan", "cond") or (s.call.name, s.branch) == ("while", 1) for s in free):
        return None
    avals = []
    for scope in ups:
        if scope in packed:
            avals.append(value.aval)
        if scope.call.name == "shard_map" and not value.shape:
            return None
        value = _export(value, scope)
    for scope in reversed(downs):
        if scope in free and scope.call.name in calls.LOOPS:
            value = calls.add_loop_constant(scope.call, value)
        else:
            value = _import(value, avals.pop() if scope in paired else value.aval, scope)
    return value


def _mirrors(a: Scope, b: Scope) -> bool:
    if a.call.name != b.call.name or a.call.name not in _OPEN:
        return False
    same = all(a.call.params.get(k) == b.call.params.get(k) for k in ("length", "mesh", "newly_manual_axes"))
    return same and (a.selector, a.branch) == (b.selector, b.branch)


def _export(value: Value, scope: Scope) -> Value:
    call, aval = scope.call, value.aval
    for body in call.bodies:
        if body is scope.graph:
            body.outputs.append(value)
        else:
            origin = Origin(call.origin.traceback, type(call.origin.name_stack)(), call.origin.context)
            with tracing_at(origin, [value]):
                body.outputs += tracing.splice(lambda: ad.zeros_like_aval(value.aval), [], origin, body.nodes)
    if call.name == "scan":
        aval = unmapped_aval(call.params["length"], 0, aval)
    elif call.name == "shard_map":
        aval = _gathered(aval, call)
    _extend(call, _PER_OUTPUT, aval=value.aval)
    call.outputs.append(Value(aval, call))
    return call.outputs[-1]


def _import(value: Value, aval: Any, scope: Scope) -> Value:
    scope.call.inputs.append(value)
    for body in scope.call.bodies:
        body.inputs.append(Value(aval))
    _extend(scope.call, _PER_INPUT, aval=aval)
    return scope.graph.inputs[-1]


def _extend(call: Node, lists: dict[str, tuple[str, ...]], aval: Any) -> None:
    for key in lists.get(call.name, ()):
        if isinstance(call.params[key], bool):
            continue
        if call.name == "jit":
            entry = jax.make_jaxpr(jax.jit(lambda x: -x))(0.0).eqns[0].params[key][0]  # "Unspecified".
        else:
            entry = _spec(aval, call) if call.name == "shard_map" else True
        call.params[key] = (*call.params[key], entry)


def _varying(aval: Any, call: Node) -> tuple[Any, ...]:
    params = call.params
    axes = (a for a in params["mesh"].axis_names if a in params["newly_manual_axes"])
    return tuple(a for a in axes if not params["check_vma"] or a in aval.manual_axis_type.varying)


def _spec(aval: Any, call: Node) -> PartitionSpec:
    """Shards leave a `shard_map` joined along their first axis."""
    return PartitionSpec(_varying(aval, call) or None)


def _gathered(aval: Any, call: Node) -> Any:
    params = call.params
    gather = jax.shard_map(
        lambda: ad.zeros_like_aval(aval),
        mesh=params["mesh"],
        in_specs=(),
        out_specs=_spec(aval, call),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    with tracing_at(call.origin, call.inputs):
        return jax.make_jaxpr(gather)().out_avals[0]


def prune(graph: Graph) -> None:
    """`Graph.prune` at every depth, which also drops the dead operands and results of calls."""
    live, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not node.effectful and live.isdisjoint(node.outputs):
            continue
        if node.name in _OPEN:
            _prune_call(node, live)
        else:
            for body in node.bodies:
                prune(body)
        kept.append(node)
        live.update(node.inputs)
    graph.nodes = kept[::-1]


def _prune_call(call: Node, live: set[Value]) -> None:
    consts, carry = call.params.get("num_consts", 0), call.params.get("num_carry", 0)
    used = [i < carry or v in live for i, v in enumerate(call.outputs)]
    call.outputs = _kept(call.outputs, used)
    read: set[Value] = set()
    for body in call.bodies:
        body.outputs = _kept(body.outputs, used)
        prune(body)
        read.update(body.outputs, *(node.inputs for node in body.nodes))
    each = zip(*(body.inputs for body in call.bodies), strict=True)
    needed = [consts <= i < consts + carry or not read.isdisjoint(inputs) for i, inputs in enumerate(each)]
    for body in call.bodies:
        body.inputs = _kept(body.inputs, needed)
    call.inputs = _kept(call.inputs, [True, *needed] if call.name == "cond" else needed)
    if call.name == "scan":
        call.params["num_consts"] = sum(needed[:consts])
    for lists, flags in (_PER_INPUT, needed), (_PER_OUTPUT, used):
        for key in lists.get(call.name, ()):
            if not isinstance(call.params[key], bool):
                call.params[key] = tuple(_kept(call.params[key], flags))


def _kept(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]
