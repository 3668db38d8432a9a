"""`one_hot(ids) @ table` as a gather. Code written for a TPU looks up its embeddings so."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampjax.core.graph import Node, Value, is_local
from ampjax.core.primitives import contraction
from ampjax.policy import Policy
from ampjax.transforms.patterns.constants import constant
from ampjax.transforms.patterns.match import Match, Pattern
from ampjax.transforms.patterns.program import Program
from ampjax.transforms.patterns.proof import is_float

# The gradient is a scatter, whose additions wait for each other if they share a few rows.
_FEWEST_ROWS = 1024
_SMALLEST = 2**24


def match(program: Program, dot: Node, policy: Policy) -> Match | None:
    summed, (batch, _) = dot.params["dimension_numbers"]
    local = is_local(*(v.aval for v in dot.inputs))
    if dot.origin.backward or batch or len(summed[0]) != 1 or not (local and is_float(dot.output)):
        return None
    rows = contraction(dot)
    if policy.fuse == "auto" and (rows < _FEWEST_ROWS or rows * dot.output.size < _SMALLEST):
        return None
    for side in (0, 1):
        hot, table = dot.inputs[side], dot.inputs[1 - side]
        if is_float(table) and (ids := _ids(program, hot, *summed[side])):
            return Match(
                inputs=[ids, table],
                output=dot.output,
                hidden=[hot],
                reason=f"one operand is one-hot, so it gathers from the other's {rows} rows",
                rewrite=functools.partial(_gather, side, hot.shape, summed, dot.output.dtype),
                pulls_back=True,
                written_at=dot.output,
            )
    return None


LOOKUP = Pattern("lookup", frozenset({"dot_general"}), match)


def _ids(program: Program, hot: Value, axis: int) -> Value | None:
    """The integers that a value is the test of, against each position along an axis."""
    while hot.node and hot.op == "convert_element_type":
        hot = hot.node.inputs[0]
    if not hot.node or hot.op != "eq" or hot.shape[axis] < 2:
        return None
    for ids, positions in (hot.node.inputs, hot.node.inputs[::-1]):
        if not (ids.shape and positions.shape and jnp.issubdtype(ids.dtype, jnp.integer)):
            continue
        along = [i for i, found in enumerate(program.views[positions].axes) if found is not None]
        if along == [axis] and program.views[ids].axes[axis] is None:
            known = constant(program, positions)
            return (
                ids if known is not None and np.array_equal(known.ravel(), range(hot.shape[axis])) else None
            )
    return None


def _gather(
    side: int, shape: tuple[int, ...], summed: tuple, dtype: jnp.dtype, ids: jax.Array, table: jax.Array
) -> jax.Array:
    (axis,), (row_axis,) = summed[side], summed[1 - side]
    ids = lax.index_in_dim(jnp.broadcast_to(ids, shape), 0, axis, keepdims=False)
    narrow = ids.astype(jnp.int32)  # A gather would wrap a wider one round.
    ids = jnp.where(narrow.astype(ids.dtype) == ids, narrow, -1)
    rows = jnp.moveaxis(table, row_axis, 0).astype(dtype)
    found = rows.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return jnp.moveaxis(found, range(ids.ndim), range(-ids.ndim, 0)) if side else found
