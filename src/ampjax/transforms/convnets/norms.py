"""Rewrites the batch, group and instance norms of one graph so that they take the fewest passes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import jax

from ampjax.core.graph import Graph, Node, Value
from ampjax.ops.pointwise_conv import BF16
from ampjax.transforms.convnets import lazy, twice
from ampjax.transforms.convnets.affine import Affine, Algebra, factors
from ampjax.transforms.convnets.lazy import Expression, Lazy
from ampjax.transforms.convnets.moments import Norm
from ampjax.transforms.convnets.narrow_side import NarrowNorm
from ampjax.transforms.patterns.program import RESULT
from ampjax.transforms.precision.bias_gradients import kept_half

_RESULT = Node(RESULT, {}, [], None)  # type: ignore[arg-type]


def rewrite(graph: Graph, algebra: Algebra, norms: list[Norm]) -> list[Norm]:
    """Returns the norms as they were carried out."""
    by_input = {norm.y: norm for norm in norms}
    collapsed, users = _survivors(graph, algebra, by_input)
    needing: dict[Value, dict[Value, Affine]] = defaultdict(dict)
    for value, (norm, form) in collapsed.items():
        needing[norm.y][value] = form
    cotangents = {g for norm in norms for g in norm.cotangents}
    new: dict[Value, Expression] = {}
    halved = set()
    for y, norm in by_input.items():
        forms, found = needing[y], None
        if not users[y] and y not in cotangents and NarrowNorm.pays_for(norm):
            narrow = NarrowNorm(norm)
            if (found := narrow.replacements(forms, users)) is not None:
                norm = by_input[y] = narrow
        if found is None:
            own = {wanted.node for wanted in norm.sums}.union(value.node for value in forms)
            results = {value: form for value, form in forms.items() if form.arrays == [y]}
            for g in norm.cotangents:
                if own.issuperset(users[g]):
                    twice.arrange(norm, g, results)
        new |= {value: norm.value(form, value) for value, form in forms.items()} if found is None else found
        new |= {wanted.node.output: norm.total(wanted) for wanted in norm.sums}
        if found is None and y.dtype == BF16:
            for value in (value for value, form in forms.items() if len(form.arrays) > 1):
                total = _whole_cotangent(value, users)
                if len(users[total]) > 1 or any(node.name != "convert_element_type" for node in users[total]):
                    halved.add(total)
    for total in halved:
        new[total] = Lazy(_stored_in_half, new.get(total, total))
    lazy.replace(graph, new)
    return list(by_input.values())


def _whole_cotangent(part: Value, users: dict[Value, list[Node]]) -> Value:
    while len(users[part]) == 1 and users[part][0].name == "add_any":
        part = users[part][0].output
    return part


def _stored_in_half(x: jax.Array) -> jax.Array:
    """The cotangent of a half array is half too, as it is when the derivative is taken from outside."""
    return kept_half(x.astype(BF16)).astype(x.dtype)


def _survivors(
    graph: Graph, algebra: Algebra, norms: dict[Value, Norm]
) -> tuple[dict[Value, tuple[Norm, Affine]], dict[Value, list[Node]]]:
    """The norms' large values that anything else needs, and what will read each value afterwards."""
    summed = {wanted.node: wanted.form for norm in norms.values() for wanted in norm.sums}
    collapsed: dict[Value, tuple[Norm, Affine]] = {}
    users: dict[Value, list[Node]] = defaultdict(list)
    for value in graph.outputs:
        users[value].append(_RESULT)
    for node in reversed(graph.nodes):
        if node in summed:
            read = [
                array for factor in factors(summed[node]) for array in factor.arrays if array not in norms
            ]
        elif _is_copy_or_form(node, algebra) and not (users[node.output] or node.output in norms):
            continue
        elif node.outputs and (owner := _owner(algebra.forms.get(node.output), norms)):
            collapsed[node.output] = owner
            read = [array for array in owner[1].arrays if array is not owner[0].y]
        else:
            read = node.inputs
        for value in read:
            users[value].append(node)
    return collapsed, users


def _is_copy_or_form(node: Node, algebra: Algebra) -> bool:
    return node.name in ("convert_element_type", "reshape") or any(v in algebra.forms for v in node.outputs)


def _owner(form: object, norms: dict[Value, Norm]) -> tuple[Norm, Affine] | None:
    if not isinstance(form, Affine) or not form.steps:
        return None
    norm = next((norms[array] for array in form.arrays if array in norms), None)
    return (norm, form) if norm and norm.covers(form) else None
