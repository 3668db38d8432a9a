"""Folds frozen batch norm, or any affine map of each channel, into the convolution before it.

    (conv(x, w) - mean) * scale + bias  =  conv(x, w * scale) + (bias - mean * scale)

What is left is the convolution plus a bias, which XLA makes one cuDNN call.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ampjax.core.graph import Node, Value
from ampjax.core.primitives import PRODUCTS, names
from ampjax.globs import Globs
from ampjax.ops.scaling import lacks_range
from ampjax.policy import Level, Policy
from ampjax.transforms.patterns.engine import is_kept
from ampjax.transforms.patterns.match import Declined, Match, Pattern
from ampjax.transforms.patterns.program import Program
from ampjax.transforms.patterns.terms import View, relayout, source_axes

_SCALES = names("mul div")
_SHIFTS = names("add sub")
_LONGEST_CHAIN = 32


class Step(NamedTuple):
    """One operation on the convolution's result."""

    node: Node
    axes: tuple[int | None, ...]  # The axis of the convolution's result behind each axis of the node's.
    operand: Value | None = None  # One number for each channel, or one for all.
    reversed: bool = False  # The operand is on the left.


def match(program: Program, conv: Node, policy: Policy) -> Match | None:
    if conv.origin.backward or any(v.dtype != jnp.float32 for v in (*conv.inputs, conv.output)):
        return None
    steps = _without_layer_scale(program, _chain(program, conv))
    if not any(s.operand and s.node.name in _SCALES and _varies(program, s.operand) for s in steps):
        return None
    operands = [step.operand for step in steps if step.operand]
    _check_safe(program, conv, steps, operands, policy)
    weight = conv.inputs[1]
    if policy.fuse == "auto" and weight.size > conv.output.size:
        raise Declined("the weights are larger than the activation, so scaling them would cost more")
    return Match(
        inputs=[*conv.inputs, *operands],
        output=steps[-1].node.output,
        hidden=[conv.output],
        reason="its scale is folded into the convolution's weights, in float32",
        rewrite=functools.partial(_folded, conv, steps, [program.views[v] for v in operands]),
        written_at=conv.output,
    )


FOLDING = Pattern("frozen_batch_norm", frozenset({"conv_general_dilated"}), match)


def _chain(program: Program, conv: Node) -> list[Step]:
    """The affine operations and moves that follow a convolution, up to the first value that is used twice."""
    channel = conv.params["dimension_numbers"].out_spec[1]
    steps = [Step(conv, _long_axes(conv.output))]
    while len(steps) < _LONGEST_CHAIN:
        value, axes = steps[-1].node.output, steps[-1].axes
        node = program.sole_use(value)
        if node not in program.real or len(node.outputs) != 1 or node.output.size != value.size:
            break
        if (moved := source_axes(node)) is not None:
            steps.append(Step(node, tuple(None if axis is None else axes[axis] for axis in moved)))
        elif node.name == "neg":
            steps.append(Step(node, axes))
        elif node.name in _SCALES | _SHIFTS and node.output.dtype == value.dtype:
            reversed_ = node.inputs[1] is value
            operand = node.inputs[not reversed_]
            along = zip(program.views[operand].axes, axes, strict=False)
            if any(own is not None and axis != channel for own, axis in along):
                break
            if reversed_ and node.name == "div":
                break
            steps.append(Step(node, axes, _unbroadcast(operand), reversed_))
        else:
            break
    return steps[1:]


def _without_layer_scale(program: Program, steps: list[Step]) -> list[Step]:
    """Leaves out a last factor that goes into a sum: the precision pass keeps such a stream in float32."""
    summed = bool(steps) and any(node.name == "add" for node in program.users(steps[-1].node.output))
    last = _SHIFTS if summed else _SHIFTS | _SCALES
    return steps[: max((i + 1 for i, step in enumerate(steps) if step.node.name in last), default=0)]


def _long_axes(value: Value) -> tuple[int | None, ...]:
    return tuple(None if size == 1 else axis for axis, size in enumerate(value.shape))


def _unbroadcast(value: Value) -> Value:
    while value.node and source_axes(value.node) is not None:
        value = value.node.inputs[0]
    return value


def _varies(program: Program, value: Value) -> bool:
    return any(axis is not None for axis in program.views[value].axes)


def _check_safe(
    program: Program, conv: Node, steps: Sequence[Step], operands: Sequence[Value], policy: Policy
) -> None:
    if policy.level != Level.O0 and lacks_range(policy.dtype):
        raise Declined(f"scaled weights could overflow {policy.dtype}, or flush to zero")
    if policy.keep_f32:
        by_scope = any(is_kept(policy, node.origin) for node in (conv, *(step.node for step in steps)))
        if by_scope or not _kept_weights(program, policy).isdisjoint([conv.inputs[1], *operands]):
            raise Declined("keep_f32 matches the convolution or the norm")
    if any(any(v.aval.sharding.spec) for v in operands):
        raise Declined("its scale is explicitly sharded")

    def homes(value: Value) -> set[Any]:
        return {program.homes[node.output] for node in program.definitions(program.views[value].term)}

    if not homes(steps[-1].node.output) <= homes(conv.output):
        raise Declined("the convolution is in another call, or is saved by a remat policy")


def _kept_weights(program: Program, policy: Policy) -> set[Value]:
    """The weights that `keep_f32` names, and what is made of them before they meet an activation."""
    if _kept_weights not in program.cache:
        globs = Globs(policy.keep_f32)
        kept = {value for value, path in program.paths.items() if globs.match(path)}
        for node in program.nodes:
            if node.name not in PRODUCTS and (sizes := [v.size for v in node.inputs if v in kept]):
                kept.update(v for v in node.outputs if v.size <= max(sizes))
        program.cache[_kept_weights] = kept
    return program.cache[_kept_weights]


def _folded(
    conv: Node, steps: Sequence[Step], views: Sequence[View], x: jax.Array, w: jax.Array, *operands: jax.Array
) -> jax.Array:
    _, weight_spec, out_spec = conv.params["dimension_numbers"]
    scale, shift = _affine(steps, list(map(_vector, operands, views)))
    y = lax.conv_general_dilated_p.bind(x, w * _along(scale, weight_spec[0], w), **conv.params)
    if shift is not None:
        y += _along(shift, out_spec[1], y)
    last = steps[-1]
    if (last.axes, last.node.output.shape) == (_long_axes(conv.output), y.shape):
        return y
    kept = [axis for axis in last.axes if axis is not None]
    order = kept + [axis for axis in range(y.ndim) if axis not in kept]
    return (y if kept == sorted(kept) else y.transpose(order)).reshape(last.node.output.shape)


def _affine(steps: Sequence[Step], vectors: list[jax.Array]) -> tuple[Any, Any]:
    """The scale and the shift, if there is one, that the steps come to."""
    scale: Any = 1.0
    shift: Any = None
    for step in steps:
        name = step.node.name
        if name == "neg" or (name == "sub" and step.reversed):
            scale, shift = -scale, None if shift is None else -shift
        if step.operand is None:
            continue
        v = vectors.pop(0)
        if name in _SCALES:
            apply = jnp.multiply if name == "mul" else jnp.divide
            scale, shift = apply(scale, v), None if shift is None else apply(shift, v)
        else:
            v = -v if name == "sub" and not step.reversed else v
            shift = v if shift is None else shift + v
    return scale, shift


def _vector(x: jax.Array, view: View) -> jax.Array:
    """An operand as a vector, or as a scalar if it is the same for every channel."""
    axes = tuple(axis for axis in view.axes if axis is not None)
    shape = [size for size, axis in zip(x.shape, view.axes, strict=True) if axis is not None]
    return relayout(x, view, View(view.term, axes), shape)


def _along(v: jax.Array, axis: int, like: jax.Array) -> jax.Array:
    return jnp.expand_dims(v, [i for i in range(like.ndim) if i != axis]) if v.ndim else v
