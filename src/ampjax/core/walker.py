"""The one interpreter: runs a graph by binding its nodes under whatever trace is current."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import linear_util, source_info_util

from ampjax.core.graph import CallPrimitive, Graph, Macro, Node, Value
from ampjax.core.tracing import trace

Step = Callable[[Node, list[Any]], Sequence[Any]]


def evaluate(graph: Graph, args: Sequence[Any], step: Step | None = None) -> list[Any]:
    """Runs `graph`. `step(node, operands)` stands in for `bind`, to watch or to replace nodes."""
    step = step or bind
    env: dict[Value, Any] = dict(zip(graph.inputs, args, strict=True))
    last_use = {value: node for node in graph.nodes for value in (*node.inputs, *node.outputs)}
    for value in graph.outputs:
        last_use.pop(value, None)
    outer = source_info_util.current_name_stack()
    for node in graph.nodes:
        origin = node.origin
        operands = [env[v] if v.const is None else v.const for v in node.inputs]
        where = source_info_util.user_context(origin.traceback, name_stack=outer + origin.name_stack)
        with where, origin.context.manager:
            env.update(zip(node.outputs, step(node, operands), strict=True))
        for value in (*node.inputs, *node.outputs):  # Outside jit these are real buffers.
            if last_use.get(value) is node:
                env.pop(value, None)
    return [env[v] if v.const is None else v.const for v in graph.outputs]


def bind(node: Node, args: Sequence[Any], step: Step | None = None) -> Sequence[Any]:
    """Runs one node. Its bodies, if it has any, run with `step`."""
    if isinstance(node.primitive, Macro):
        return node.primitive.fn(*args, **node.params)
    if not node.bodies:
        return _bind(node, args)
    runs = [functools.partial(_run, body, step) for body in node.bodies]
    call = _jit if isinstance(node.primitive, CallPrimitive) else _CALLS[node.name]
    return call(node, list(args), *runs)


def _run(body: Graph, step: Step | None, *args: Any) -> list[Any]:
    return evaluate(body, args, step)


def _bind(node: Node, args: Sequence[Any], **changes: Any) -> Sequence[Any]:
    primitive = node.primitive
    out = primitive.bind(*args, **primitive.get_bind_params({**node.params, **changes}))
    return out if primitive.multiple_results else [out]


def _retrace(run: Callable[..., Any], body: Graph) -> Any:
    return jax.make_jaxpr(run)(*(v.aval for v in body.inputs))


def _jit(node: Node, args: list[Any], run: Callable[..., Any]) -> Sequence[Any]:
    return _bind(node, args, jaxpr=_retrace(run, node.bodies[0]))


def _scan(node: Node, args: list[Any], run: Callable[..., Any]) -> Sequence[Any]:
    params = dict(node.params)
    consts, carried = params.pop("num_consts"), params.pop("num_carry")
    if jax.export.is_symbolic_dim(params["length"]):  # `lax.scan` takes it only from the operands.
        del params["length"]

    def body(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        out = run(*args[:consts], *carry, *xs)
        return out[:carried], out[carried:]

    carry, ys = lax.scan(body, args[consts : consts + carried], args[consts + carried :], **params)
    return [*carry, *ys]


def _while(node: Node, args: list[Any], *runs: Callable[..., Any]) -> Sequence[Any]:
    test, body = map(_retrace, runs, node.bodies)
    return _bind(node, args, cond_jaxpr=test, body_jaxpr=body)


def _cond(node: Node, args: list[Any], *runs: Callable[..., Any]) -> Sequence[Any]:
    return _bind(node, args, branches=tuple(map(_retrace, runs, node.bodies)))


def _remat(node: Node, args: list[Any], run: Callable[..., Any]) -> Sequence[Any]:
    jaxpr = _retrace(run, node.bodies[0])
    consts, prevent_cse = list(jaxpr.consts), node.params["prevent_cse"]
    if consts:  # The body of a remat can hold none, so they become operands.
        with_consts = jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, jaxpr))
        jaxpr = with_consts(consts, *(v.aval for v in node.bodies[0].inputs))
        if isinstance(prevent_cse, tuple):
            prevent_cse = (False,) * len(consts) + prevent_cse
    return _bind(node, [*consts, *args], jaxpr=jaxpr, prevent_cse=prevent_cse)


def _shard_map(node: Node, args: list[Any], run: Callable[..., Any]) -> Sequence[Any]:
    params = node.params
    return jax.shard_map(
        lambda *shards: tuple(run(*shards)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*args)


def _custom_derivative(node: Node, args: list[Any], run: Callable[..., Any]) -> Sequence[Any]:
    params = dict(node.primitive.get_bind_params(node.params))
    primal, *rules = params.pop("subfuns")
    if node.rewrite_rule:
        kinds = ["jvp"] if node.name == "custom_jvp_call" else ["fwd", "bwd"]
        rules = [_rewritten(rule, kind, node.rewrite_rule) for rule, kind in zip(rules, kinds, strict=True)]
    primal = linear_util.wrap_init(lambda *operands: run(*operands), debug_info=primal.debug_info)
    return node.primitive.bind(*args, subfuns=(primal, *rules), **params)


def _rewritten(rule: Any, kind: str, rewrite: Callable[[Graph, str], None]) -> Any:
    """A derivative rule that is traced and rewritten when it is called.

    Its arguments and results mix arrays with symbolic zeros and flags, which pass round the trace.
    """

    def call(*args: Any) -> Any:
        leaves: list[Any] = []
        trees = []

        def arrays() -> list[Any]:
            flat, tree = jax.tree.flatten(rule.call_wrapped(*args))
            trees.append(tree)
            leaves.extend(None if isinstance(x, jax.Array) else x for x in flat)
            return [x for x in flat if isinstance(x, jax.Array)]

        graph, _ = trace(arrays)
        rewrite(graph, kind)
        results = iter(evaluate(graph, []))
        return jax.tree.unflatten(trees[0], [next(results) if x is None else x for x in leaves])

    return linear_util.wrap_init(call, debug_info=rule.debug_info)


_CALLS: dict[str, Callable[..., Sequence[Any]]] = {
    "jit": _jit,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "remat2": _remat,
    "shard_map": _shard_map,
    "custom_jvp_call": _custom_derivative,
    "custom_vjp_call": _custom_derivative,
}
