"""What XLA stores between the matmuls of a transformer block."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from ampjax import amp, amp_jit
from benchmarks import hopper
from benchmarks.launches import launches
from tests.hopper.compiled import kernels, shaped, traffic

X = shaped(8, 512, 512)


class Blocks(nn.Module):
    activation: object
    post_norm: bool = False
    dtype: object = jnp.float32

    @nn.compact
    def __call__(self, x):
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        x = dense(512)(x)
        for _ in range(3):
            norm = nn.LayerNorm(dtype=self.dtype)
            x += dense(512)(self.activation(dense(2048)(x if self.post_norm else norm(x))))
            x = norm(x) if self.post_norm else x
        return dense(16)(x).astype(jnp.float32).std()


def step(model, position):
    jitted = {
        "plain": jax.jit(jax.grad(model.apply)),
        "inside": amp_jit(jax.grad(model.apply), level="O2"),
        "outside": jax.jit(jax.grad(amp(model.apply, level="O2"))),
    }[position]
    return hopper.compile_for_card(jitted, jax.eval_shape(model.init, jax.random.key(0), X), X)


@pytest.mark.parametrize(
    "model",
    [Blocks(nn.gelu), Blocks(functools.partial(nn.gelu, approximate=False), post_norm=True)],
    ids=["GPT", "BERT"],
)
def test_o2_moves_fewer_bytes_than_flax_bfloat16(model):
    flax = traffic(launches(step(model.clone(dtype=jnp.bfloat16), "plain").hlo))
    for position in "inside", "outside":
        found = launches(step(model, position).hlo)
        assert traffic(found) < flax
        assert not [
            k.name for k in found if "f32[8,512,2048]" in k.signature or "f32[4096,2048]" in k.signature
        ]


def test_a_relu_keeps_one_array():
    flax = step(Blocks(nn.relu, dtype=jnp.bfloat16), "plain").temporary_bytes
    assert all(step(Blocks(nn.relu), where).temporary_bytes < 1.1 * flax for where in ("inside", "outside"))


def test_cotangents_are_concatenated_once():
    def loss(w, x):
        a, b, c = (jnp.tanh(part) for part in jnp.split(x @ w[0], 3, -1))
        return sum((part @ w[1]).std() for part in (a, b, c))

    found = kernels(amp_jit(jax.grad(loss, (0, 1)), level="O2"), (shaped(512, 1536), shaped(512, 512)), X)
    assert "before_matmul" not in {k.name for k in found if "1536" in k.signature and "4096" in k.signature}


@pytest.mark.parametrize("stacked", [False, True])
def test_nothing_is_copied_between_a_projection_and_attention(stacked):
    def attend(w, bias, x):
        y = jnp.tanh(x @ w[:, :512]) @ w + bias
        parts = jnp.unstack(y.reshape(8, 512, 3, -1), axis=2) if stacked else jnp.split(y, 3, -1)
        out = jax.nn.dot_product_attention(*(part.reshape(8, 512, 8, 64) for part in parts))
        return out.reshape(x.shape) @ w

    kinds = [
        k.kind
        for k in kernels(amp_jit(attend, level="O2"), shaped(512, 1536), shaped(1536), X)
        if k.ms > 0.003
    ]
    before = kinds[: kinds.index("attention")]
    assert before[-3:] == ["matmul"] * 3
