"""Readies max, min and relu for the precision pass, which may run them in half."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np

from ampjax.core import compat
from ampjax.core.graph import Graph, Macro, Node, Value
from ampjax.core.origin import Origin
from ampjax.core.primitives import names
from ampjax.ops.extrema import EXTREMA, relu
from ampjax.policy import Level, Policy

_EPILOGUE = names("add reshape squeeze transpose")
_LONGEST_EPILOGUE = 6


class _Relu(Macro):
    """A relu that passes take for `max(x, 0)`, and so may give any dtype or layout.

    `jax.nn.relu` is tied to float32 by its traced derivative rule. The cast that it would need after a
    convolution keeps XLA from making one cuDNN call of the convolution, its bias, a residual and the relu.
    """

    def bind(self, *args: Any) -> Any:
        return self.fn(*args)[0]


_RELU = _Relu("max", lambda x, zero: [relu(x)])


def apply(graph: Graph, policy: Policy, outer: Origin | None = None) -> None:
    for node, origin in graph.walk(outer):
        if node.name in ("max", "min") and policy.at(origin).level != Level.O0:
            node.primitive = EXTREMA.get(node.primitive, node.primitive)
        elif _is_epilogue(node, origin) and policy.at(origin).fuses:
            zero = np.float32(0)
            node.inputs.append(Value(jax.typeof(zero), const=zero))
            node.primitive, node.params, node.bodies = _RELU, {}, []


def _is_epilogue(call: Node, origin: Origin) -> bool:
    """A backward pass reads the relu's operand too, so there the convolution cannot absorb it."""
    return _is_relu(call) and not origin.differentiated and _ends_a_convolution(call.inputs[0])


def _is_relu(node: Node) -> bool:
    if node.name != "custom_jvp_call" or [v.dtype for v in node.inputs] != [np.dtype("float32")]:
        return False
    return _sources(node.params) == _sources_of_relu()


def _sources(params: dict[str, Any]) -> tuple[str, str]:
    """Where the function and the rule of a `custom_jvp` were written."""
    function, _ = compat.split_consts(params["call_jaxpr"])
    return function.debug_info.func_src_info, params["jvp_jaxpr_fun"].debug_info.func_src_info


@functools.cache
def _sources_of_relu() -> tuple[str, str]:
    return _sources(jax.make_jaxpr(jax.nn.relu)(0.0).eqns[0].params)


def _ends_a_convolution(value: Value, depth: int = _LONGEST_EPILOGUE) -> bool:
    if value.node and value.op in _EPILOGUE and depth:
        return any(_ends_a_convolution(v, depth - 1) for v in value.node.inputs)
    return value.op == "conv_general_dilated"
