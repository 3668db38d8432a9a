"""Rewrites the batch, group and instance norms of one graph so that they take the fewest passes."""

from __future__ import annotations

from collections import defaultdict

import jax

from ampjax.core import devices
from ampjax.core.graph import Graph, Node, Value
from ampjax.transforms.convnets import activated, lazy, twice
from ampjax.transforms.convnets.affine import Affine, Algebra, factors
from ampjax.transforms.convnets.lazy import Expression, Lazy
from ampjax.transforms.convnets.moments import Norm
from ampjax.transforms.convnets.narrow_side import NarrowNorm, Users
from ampjax.transforms.patterns.program import RESULT
from ampjax.transforms.precision.bias_gradients import kept_half
from ampjax.transforms.precision.storage import BF16

_RESULT = Node(RESULT, {}, [], None)  # type: ignore[arg-type]

Forms = dict[Value, Affine]


def rewrite(graph: Graph, algebra: Algebra, norms: list[Norm], differentiated: bool) -> list[Norm]:
    """Returns the norms as they were carried out."""
    by_input = {norm.y: norm for norm in norms}
    needing, users = _survivors(graph, algebra, by_input)
    cotangents = {g for norm in norms for g in norm.cotangents}
    new: dict[Value, Expression] = {}
    gradients: set[Value] = set()
    for y, norm in by_input.items():
        forms = needing[y]
        narrow = not users[y] and y not in cotangents and NarrowNorm.pays_for(norm) and NarrowNorm(norm)
        if narrow and (found := narrow.replacements(forms, users)) is not None:
            norm = by_input[y] = narrow
            new |= found
        else:
            if y.dtype == BF16 and not devices.on_cpu():
                new |= _recomputing(norm, forms, users, differentiated)
            new |= {value: norm.value(form, value) for value, form in forms.items()}
            if y.dtype == BF16:
                gradients.update(_whole(v, users) for v, form in forms.items() if len(form.arrays) > 1)
        new |= {wanted.node.output: norm.total(wanted) for wanted in norm.sums}
    for gradient in gradients:
        if any(node.name != "convert_element_type" for node in users[gradient]):
            new[gradient] = Lazy(_stored_in_half, new.get(gradient, gradient))
    lazy.replace(graph, new)
    return list(by_input.values())


def _recomputing(norm: Norm, forms: Forms, users: Users, differentiated: bool) -> dict[Value, Expression]:
    """Sees to it that the cotangent behind the norm's activation is not stored."""
    results = {value: form for value, form in forms.items() if form.arrays == [norm.y]}
    if not differentiated and len(results) == 1:
        return activated.replacements(norm, *results.popitem(), users)
    own = {wanted.node for wanted in norm.sums}.union(value.node for value in forms)
    for g in norm.cotangents:
        if own.issuperset(users[g]):
            twice.arrange(norm, g, results)
    return {}


def _whole(part: Value, users: Users) -> Value:
    """The sum of cotangents that a part goes into."""
    while len(users[part]) == 1 and users[part][0].name == "add_any":
        part = users[part][0].output
    return part


def _stored_in_half(x: jax.Array) -> jax.Array:
    """The cotangent of a half array is half too, as it is when the derivative is taken from outside."""
    return kept_half(x.astype(BF16)).astype(x.dtype)


def _survivors(graph: Graph, algebra: Algebra, norms: dict[Value, Norm]) -> tuple[dict[Value, Forms], Users]:
    """By norm, its large values that anything else needs. And what will read each value afterwards."""
    summed = {wanted.node: wanted.form for norm in norms.values() for wanted in norm.sums}
    needing: dict[Value, Forms] = defaultdict(dict)
    users: dict[Value, list[Node]] = defaultdict(list, {value: [_RESULT] for value in graph.outputs})
    for node in reversed(graph.nodes):
        form = algebra.forms.get(node.output) if node.outputs else None
        read = node.inputs
        if node in summed:
            read = [array for x in factors(summed[node]) for array in x.arrays if array not in norms]
        elif form or node.name == "convert_element_type":
            if not (users[node.output] or node.output in norms):
                continue
            if isinstance(form, Affine) and form.steps:
                y = next((array for array in form.arrays if array in norms), None)
                if y and norms[y].axes.isdisjoint(form.varies):
                    needing[y][node.output] = form
                    read = [array for array in form.arrays if array is not y]
        for value in read:
            users[value].append(node)
    return needing, users
