"""Convolutional networks other than ResNet, as a Flax user writes them. Images are NHWC."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


class MobileNetV2(nn.Module):
    """Its norms' biases start at 2. At 0 it is chaotic, and no two roundings agree on its gradient."""

    stages: tuple[int, ...] = (1, 2, 3, 4, 3, 3, 1)
    classes: int = 1000
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: Array) -> Array:
        def conv_norm(x: Array, features: int, size: int = 1, stride: int = 1, groups: int = 1) -> Array:
            conv = partial(nn.Conv, feature_group_count=groups, use_bias=False, dtype=self.dtype)
            norm = nn.BatchNorm(False, bias_init=nn.initializers.constant(2), dtype=self.dtype)
            return norm(conv(features, (size, size), stride)(x))

        x = nn.relu6(conv_norm(images, 32, 3, 2))
        widths, strides = (16, 24, 32, 64, 96, 160, 320), (1, 2, 2, 2, 1, 2, 1)
        for stage, (blocks, width, stride) in enumerate(zip(self.stages, widths, strides, strict=False)):
            for block in range(blocks):
                y = nn.relu6(conv_norm(x, 6 * x.shape[-1])) if stage else x
                y = nn.relu6(conv_norm(y, y.shape[-1], 3, 1 if block else stride, groups=y.shape[-1]))
                x = x + conv_norm(y, width) if block else conv_norm(y, width)
        x = nn.relu6(conv_norm(x, 1280)).mean(axis=(1, 2))
        return nn.Dense(self.classes, dtype=self.dtype)(x)


class ConvNeXt(nn.Module):
    """The defaults give ConvNeXt-T. Its layer scale starts at 0.1, since 1e-6 would hide any error."""

    stages: tuple[int, ...] = (3, 3, 9, 3)
    width: int = 96
    classes: int = 1000
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: Array) -> Array:
        conv, dense = partial(nn.Conv, dtype=self.dtype), partial(nn.Dense, dtype=self.dtype)
        norm = partial(nn.LayerNorm, dtype=self.dtype)
        x = norm()(conv(self.width, (4, 4), 4)(images))
        for stage, blocks in enumerate(self.stages):
            width = self.width << stage
            x = conv(width, (2, 2), 2)(norm()(x)) if stage else x
            for block in range(blocks):
                y = norm()(conv(width, (7, 7), feature_group_count=width)(x))
                y = dense(width)(nn.gelu(dense(4 * width)(y)))
                scale = self.param(f"scale{stage}_{block}", nn.initializers.constant(0.1), width)
                x += scale.astype(self.dtype) * y
        return dense(self.classes)(norm()(x.mean(axis=(1, 2))))


class UNet(nn.Module):
    """A diffusion model's: residual blocks of group norm and SiLU, told the time step of each image."""

    stages: tuple[int, ...] = (2, 2, 2, 2)
    width: int = 128
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: Array) -> Array:
        conv, dense = (
            partial(nn.Conv, kernel_size=(3, 3), dtype=self.dtype),
            partial(nn.Dense, dtype=self.dtype),
        )
        norm = partial(nn.GroupNorm, min(32, self.width // 4), dtype=self.dtype)
        phases = jnp.linspace(0, 999, len(images))[:, None] * 1e4 ** -jnp.linspace(0, 1, self.width)
        time = nn.silu(dense(4 * self.width)(jnp.sin(phases)))

        def block(x: Array, width: int) -> Array:
            y = conv(width)(nn.silu(norm()(x))) + dense(width)(time)[:, None, None]
            y = conv(width)(nn.silu(norm()(y)))
            return y + (x if x.shape == y.shape else conv(width, kernel_size=(1, 1))(x))

        levels = [(blocks, self.width * min(level + 1, 3)) for level, blocks in enumerate(self.stages)]
        skips = [conv(self.width)(images)]
        for level, (blocks, width) in enumerate(levels):
            if level:
                skips.append(conv(skips[-1].shape[-1], strides=2)(skips[-1]))
            for _ in range(blocks):
                skips.append(block(skips[-1], width))
        x = block(skips[-1], levels[-1][1])
        for blocks, width in reversed(levels):
            for _ in range(blocks + 1):
                x = block(jnp.concatenate([x, skips.pop()], axis=-1), width)
            x = conv(width)(x.repeat(2, axis=1).repeat(2, axis=2)) if skips else x
        return conv(images.shape[-1])(nn.silu(norm()(x)))
