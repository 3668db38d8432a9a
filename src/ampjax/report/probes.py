"""Runs a graph one op at a time, and keeps statistics of each value instead of the value.

Each op's result is stored in its own dtype, so every rounding that the program asks for happens.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ampjax.core.graph import Graph, Node, Value
from ampjax.core.walker import bind, evaluate

_SAMPLE, _OUTPUT_SAMPLE = 1024, 65536


@dataclasses.dataclass(frozen=True)
class Probe:
    sample: np.ndarray  # The same elements for every array of one shape.
    largest: float  # Of the finite magnitudes.
    non_finite: int
    size: int
    exact: bool  # An integer or a boolean.


@functools.partial(jax.jit, static_argnums=1)
def _measure(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    flat = x.reshape(-1)
    sample = flat[np.random.default_rng(0).integers(flat.size, size=count)] if flat.size > count else flat
    finite = jnp.isfinite(flat)
    return sample, jnp.max(jnp.abs(flat), initial=0, where=finite), (~finite).sum()


def probe(x: Any, count: int = _SAMPLE) -> Probe:
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jax.dtypes.extended) or x.dtype == jax.dtypes.float0:
        return Probe(np.zeros(0), 0.0, 0, 0, True)
    if not x.is_fully_replicated:
        x = np.asarray(x)
    sample, largest, non_finite = jax.device_get(_measure(x, count))
    exact = not jnp.issubdtype(x.dtype, jnp.inexact)
    return Probe(sample, float(largest), int(non_finite), x.size, exact)


def error(got: Sequence[Probe], want: Sequence[Probe]) -> float:
    """The relative L2 error of several arrays together; for integers, the share that differ."""
    squares, norms, mismatches = 0.0, 0.0, 0.0
    for g, w in zip(got, want, strict=False):  # A loop may run for another number of steps.
        if g.non_finite > w.non_finite:
            return np.inf
        if w.exact:
            mismatches = max(mismatches, float(np.mean(g.sample != w.sample)) if w.sample.size else 0.0)
            continue
        a, b = (p.sample.astype(np.complex128) for p in (g, w))
        finite = np.isfinite(a) & np.isfinite(b)
        weight = w.size / max(b.size, 1)
        squares += weight * float(np.sum(np.abs(a[finite] - b[finite]) ** 2))
        norms += weight * float(np.sum(np.abs(b[finite]) ** 2))
    return max(mismatches, (squares / norms) ** 0.5 if norms else float(squares > 0))


class Run:
    """`outputs` has a probe for each output. With `watch`, `probes` has some for every other value."""

    def __init__(self, graph: Graph, arrays: Sequence[Any], watch: bool):
        self.probes: dict[Value, list[Probe]] = defaultdict(list)
        self._watch, self._visits = watch, defaultdict[Node, int](int)
        own = [jax.new_ref(x[...]) if isinstance(x, jax.Ref) else x for x in arrays]
        with jax.debug_nans(False), jax.debug_infs(False):
            self._record(graph.inputs, own)
            # Outputs are dropped once probed, like any other value: gradients are as large as the model.
            self._results: dict[Value, Probe | None] = dict.fromkeys(graph.outputs)
            given = [v for v in graph.outputs if v.node is None]
            passed = evaluate(Graph(graph.inputs, weight_by_weight(graph), given), own, self._step)
            self._record_results(given, passed)
        self.outputs: list[Any] = [self._results[v] for v in graph.outputs]

    def _record_results(self, values: Sequence[Value], arrays: Sequence[Any]) -> None:
        for value, array in zip(values, arrays, strict=True):
            if value in self._results:
                self._results[value] = probe(array, _OUTPUT_SAMPLE)

    def _record(self, values: Sequence[Value], arrays: Sequence[Any]) -> None:
        for value, array in zip(values, arrays, strict=True):
            if self._watch and value.dtype is not None and value.dtype != jax.dtypes.float0:
                self.probes[value].append(probe(array))

    def _step(self, node: Node, args: list[Any]) -> Sequence[Any]:
        if not node.bodies or node.name == "shard_map" or _is_batched_loop(node):
            results = bind(node, args)
        else:
            results = _CALLS.get(node.name, Run._call)(self, node, args)
        self._record_results(node.outputs, results)
        self._visits[node] += 1
        visit = self._visits[node]
        if visit <= 8 or visit.bit_count() == 1:  # In a long loop, ever more rarely.
            self._record(node.outputs, results)
        return results

    def _body(self, body: Graph, args: Sequence[Any]) -> list[Any]:
        return evaluate(body, args, self._step)

    def _call(self, node: Node, args: list[Any]) -> Sequence[Any]:
        return self._body(node.bodies[0], args)

    def _cond(self, node: Node, args: list[Any]) -> Sequence[Any]:
        return self._body(node.bodies[int(args[0])], args[1:])

    def _while(self, node: Node, args: list[Any]) -> Sequence[Any]:
        first = node.params["cond_nconsts"]
        second = first + node.params["body_nconsts"]
        state = args[second:]
        while self._body(node.bodies[0], args[:first] + state)[0]:
            state = self._body(node.bodies[1], args[first:second] + state)
        return state

    def _scan(self, node: Node, args: list[Any]) -> Sequence[Any]:
        consts, carried = node.params["num_consts"], node.params["num_carry"]
        if not node.params["length"]:
            return bind(node, args)
        direction = -1 if node.params["reverse"] else 1
        carry, ys = args[consts : consts + carried], []
        for i in range(node.params["length"])[::direction]:
            xs = [jax.lax.dynamic_index_in_dim(x, i, keepdims=False) for x in args[consts + carried :]]
            results = self._body(node.bodies[0], [*args[:consts], *carry, *xs])
            carry = results[:carried]
            ys.append(results[carried:])
        stacks = zip(zip(*ys[::direction], strict=True), node.outputs[carried:], strict=True)
        return [*carry, *(_stack(steps, value) for steps, value in stacks)]


def weight_by_weight(graph: Graph) -> list[Node]:
    """The nodes, reordered so that each weight is updated as soon as its gradient is known.

    An optimizer takes each of its steps for the whole tree, which op by op holds several copies of the model.
    """
    _, followers = graph.dependencies()
    nodes, outputs = graph.nodes, set(graph.outputs)
    turn = [-1] * len(nodes)  # The last node of the backward pass that each one waits for.
    for i, node in enumerate(nodes):
        turn[i] = i if node.origin.backward else turn[i]
        for j in followers[i]:
            turn[j] = max(turn[j], turn[i])
    for i in reversed(range(len(nodes))):  # What gives no result waits until it is needed.
        if followers[i] and outputs.isdisjoint(nodes[i].outputs):
            turn[i] = min(turn[j] for j in followers[i])
    return [nodes[i] for i in sorted(range(len(nodes)), key=turn.__getitem__)]


def _stack(steps: Sequence[Any], value: Value) -> Any:
    if jnp.issubdtype(value.dtype, jax.dtypes.extended):
        return jnp.stack(steps)
    return jnp.asarray(np.stack(steps), value.dtype)  # XLA is slow to compile a stack of thousands.


def _is_batched_loop(node: Node) -> bool:
    return node.name == "while" and bool(node.bodies[0].outputs[0].shape)


_CALLS = {"cond": Run._cond, "while": Run._while, "scan": Run._scan}
