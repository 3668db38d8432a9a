"""What `benchmarks.kernels` times: each kind of kernel, and the same function in PyTorch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ampjax import amp, ops

Types = list[jax.ShapeDtypeStruct]


class Case(NamedTuple):
    fn: Callable[..., Any]  # Takes `fuse=`.
    types: Callable[[int, int], Types]  # Of its arguments, given the rows and the width.
    widths: tuple[int, ...]
    torch: Callable[..., tuple[Any, ...]] | None = None  # Takes `torch.nn.functional` first.
    backward: bool = True


def _operands(matrices: int, vectors: int, rows: int, width: int) -> Types:
    matrix, vector = (
        jax.ShapeDtypeStruct((rows, width), jnp.bfloat16),
        jax.ShapeDtypeStruct((width,), "float32"),
    )
    return [matrix] * matrices + [vector] * vectors


def _takes(matrices: int, vectors: int) -> Callable[[int, int], Types]:
    return functools.partial(_operands, matrices, vectors)


def _softmax(x: jax.Array, fuse: bool) -> jax.Array:
    return amp(lambda x: jax.nn.softmax(x.astype(jnp.float32)).astype(x.dtype), level="O0", fuse=fuse)(x)


def _convolution(x: jax.Array, weights: jax.Array, *norm: jax.Array, fuse: bool) -> Any:
    """A narrowing 1 x 1 convolution and its moments, perhaps after a norm and a relu."""

    def forward(x: jax.Array, weights: jax.Array, *norm: jax.Array) -> Any:
        x = jax.nn.relu(x * norm[0] + norm[1]).astype(x.dtype) if norm else x
        numbers = "NHWC", "HWIO", "NHWC"
        y = lax.conv_general_dilated(x, weights.astype(x.dtype), (1, 1), "VALID", dimension_numbers=numbers)
        wide = y.astype(jnp.float32)
        return y, wide.sum((0, 1, 2)), jnp.square(wide).sum((0, 1, 2)), [x] * bool(norm)

    # The kernel is for training steps, so this is the forward pass of a derivative.
    return amp(lambda *args: jax.vjp(forward, *args)[0], level="O0", fuse=fuse)(x, weights, *norm)


def _images(vectors: int, rows: int, width: int) -> Types:
    image = jax.ShapeDtypeStruct((rows // 128, 8, 16, width), jnp.bfloat16)
    return [
        image,
        jax.ShapeDtypeStruct((1, 1, width, width // 4), "float32"),
        *_operands(0, vectors, 0, width),
    ]


def _mlp(x: jax.Array, up: jax.Array, down: jax.Array, bias: jax.Array, fuse: bool) -> Any:
    """The result, and the gradients of half its square. Two of the six matmuls have an epilogue."""

    def both_passes(*args: jax.Array) -> Any:
        y, pull = jax.vjp(lambda x, up, down, bias: jax.nn.gelu(x @ up + bias) @ down, *args)
        return y, pull(y)

    return amp(both_passes, level="O2", fuse=fuse)(x, up / len(up) ** 0.5, down, bias)


def _mlp_operands(rows: int, hidden: int) -> Types:
    shapes = (rows, hidden // 4), (hidden // 4, hidden), (hidden, hidden // 4), (hidden,)
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def _attention(q: jax.Array, k: jax.Array, v: jax.Array, causal: bool, fuse: bool) -> jax.Array:
    """Without `fuse` it is cuDNN's."""
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=causal)
    if fuse:
        return amp(attend, level="O2", fuse=True)(q, k, v)
    return attend(q, k, v, implementation="cudnn" if jax.default_backend() == "gpu" else "xla")


def _heads(rows: int, length: int) -> Types:
    """The width is the length, and the size is as for a matrix."""
    return [jax.ShapeDtypeStruct((max(rows // 768, 1), length, 12, 64), jnp.bfloat16)] * 3


CASES = {
    "residual + LayerNorm": Case(
        ops.residual_layer_norm,
        _takes(2, 2),
        (768, 4096),
        lambda F, x, y, w, b: (F.layer_norm((h := x + y).float(), w.shape, w, b).to(x.dtype), h),
    ),
    "bias + gelu_tanh": Case(
        functools.partial(ops.bias_activation, activation="gelu_tanh"),
        _takes(1, 1),
        (3072,),
        lambda F, x, b: (F.gelu(x + b, approximate="tanh").to(x.dtype),),
    ),
    "residual + RMSNorm": Case(
        ops.residual_rms_norm,
        _takes(2, 1),
        (2048,),
        lambda F, x, y, w: (F.rms_norm((h := x + y).float(), w.shape, w, 1e-6).to(x.dtype), h),
    ),
    "SwiGLU": Case(ops.gated_activation, _takes(2, 0), (5632,), lambda F, x, y: (F.silu(x) * y,)),
    "bias + gelu": Case(
        ops.bias_activation, _takes(1, 1), (3072,), lambda F, x, b: (F.gelu(x + b).to(x.dtype),)
    ),
    "MLP": Case(_mlp, _mlp_operands, (1536, 3072, 8192), backward=False),
    "attention": Case(functools.partial(_attention, causal=False), _heads, (196, 512)),
    "causal attention": Case(functools.partial(_attention, causal=True), _heads, (1024, 4096)),
    "softmax": Case(_softmax, _takes(1, 0), (1024,), lambda F, x: (F.softmax(x, -1),)),
    "1x1 conv + moments": Case(_convolution, functools.partial(_images, 0), (256, 512), backward=False),
    "norm + 1x1 conv + moments": Case(_convolution, functools.partial(_images, 2), (256,), backward=False),
}
