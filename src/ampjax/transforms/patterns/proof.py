"""Finds a region's backward pass in an already differentiated program, by deriving it again."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp

from ampjax.core import tracing, walker
from ampjax.core.graph import Graph, Node, Value
from ampjax.core.keys import key_of
from ampjax.transforms.patterns.match import Declined, Match
from ampjax.transforms.patterns.program import RESULT, Program, jax_rule
from ampjax.transforms.patterns.routing import tracing_at
from ampjax.transforms.patterns.terms import View, source_axes


@dataclasses.dataclass
class Addend:
    """Part of a cotangent that has no value of its own: operand `index` of a sum with other parts."""

    view: View  # In the layout of the region's input.
    add: Node
    index: int


@dataclasses.dataclass
class Backward:
    """One proved backward pass. Views are in the layouts of the region's output and inputs."""

    seed: Value  # A value with the term of the output's cotangent.
    cotangent: View
    whole: dict[Value, View]
    split: dict[Value, list[Addend]]
    terms: set[int]  # Of everything that it computes.


def region_of(program: Program, match: Match) -> Graph:
    """The nodes between a match's inputs and output, in their original order, which fixes that of sums."""
    inputs = dict.fromkeys(match.inputs)
    nodes: set[Node] = set()
    stack = [match.output, *match.extras]
    while stack:
        value = stack.pop()
        if value in inputs or value.const is not None or value.node in nodes:
            continue
        assert value.node in program.real, f"The region reads {value}, which is not among its inputs."
        nodes.add(value.node)
        stack += value.node.inputs
    variables = [v for v in inputs if v.const is None]
    return Graph(variables, sorted(nodes, key=program.order.__getitem__), [match.output])


def downstream(nodes: Iterable[Node], sources: Iterable[Value]) -> list[Node]:
    """The nodes that depend on `sources` through floating-point values."""
    reached, found = set(filter(is_float, sources)), []
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            found.append(node)
            reached.update(filter(is_float, node.outputs))
    return found


def is_float(value: Value) -> bool:
    return value.dtype is not None and jnp.issubdtype(value.dtype, jnp.floating)


def backward_passes(program: Program, region: Graph) -> list[Backward]:
    """Each set of values in the program that is provably the region's VJP of some cotangent."""
    floats = list(filter(is_float, region.inputs))
    key = _vjp, _structure(program, region)
    if key not in program.cache:
        program.cache[key] = _vjp(region, floats)
    vjp = program.cache[key]
    seed, *inputs = vjp.inputs
    known = {v: program.views[x] for v, x in zip(inputs, region.inputs, strict=True)}
    linear, unknown = [], {seed}
    for node in vjp.nodes:
        if unknown.isdisjoint(node.inputs):
            _number(program, [node], known)
        else:
            linear.append(node)
            unknown.update(node.outputs)
    found, taken = [], set()
    for value, cotangent in _candidates(program, linear, known, seed):
        views = _number(program, linear, known | {seed: cotangent})
        backward = Backward(value, cotangent, {}, {}, {view.term for view in views.values()})
        for x, result in zip(floats, vjp.outputs, strict=True):
            if result not in unknown or (term := views[result].term) == cotangent.term or (x, term) in taken:
                continue
            taken.add((x, term))
            if program.definitions(term):
                backward.whole[x] = views[result]
            elif addends := _in_one_sum(program, list(_addends(program, result, views))):
                backward.split[x] = addends
        if backward.whole or backward.split:
            found.append(backward)
    return found


def _structure(program: Program, graph: Graph) -> Hashable:
    """Equal for regions that are spelled alike, such as those of two layers."""
    numbers = {v: i for i, v in enumerate(graph.inputs)}

    def read(values: Sequence[Value]) -> Hashable:
        return tuple(numbers[v] if v.const is None else (program.terms.constant(v), v.aval) for v in values)

    steps = []
    for node in graph.nodes:
        if rule := jax_rule(node):
            how: Hashable = rule, _structure(program, node.bodies[0])
        else:
            how = node if node.bodies else key_of(node.params)
        steps.append((node.primitive, how, node.origin.context, read(node.inputs)))
        numbers.update(zip(node.outputs, itertools.count(len(numbers))))
    return tuple(v.aval for v in graph.inputs), tuple(steps), read(graph.outputs)


def _vjp(region: Graph, floats: Sequence[Value]) -> Graph:
    def pullback(cotangent: jax.Array, *args: jax.Array) -> Sequence[jax.Array]:
        given = dict(zip(region.inputs, args, strict=True))

        def run(*moving: jax.Array) -> jax.Array:
            return walker.evaluate(region, list((given | dict(zip(floats, moving, strict=True))).values()))[0]

        return jax.vjp(run, *(given[x] for x in floats))[1](cotangent)

    with tracing_at(region.nodes[-1].origin, region.outputs):
        graph, _ = tracing.trace(pullback, *(v.aval for v in (*region.outputs, *region.inputs)))
    graph.prune()
    return graph


def _number(program: Program, nodes: Iterable[Node], views: dict[Value, View]) -> dict[Value, View]:
    for node in nodes:
        operands = [views.get(v) or program.terms.constant(v) for v in node.inputs]
        views.update(zip(node.outputs, program.number(node, operands), strict=True))
    return views


def _candidates(
    program: Program, linear: list[Node], known: dict[Value, View], seed: Value
) -> Iterator[tuple[Value, View]]:
    """Guesses at the output's cotangent. A wrong guess proves nothing, so it does no harm.

    The VJP soon combines its cotangent with a forward value. Whatever the program combines with that
    value in the same way is the cotangent, or a few steps after it.
    """
    chains: dict[Value, list[Node]] = {seed: []}
    contacts = []
    for node in linear:
        chain = next((chains[v] for v in node.inputs if v in chains), None)
        if chain is None or not all(v in chains or v in known or v.const is not None for v in node.inputs):
            continue
        met = [known[v].term for v in node.inputs if v in known and any(a is not None for a in known[v].axes)]
        if not met:
            chains.update(dict.fromkeys(node.outputs, [*chain, node]))  # noqa: RUF024
        for term in met:
            contacts.append(([*chain, node], program.equals(term)))
    tried = set()
    for chain, partners in contacts:
        steps = sum(source_axes(node) is None for node in chain)
        users = (n for v in partners for n in program.users(v) if n.primitive is chain[-1].primitive)
        for user in itertools.islice(users, _MOST_USERS):
            for value in _ancestors(user, steps):
                for view in _layouts(program.views[value], value, seed):
                    if view not in tried:
                        reached = _number(program, chain, known | {seed: view})[chain[-1].output]
                        if program.equals(reached.term):
                            tried.add(view)
                            yield value, view


# A value that every layer reads is a poor guide, and searching its users for each layer would be quadratic.
_MOST_USERS = 32


def _ancestors(node: Node, steps: int) -> Iterator[Value]:
    for value in node.inputs:
        yield value
        if steps > 1:
            while value.node and source_axes(value.node) is not None:
                value = value.node.inputs[0]
            if value.node:
                yield from _ancestors(value.node, steps - 1)


def _layouts(view: View, value: Value, like: Value) -> Iterator[View]:
    """Each way to see a value's term with the shape of `like`."""
    if value.dtype != like.dtype:
        return
    sizes = {axis: size for axis, size in zip(view.axes, value.shape, strict=True) if axis is not None}
    places = [[i for i, n in enumerate(like.shape) if n == size] for size in sizes.values()]
    for chosen in itertools.product(*places):
        at = dict(zip(chosen, sizes, strict=True))
        if len(at) == len(sizes):
            yield View(view.term, tuple(map(at.get, range(len(like.shape)))))


def _addends(program: Program, value: Value, views: dict[Value, View]) -> Iterator[View]:
    if value.node and value.op == "add_any" and not program.equals(views[value].term):
        for operand in value.node.inputs:
            yield from _addends(program, operand, views)
    else:
        yield views.get(value) or program.terms.constant(value)


def _in_one_sum(program: Program, views: list[View]) -> list[Addend] | None:
    """Where the views enter one tree of sums, in one layout. The first has room for their total."""
    views = sorted(views, key=lambda view: view.axes.count(None))
    for first in _edges(program, views[0]):
        layout = _layout(program, first)
        if sum(axis is not None for axis in layout) < sum(size != 1 for size in first.add.output.shape):
            continue
        found = [first]
        for view in views[1:]:
            fitting = (
                edge
                for edge in _edges(program, view)
                if _root(program, edge.add) is _root(program, first.add)
                and all(a in (None, b) for a, b in zip(_layout(program, edge), layout, strict=True))
                and not any((edge.add, edge.index) == (other.add, other.index) for other in found)
            )
            found += itertools.islice(fitting, 1)
        if len(found) == len(views):
            return found
    return None


def _edges(program: Program, view: View) -> Iterator[Addend]:
    for value in program.equals(view.term):
        for add in program.users(value):
            if add.name == "add_any":
                yield from (Addend(view, add, i) for i, x in enumerate(add.inputs) if x is value)


def _layout(program: Program, edge: Addend) -> list[int | None]:
    """The axis of the region's input behind each axis of the sum."""
    axes = program.views[edge.add.inputs[edge.index]].axes
    return [None if axis is None else edge.view.axes.index(axis) for axis in axes]


def _root(program: Program, add: Node) -> Node:
    path = []
    while (root := program.cache.get((_root, add))) is None:
        path.append(add)
        users = program.users(add.output)
        if len(users) != 1 or users[0].name != "add_any":
            root = add
            break
        add = users[0]
    program.cache.update({(_root, node): root for node in path})
    return root


def check_hidden_values_die(program: Program, match: Match, region: Graph, proved: list[Backward]) -> None:
    """Declines if anything but the region and its proved backward passes needs a hidden value."""
    term = functools.partial(_term, program)
    inner = {term(v) for node in region.nodes for v in node.outputs}.union(*(b.terms for b in proved))
    replaced = {view.term for b in proved for view in b.whole.values()}
    replaced.update(map(term, (match.output, *match.extras)))
    edges = {(a.add, a.add.inputs[a.index]) for b in proved for parts in b.split.values() for a in parts}
    inputs = set(map(term, match.inputs))

    def is_inner(node: Node) -> bool:
        """A sum of cotangents may be bracketed otherwise than the one that was proved."""
        pure = node in program.real and not node.effectful
        return pure and (node.name == "add_any" or inner.issuperset(map(term, node.outputs)))

    def follow(start: Value) -> tuple[bool, str | None]:
        """Whether a value leads to anything that is replaced, and why it is still needed if it is."""
        stack, seen, swapped, reasons = [start], {start}, False, []
        while stack:
            value = stack.pop()
            if term(value) in inputs:
                reasons.append("one of its operands is made from its own intermediates")
            for user in program.users(value):
                if (user, value) in edges:
                    swapped = True
                elif is_inner(user):
                    swapped |= not replaced.isdisjoint(map(term, user.outputs))
                    new = [v for v in user.outputs if v not in seen and term(v) not in replaced]
                    seen.update(new)
                    stack += new
                elif not reasons:
                    reasons.append(_why_needed(value, user))
        return swapped, next(iter(reasons), None)

    # remat computes a hidden value again. So may another region, but that copy is not this one's concern.
    for value in (v for hidden in match.hidden for v in program.equals(term(hidden))):
        swapped, reason = follow(value)
        if reason and (swapped or value in match.hidden):
            raise Declined(reason)


def _term(program: Program, value: Value) -> int:
    return program.views[value].term


def _why_needed(value: Value, user: Node) -> str:
    what = f"its intermediate {value.aval.str_short(short_dtypes=True)}"
    if user.primitive is RESULT:
        return f"{what} is also returned"
    if user.origin.backward:
        return f"{what} is read by a backward pass that could not be proved to be its own"
    return f"{what} is also used by {user.name} at {user.origin.source}"
