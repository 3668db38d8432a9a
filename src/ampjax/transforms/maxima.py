"""The kernel that makes a float8 product's operand also finds its largest magnitude, to scale it by."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp

from ampjax.core import tracing
from ampjax.core.fused import HalfProduct
from ampjax.core.graph import Graph, Node, Value
from ampjax.kernels import launch
from ampjax.kernels.group import Group, place
from ampjax.kernels.tiling import Declined
from ampjax.ops.product import Product, with_maxima
from ampjax.ops.scaling import magnitudes


def add_to_kernels(graph: Graph, kernels: Iterable[Group], fuse: str | bool) -> None:
    maker = {value: group for group in kernels for value in group.axes if group.is_full(value)}

    @functools.cache
    def maximum(value: Value) -> Value | None:
        if value not in maker:
            return None
        group, nodes = maker[value], list[Node]()
        assert value.node
        (found,) = tracing.splice(_largest, [value], value.node.origin, nodes)
        members = [*group.members, *filter(None, (place(node, group.domain, {}) for node in nodes))]
        with contextlib.suppress(Declined):
            launch.prepare(Group(group.domain, members, [*group.outputs, found]).graph(), fuse)
            group.members = members
            graph.nodes += nodes
            return found
        return None

    for node in list(graph.nodes):
        macro = node.primitive
        # A derivative that is still to be taken makes products of its own, which scale the operands again.
        if not (isinstance(macro, HalfProduct) and macro.product.is_float8 and node.origin.differentiated):
            continue
        if known := {i: found for i, value in enumerate(node.inputs) if (found := maximum(value))}:
            fn = functools.partial(_product, macro.product, tuple(known), node.output.dtype)
            node.primitive = dataclasses.replace(macro, fn=fn)
            node.inputs += known.values()
    graph.sort()


def _largest(x: Any) -> Any:
    return magnitudes(x.astype(jnp.float32)).max()


def _product(product: Product, known: tuple[int, ...], dtype: Any, lhs: Any, rhs: Any, *maxima: Any) -> list:
    return [with_maxima(product, lhs, rhs, dict(zip(known, maxima, strict=True))).astype(dtype)]
