"""Runs a scan by its schedule. Arrays are held by the value of the body that they stand for."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from ampjax.core import devices, walker
from ampjax.core.fused import HalfProduct
from ampjax.core.graph import Graph, Node, Value
from ampjax.core.tracing import standard_promotion
from ampjax.transforms.loops.schedule import Schedule

Arrays = dict[Value, Any]


def run(schedule: Schedule, *args: Any) -> list[Any]:
    given = dict(zip(schedule.body.inputs, args, strict=True))
    fixed, series = ({v: given[v] for v in values} for values in (schedule.constants, schedule.xs))
    series |= _for_each_step(schedule, fixed, series, (dot.output for dot in schedule.early))
    results = _loop(schedule, *fixed.values(), *(given[v] for v in schedule.carried), *series.values())
    state = _paired(schedule.carried, results[: len(schedule.carried)])
    stacked = _paired(schedule.stacked, results[len(state) :])
    operands = (v for node in schedule.summed for v in node.inputs)
    series |= _for_each_step(schedule, fixed, series | stacked, [*schedule.ys, *operands])
    sums = [_over_steps(node) for node in schedule.summed]
    results = [node.output for node in sums]
    terms = _paired(results, walker.evaluate(Graph(list(series), sums, results), list(series.values())))
    totals = _compute(schedule, given | terms, (schedule.state[v] for v in schedule.totals))
    finals = [state[before] if before in state else totals[after] for before, after in schedule.state.items()]
    return [*finals, *(series[v] for v in schedule.ys)]


def _compute(schedule: Schedule, known: Arrays, wanted: Iterable[Value], step: Any = None) -> Arrays:
    part = schedule.body.between(list(known), list(wanted))
    return dict(zip(part.outputs, walker.evaluate(part, list(known.values()), step), strict=True))


def _for_each_step(schedule: Schedule, fixed: Arrays, series: Arrays, wanted: Iterable[Value]) -> Arrays:
    values = list(dict.fromkeys(wanted))

    def one(*slices: Any) -> list[Any]:
        return list(_compute(schedule, fixed | _paired(series, slices), values).values())

    return _paired(values, jax.vmap(one, axis_size=schedule.options["length"])(*series.values()))


def _paired(values: Iterable[Value], arrays: Sequence[Any]) -> Arrays:
    return dict(zip(values, arrays, strict=True))


def _over_steps(node: Node) -> Node:
    """A dot or a sum, with the steps as one more axis to sum over."""
    product = node.primitive.product if isinstance(node.primitive, HalfProduct) else None
    params = dict(product.params if product else node.params)
    if node.name == "reduce_sum":
        params["axes"] = (0, *(i + 1 for i in params["axes"]))
    else:
        summed, batch = (
            [tuple(i + 1 for i in axes) for axes in pair] for pair in params["dimension_numbers"]
        )
        params["dimension_numbers"] = tuple((0, *axes) for axes in summed), tuple(batch)
    if not product:
        return dataclasses.replace(node, params=params)
    whole = dataclasses.replace(product, params=tuple(params.items()))
    return dataclasses.replace(node, primitive=HalfProduct.of(whole, node.output.dtype))


def _loop(schedule: Schedule, *args: Any) -> list[Any]:
    """Takes the constants, the state and the series. Returns the last state and what is stacked."""
    plain = jax.custom_jvp(lambda *args: _scan(schedule, args)[0])
    plain.defjvp(functools.partial(_with_late_weight_gradients, schedule), symbolic_zeros=True)
    return plain(*args) if schedule.recurrent else _scan(schedule, args)[0]


def _scan(
    schedule: Schedule, args: Sequence[Any], weights: Any = None, taps: Any = (), also: Sequence[Value] = ()
) -> tuple[list[Any], list[Any]]:
    """The products in `taps` read `weights`, and add the tangent of a tap to their own."""
    carried, series = schedule.carried, schedule.series
    given = _paired([*schedule.constants, *carried, *series], args)
    ends, emitted = [schedule.state[v] for v in carried], [*schedule.stacked, *also]

    def body(carry: list[Any], slices: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
        tap = _paired(taps, slices[1])

        def step(node: Node, operands: list[Any]) -> Sequence[Any]:
            if node.output not in tap:
                return walker.bind(node, operands)
            frozen = _compute(schedule, weights, (v for v in node.inputs if v in schedule.invariant))
            (result,) = walker.bind(node, list(map(frozen.get, node.inputs, operands)))
            return [_tapped(result, tap[node.output])]

        known = given | _paired(carried, carry) | _paired(series, slices[0])
        if devices.on_cpu():  # It does not vectorise a gate that it has fused with the slicing.
            known |= {dot.output: lax.optimization_barrier(known[dot.output]) for dot in schedule.early}
        found = _compute(schedule, known, [*ends, *emitted], step)
        return [found[v] for v in ends], [found[v] for v in emitted]

    xs = [given[v] for v in series], [taps[v] for v in taps]
    finals, stacks = lax.scan(body, [given[v] for v in carried], xs, **schedule.options)
    return [*finals, *stacks[: len(schedule.stacked)]], stacks[len(schedule.stacked) :]


@standard_promotion()
def _with_late_weight_gradients(schedule: Schedule, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """The weights' tangents enter through one product for all steps, so their gradients leave through one."""
    moving = {i: x for i, x in enumerate(primals) if not isinstance(tangents[i], SymbolicZero)}
    directions = {i: tangents[i] for i in moving}
    weights = dict(zip(schedule.constants, primals, strict=False))
    trained = {v: i for i, v in enumerate(schedule.constants) if i in moving}
    rows = {
        dot.output: row for dot, (row, read) in schedule.recurrent.items() if not read.isdisjoint(trained)
    }

    def tapped(moving: dict[int, Any], taps: list[Any]) -> Any:
        args = [moving.get(i, x) for i, x in enumerate(primals)]
        return _scan(schedule, args, weights, _paired(rows, taps), list(rows.values()))

    def products(moving: dict[int, Any]) -> list[Any]:
        fixed = weights | {v: moving[i] for v, i in trained.items()}
        pairs = zip(rows.items(), stacks, strict=True)
        return [_for_each_step(schedule, fixed, {row: stack}, [v])[v] for (v, row), stack in pairs]

    if not rows:
        return jax.jvp(lambda moving: tapped(moving, [])[0], [moving], [directions])
    zeros = [lax.broadcast(ad.zeros_like_aval(v.aval), (schedule.options["length"],)) for v in rows]
    out, linear, stacks = jax.linearize(tapped, moving, zeros, has_aux=True)
    return out, linear(directions, jax.jvp(products, [moving], [directions])[1])


@jax.custom_jvp
def _tapped(x: jax.Array, zero: jax.Array) -> jax.Array:
    return x


_tapped.defjvp(lambda primals, tangents: (primals[0], jnp.add(*tangents)))
