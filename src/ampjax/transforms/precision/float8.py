"""Which matmuls take float8 operands under `matmul="float8"`."""

from __future__ import annotations

import math
import warnings

from ampjax.core import devices
from ampjax.core.graph import Node, nominal
from ampjax.core.primitives import contraction, dot_dimensions
from ampjax.ops import float8_dot
from ampjax.transforms.precision.forms import Form, Forms, multiply_adds
from ampjax.transforms.precision.program import Program
from ampjax.transforms.precision.roles import Roles

_SMALLEST_SIDE = 256


class Float8(set[Node]):
    """Large products with a weight whose result nothing sensitive reads, and their gradients.

    `declined` says why each other forward product that could be half is no narrower.
    """

    def __init__(self, program: Program, roles: Roles, forms: Forms):
        super().__init__()
        self.declined: dict[Node, str] = {}
        asked = [node for node in roles.forward_products if program.policy[node].matmul == "float8"]
        self._is_asked = bool(asked)
        for node in asked if float8_dot.device_has_float8() else ():
            if node.name == "dot_general" and node not in forms.twins and forms[node].form == Form.HALF:
                if reason := _objection(node, roles, always=program.policy[node].fuse is True):
                    self.declined[node] = reason
                else:
                    self.add(node)
        for node, twin in forms.twins.items():  # A gradient's twin may be a recomputation, which comes first.
            if twin in self and forms[node].form != Form.FLOAT32:
                self.add(node)

    def warn(self) -> None:
        if self._is_asked and not float8_dot.device_has_float8():
            capability = devices.cuda_capability()
            warnings.warn(
                f'A GPU of compute capability {capability} has no float8, so matmul="float8" runs in half.',
                stacklevel=2,
            )


def _objection(dot: Node, roles: Roles, always: bool) -> str | None:
    if roles.activations.issuperset(dot.inputs):
        return "neither operand is a weight"
    inner, batch = (
        contraction(dot),
        math.prod(nominal(dot.inputs[0].shape[i]) for i in dot_dimensions(dot)[1][0]),
    )
    sides = [inner, *(v.size // (inner * batch) for v in dot.inputs)] if dot.output.size * inner else [0]
    if any(side < _SMALLEST_SIDE or side % float8_dot.ALIGNMENT for side in sides):
        return f"a side is under {_SMALLEST_SIDE}, or no multiple of {float8_dot.ALIGNMENT}"
    # Each of the three arrays of a training step is quantised, and is in two of its three matmuls.
    elements = sum(v.size for v in (*dot.inputs, dot.output))
    if not always and not float8_dot.pays(3 * multiply_adds(dot), extra_bytes=5 * elements):
        return "scaling its operands would cost more than it saves; fuse=True overrides that"
    return None
