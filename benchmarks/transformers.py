"""More transformers, as Flax users write them. Every default is float32; tuned.py overrides some fields."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from benchmarks.models import rotary

PADDING = 0  # The token that fills the end of a short example.


def grouped_attention(q: Array, k: Array, v: Array, *, causal: bool) -> Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=causal)


class Encoder(nn.Module):
    """BERT: norms after the additions, padding masks, dropout, and a prediction for every token."""

    vocabulary: int
    width: int
    layers: int
    heads: int
    dropout: float = 0.1
    attention_dropout: float = 0.0
    dtype: DTypeLike = jnp.float32
    attention: Callable[..., Array] = nn.dot_product_attention
    embed: type[nn.Embed] = nn.Embed

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        norm, dense = partial(nn.LayerNorm, dtype=self.dtype), partial(nn.Dense, dtype=self.dtype)
        dropout = partial(nn.Dropout, self.dropout, deterministic=False)
        length, real = tokens.shape[1], tokens != PADDING
        mask = nn.make_attention_mask(real, real)
        embed = self.embed(self.vocabulary, self.width, dtype=self.dtype, name="tokens")
        x = embed(tokens) + nn.Embed(length, self.width, dtype=self.dtype)(jnp.arange(length))
        x = dropout()(norm()(x))
        for _ in range(self.layers):
            attend = nn.MultiHeadDotProductAttention(
                self.heads,
                dtype=self.dtype,
                dropout_rate=self.attention_dropout,
                deterministic=False,
                attention_fn=self.attention,
            )
            x = norm()(x + dropout()(attend(x, mask=mask)))
            x = norm()(x + dropout()(dense(self.width)(nn.gelu(dense(4 * self.width)(x)))))
        return embed.attend(x)


class SwiGLU(nn.Module):
    hidden: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dense = partial(nn.Dense, use_bias=False, dtype=self.dtype)
        return dense(x.shape[-1])(nn.silu(dense(self.hidden)(x)) * dense(self.hidden)(x))


class Experts(nn.Module):
    """Each token goes to its two best experts, while they have room. The router is always float32."""

    experts: int
    hidden: int
    dtype: DTypeLike = jnp.float32
    capacity_factor: float = 1.25

    @nn.compact
    def __call__(self, x: Array) -> Array:
        tokens = x.reshape(-1, x.shape[-1])
        capacity = int(self.capacity_factor * 2 * len(tokens) / self.experts)
        scores, chosen = lax.top_k(nn.Dense(self.experts, use_bias=False, name="router")(tokens), 2)
        queues = jax.nn.one_hot(chosen.ravel(), self.experts, dtype=jnp.int32)
        places = ((queues.cumsum(0) - 1) * queues).sum(1).reshape(chosen.shape)

        inputs = jnp.zeros((self.experts, capacity, x.shape[-1]), x.dtype)
        inputs = inputs.at[chosen, places].add(tokens[:, None], mode="drop")
        each = nn.vmap(SwiGLU, variable_axes={"params": 0}, split_rngs={"params": True})
        outputs = each(self.hidden, self.dtype)(inputs).at[chosen, places].get(mode="fill", fill_value=0)
        return (outputs * nn.softmax(scores).astype(x.dtype)[..., None]).sum(1).reshape(x.shape)


class SortedExperts(nn.Module):
    """Each token goes to its two best experts. The tokens are sorted by expert, so none is dropped."""

    experts: int
    hidden: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        tokens = x.reshape(-1, x.shape[-1])
        scores, chosen = lax.top_k(nn.Dense(self.experts, use_bias=False, name="router")(tokens), 2)
        order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=self.experts)

        def dense(name: str, h: Array, features: int) -> Array:
            shape = self.experts, h.shape[-1], features
            kernel = self.param(name, nn.initializers.lecun_normal(batch_axis=0), shape)
            return lax.ragged_dot(h, kernel.astype(self.dtype), sizes)

        h = tokens[order // 2]
        h = dense("down", nn.silu(dense("gate", h, self.hidden)) * dense("up", h, self.hidden), x.shape[-1])
        outputs = h[jnp.argsort(order)].reshape(*chosen.shape, -1)
        return (outputs * nn.softmax(scores).astype(x.dtype)[..., None]).sum(1).reshape(x.shape)


class GroupedDecoder(nn.Module):
    """A Llama with grouped heads, and optionally experts or a cache of keys and values.

    With a cache, it reads a whole prompt, or one token at `position`, and predicts only the next.
    """

    vocabulary: int
    width: int
    layers: int
    heads: int
    key_heads: int
    hidden: int
    experts: int = 0
    cache_length: int = 0
    mixture: type[Experts | SortedExperts] = Experts
    dtype: DTypeLike = jnp.float32
    attention: Callable[..., Array] = grouped_attention
    embed: type[nn.Embed] = nn.Embed

    @nn.compact
    def __call__(self, tokens: Array, position: Array | int = 0) -> Array:
        norm, depth = partial(nn.RMSNorm, dtype=self.dtype), self.width // self.heads
        dense = partial(nn.DenseGeneral, use_bias=False, dtype=self.dtype)
        embed = self.embed(self.vocabulary, self.width, dtype=self.dtype, name="tokens")
        x = embed(tokens)
        for layer in range(self.layers):
            h = norm()(x)
            q, k, v = (dense((heads, depth))(h) for heads in (self.heads, self.key_heads, self.key_heads))
            h = self.attend(layer, rotary(q, position), rotary(k, position), v, position)
            x += dense(self.width, (-2, -1))(h)
            mlp = partial(self.mixture, self.experts) if self.experts else SwiGLU
            x += mlp(self.hidden, self.dtype)(norm()(x))
        return embed.attend(norm()(x[:, -1] if self.cache_length else x))

    def attend(self, layer: int, q: Array, k: Array, v: Array, position: Array | int) -> Array:
        def cached(name: str, new: Array) -> Array:
            shape = (len(new), self.cache_length, *new.shape[2:])
            cache = self.variable("cache", f"{name}_{layer}", jnp.zeros, shape, new.dtype)
            cache.value = lax.dynamic_update_slice_in_dim(cache.value, new, position, 1)
            return cache.value

        if self.cache_length:
            keys, values = cached("keys", k), cached("values", v)
            if q.shape[1] == 1:
                written = jnp.arange(self.cache_length) <= position
                return jax.nn.dot_product_attention(q, keys, values, mask=written[None, None, None])
        return self.attention(q, k, v, causal=True)
