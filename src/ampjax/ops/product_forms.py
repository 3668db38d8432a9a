"""What a half product runs as: a portable form, and faster ones for a CPU and for a GPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax

from ampjax.ops import convolution_sum, cpu_conv, gpu_conv, ragged_tiles, scaled_conv, thin_dot
from ampjax.ops.cpu_dot import bind_fenced
from ampjax.ops.float8_dot import float8_dot, quantised
from ampjax.ops.scaling import scaled

if TYPE_CHECKING:
    from ampjax.ops.product import Product

F32 = jnp.dtype("float32")
_WIDE = 128  # Features on each side of a weight's gradient, from which cuBLAS is expected to run it.


def portable(product: Product, args: Sequence[Any]) -> jax.Array:
    def bind(*operands_and_params: Any) -> jax.Array:
        *operands, params = operands_and_params
        return bind_fenced(product.primitive, *operands, **params)

    return _in_half(product, bind, args)


def on_cpu(product: Product, args: Sequence[Any]) -> jax.Array:
    if _is_tiled(product, args):
        dot = thin_dot.on_cpu if product.dtype == jnp.bfloat16 else _dot
        return _in_half(product, functools.partial(ragged_tiles.multiply, dot), args)
    if not product.is_plain_bfloat16:
        return portable(product, args)
    run = thin_dot.on_cpu if product.primitive is lax.dot_general_p else cpu_conv.convolve
    return _on_narrowed(product, run if _wide_side(product, args) is None else thin_dot.in_float32, args)


def on_gpu(product: Product, args: Sequence[Any]) -> jax.Array:
    params = dict(product.params)
    if _is_tiled(product, args):
        return _in_half(product, functools.partial(ragged_tiles.multiply, _dot), args)
    if product.primitive is lax.conv_general_dilated_p:
        if product.result_dtype == jnp.bfloat16 and convolution_sum.summed_axes(args[0], args[1], params):
            return _on_narrowed(product, convolution_sum.convolve, args)
        return _in_half(product, gpu_conv.convolve, args)
    if _wide_side(product, args) is not None:
        return _on_narrowed(product, thin_dot.in_float32, args)
    if product.primitive is lax.dot_general_p and not any(x.scaled_to for x in product.operands):
        (summed, _), _ = params["dimension_numbers"]
        terms = math.prod(args[0].shape[axis] for axis in summed)
        if all(isinstance(x.size, int) and _WIDE * terms <= x.size <= terms**2 for x in args):
            # A weight's gradient reads its operands from memory. XLA would concatenate the cotangents of
            # Q, K and V again for it, or so as to merge three.
            args = lax.optimization_barrier(narrowed(product, args))
    return portable(product, args)


def faster_on(product: Product, args: Sequence[Any]) -> tuple[str, ...]:
    """The platforms on which the portable form is much slower than their own."""
    if _is_tiled(product, args):
        return "cpu", "cuda"
    operands = args[0], args[1], dict(product.params)
    if product.primitive is lax.conv_general_dilated_p:
        cpu, gpu = bool(cpu_conv.faster_form(*operands)), bool(gpu_conv.faster_form(*operands))
    else:
        gpu = _wide_side(product, args) is not None
        cpu = gpu or (product.primitive is lax.dot_general_p and thin_dot.is_rearranged_on_cpu(*operands))
    return ("cpu",) * (cpu and product.is_plain_bfloat16) + ("cuda",) * gpu


def _is_tiled(product: Product, args: Sequence[Any]) -> bool:
    is_ragged = product.primitive.name == "ragged_dot_general"
    return is_ragged and bool(ragged_tiles.tile_rows(args[0], args[1], args[2], dict(product.params)))


def _dot(lhs: jax.Array, rhs: jax.Array, params: dict[str, Any]) -> jax.Array:
    return lax.dot_general_p.bind(lhs, rhs, **params)


def _wide_side(product: Product, args: Sequence[Any]) -> int | None:
    """The operand that is not rounded, if any. Under vmap there may be more rows than were planned for."""
    for side, role in enumerate(product.operands):
        if role.may_stay_wide and args[side].dtype == F32:
            return side if thin_dot.dominant_operand(args[0], args[1], dict(product.params)) == side else None
    return None


def narrowed(product: Product, args: Sequence[Any]) -> list[Any]:
    side = _wide_side(product, args)
    return [x if i in (side, 2) else lax.convert_element_type(x, product.dtype) for i, x in enumerate(args)]


def _on_narrowed(product: Product, run: Callable[..., jax.Array], args: Sequence[Any]) -> jax.Array:
    return run(*narrowed(product, args), dict(product.params)).astype(product.result_dtype)


def _in_half(product: Product, bind: Callable[..., jax.Array], args: Sequence[Any]) -> jax.Array:
    """`bind(*operands, params)` stands for the primitive."""
    if product.is_float8:
        lhs, rhs = (quantised(x, role.scaled_to) for x, role in zip(args, product.operands, strict=True))
        return float8_dot(lhs, rhs, product.result_dtype, **dict(product.params))
    scales = [operand.scaled_to is not None for operand in product.operands]
    if product.primitive is lax.conv_general_dilated_p and any(scales):
        return scaled_conv.convolve(args[0], args[1], scales[0], product.dtype, dict(product.params), bind)
    operands, factors = list(args), []
    for i, operand in enumerate(product.operands):
        if operand.scaled_to is not None:
            operands[i], factor = scaled(args[i], operand.scaled_to)
            factors.append(factor)
        else:
            operands[i] = lax.convert_element_type(args[i], product.dtype)
    params = dict(
        product.params, preferred_element_type=product.dtype if product.round_result and not factors else F32
    )
    return functools.reduce(jnp.multiply, factors, bind(*operands, params)).astype(product.result_dtype)
