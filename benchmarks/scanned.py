"""A Llama with grouped heads in NNX, whose layers are a scan with remat."""

from functools import partial
from typing import TYPE_CHECKING

import jax
from flax import nnx
from jax import Array

from benchmarks.models import rotary

if TYPE_CHECKING:
    from benchmarks.workloads import Scanned


class Layer(nnx.Module):
    def __init__(self, config: "Scanned", rngs: nnx.Rngs):
        linear = partial(nnx.Linear, use_bias=False, dtype=config.dtype, rngs=rngs)
        norm = partial(nnx.RMSNorm, config.width, dtype=config.dtype, rngs=rngs)
        self.attention, self.depth = config.attention, config.width // config.heads
        self.attention_norm, self.mlp_norm = norm(), norm()
        self.query, self.out = (linear(config.width, config.width) for _ in range(2))
        self.key, self.value = (linear(config.width, config.key_heads * self.depth) for _ in range(2))
        self.gate, self.up = (linear(config.width, config.hidden) for _ in range(2))
        self.down = linear(config.hidden, config.width)

    def __call__(self, x: Array) -> Array:
        h = self.attention_norm(x)
        q, k, v = (f(h).reshape(*x.shape[:2], -1, self.depth) for f in (self.query, self.key, self.value))
        x += self.out(self.attention(rotary(q), rotary(k), v, causal=True).reshape(x.shape))
        h = self.mlp_norm(x)
        return x + self.down(nnx.silu(self.gate(h)) * self.up(h))


class Model(nnx.Module):
    def __init__(self, config: "Scanned", key: Array):
        keys = jax.random.split(key, config.layers + 1)
        rngs = nnx.Rngs(keys[0])
        self.embed = nnx.Embed(config.vocabulary, config.width, dtype=config.dtype, rngs=rngs)
        self.layers = nnx.vmap(lambda key: Layer(config, nnx.Rngs(key)))(keys[1:])
        self.norm = nnx.RMSNorm(config.width, dtype=config.dtype, rngs=rngs)
        self.head = nnx.Linear(config.width, config.vocabulary, use_bias=False, dtype=config.dtype, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat
        def through(x: Array, layer: Layer) -> Array:
            return layer(x)

        return self.head(self.norm(through(self.embed(tokens), self.layers)))
