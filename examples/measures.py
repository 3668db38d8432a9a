"""What the pretrained examples need to show that half precision really ran."""

import math
from collections import Counter

from jax.extend.core import jaxprs_in_params

# XLA's CPU backend skips roundings that a GPU performs, which flatters half precision. These bring them back.
TRUE_ROUNDING = {"xla_allow_excess_precision": False, "xla_cpu_experimental_ynn_fusion_type": ""}


def half_share(jitted, *args):
    """The share of the multiply-adds of `jitted(*args)` whose operands are both 16 bits wide or less."""
    counts = multiply_adds(jitted.trace(*args).jaxpr.jaxpr)
    return sum(count for bits, count in counts.items() if bits <= 16) / counts.total()


def multiply_adds(jaxpr):
    """Counts by the width in bits of the wider operand. Each branch, and a while loop's body, counts once."""
    counts = Counter()
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
            lhs, rhs = (operand.aval for operand in eqn.invars)
            dimensions = eqn.params["dimension_numbers"]
            if eqn.primitive.name == "dot_general":
                (contracted, _), _ = dimensions
                per_result = math.prod(lhs.shape[axis] for axis in contracted)
            else:
                per_result = rhs.size // rhs.shape[dimensions.rhs_spec[0]]
            counts[8 * max(lhs.dtype.itemsize, rhs.dtype.itemsize)] += eqn.outvars[0].aval.size * per_result
        repeats = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        for body in jaxprs_in_params(eqn.params):
            counts.update({bits: repeats * count for bits, count in multiply_adds(body).items()})
    return counts
