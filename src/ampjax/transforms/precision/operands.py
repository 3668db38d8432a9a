"""Values that cannot be rounded on their way into a product, judged by where they come from."""

from __future__ import annotations

import math

import jax.numpy as jnp

from ampjax.core.graph import Node, Value, nominal
from ampjax.core.primitives import names
from ampjax.transforms.precision.program import COPIES, Program, is_inexact
from ampjax.transforms.precision.roles import Roles

_KEEPS_MAGNITUDE = COPIES | names("add sub add_any neg")
_SOLVES = names("cholesky triangular_solve tridiagonal_solve custom_linear_solve")
_MOST_SIGNAL_CHANNELS = 4
_MOST_TERMS = 16


def fragile_operands(program: Program, roles: Roles) -> dict[Value, str]:
    def keeps_magnitude(node: Node) -> bool:
        return node.name in _KEEPS_MAGNITUDE

    def rescales(node: Node) -> bool:
        return keeps_magnitude(node) or node.name in ("mul", "div", "select_n")

    nodes = list(filter(roles.in_forward_pass, program.nodes))
    counts = [node.output for node in nodes if _makes_whole_numbers(program, node)]
    solutions = [v for node in nodes if node.name in _SOLVES for v in node.outputs]
    filters = [node.inputs[1] for node in nodes if _filters_a_signal(node)]
    reached = {
        # Positions, timesteps and pixel coordinates need more than half's 8 or 11 bits.
        "an operand holds whole numbers, which half would round": program.downstream(
            counts, keeps_magnitude, lambda value: value not in roles.activations
        ),
        # An ill-conditioned system has a large solution, whose terms cancel in the next product.
        "an operand comes from a solver": program.downstream(solutions, rescales),
        # A blur or a stencil on an image is compared with that image, and cannot use tensor cores.
        "it filters a signal of few channels, each on its own": filters,
    }
    return {value: reason for reason, values in reached.items() for value in values}


def _makes_whole_numbers(program: Program, node: Node) -> bool:
    if node.name not in ("iota", "convert_element_type") or not is_inexact(node.output):
        return False
    if node.name == "iota":
        return True
    source = program.root(node.inputs[0])
    wide = jnp.issubdtype(source.dtype, jnp.integer) and source.dtype.itemsize > 1
    return wide and source.size > 1 and not _is_mask(program, source)


def _is_mask(program: Program, integers: Value) -> bool:
    """Whether integers are products of booleans, or sums of a few of those, as a router's are."""

    def keeps_bits(node: Node) -> bool:
        return node.name in COPIES or node.name in ("mul", "and", "or", "min", "max", "add", "reduce_sum")

    made_from = program.upstream([integers], keeps_bits, lambda value: value.dtype != jnp.bool_)
    sums = [v.node for v in made_from if v.node and v.op in ("add", "reduce_sum")]
    terms = math.prod(
        2 if node.name == "add" else node.inputs[0].size // max(node.output.size, 1) for node in sums
    )
    if terms > _MOST_TERMS or (sums and not made_from.isdisjoint(program.carried)):
        return False
    return all(
        v in program.sources or ((node := program.producer(v)) and keeps_bits(node)) for v in made_from
    )


def _filters_a_signal(node: Node) -> bool:
    if node.name != "conv_general_dilated":
        return False
    outputs, inputs = (
        nominal(node.inputs[1].shape[i]) for i in node.params["dimension_numbers"].rhs_spec[:2]
    )
    return inputs == 1 and outputs <= _MOST_SIGNAL_CHANNELS
