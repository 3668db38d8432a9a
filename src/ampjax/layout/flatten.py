"""A flatten into a dense head, whose weight can be permuted in place of the features."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jax import lax

from ampjax.core.graph import Graph, Node, Value
from ampjax.core.tracing import splice
from ampjax.layout.orders import Order, is_sharded
from ampjax.layout.rules import FIRST, Labels


@dataclasses.dataclass
class Head:
    graph: Graph
    flatten: Node
    dense: Node

    @property
    def _weight(self) -> int:
        return 1 - self.dense.inputs.index(self.flatten.output)

    @property
    def _batch_rank(self) -> int:
        return len(self.flatten.output.shape) - 1

    @property
    def labels(self) -> Labels:
        return [FIRST] * self._batch_rank + [*range(self._batch_rank, len(self.flatten.inputs[0].shape))]

    @property
    def weight_bytes(self) -> int:
        weight = self.dense.inputs[self._weight]
        return weight.size * weight.dtype.itemsize

    def remap(self, orders: Sequence[Order]) -> None:
        """Puts the weight's rows in the order in which the stored features are flattened."""
        (axis,) = self.dense.params["dimension_numbers"][0][self._weight]
        features = self.flatten.inputs[0].shape[self._batch_rank :]
        moved = [axis + old - self._batch_rank for old in orders[0][self._batch_rank :]]

        def permuted(weight: Any) -> Any:
            split = weight.reshape(*weight.shape[:axis], *features, *weight.shape[axis + 1 :])
            permutation = [*range(axis), *moved, *range(axis + len(moved), split.ndim)]
            return lax.transpose(split, permutation).reshape(weight.shape)

        nodes: list[Node] = []
        (weight,) = splice(permuted, [self.dense.inputs[self._weight]], self.dense.origin, nodes)
        self.dense.inputs[self._weight] = weight
        at = self.graph.nodes.index(self.dense)
        self.graph.nodes[at:at] = nodes


class Flattens:
    def __init__(self, graph: Graph):
        self._graph = graph

    @functools.cached_property
    def _users(self) -> dict[Value, list[Node]]:
        users = self._graph.users()
        return {value: users[value] for value in users.keys() - self._graph.outputs}

    def head(self, node: Node) -> Head | None:
        """The head that `node` starts, if it flattens an image for one matmul with a smaller weight."""
        if node.primitive is not lax.reshape_p or node.params["dimensions"] is not None:
            return None
        (image,), flat = node.inputs, node.output
        batch = flat.shape[:-1]
        features = [size for size in image.shape[len(batch) :] if size != 1]
        if len(batch) > 1 or image.shape[: len(batch)] != batch or len(features) < 2:
            return None
        users = self._users.get(flat, [])
        if len(users) != 1 or users[0].primitive is not lax.dot_general_p:
            return None
        (dense,) = users
        side = dense.inputs.index(flat)
        weight = dense.inputs[1 - side]
        contracted = tuple(dense.params["dimension_numbers"][0][side])
        sharded = is_sharded(weight.aval) or any(image.aval.sharding.spec.partitions[len(batch) :])
        worthwhile = contracted == (len(batch),) and weight.size < image.size
        return Head(self._graph, node, dense) if worthwhile and not sharded else None
