"""Families of primitives, by name, that several passes reason about."""

import functools
import math

import jax
from jax.extend.core import Primitive, primitives

from ampjax.core.graph import Node, nominal


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PRODUCTS = names("dot_general conv_general_dilated ragged_dot_general")

# The equation of `ops.conv2d` and its kin: a call whose body takes any layout and any storage dtype.
ATTRIBUTED_OP = "ampjax_op"

COMPARISONS = names("eq ne lt le gt ge")

TRANSCENDENTALS = names(
    """exp exp2 expm1 exp2m1 log log2 log1p log2p1 pow integer_pow square sqrt rsqrt cbrt
    sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh
    sinpi cospi tanpi asinpi acospi atanpi atan2pi
    erf erfc erf_inv lgamma digamma polygamma zeta igamma igammac igamma_grad_a
    bessel_i0e bessel_i1e regularized_incomplete_beta"""
)

# Each element of the result depends on the same element of each operand. Operands may be scalars,
# or have dimensions of size 1.
ELEMENTWISE = (
    COMPARISONS
    | TRANSCENDENTALS
    | names(
        """add add_any sub mul div rem neg abs sign max min clamp select_n floor ceil round
        tanh logistic one_minus_square fma fmuladd polynomial and or xor not is_finite
        convert_element_type reduce_precision copy stop_gradient name"""
    )
)

# The result holds elements of the operands, each at most once, so no gradient is ever summed.
MOVES = names(
    """reshape transpose squeeze rev slice dynamic_slice split concatenate stack unstack pad
    copy stop_gradient name sharding_constraint reshard"""
)

REDUCTIONS = names("reduce_sum reduce_max reduce_min")

SUMS = names(
    """reduce_sum reduce_prod reduce_window_sum cumsum cumprod cumlogsumexp
    scatter-add scatter-sub scatter-mul psum psum_invariant reduce_scatter"""
)


@functools.cache
def known_names() -> frozenset[str]:
    """The names of JAX's own primitives."""
    modules = (primitives, jax.lax, jax.lax.linalg)
    found = {p.name for module in modules for p in vars(module).values() if isinstance(p, Primitive)}
    return frozenset(found) | PRODUCTS | ELEMENTWISE | MOVES | SUMS


def contraction(product: Node) -> int:
    """How many terms are summed for each element of a product's result."""
    lhs, rhs = product.inputs[:2]
    if product.name == "conv_general_dilated":
        features = rhs.shape[product.params["dimension_numbers"].rhs_spec[0]]
        return rhs.size // max(nominal(features), 1)
    (contracted, _), _ = dot_dimensions(product)
    return math.prod(nominal(lhs.shape[axis]) for axis in contracted)


def dot_dimensions(dot: Node) -> tuple[tuple[tuple[int, ...], ...], tuple[tuple[int, ...], ...]]:
    """The contracted and the batch axes of each operand of a plain or ragged dot."""
    if dot.name == "dot_general":
        return dot.params["dimension_numbers"]
    return dot.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
