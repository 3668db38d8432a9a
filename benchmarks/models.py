"""The models, as a Flax user writes them. Every default is float32; tuned.py overrides the other fields."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def attention(q: Array, k: Array, v: Array, *, causal: bool) -> Array:
    mask = nn.make_causal_mask(q[:1, :, 0, 0]) if causal else None
    return nn.dot_product_attention(q, k, v, mask=mask)


def rotary(x: Array, start: Array | int = 0) -> Array:
    half = x.shape[-1] // 2
    angle = (start + jnp.arange(x.shape[1]))[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


class Block(nn.Module):
    """A pre-norm transformer block: GPT-2's, or with `llama` RMSNorm, rotary phases, SwiGLU and no biases."""

    heads: int
    hidden: int
    causal: bool
    llama: bool = False
    dtype: DTypeLike = jnp.float32
    attention: Callable[..., Array] = attention

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, length, width = x.shape
        norm = partial(nn.RMSNorm if self.llama else nn.LayerNorm, dtype=self.dtype)
        dense = partial(nn.Dense, use_bias=not self.llama, dtype=self.dtype)

        qkv = dense(3 * width, name="qkv")(norm(name="attention_norm")(x))
        q, k, v = (part.reshape(batch, length, self.heads, -1) for part in jnp.split(qkv, 3, axis=-1))
        if self.llama:
            q, k = rotary(q), rotary(k)
        x += dense(width, name="out")(self.attention(q, k, v, causal=self.causal).reshape(x.shape))

        h = norm(name="mlp_norm")(x)
        up = dense(self.hidden, name="up")(h)
        h = nn.silu(dense(self.hidden, name="gate")(h)) * up if self.llama else nn.gelu(up)
        return x + dense(width, name="down")(h)


class Decoder(nn.Module):
    """A language model with tied embeddings."""

    vocabulary: int
    width: int
    layers: int
    heads: int
    hidden: int
    llama: bool = False
    dtype: DTypeLike = jnp.float32
    attention: Callable[..., Array] = attention
    embed: type[nn.Embed] = nn.Embed

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        length = tokens.shape[1]
        embed = self.embed(self.vocabulary, self.width, dtype=self.dtype, name="tokens")
        x = embed(tokens)
        if not self.llama:
            x += nn.Embed(length, self.width, dtype=self.dtype, name="positions")(jnp.arange(length))
        for _ in range(self.layers):
            x = Block(self.heads, self.hidden, True, self.llama, self.dtype, self.attention)(x)
        norm = nn.RMSNorm if self.llama else nn.LayerNorm
        return embed.attend(norm(dtype=self.dtype, name="norm")(x))


class ViT(nn.Module):
    """A vision transformer on 16 x 16 patches of NHWC images, with average pooling."""

    width: int = 768
    layers: int = 12
    heads: int = 12
    classes: int = 1000
    dtype: DTypeLike = jnp.float32
    attention: Callable[..., Array] = attention

    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = nn.Conv(self.width, (16, 16), 16, padding="VALID", dtype=self.dtype, name="patches")(images)
        x = x.reshape(len(x), -1, self.width)
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:]).astype(self.dtype)
        for _ in range(self.layers):
            x = Block(self.heads, 4 * self.width, False, dtype=self.dtype, attention=self.attention)(x)
        x = nn.LayerNorm(dtype=self.dtype, name="norm")(x).mean(axis=1)
        return nn.Dense(self.classes, dtype=self.dtype, name="head")(x)


class ConvNorm(nn.Module):
    """A convolution and its batch norm. nn.Conv is NHWC only, hence `lax`."""

    features: int
    size: int
    stride: int = 1
    initial_scale: float = 1.0
    train: bool = True
    layout: str = "NHWC"
    kernel_layout: str = "HWIO"
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        norm = nn.BatchNorm(
            use_running_average=not self.train,
            axis=self.layout.index("C"),
            scale_init=nn.initializers.constant(self.initial_scale),
            dtype=self.dtype,
            name="norm",
        )
        return norm(self.convolve(x))

    def convolve(self, x: Array) -> Array:
        sizes = {"H": self.size, "W": self.size, "I": x.shape[self.layout.index("C")], "O": self.features}
        init = nn.initializers.he_normal(self.kernel_layout.index("I"), self.kernel_layout.index("O"))
        kernel = self.param("kernel", init, tuple(sizes[axis] for axis in self.kernel_layout))
        return lax.conv_general_dilated(
            x.astype(self.dtype),
            kernel.astype(self.dtype),
            window_strides=(self.stride, self.stride),
            padding=[(self.size // 2, self.size // 2)] * 2,
            dimension_numbers=(self.layout, self.kernel_layout, self.layout),
        )


class ResNet(nn.Module):
    """A bottleneck ResNet; the defaults give ResNet-50."""

    stages: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    classes: int = 1000
    train: bool = True
    layout: str = "NHWC"
    kernel_layout: str = "HWIO"
    dtype: DTypeLike = jnp.float32
    conv_norm: type[ConvNorm] = ConvNorm

    @nn.compact
    def __call__(self, images: Array) -> Array:
        conv_norm = partial(
            self.conv_norm,
            train=self.train,
            layout=self.layout,
            kernel_layout=self.kernel_layout,
            dtype=self.dtype,
        )
        x = self.max_pool(nn.relu(conv_norm(self.width, 7, 2, name="stem")(images)))
        for stage, blocks in enumerate(self.stages):
            width = self.width << stage
            for block in range(blocks):
                stride, name = 2 if stage and not block else 1, f"block{stage}_{block}"
                y = nn.relu(conv_norm(width, 1, name=f"{name}_reduce")(x))
                y = nn.relu(conv_norm(width, 3, stride, name=f"{name}_spatial")(y))
                # At a scale of 1 a fresh ResNet is chaotic, and no two roundings agree on its gradient.
                y = conv_norm(4 * width, 1, initial_scale=0.1, name=f"{name}_expand")(y)
                if not block:
                    x = conv_norm(4 * width, 1, stride, name=f"{name}_shortcut")(x)
                x = nn.relu(x + y)
        x = x.mean(axis=(self.layout.index("H"), self.layout.index("W")))
        return nn.Dense(self.classes, dtype=self.dtype, name="head")(x)

    def max_pool(self, x: Array) -> Array:
        spatial = [axis in "HW" for axis in self.layout]
        window = [3 if pooled else 1 for pooled in spatial]
        strides = [2 if pooled else 1 for pooled in spatial]
        padding = [(1, 1) if pooled else (0, 0) for pooled in spatial]
        return lax.reduce_window(x, -jnp.inf, lax.max, window, strides, padding)
