"""Measures pretrained DistilGPT2's perplexity, in plain JAX, in float32 and with ampjax.

Downloads distilbert/distilgpt2 (353 MB, Apache-2.0). The text is from Python's language reference, which
comes with Python as the topics of `help()`.
"""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from measures import TRUE_ROUNDING, half_share
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from ampjax import amp_jit

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS = 6, 12
PASSAGES, LENGTH = 8, 256


def gpt2(weights, tokens):
    def dense(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(axis=-1, keepdims=True)) / jnp.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def attention(qkv):
        q, k, v = (part.reshape(length, HEADS, -1) for part in jnp.split(qkv, 3, axis=-1))
        scores = jnp.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
        scores = jnp.where(jnp.tri(length, dtype=bool), scores, jnp.finfo(scores.dtype).min)
        return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v).reshape(length, -1)

    length = len(tokens)
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][:length]
    for block in (f"h.{layer}" for layer in range(LAYERS)):
        x += dense(attention(dense(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn")), f"{block}.attn.c_proj")
        x += dense(jax.nn.gelu(dense(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")), f"{block}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


def loss(weights, tokens):
    log_probabilities = jax.nn.log_softmax(gpt2(weights, tokens[:-1]))
    return -jnp.take_along_axis(log_probabilities, tokens[1:, None], axis=-1).mean()


def load_weights():
    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return {name.removeprefix("transformer."): jnp.asarray(tensor) for name, tensor in tensors.items()}


def load_passages():
    text = " ".join(
        word for topic in ("objects", "execmodel", "exceptions") for word in topics[topic].split()
    )
    tokens = Tokenizer.from_pretrained(MODEL).compile().encode(text).ids
    return np.array(tokens[: PASSAGES * (LENGTH + 1)], np.int32).reshape(PASSAGES, LENGTH + 1)


def main():
    weights, passages = load_weights(), load_passages()

    def perplexity(loss_fn):
        return np.exp(np.mean([loss_fn(weights, tokens) for tokens in passages]))

    expected = perplexity(jax.jit(loss))
    print(f"float32      perplexity {expected:.3f}")
    for level in ("O1", "O2"):
        for dtype in ("bfloat16", "float16"):
            loss_fn = amp_jit(loss, level=level, dtype=dtype, compiler_options=TRUE_ROUNDING)
            measured = perplexity(loss_fn)
            print(
                f"{level} {dtype:8}  perplexity {measured:.3f} ({measured / expected - 1:+.2%}), "
                f"{half_share(loss_fn, weights, passages[0]):.1%} of multiply-adds in half",
                flush=True,
            )


if __name__ == "__main__":
    main()
