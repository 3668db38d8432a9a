"""Which matmuls take float8 operands under `matmul="float8"`."""

from __future__ import annotations

import warnings

from ampjax.core import devices
from ampjax.core.graph import Node, nominal
from ampjax.core.primitives import contraction, dot_dimensions
from ampjax.transforms.precision.forms import Form, Forms
from ampjax.transforms.precision.program import Program
from ampjax.transforms.precision.roles import Roles

# In a smaller matmul, scaling and casting the operands costs more than the product saves.
_SMALLEST_SIDE = 256
_ALIGNMENT = 16  # cuBLAS takes float8 only in multiples of this.
_FIRST_CAPABLE_GPU = 8.9


def float8_products(program: Program, roles: Roles, forms: Forms) -> set[Node]:
    """Large products with a weight whose result nothing sensitive reads, and their gradients."""
    chosen = {
        node
        for node in roles.forward_products
        if program.policy[node].matmul == "float8" and node not in forms.twins
        if forms[node].form == Form.HALF and _is_large(node) and not roles.activations.issuperset(node.inputs)
    }
    if chosen and not _device_has_float8():
        return set()
    for node, twin in forms.twins.items():
        if twin in chosen and forms[node].form != Form.FLOAT32:
            chosen.add(node)
    return chosen


def _is_large(node: Node) -> bool:
    if node.name != "dot_general" or any(dot_dimensions(node)[1]):
        return False
    inner = nominal(contraction(node))
    sides = [inner, *(v.size // inner for v in node.inputs)]
    return all(side >= _SMALLEST_SIDE and side % _ALIGNMENT == 0 for side in sides)


def _device_has_float8() -> bool:
    capability = devices.cuda_capability()
    if capability is None or capability >= _FIRST_CAPABLE_GPU:
        return True
    warnings.warn(
        f'A GPU of compute capability {capability} has no float8, so matmul="float8" runs in half.',
        stacklevel=2,
    )
    return False
