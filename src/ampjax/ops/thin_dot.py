"""bfloat16 dots with one short side, such as a token's product with a weight.

Their time goes on one large array. Casting that costs more than the dot, and with a single row the CPU
backend's bfloat16 dot is up to twenty times slower than its float32 one.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ampjax.core.graph import is_local, nominal
from ampjax.ops.cpu_dot import bind_fenced, contraction_last

_F32 = jnp.dtype("float32")
_LARGE = 2**18  # Below this many elements, a pass takes microseconds.
_FEW_ROWS = 32
_FEW_COLUMNS = 16
_FEW_EXAMPLES = 128


class _Sides(NamedTuple):
    batch: int
    rows: int
    terms: int
    columns: int

    @classmethod
    def of(cls, lhs: Any, rhs: Any, params: dict[str, Any]) -> _Sides:
        (summed, _), (shared, _) = params["dimension_numbers"]
        batch, terms = (math.prod(nominal(lhs.shape[axis]) for axis in axes) for axes in (shared, summed))
        rows, columns = (math.prod(map(nominal, x.shape)) // max(batch * terms, 1) for x in (lhs, rhs))
        return cls(batch, rows, terms, columns)


def dominant_operand(lhs: Any, rhs: Any, params: dict[str, Any]) -> int | None:
    """Which operand, if either, takes longer to cast than half precision saves."""
    batch, rows, terms, columns = _Sides.of(lhs, rhs, params)
    thin = min(rows, columns) <= _FEW_ROWS < terms and batch * terms * max(rows, columns) >= _LARGE
    return int(columns > rows) if thin else None


def has_one_row(lhs: Any, rhs: Any, params: dict[str, Any]) -> bool:
    """Beside a dominant operand."""
    sides = _Sides.of(lhs, rhs, params)
    return min(sides.rows, sides.columns) == 1 and dominant_operand(lhs, rhs, params) is not None


def in_float32(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> jax.Array:
    params = dict(params, preferred_element_type=_F32)
    return lax.dot_general_p.bind(lhs.astype(_F32), rhs.astype(_F32), **params)


def is_rearranged_on_cpu(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> bool:
    """The library wants the short side on the left, and at least two rows long."""
    _, rows, terms, columns = _Sides.of(lhs, rhs, params)
    plain = is_local(jax.typeof(lhs), jax.typeof(rhs))
    slow = rows == 1 < columns or columns <= min(_FEW_COLUMNS, rows - 1)
    return plain and slow and terms * max(rows, columns) >= _LARGE // 4


def on_cpu(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> jax.Array:
    """Any bfloat16 dot. The library only writes float32, and rounding that is left to the consumer."""
    summed, shared = params["dimension_numbers"]
    sides, first = _Sides.of(lhs, rhs, params), len(shared[0])
    if lhs.ndim - 1 not in summed[0] and _is_a_small_batch(sides):
        return in_float32(lhs, rhs, params)
    if not is_rearranged_on_cpu(lhs, rhs, params):
        return _library_dot(lhs, rhs, params)
    if sides.columns < sides.rows:
        result = on_cpu(rhs, lhs, dict(params, dimension_numbers=(summed[::-1], shared[::-1])))
        middle = rhs.ndim - len(summed[1])
        return result.transpose(*range(first), *range(middle, result.ndim), *range(first, middle))
    twice = lax.broadcast_in_dim(lhs, (*lhs.shape, 2), range(lhs.ndim))
    return lax.index_in_dim(_library_dot(twice, rhs, params), 0, lhs.ndim - len(summed[0]), keepdims=False)


def _is_a_small_batch(gradient: _Sides) -> bool:
    """Whether a weight's gradient sums so few examples that its fence would cost more than half saves."""
    _, rows, terms, columns = gradient
    large = rows * columns >= _LARGE * max(terms / _FEW_ROWS, 1)
    return large and terms <= min(_FEW_EXAMPLES, rows, columns)


def _library_dot(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> jax.Array:
    lhs, numbers = contraction_last(lhs, params["dimension_numbers"])
    params = dict(params, dimension_numbers=numbers, preferred_element_type=_F32)
    return bind_fenced(lax.dot_general_p, lhs, rhs, **params)
