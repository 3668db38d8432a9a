"""What each part of a training step is: activation, batch data, cotangent or optimizer."""

from __future__ import annotations

from ampjax.core.graph import Node, Value
from ampjax.core.primitives import ELEMENTWISE, names
from ampjax.transforms.precision.program import COPIES, Program

_ACCUMULATIONS = names("add sub add_any")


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
        return bool(self.cotangents) and self._outside_derivative(node) and self._data.isdisjoint(node.inputs)

    def _outside_derivative(self, node: Node) -> bool:
        return node not in self._program.differentiated

    def _find_data(self) -> set[Value]:
        """The batch is what the derivative reads, less what has a gradient added to it."""
        program = self._program
        read = [v for node in program.nodes if node in program.differentiated for v in node.inputs]
        updated = [
            value
            for node in program.nodes
            if node.name in _ACCUMULATIONS and self._outside_derivative(node)
            if not self._updates.isdisjoint(node.inputs)
            for value in node.inputs
            if value.shape == node.output.shape
        ]
        state = program.upstream(
            updated, lambda node: node.name in ELEMENTWISE | COPIES and self._outside_derivative(node)
        )
        batch = (
            value
            for value in program.upstream(read, lambda node: True) - state
            if value.node is None and value not in program.sources and value.size > 1
        )
        # A scalar such as the loss may steer an optimizer without making it a forward pass.
        forward = program.downstream(batch, lambda n: n not in program.backward, lambda v: v.size > 1)
        return set(forward)
