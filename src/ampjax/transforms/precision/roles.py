"""What each part of a training step is: activation, batch data, cotangent or optimizer."""

from __future__ import annotations

from ampjax.core.graph import Node, Value
from ampjax.core.primitives import ELEMENTWISE, names
from ampjax.transforms.precision.program import COPIES, Program, is_product

_ACCUMULATIONS = names("add sub add_any")
_POINTWISE = ELEMENTWISE | COPIES


class Roles:
    def __init__(self, program: Program):
        self._program = program
        backward = program.backward
        from_backward = [v for node in program.nodes if node in backward for v in node.outputs]
        self.cotangents = set(program.downstream(from_backward, backward.__contains__))
        self._updates = set(program.downstream(from_backward, self._outside_derivative))
        self._data = self._find_data() if from_backward else set()
        self.optimizer = {
            node
            for node in program.nodes
            if self.is_bookkeeping(node) and not self._updates.isdisjoint(node.inputs)
        }
        self.forward_products = [
            node for node in program.products if node not in backward and node not in self.optimizer
        ]
        results = [v for node in self.forward_products for v in node.outputs]
        self.activations = set(program.downstream(results, self.in_forward_pass))

    def in_forward_pass(self, node: Node) -> bool:
        return node not in self._program.backward and node not in self.optimizer

    def is_bookkeeping(self, node: Node) -> bool:
        """Whether a node of a training step is outside its derivative and reads no batch data."""
        in_step = bool(self.cotangents) and self._outside_derivative(node)
        return in_step and self._data.isdisjoint((*node.inputs, *node.outputs))

    def _outside_derivative(self, node: Node) -> bool:
        return node not in self._program.differentiated

    def _find_data(self) -> set[Value]:
        """The batch that the derivative reads, any other batch, and the activations made of them."""
        program = self._program
        outside = [node for node in program.nodes if self._outside_derivative(node)]
        read_outside = [*(v for node in outside for v in node.inputs), *program.graph.outputs]
        shapes = {v.shape for v in read_outside if v in self.cotangents}  # Those of the parameters.
        updated = [
            value
            for node in outside
            if node.name in _ACCUMULATIONS and node.output.shape in shapes
            if not self._updates.isdisjoint(node.inputs)
            for value in node.inputs
            if value.shape == node.output.shape
        ]
        state = program.upstream(
            updated, lambda node: node.name in _POINTWISE and self._outside_derivative(node)
        )
        read = [v for node in program.nodes if node in program.differentiated for v in node.inputs]
        batch = [
            value
            for value in program.upstream(read, lambda node: True) - state
            if value.node is None and value not in program.sources and _is_array(value)
        ]
        # New weights applied to anything else, to no end of updating them, are a forward pass: validation.
        results = [v for v in program.graph.outputs if v.shape in shapes]
        feeds_update = program.upstream([*updated, *results], self._outside_derivative, _is_array)
        batch += (
            node.output
            for node in outside
            if (is_product(node) or node.name == "gather") and node.output not in feeds_update
            if not self._updates.issuperset(node.inputs)
        )
        return set(program.downstream(batch, lambda node: node not in program.backward, _is_array))


def _is_array(value: Value) -> bool:
    """A scalar such as the loss may steer an optimizer without making it a forward pass."""
    return value.size > 1
