"""Which values are stored in half, and which ops besides products run in half.

At O1 and O2 only exact ops run in half, and at O2 the additions of a residual stream or a bias, which
round their operands too. It matters that they do: XLA removes a cast to half that is followed by
a cast back, so only a value that a half op makes or reads is really stored in half.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from ampjax.core.fused import FusedProduct
from ampjax.core.graph import Graph, Node, Value
from ampjax.core.primitives import ATTRIBUTED_OP, COMPARISONS, ELEMENTWISE, MOVES, SUMS, names
from ampjax.ops.scaling import lacks_range
from ampjax.policy import DEFAULT_LISTS, Level
from ampjax.transforms.patterns.rectifiers import is_sign_test
from ampjax.transforms.precision.forms import Form, Forms
from ampjax.transforms.precision.overrides import UserChoices
from ampjax.transforms.precision.program import COPIES, F32, LARGE, Program, is_inexact, operands
from ampjax.transforms.precision.roles import Roles
from ampjax.transforms.precision.sensitivity import Sensitivity
from ampjax.transforms.precision.streams import carried_streams, stream_additions

BF16 = jnp.dtype("bfloat16")
RETYPABLE_CALLS = frozenset({"scan", "remat2", ATTRIBUTED_OP})  # Half values may pass in and out.

# Rounding before these is the same as rounding after, and their gradients sum next to nothing.
_EXACT = MOVES | names("select_n max min neg abs reduce_precision reduce_window_max reduce_window_min")
_SELECTING = _EXACT | COPIES | names("gather dynamic_update_slice reduce_max reduce_min cummax cummin")
_ARITHMETIC = (ELEMENTWISE | SUMS | names("select_and_scatter_add")) - COPIES - COMPARISONS
_SCALE_A_COTANGENT = names("mul div select_n")


class Storage:
    """`stored` maps values, and `half_ops` nodes, to their half dtype. `reasons` explains the roundings."""

    def __init__(
        self, program: Program, roles: Roles, sensitivity: Sensitivity, user: UserChoices, forms: Forms
    ):
        self._program, self._roles, self._sensitivity = program, roles, sensitivity
        self._user, self._forms = user, forms
        self.stored: dict[Value, Any] = {}
        self.half_ops: dict[Node, Any] = {}
        self.reasons: dict[Node, str] = {}
        # `x == max(x)` must see one rounding on both sides, and XLA may skip any that it likes.
        equated = [v for node in program.nodes if node.name in ("eq", "ne") for v in node.inputs]
        self._equated = program.upstream(filter(is_inexact, equated), lambda node: node.name in COPIES)

        half_operands = [v for node in forms if self._takes_bfloat16(node) for v in operands(node)]
        for node in stream_additions(program, half_operands, self._may_round):
            self._run_in_half(node, BF16, "it adds to a residual stream")
        for carry in carried_streams(program, self.half_ops):
            self.stored.update(dict.fromkeys(carry, BF16))
        self._narrow_for_consumers(program.graph, set(program.graph.outputs))
        self._follow_inputs(program.graph)

    @functools.cached_property
    def _variable(self) -> set[Value]:
        """What depends on a float argument. Only O3 asks."""
        program = self._program
        floats = [v for node in program.nodes for v in node.inputs if _is_given(program, v) and is_inexact(v)]
        return set(program.downstream(floats, lambda node: True))

    def _takes_bfloat16(self, product: Node) -> bool:
        return self._forms[product].form != Form.FLOAT32 and self._program.policy[product].dtype == BF16

    def _is_free(self, node: Node) -> bool:
        return node not in self._user.wide and node not in self._roles.optimizer

    def _at_o2(self, node: Node) -> bool:
        """Whether O2 stores this node's results in half. A float16 value would have a float16 cotangent."""
        policy = self._program.policy[node]
        return policy.level == Level.O2 and not lacks_range(policy.dtype) and self._is_free(node)

    def _may_round(self, node: Node) -> bool:
        return self._at_o2(node) and not any(
            v.dtype != F32 or v in self._sensitivity.wide or v in self._equated for v in node.outputs
        )

    def _run_in_half(self, node: Node, dtype: Any, reason: str | None = None) -> None:
        self.half_ops[node] = dtype
        self.stored.update((v, dtype) for v in node.outputs if v.dtype == F32)
        if reason:
            self.reasons[node] = reason

    def _narrow_for_consumers(self, graph: Graph, needed_wide: set[Value]) -> None:
        """Walks backward, rounding each activation as early as all its consumers allow."""
        program = self._program
        for node in reversed(graph.nodes):
            if node.bodies:
                self._narrow_call(node, needed_wide)
                continue
            narrow = node in self._forms and self._takes_bfloat16(node)
            wanted = node.outputs and all(self._is_worth_rounding(v, needed_wide) for v in node.outputs)
            if wanted and node not in self._forms and node not in self.half_ops and self._may_round(node):
                if node.name in _EXACT or self._adds_a_bias(node) or self._joins_a_convolution(node):
                    self._run_in_half(node, BF16)
                else:
                    self.stored.update(dict.fromkeys(node.outputs, BF16))
            elif self._is_a_skip_connection(node) and self._may_round(node):
                self._run_in_half(node, BF16, "it is kept for a skip connection")
            elif node.name == "select_and_scatter_add" and self._may_round(node):
                pooled = program.root(node.inputs[1]) in self._roles.activations
                if pooled and node.output.size >= LARGE:
                    self._run_in_half(node, BF16, "it is the gradient of pooled activations")
            if node not in self.half_ops and not is_sign_test(node):
                needed_wide.update(v for v in node.inputs if not (narrow and v in operands(node)))

    def _is_worth_rounding(self, value: Value, needed_wide: set[Value]) -> bool:
        is_activation = value in self._roles.activations or value in self._roles.cotangents
        return value not in needed_wide and is_activation and value.size >= LARGE

    def _narrow_call(self, call: Node, needed_wide: set[Value]) -> None:
        into, out_of = _retypable(call)
        for source, target in out_of:
            if target in needed_wide and call.name == "scan" and self._is_saved_factor(call, target):
                self.stored[target] = BF16
                self.reasons[call] = "it saves activations for the backward pass"
            elif target in needed_wide:
                needed_wide.add(source)
            elif target.dtype == F32 and self._at_o2(call) and self._is_worth_rounding(target, needed_wide):
                self.stored[target] = BF16
        for body in call.bodies:
            needed_wide.update(body.outputs[: len(body.outputs) - len(out_of)])
            self._narrow_for_consumers(body, needed_wide)
        needed_wide.update(call.inputs[: len(call.inputs) - len(into)])
        needed_wide.update(source for source, target in into if target in needed_wide)

    def _is_saved_factor(self, scan: Node, value: Value) -> bool:
        """Whether a scan's output only multiplies cotangents, where a relative error is harmless."""
        program = self._program
        per_step = (
            value.size // max(program.repeats(scan.bodies[0].nodes[0]), 1) if scan.bodies[0].nodes else 0
        )
        if (
            not self._at_o2(scan)
            or value.dtype != F32
            or per_step < LARGE
            or scan not in program.differentiated
        ):
            return False
        copies = set(program.downstream([value], lambda node: node.name in COPIES))
        return copies.isdisjoint(program.graph.outputs) and all(
            node in program.backward
            and (self._takes_bfloat16(node) if node in self._forms else node.name in _SCALE_A_COTANGENT)
            and self._at_o2(node)
            for node in program.consumers(value)
        )

    def _adds_a_bias(self, node: Node) -> bool:
        """In half, XLA can fold this into the matmul."""
        if node.name != "add":
            return False
        result, bias = sorted(node.inputs, key=lambda v: self._program.is_broadcast(v, node))
        product = self._program.root(result).node
        rounded = product is not None and product in self._forms and self._forms[product].form == Form.HALF
        return rounded and self._program.is_broadcast(bias, node)

    def _is_a_skip_connection(self, node: Node) -> bool:
        """A convolution and its bias on their way into a concatenation or a half stream."""
        if not (any(v.op == "conv_general_dilated" for v in node.inputs) and self._adds_a_bias(node)):
            return False
        return any(n.name == "concatenate" or n in self.half_ops for n in self._program.users[node.output])

    def _joins_a_convolution(self, node: Node) -> bool:
        """In half, cuDNN adds another cotangent to its own as it writes it."""
        sources = [v.node for v in node.inputs if v.node and v.op == "conv_general_dilated"]
        return node.name == "add_any" and any(self._forms[conv].form == Form.HALF for conv in sources)

    def _follow_inputs(self, graph: Graph) -> None:
        """Walks forward, keeping in half what is already half and loses nothing by it."""
        for node in graph.nodes:
            if node.bodies:
                into, out_of = _retypable(node)
                self.stored.update((new, self.stored[old]) for old, new in into if old in self.stored)
                for body in node.bodies:
                    self._follow_inputs(body)
                self.stored.update((new, self.stored[old]) for old, new in out_of if old in self.stored)
            elif node in self._forms:
                self.stored.update((v, self._program.policy[node].dtype) for v in self._half_results(node))
            elif node not in self.half_ops and self._is_free(node) and self._runs_in_half(node):
                reason = "it is in the allow list" if node in self._user.half else None
                self._run_in_half(node, self._program.policy[node].dtype, reason)

    def _half_results(self, product: Node) -> Iterator[Value]:
        policy, fused = self._program.policy[product], product.primitive
        if self._forms[product].form == Form.HALF and (policy.level == Level.O3 or policy.dtype == BF16):
            yield from (
                product.outputs[i] for i in (fused.results if isinstance(fused, FusedProduct) else [0])
            )

    def _runs_in_half(self, node: Node) -> bool:
        policy = self._program.policy[node]
        floats = [v for v in node.inputs if v.dtype == F32]
        changes_type = node.name == "convert_element_type" and node.output.dtype != F32
        if not floats or changes_type or any(v.dtype is None for v in node.inputs):
            return False
        if node in self._user.half:
            return True
        half = [v for v in floats if self.stored.get(v) == policy.dtype]
        if policy.level == Level.O3:
            if all(v.size == 1 for v in floats):  # Such as a loss scale: there is nothing to gain.
                return False
            if self._is_part_of_a_mean(node):
                return False
            if node.name in _ARITHMETIC:  # Random draws, constants and optimizer state keep their values.
                return not self._variable.isdisjoint(floats) and not self._roles.is_bookkeeping(node)
            return bool(half) and (node.name in COMPARISONS or node.name in _SELECTING)
        unblocked = node.name in DEFAULT_LISTS.block and node.name not in policy.lists.block
        if not half or not (unblocked or node.name in _EXACT) or not self._equated.isdisjoint(node.outputs):
            return False
        return all(v in half or self._is_representable(v, policy.dtype) for v in floats)

    def _is_part_of_a_mean(self, node: Node) -> bool:
        """`jnp.sum` and `jnp.mean` accumulate in float32 even when their operand is half."""
        divides_a_sum = node.name == "div" and self._program.root(node.inputs[0]).op == "reduce_sum"
        return node.name == "reduce_sum" or (divides_a_sum and node.inputs[1].size == 1)

    def _is_representable(self, value: Value, dtype: Any) -> bool:
        number = self._program.scalar(value)
        with np.errstate(over="ignore"):
            return number is not None and float(np.asarray(number).astype(dtype)) == number


def _is_given(program: Program, value: Value) -> bool:
    """Whether a value is, or is a view of, an argument or a closed-over array."""
    return program.producer(value) is None and (value.const is None or value.size > 1)


def _retypable(call: Node) -> tuple[list[tuple[Value, Value]], list[tuple[Value, Value]]]:
    """The last inputs and outputs of a call, which may be half, each paired with its counterpart.

    A loop's constants, and its state but for streams, stay float32: their gradients are sums over iterations.
    """
    if call.name not in RETYPABLE_CALLS:
        return [], []
    (body,) = call.bodies
    carried = call.params.get("num_carry", 0)
    fixed = call.params.get("num_consts", 0) + carried
    return (
        list(zip(call.inputs[fixed:], body.inputs[fixed:], strict=True)),
        list(zip(body.outputs[carried:], call.outputs[carried:], strict=True)),
    )
