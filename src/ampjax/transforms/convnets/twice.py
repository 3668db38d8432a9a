"""Computes a norm's cotangent in both passes that read it, so that it is never stored.

It is the next convolution's gradient times the activation's derivative, which follows from the norm's
input. Both passes read that input anyway. Barriers keep XLA from merging the copies.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from jax import lax

from ampjax.core import walker
from ampjax.core.graph import Node, Value
from ampjax.transforms.convnets.affine import Affine
from ampjax.transforms.convnets.lazy import Expression, Lazy
from ampjax.transforms.convnets.moments import Norm, Run
from ampjax.transforms.recompute import is_cheap, is_costly

_MOST_STEPS = 256
_RUNS = range(7, 32)  # Shorter ones leave too many partial sums. From 32 on, XLA splits one among threads.
_MOST_BYTES = 3  # For each element, besides the norm's input. From 4 on, storing the cotangent is cheaper.


def arrange(norm: Norm, g: Value, forward: Mapping[Value, Affine]) -> None:
    """`forward` has the norm's results."""
    if not (found := _recipe(norm.y, g, forward)):
        return
    leaves, steps = found

    def copy(*after: Expression) -> dict[Value, Expression]:
        made: dict[Value, Expression] = {
            leaf: Lazy(_barrier, *leaves, *after, index=i) for i, leaf in enumerate(leaves)
        }
        for value in steps:
            if value in forward:
                made[value] = norm.value(forward[value], value, made)
            elif node := value.node:
                operands = (made.get(v, v) for v in node.inputs)
                made[value] = Lazy(_bind, *operands, node=node, index=node.outputs.index(value))
        return {array: made[array] for array in (norm.y, g)}

    first = copy()
    costly = any(value.node and is_costly(value.node) for value in steps)
    norm.means[g] = norm.means_with(first[g], first[norm.y], longest_run(norm) if costly else None)
    norm.copies[g] = copy(norm.mean(g))


def longest_run(norm: Norm) -> Run | None:
    shape = norm.y.shape
    axes = norm.axes - {0, len(shape) - 1}  # The batch may be sharded, and the last axis is read in order.
    return max(((n, axis) for axis in axes for n in _RUNS if shape[axis] % n == 0), default=None)


def _recipe(y: Value, g: Value, forward: Mapping[Value, Affine]) -> tuple[list[Value], list[Value]] | None:
    """The stored arrays that `g` is made from, and the values in between, in an order that can run."""
    leaves, steps, pending = [y], list[Value](), [g]
    seen = {y}
    while pending and len(seen) < _MOST_STEPS:
        value = pending[-1]
        if value not in seen and value.const is None and _is_stored(value, y) and value not in forward:
            leaves += [value] * (value.size * 16 > y.size)
        elif value not in seen and value.node:
            inputs = [] if value in forward else value.node.inputs
            if missing := [v for v in inputs if v not in seen]:
                pending.append(missing[0])
                continue
            steps.append(value)
        seen.add(pending.pop())
    read = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves[1:])
    return (leaves, steps) if steps and not pending and read <= _MOST_BYTES * y.size else None


def _is_stored(value: Value, y: Value) -> bool:
    node = value.node
    if not node or 2 * value.size <= y.size or not (is_cheap(node) or node.name in ("iota", "pvary")):
        return True
    # cuDNN adds to a convolution's result as it writes it.
    return node.name == "add_any" and any(v.op == "half_product" for v in node.inputs)


def _barrier(*arrays: Any) -> Any:
    return lax.optimization_barrier(arrays)


def _bind(*args: Any, node: Node) -> Any:
    return walker.bind(node, args)
