"""Carries a layout through the rules of a `custom_jvp` or `custom_vjp` function.

The user's rule is called as it was written, between transposes. Rewriting that composition moves the layout
through the rule and cancels them. All of it waits until something is differentiated.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad

from ampjax.core.graph import Graph, Node
from ampjax.core.tracing import trace
from ampjax.core.walker import bind, evaluate
from ampjax.layout.orders import Order, as_written, inverse, is_as_written, permute

# Stands for a call's results while its rules are made. It never runs: the walker emits the call's body.
_typed_p = Primitive("typed")
_typed_p.def_abstract_eval(lambda *args, aval: aval)


def adapt_rules(
    call: Node, inputs: Sequence[Order], outputs: Sequence[Order], rewrite: Callable[[Graph], Any]
) -> None:
    """Gives `call`, whose values and body are now stored in these orders, derivative rules to match."""
    rules = _Rules(call, inputs, outputs, rewrite)

    def primal(*args: Any) -> list[Any]:
        return [_typed_p.bind(*args, aval=value.aval) for value in call.outputs]

    fn: Any
    if call.name == "custom_jvp_call":
        fn = jax.custom_jvp(primal)
        fn.defjvp(rules.jvp, symbolic_zeros=True)
    else:
        fn = jax.custom_vjp(primal)
        fn.defvjp(rules.fwd, lambda pullback, cotangents: pullback(cotangents), symbolic_zeros=True)
    with call.origin.context.manager:
        (equation,) = jax.make_jaxpr(fn)(*(value.aval for value in call.inputs)).eqns
    call.params = equation.params | {"call_jaxpr": call.params["call_jaxpr"]}


class _Rules:
    def __init__(
        self, call: Node, inputs: Sequence[Order], outputs: Sequence[Order], rewrite: Callable[[Graph], Any]
    ):
        self._written = Node(call.primitive, call.params, [], call.origin)
        self._inputs, self._outputs, self._rewrite = inputs, outputs, rewrite
        # A residual that has the shape of an operand or a result is best kept like it.
        pairs = zip((*call.inputs, *call.outputs), (*inputs, *outputs), strict=True)
        self._by_shape = {permute(v.shape, inverse(o)): o for v, o in pairs if not is_as_written(o)}

    def jvp(self, args: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        live = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero) and _varies(args[i])]

        def rule(args: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            fn, primals = self._of_live(args, live)
            results = jax.jvp(fn, primals, _restored(tangents, [self._inputs[i] for i in live]))
            out, out_tangents = results[0], [t if _varies(y) else None for y, t in zip(*results, strict=True)]
            return _stored(out, self._outputs), _stored(out_tangents, self._outputs)

        out, out_tangents = self._run(rule, args, [tangents[i] for i in live])
        return out, [_no_tangent(y) if t is None else t for y, t in zip(out, out_tangents, strict=True)]

    def fwd(self, *args: Any) -> tuple[list[Any], Any]:
        live = [i for i, arg in enumerate(args) if arg.perturbed and _varies(arg.value)]
        kept = []

        def rule(args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            fn, primals = self._of_live(args, live)
            out, pullback = jax.vjp(fn, *primals)
            residuals, structure = jax.tree.flatten(pullback)
            orders = [self._by_shape.get(np.shape(x), as_written(np.ndim(x))) for x in residuals]
            kept.extend([structure, orders])
            return _stored(out, self._outputs), _stored(residuals, orders)

        out, residuals = self._run(rule, [arg.value for arg in args])
        return out, jax.tree_util.Partial(functools.partial(self._bwd, live, *kept), residuals)

    def _bwd(
        self, live: list[int], structure: Any, orders: list[Order], residuals: Any, cotangents: Sequence[Any]
    ) -> tuple[Any, ...]:
        def rule(residuals: Any, given: Sequence[Any]) -> list[Any]:
            filled = [
                ad.zeros_like_aval(c.aval) if g is None else g for g, c in zip(given, cotangents, strict=True)
            ]
            pullback = structure.unflatten(_restored(residuals, orders))
            return _stored(pullback(_restored(filled, self._outputs)), [self._inputs[i] for i in live])

        given = [None if isinstance(c, SymbolicZero) else c for c in cotangents]
        results = dict(zip(live, self._run(rule, residuals, given), strict=True))
        return tuple(map(results.get, range(len(self._inputs))))

    def _of_live(self, stored: Sequence[Any], live: list[int]) -> tuple[Callable[..., list[Any]], list[Any]]:
        """The call as it was written, as a function of the operands that are differentiated, and those."""
        args = _restored(stored, self._inputs)

        def fn(*primals: Any) -> list[Any]:
            given = dict(zip(live, primals, strict=True))
            return list(bind(self._written, [given.get(i, arg) for i, arg in enumerate(args)]))

        return fn, [args[i] for i in live]

    def _run(self, rule: Callable[..., Any], *args: Any) -> Any:
        graph, structure = trace(rule, *args)
        self._rewrite(graph)
        return structure.unflatten(evaluate(graph, jax.tree.leaves(args)))


def _varies(x: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(x).dtype, np.inexact)


def _no_tangent(x: Any) -> Any:
    return SymbolicZero(jax.typeof(x).to_tangent_aval())


def _stored(arrays: Sequence[Any], orders: Sequence[Order]) -> list[Any]:
    pairs = zip(arrays, orders, strict=True)
    return [x if x is None or is_as_written(order) else lax.transpose(x, order) for x, order in pairs]


def _restored(arrays: Sequence[Any], orders: Sequence[Order]) -> list[Any]:
    return _stored(arrays, [inverse(order) for order in orders])
