"""Readies max, min and relu for the precision pass, which may run them in half."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np
from jax import lax

from ampjax.core.graph import Graph, Macro, Node, Value
from ampjax.core.origin import Origin
from ampjax.core.primitives import names
from ampjax.ops.extrema import EXTREMA, relu, relu_by_result, relu_stored_for_derivative
from ampjax.policy import Level, Policy

_EPILOGUE = names("add sub mul div reshape squeeze transpose concatenate")


class _Relu(Macro):
    """A relu that passes take for `max(x, 0)`, and so may give any dtype or layout.

    `jax.nn.relu` is tied to float32 by its traced derivative rule. The cast that it would need after a
    convolution keeps XLA from making one cuDNN call of the convolution, its bias, a residual and the relu.
    """

    def bind(self, *args: Any) -> Any:
        return self.fn(*args)[0]


_RELU = _Relu("max", lambda x, zero: [relu(x)])
_ABSORBED_RELU = _Relu("max", lambda x, zero: [relu_by_result(x)])
_DENSE_RELU = _Relu("max", lambda x, zero: [relu(x)])  # Between a dense layer and a matmul.
_STORED_RELU = _Relu("max", lambda x, zero: [lax.optimization_barrier(relu_stored_for_derivative(x))])
_RELU_STORED_IF_DIFFERENTIATED = _Relu("max", lambda x, zero: [relu_stored_for_derivative(x)])


def apply(graph: Graph, policy: Policy, outer: Origin | None = None) -> None:
    convolved: set[Value] = set()  # Results of convolutions, and their biases, norms and residuals.
    rectified: dict[Value, Value] = {}
    nodes = list(graph.walk(outer))
    dense = {
        v.node for node, _ in nodes if node.name == "dot_general" for v in node.inputs if _follows_bias(v)
    }
    for node, origin in nodes:
        if node.name == "conv_general_dilated" or (
            node.name in _EPILOGUE and convolved.intersection(node.inputs)
        ):
            convolved.add(node.output)
        elif node.name in ("max", "min") and policy.at(origin).level != Level.O0:
            node.primitive = EXTREMA.get(node.primitive, node.primitive)
        elif is_relu(node) and policy.at(origin).fuses and (node.inputs[0] in convolved or node in dense):
            zero = np.float32(0)
            node.inputs.append(Value(jax.typeof(zero), const=zero))
            node.primitive, node.params, node.bodies = _DENSE_RELU if node in dense else _RELU, {}, []
            rectified[node.inputs[0]] = node.output
        elif is_sign_test(node) and node.inputs[0] in rectified:
            node.inputs[0] = rectified[node.inputs[0]]  # So that only the relu's result need be stored.


def absorb(graph: Graph) -> None:
    """After a half bias or residual, keeps only a relu's result for its derivative."""
    for node, origin in graph.walk():
        if (
            isinstance(node.primitive, _Relu)
            and node.inputs[0].op == "add"
            and node.output.dtype.itemsize == 2
        ):
            if node.primitive is _RELU:
                node.primitive = _ABSORBED_RELU
            elif node.primitive is _DENSE_RELU:
                node.primitive = _STORED_RELU if origin.differentiated else _RELU_STORED_IF_DIFFERENTIATED


def _follows_bias(value: Value) -> bool:
    """Whether it is a call, as a relu is, on a dense layer's result."""
    if not value.node or value.op != "custom_jvp_call" or not value.node.inputs:
        return False
    add = value.node.inputs[0].node
    return add is not None and add.name == "add" and any(v.op == "dot_general" for v in add.inputs)


def is_sign_test(node: Node) -> bool:
    """Whether it is `x > 0`, which rounding x to bfloat16 does not change."""
    zero = node.inputs[1].const if node.name == "gt" else None
    return isinstance(zero, int | float | np.ndarray | np.generic) and np.ndim(zero) == 0 and not zero


def is_relu(node: Node) -> bool:
    if node.name != "custom_jvp_call" or [v.dtype for v in node.inputs] != [np.dtype("float32")]:
        return False
    return _sources(node.params) == _sources_of_relu()


def _sources(params: dict[str, Any]) -> tuple[str, str]:
    """Where the function and the rule of a `custom_jvp` were written."""
    return params["call_jaxpr"].debug_info.func_src_info, params["jvp_jaxpr_fun"].debug_info.func_src_info


@functools.cache
def _sources_of_relu() -> tuple[str, str]:
    return _sources(jax.make_jaxpr(jax.nn.relu)(0.0).eqns[0].params)
