"""How each convolution of an op runs.

The choice is made on lowering. By then the platform is known, and the passes have set dtypes and layouts.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import mlir

from ampjax import tuning
from ampjax.core import devices, tracing, walker
from ampjax.core.graph import Node
from ampjax.core.primitives import contraction
from ampjax.operations import ActivationDescriptor, TensorDescriptor
from ampjax.ops.attributed import gemm
from ampjax.ops.attributed.checker import Activation, Attributes

_USES_LIBRARY = {"cpu": "use_mkldnn", "cuda": "use_cudnn"}
_DEVICE_PLATFORM = {"cpu": "cpu", "cuda": "gpu"}
_FEW_MULTIPLY_ADDS = 2**18  # Fewer take a plain loop less time than it takes to gather the patches.


def _library(lhs: Array, rhs: Array, params: dict[str, Any]) -> Array:
    return lax.conv_general_dilated_p.bind(lhs, rhs, **params)


def _layout(spec: Sequence[int]) -> str:
    return "NHWC" if spec[1] == len(spec) - 1 else "NCHW"


def _library_in_other_layout(lhs: Array, rhs: Array, params: dict[str, Any]) -> Array:
    old = params["dimension_numbers"]
    rank = len(old.lhs_spec)
    spec = tuple(range(rank)) if _layout(old.lhs_spec) == "NHWC" else (0, rank - 1, *range(1, rank - 1))
    new = old._replace(lhs_spec=spec, out_spec=spec)
    y = _library(jnp.moveaxis(lhs, old.lhs_spec, spec), rhs, params | {"dimension_numbers": new})
    return jnp.moveaxis(y, spec, old.out_spec)


SCHEDULES: dict[str, Callable[..., Array]] = {
    "library": _library,
    "library, other layout": _library_in_other_layout,
    "gemm": gemm.convolve,
    "gemm, by image": functools.partial(gemm.convolve, by_image=True),
}


def lower(platform: str | None, context: Any, *args: Any, **params: Any) -> Any:
    whole = getattr(context.module_context.axis_context, "num_devices", 1) == 1
    return mlir.lower_fun(functools.partial(_run, platform, whole))(context, *args, **params)


def _run(platform: str | None, whole: bool, *args: Any, attributes: Attributes, jaxpr: Any) -> Sequence[Any]:
    """An op's plain version, with each convolution on its schedule."""
    choosers = {"use_cudnn", "use_mkldnn", "exhaustive_search", "fuse_relu_before_depthwise_conv"}
    if platform is None or not (attributes.int8 or choosers.intersection(attributes.changed)):
        return jaxpr_as_fun(jaxpr)(*args)

    def step(node: Node, operands: list[Any]) -> Sequence[Any]:
        if node.name == "half_product":
            return walker.evaluate(tracing.from_jaxpr(node.params["jaxpr"]), operands, step)
        if node.name != "conv_general_dilated" or not all(v.size for v in (*node.inputs, node.output)):
            return walker.bind(node, operands, step)
        # A loop over the images of a sharded batch would gather them.
        names = [
            name for name in _candidates(node, attributes, platform) if whole or name != "gemm, by image"
        ]
        searches = attributes["exhaustive_search"] and devices.target().platform == _DEVICE_PLATFORM[platform]
        name = _search(node, attributes, names) if searches else names[0]
        convolve = functools.partial(SCHEDULES[name], params=node.params | {"out_sharding": None})
        if (sharding := node.output.aval.sharding).mesh.explicit_axes:  # XLA shards the steps in between.
            convolve = jax.sharding.auto_axes(
                convolve, axes=sharding.mesh.explicit_axes, out_sharding=sharding
            )
        return [convolve(*operands)]

    return walker.evaluate(tracing.from_jaxpr(jaxpr), args, step)


def _candidates(conv: Node, attributes: Attributes, platform: str) -> list[str]:
    """The schedules that the attributes allow, the default first."""
    library, own = list(SCHEDULES)[:2], list(SCHEDULES)[2:]
    if attributes.int8 and platform == "cuda":  # cuDNN has no int32 result.
        return own
    if (uses_library := attributes[_USES_LIBRARY[platform]]) is not None:
        return library if uses_library else own
    depthwise = conv.inputs[1].shape[conv.params["dimension_numbers"].rhs_spec[1]] == 1
    # XLA's integer convolution on a CPU is a plain loop, and a library cannot read through a relu.
    slow = attributes.int8 and conv.output.size * contraction(conv) > _FEW_MULTIPLY_ADDS
    prefers_own = slow or (depthwise and attributes.get("fuse_relu_before_depthwise_conv"))
    return own + library if prefers_own else library + own


def _search(conv: Node, attributes: Attributes, names: list[str]) -> str:
    params: dict[str, Any] = conv.params | {"out_sharding": None}
    x, w = conv.inputs
    tensors = TensorDescriptor.of(x, _layout(params["dimension_numbers"].lhs_spec)), TensorDescriptor.of(w)
    activation = _fused_by_cudnn(None if attributes.int8 else attributes.activation)
    limit = attributes["workspace_size_MB"]

    def candidate(name: str) -> Any:
        return tuning.compile_run(
            lambda x, w: activation(SCHEDULES[name](x, w, params)),
            *(jax.ShapeDtypeStruct(tensor.dims, tensor.dtype) for tensor in tensors),
            max_temporary_bytes=limit << 20,
        )

    problem = f"convolution of {tensors} with {sorted(params.items())}, {activation}, within {limit} MB"
    if choice := tuning.fastest(problem, {name: functools.partial(candidate, name) for name in names}):
        return choice.winner
    warnings.warn(
        f"No schedule of {attributes.op} on {x.shape} fits in workspace_size_MB={limit}, "
        f"so it runs as {names[0]!r}, which needs more.",
        stacklevel=2,
    )
    return names[0]


def _fused_by_cudnn(activation: Activation | None) -> ActivationDescriptor:
    """An activation that XLA folds into cuDNN's call is timed too. Others cost each schedule the same."""
    match activation:
        case ("relu" | "leaky_relu", alpha, _):
            return ActivationDescriptor("relu", alpha)
        case ("relu6" | "clip", 0, ceiling):
            return ActivationDescriptor("clipped_relu", ceiling)
        case ("elu", alpha, _):
            return ActivationDescriptor("elu", alpha)
    return ActivationDescriptor()
