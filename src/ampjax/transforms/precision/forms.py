"""The form of each matmul and convolution: half, half with a float32 result, or float32."""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ampjax.core.fused import FusedProduct
from ampjax.core.graph import Node, Value, nominal
from ampjax.core.primitives import contraction, dot_dimensions
from ampjax.ops.scaling import lacks_range
from ampjax.policy import Level
from ampjax.transforms.precision.adapters import adapters
from ampjax.transforms.precision.overrides import UserChoices
from ampjax.transforms.precision.program import F32, Program, operands
from ampjax.transforms.precision.roles import Roles
from ampjax.transforms.precision.sensitivity import Sensitivity

# A narrower dot is bound by memory, and is usually geometry, a phase or a router.
_NARROWEST = 16


class Form(enum.IntEnum):
    HALF = 0
    WIDE_RESULT = 1
    FLOAT32 = 2


class Choice(NamedTuple):
    form: Form
    reason: str
    for_speed: bool = False  # float32 only because half would not pay.


class Forms(dict[Node, Choice]):
    def __init__(self, program: Program, roles: Roles, sensitivity: Sensitivity, user: UserChoices):
        super().__init__()
        self._program, self._roles, self._sensitivity, self._user = program, roles, sensitivity, user
        self.twins: dict[Node, Node | None] = {}  # The forward op of each gradient and recomputation.
        originals = [node for node in roles.forward_products if not program.origin[node].recomputed]
        read_by_products = [v for node in originals for v in node.inputs]
        self._feeds_a_product = program.upstream(read_by_products, roles.in_forward_pass)
        self._by_sizes: dict[tuple[object, ...], list[Node]] = defaultdict(list)
        self._adapters = set(adapters(program, {n for n in originals if self._width(n) < _NARROWEST}))
        for node in originals:
            self._add(node, self._settled(node) or self._judged(node))
        for node in sorted(program.products, key=program.backward.__contains__):
            if node not in self:
                self._add(node, self._settled(node) or self._inherited(node))

    def _add(self, node: Node, choice: Choice) -> None:
        self[node] = choice
        if self._roles.in_forward_pass(node):
            for root in (None, *map(self._program.root, operands(node))):
                self._by_sizes[_sizes(node), root].append(node)

    def rounds_gradient(self, product: Node, operand: Value) -> bool:
        """Whether the gradient of an operand may leave its product in half. A weight's may not."""
        policy = self._program.policy[product]
        if lacks_range(policy.dtype):
            return False
        # cuDNN has no convolution with half operands and a float32 result: XLA would widen the operands.
        return product.name == "conv_general_dilated" or operand in self._roles.activations

    def _settled(self, node: Node) -> Choice | None:
        """The choice, if the contract or the user's options leave none."""
        policy = self._program.policy[node]
        dtypes = {v.dtype for v in operands(node)}
        if (
            F32 not in dtypes
            or any(d != F32 and not _fits_half(d) for d in dtypes)
            or node.output.dtype != F32
        ):
            return Choice(Form.FLOAT32, "it is not a float32 product", for_speed=True)
        if node in self._user.wide:
            return Choice(Form.FLOAT32, self._user.wide[node])
        precision = node.params.get("precision")
        if precision not in (None, lax.Precision.DEFAULT, (lax.Precision.DEFAULT,) * 2):
            return Choice(Form.FLOAT32, "it names its own precision")
        if node in self._roles.optimizer:
            return Choice(Form.FLOAT32, "it is part of the optimizer")
        if policy.level == Level.O3:
            return Choice(Form.HALF, "the level is O3")
        return None

    def _judged(self, node: Node) -> Choice:
        sensitivity = self._sensitivity
        allowed = node in self._user.half
        if not allowed:
            if self._width(node) < _NARROWEST and node not in self._adapters:
                return Choice(Form.FLOAT32, f"it is under {_NARROWEST} wide, so bound by memory", True)
            if reason := _reason(sensitivity.exact, node.outputs):
                return Choice(Form.FLOAT32, reason)
            if reason := _reason(sensitivity.fragile, operands(node)):
                return Choice(Form.FLOAT32, reason)
        if reason := _reason(sensitivity.wide, node.outputs):
            return Choice(Form.WIDE_RESULT, reason)
        if self._feeds_a_product.isdisjoint(node.outputs) and not self._program.origin[node].recomputed:
            return Choice(Form.WIDE_RESULT, "it is the last product before a loss or a result")
        of_activations = node.name == "dot_general" and self._roles.activations.issuperset(node.inputs)
        if of_activations and lacks_range(self._program.policy[node].dtype):
            return Choice(Form.WIDE_RESULT, "a product of two activations can overflow float16")
        reason = (
            "it is a low-rank adapter of a large matmul" if node in self._adapters else "it is large and safe"
        )
        return Choice(Form.HALF, "it is in the allow list" if allowed else reason)

    def _inherited(self, node: Node) -> Choice:
        """A gradient, or a recomputation, follows its forward op."""
        if node not in self._user.half and (reason := _reason(self._sensitivity.exact, node.outputs)):
            return Choice(Form.FLOAT32, reason)
        twin = self.twins[node] = self._twin(node)
        choice = self[twin] if twin else self._judged(node)
        if choice.form == Form.FLOAT32 or node not in self._program.backward:
            return choice
        if reason := _reason(self._sensitivity.wide, node.outputs):
            return Choice(Form.WIDE_RESULT, reason)
        if lacks_range(self._program.policy[node].dtype):
            return Choice(Form.WIDE_RESULT, "it is a gradient, scaled for float16")
        if twin and not isinstance(node.primitive, FusedProduct):
            read = set(map(self._program.root, node.inputs))
            wanted = [v for v in operands(twin) if v.size == node.output.size]
            wanted = [v for v in wanted if self._program.root(v) not in read] or wanted
            if not all(self.rounds_gradient(twin, v) for v in wanted):
                return Choice(Form.WIDE_RESULT, "it is the gradient of a weight or an input")
        return Choice(Form.HALF, "it follows its forward op") if twin else choice

    def _twin(self, node: Node) -> Node | None:
        """The forward product that shares an operand and its three sizes. If in doubt, the widest."""
        program = self._program
        if isinstance(node.primitive, FusedProduct) and node.primitive.forward in self:
            return node.primitive.forward
        sizes = _sizes(node)
        found = [twin for v in operands(node) for twin in self._by_sizes.get((sizes, program.root(v)), ())]
        found = found or self._by_sizes.get((sizes, None), [])
        scopes = set(program.origin[node].scopes)
        for same in (
            lambda twin: scopes.issuperset(program.origin[twin].scopes),
            lambda twin: program.origin[twin].source == program.origin[node].source,
        ):
            if len({self[twin].form for twin in found}) > 1:
                found = list(filter(same, found)) or found
        return max(found, key=lambda twin: self[twin].form, default=None)

    def _width(self, node: Node) -> float:
        """The lesser of a product's contraction and its output features. Rows do not count."""
        if isinstance(node.primitive, FusedProduct):
            return node.primitive.width
        if node.name == "conv_general_dilated":
            return math.inf
        if node.name != "dot_general":
            return min(contraction(node), nominal(node.output.shape[-1]))
        contracted, batch = dot_dimensions(node)
        free = [
            math.prod(nominal(n) for axis, n in enumerate(v.shape) if axis not in (*contracted[i], *batch[i]))
            for i, v in enumerate(node.inputs)
        ]
        side = self._weight_side(node)
        return min(contraction(node), min(free) if side is None else free[side])

    def _weight_side(self, dot: Node) -> int | None:
        """Which operand supplies the output features, if that can be told."""
        lhs, rhs = dot.inputs
        (lhs_contracted, rhs_contracted), (_, rhs_batch) = dot_dimensions(dot)
        activations = self._roles.activations
        if (lhs in activations) != (rhs in activations):
            return int(lhs in activations)
        if tuple(lhs_contracted) == (len(lhs.shape) - 1,) and tuple(rhs_contracted) == (len(rhs_batch),):
            return 1  # x @ w
        if min(len(lhs.shape), len(rhs.shape)) > 1 and len(lhs.shape) != len(rhs.shape):
            return int(len(rhs.shape) < len(lhs.shape))
        return 0 if "vmap" in self._program.origin[dot].transforms else None  # Equinox maps w @ x.


def _fits_half(dtype: Any) -> bool:
    """Half weights, masks and bytes."""
    return dtype in (jnp.bfloat16, jnp.float16, jnp.bool_, jnp.int8, jnp.uint8)


def _reason(reasons: dict[Value, str], values: list[Value]) -> str | None:
    return next((reasons[v] for v in values if v in reasons), None)


def _sizes(node: Node) -> tuple[object, ...]:
    """What a product has in common with both of its gradients."""
    return node.name, *sorted(v.size for v in (*operands(node), node.output))


def multiply_adds(node: Node) -> int:
    if isinstance(node.primitive, FusedProduct):
        return node.primitive.multiply_adds
    dilation = math.prod(node.params.get("lhs_dilation", ()))  # The inserted zeros are not multiplied.
    return node.output.size * contraction(node) // dilation
