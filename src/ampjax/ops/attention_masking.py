"""The ways to tell cuDNN of an attention's masks and biases, cheapest first, and when each is right."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ampjax.ops import attention_kernels as kernels
from ampjax.ops.attention_call import Call
from ampjax.ops.attention_formula import Formula
from ampjax.ops.attention_spec import MASKED, Band, Step

# float32 loses much of a score that is added to a bias below this. cuDNN would not lose the same.
_ABSORBING = -1e5
# With fewer scores than this in all, lengths save less than the branch that checks them costs.
_WORTH_A_BRANCH = 2**25


class Masking(NamedTuple):
    """`shift` and `empty` broadcast to (batch, heads, T)."""

    flags: kernels.Flags
    masks: kernels.Masks = kernels.Masks()
    shift: Any = 0.0  # What has been subtracted from each row of the bias.
    empty: jax.Array | None = None  # The rows that see no key, whose weights should be uniform.
    # Whether those see every key instead, so that a query of zeros does it. If not, they are done apart.
    opened: bool = False


# A condition, or None for "always", and a masking that is built only if it is taken.
Route = tuple[jax.Array | None, Callable[[], Masking]]


def routes(call: Call, args: Sequence[jax.Array], has_dbias: bool = False) -> list[Route]:
    """If no condition holds, cuDNN cannot run this step."""
    if not call.offsets:
        return [(None, lambda: Masking(call.flags))]
    found = [] if has_dbias else _by_lengths(call, args)
    if found and found[0][0] is None:
        return found
    if call.plain_masks:
        return [*found, (None, functools.partial(_by_mask, call, args))]
    # Otherwise the original's result in a row that is all masked depends on how.
    floor = max([_ABSORBING, call.spec.visible[1] / 2, *(fill / 2 for fill in call.fills)])
    return [*found, (jnp.all(_bias(call, args).max(-1) > floor), functools.partial(by_bias, call, args))]


def by_bias(call: Call, args: Sequence[jax.Array]) -> Masking:
    """Less each row's maximum, so that what matters survives rounding."""
    bias = _bias(call, args)
    top = lax.stop_gradient(bias).max(-1, keepdims=True)
    bias = jnp.maximum(bias - top, kernels.hidden(call.spec.dtype))
    return Masking(call.flags, kernels.Masks(bias), top[..., 0])


def _bias(call: Call, args: Sequence[jax.Array], steps: Sequence[Step] = ()) -> jax.Array:
    spec, steps = call.spec, steps or call.bias_steps
    return call.spread(spec.apply(steps, jnp.zeros((), spec.wide), spec.parts(args)), call.matrix_axes(steps))


def _by_mask(call: Call, args: Sequence[jax.Array]) -> Masking:
    hidden = kernels.hidden(call.spec.dtype)
    visible = _bias(call, args) == 0
    empty = ~visible.any(-1)
    masks = kernels.Masks(jnp.where(visible | empty[..., None], 0, hidden))
    if _is_finite(call) and (call.drops or not call.flags.causal):
        return Masking(kernels.Flags(call.flags.scale), masks, empty=empty, opened=True)
    return Masking(call.flags, masks, empty=empty)


def _is_finite(call: Call) -> bool:
    return -math.inf not in call.fills


def _by_lengths(call: Call, args: Sequence[jax.Array]) -> list[Route]:
    """A route for masks that may only hide the end of each example."""
    spec = call.spec
    steps = [step for step in call.bias_steps if not call.is_flagged(step)]
    offsets = [step for step in steps if step in call.offsets]
    if call.flags.window or call.matrix_axes(steps)[1] or any(isinstance(s.operand, Band) for s in offsets):
        return []
    arrays = [spec.labels(part) for step in offsets for part in step.parts() if part.op == "input"]
    by_rows = spec.row in call.labels(offsets)
    masks_queries = call.plain_masks and by_rows
    needs_mean = call.drops and _is_finite(call)  # Of the values that dropout keeps: only the kernel has it.
    certain = call.plain_masks and all(_is_prefix(call, step.operand) for step in offsets)
    certain &= not (needs_mean and call.flags.causal)
    per_key = any(labels & {spec.row, spec.column} == {spec.column} for labels in arrays) and not any(
        map(_relates, offsets)
    )
    scores = math.prod(spec.sizes[label] for label in (*spec.batch, spec.row, spec.column))
    worth_checking = per_key and scores >= _WORTH_A_BRANCH and spec.lengths[0] > spec.lengths[1] / 64
    if (masks_queries and needs_mean) or not (certain or worth_checking):
        return []

    bias = _bias(call, args, steps)[:, :, : None if by_rows else 1]
    visible, (rows, columns) = bias == 0, spec.lengths
    seeing = visible.any(3)
    query_lengths = seeing.sum((1, 2), jnp.int32) if masks_queries else jnp.full(len(bias), rows, jnp.int32)
    key_lengths = visible.any(2).sum((1, 2), jnp.int32)
    opened = certain and not masks_queries and not call.flags.causal and _is_finite(call)

    def masking() -> Masking:
        batch = spec.shape(call.row_axes)[:1]
        lengths = jnp.maximum(query_lengths, 1), jnp.where(key_lengths > 0, key_lengths, columns)
        masks = kernels.Masks(None, *(jnp.broadcast_to(x, batch) for x in lengths))
        return Masking(call.flags, masks, empty=~seeing if certain or masks_queries else None, opened=opened)

    if certain:
        return [(None, masking)]
    row, column = jnp.arange(bias.shape[2])[:, None], jnp.arange(columns)
    expected = (row < query_lengths[:, None, None, None]) & (column < key_lengths[:, None, None, None])
    right = jnp.where(expected, visible, bias <= MASKED)
    right |= by_rows and call.flags.causal and column > row
    return [(right.all() & (masks_queries or (key_lengths > 0).all()), masking)]


def _is_prefix(call: Call, formula: Any) -> bool:
    """Whether a mask is `position < lengths` or the like, along the keys or along the queries."""
    negated = False
    while formula.op in ("convert_element_type", "not") and formula.args[0].dtype == jnp.bool_:
        negated ^= formula.op == "not"
        formula = formula.args[0]
    if formula.op not in ("lt", "le", "gt", "ge"):
        return False
    position, limit = formula.args[:: 1 if formula.op.startswith("l") != negated else -1]
    matrix = {call.spec.row, call.spec.column}
    counts = position.op == "position" and position.leaf in ((call.spec.row,), (call.spec.column,))
    wraps = jnp.dtype(position.dtype).itemsize < 4
    return counts and not wraps and all(matrix.isdisjoint(call.spec.labels(p)) for p in limit.parts())


def _relates(step: Step) -> bool:
    """Whether a step tests two arrays for equality, as the masks of packed examples do."""

    def relates(formula: Formula) -> bool:
        both = formula.op in ("eq", "ne") and all(any(arg.parts()) for arg in formula.args)
        return both or any(map(relates, formula.args))

    return isinstance(step.operand, Formula) and relates(step.operand)
