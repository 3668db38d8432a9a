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
from ampjax.ops.extrema import EXTREMA, relu, relu_by_result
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


def apply(graph: Graph, policy: Policy, outer: Origin | None = None) -> None:
    convolved: set[Value] = set()  # Results of convolutions, and their biases, norms and residuals.
    rectified: dict[Value, Value] = {}
    for node, origin in graph.walk(outer):
        if node.name == "conv_general_dilated" or (
            node.name in _EPILOGUE and convolved.intersection(node.inputs)
        ):
            convolved.add(node.output)
        elif node.name in ("max", "min") and policy.at(origin).level != Level.O0:
            node.primitive = EXTREMA.get(node.primitive, node.primitive)
        elif _is_relu(node) and node.inputs[0] in convolved and policy.at(origin).fuses:
            zero = np.float32(0)
            node.inputs.append(Value(jax.typeof(zero), const=zero))
            node.primitive, node.params, node.bodies = _RELU, {}, []
            rectified[node.inputs[0]] = node.output
        elif is_sign_test(node) and node.inputs[0] in rectified:
            node.inputs[0] = rectified[node.inputs[0]]  # So that only the relu's result need be stored.


def absorb(graph: Graph) -> None:
    """After a half bias or residual, keeps only a relu's result for a derivative taken from outside."""
    for node in graph.nodes:
        if node.primitive is _RELU and node.inputs[0].op == "add" and node.output.dtype.itemsize == 2:
            node.primitive = _ABSORBED_RELU


def is_sign_test(node: Node) -> bool:
    """Whether it is `x > 0`, which rounding x to bfloat16 does not change."""
    zero = node.inputs[1].const if node.name == "gt" else None
    return isinstance(zero, int | float | np.ndarray | np.generic) and np.ndim(zero) == 0 and not zero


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
