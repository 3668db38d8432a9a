"""What people do to the workloads by hand: Flax's `dtype=`, and then a performance engineer's changes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from ampjax.core import devices
from benchmarks.convnets import ConvNeXt, MobileNetV2, UNet
from benchmarks.models import ConvNorm, ResNet
from benchmarks.recurrent import Recurrent
from benchmarks.transformers import Encoder
from benchmarks.workloads import Batch, Serving, State, Workload

HALF = jnp.bfloat16


def as_variant(variant: str, workload: Workload, batch: Batch) -> tuple[Workload, Batch, Callable | None]:
    """The workload and batch that a variant runs, and what it does to the state beforehand, if anything."""
    serving = isinstance(workload, Serving)
    if variant == "flax":
        return flax_half(workload), batch, half_cache if serving else None
    if variant != "tuned":
        return workload, batch, None
    prepare = half_cache_and_weights if serving else partial(fold_batch_norm, workload.model)
    return hand_tuned(workload), hand_tuned_batch(workload, batch), None if workload.train else prepare


def flax_half(workload: Workload) -> Workload:
    return replace(workload, model=workload.model.clone(dtype=HALF))


def hand_tuned(workload: Workload) -> Workload:
    """Flax bf16 with flash attention, a padded vocabulary, no gather in the loss, and NHWC."""
    if isinstance(workload.model, ConvNeXt | MobileNetV2 | UNet | Recurrent):
        return flax_half(workload)
    model = workload.model.clone(dtype=HALF)
    if isinstance(model, ResNet):
        model = model.clone(layout="NHWC", conv_norm=ConvNorm if workload.train else FoldedConvNorm)
    elif not isinstance(model, Encoder):
        model = model.clone(attention=library_attention)
    elif not model.attention_dropout:  # cuDNN's dropout has other draws, and in JAX a fixed seed.
        model = model.clone(attention=attention_by_lengths)
    if hasattr(model, "embed") and workload.train:
        model = model.clone(embed=PaddedEmbed)
    return replace(workload, model=model, loss=cross_entropy_without_gather)


def hand_tuned_batch(workload: Workload, batch: Batch) -> Batch:
    """The input pipeline delivers NHWC, outside the timed step."""
    inputs, labels = batch
    if isinstance(workload.model, ResNet):
        inputs = inputs.transpose([workload.model.layout.index(axis) for axis in "NHWC"])
    return inputs, labels


def half_cache(state: State) -> State:
    """A Flax model keeps its cache in the dtype that it computes in."""
    return state._replace(cache=optax.tree.cast(state.cache, HALF))


def half_cache_and_weights(state: State) -> State:
    return half_cache(state)._replace(params=optax.tree.cast(state.params, HALF))


def library_attention(q: Array, k: Array, v: Array, *, causal: bool, **lengths: Any) -> Array:
    on_gpu = devices.target().platform == "gpu"
    return jax.nn.dot_product_attention(
        q, k, v, is_causal=causal, implementation="cudnn" if on_gpu else "xla", **lengths
    )


def attention_by_lengths(q: Array, k: Array, v: Array, mask: Array) -> Array:
    """Padded queries get the mean of the values, as from Flax, since the loss counts them too."""
    real = mask[:, 0, 0] > 0
    lengths = real.sum(1, jnp.int32)
    out = library_attention(q, k, v, causal=False, query_seq_lengths=lengths, key_value_seq_lengths=lengths)
    return jnp.where(real[..., None, None], out, v.mean(1, keepdims=True))


def cross_entropy_without_gather(logits: Array, labels: Array) -> Array:
    logits = logits.astype(jnp.float32)
    picked = jnp.where(jnp.arange(logits.shape[-1]) == labels[..., None], logits, 0).sum(axis=-1)
    return (jax.nn.logsumexp(logits, axis=-1) - picked).mean()


class PaddedEmbed(nn.Embed):
    """Pads the output projection to a multiple of 128. Masking the extra logits keeps the loss."""

    def attend(self, query: Array) -> Array:
        padding = -self.num_embeddings % 128
        if not padding:
            return super().attend(query)
        logits = query @ jnp.pad(self.embedding.astype(query.dtype), ((0, padding), (0, 0))).T
        return jnp.where(jnp.arange(logits.shape[-1]) < self.num_embeddings, logits, -jnp.inf)


class FoldedConvNorm(ConvNorm):
    """Takes the weights that `fold_batch_norm` makes."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return self.convolve(x) + self.param("bias", nn.initializers.zeros, self.features)


def fold_batch_norm(model: ResNet, state: State) -> State:
    """Folds each norm into its convolution and casts the weights: done once, outside the timed call."""
    params = dict(state.params)
    other_axes = [i for i, axis in enumerate(model.kernel_layout) if axis != "O"]
    for name, stats in state.batch_stats.items():
        norm, stats = params[name]["norm"], stats["norm"]
        scale = norm["scale"] * jax.lax.rsqrt(stats["var"] + nn.BatchNorm.epsilon)
        params[name] = {
            "kernel": params[name]["kernel"] * jnp.expand_dims(scale, other_axes),
            "bias": norm["bias"] - stats["mean"] * scale,
        }
    return State(jax.tree.map(lambda weight: weight.astype(HALF), params), {}, ())
