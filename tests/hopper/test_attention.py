"""Each form of attention, compiled for an H100: its cuDNN calls, and what XLA puts round them."""

import re

import jax
import jax.numpy as jnp
import pytest

from ampjax import amp_jit
from benchmarks import hopper
from benchmarks.launches import launches
from tests.hopper.compiled import shaped, traffic

B, T, H, D = 8, 1024, 8, 64
ACTIVATION = B * T * H * D * 2  # In bytes.


def attend(q, k, v, scores=lambda s: s, weights=lambda p: p):
    k, v = (x.repeat(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    s = scores(jnp.einsum("...qhd,...khd->...hqk", q / 8, k))
    return jnp.einsum("...hqk,...khd->...qhd", weights(jax.nn.softmax(s)), v)


def masked(mask, **options):
    return lambda q, k, v, real, bias: attend(q, k, v, lambda s: jnp.where(mask(real), s, -1e4), **options)


def causal(real):
    return jnp.tri(real.shape[-1], dtype=bool)


def dropout(p):
    return p * (jax.random.bernoulli(jax.random.key(0), 0.9, (1, 1, T, T)).astype(p.dtype) / 0.9)


def twice(fn):
    def scanned(q, *others):
        return jax.lax.scan(lambda q, _: (fn(q, *others), None), q, length=2)[0]

    return scanned


def gradients(fn, length=T, key_heads=H, dtype="bfloat16", wanted=(0, 1, 2)):
    """The compiled VJP of an attention whose operands are already half, so that nothing need be cast."""

    def step(g, *args):
        def run(*moving):
            given = dict(enumerate(args)) | dict(zip(wanted, moving, strict=True))
            return fn(*given.values()).astype(dtype)

        out, pull = jax.vjp(run, *(args[i] for i in wanted))
        return out, pull(g)

    q, k = shaped(B, length, H, D, dtype=dtype), shaped(B, length, key_heads, D, dtype=dtype)
    others = shaped(B, 1, 1, length, dtype=bool), shaped(1, H, length, length, dtype=dtype)
    return hopper.compile_for_card(amp_jit(step, level="O2", dtype=dtype), q, q, k, k, *others).as_text()


def calls(hlo):
    """Each cuDNN call in any branch: whether it has a bias, and its flags."""
    found = re.findall(r'custom_call_target="__cudnn\$fmha(\w+)".*"mask_type":"(\w+)"', hlo)
    return sorted(
        flags + " bias" * ("Bias" in name) + " backward" * ("Backward" in name) for name, flags in found
    )


def each_way(*kinds):
    return sorted(kind + way for kind in kinds for way in ("", " backward"))


# An attention, options of `gradients`, its cuDNN calls, and the most other traffic, in passes over q.
FORMS = {
    "plain": (lambda q, k, v, *_: attend(q, k, v), {}, each_way("NO_MASK"), 0.2),
    "odd length": (lambda q, k, v, *_: attend(q, k, v), {"length": 1025}, each_way("NO_MASK"), 0.2),
    "grouped": (masked(causal), {"key_heads": 2}, each_way("CAUSAL"), 0.2),
    "window": (
        masked(lambda real: causal(real) & ~jnp.tri(T, k=-256, dtype=bool)),
        {},
        each_way("CAUSAL"),
        0.2,
    ),
    "float16": (masked(causal), {"dtype": "float16"}, each_way("CAUSAL"), 9.5),
    "vmap": (jax.vmap(masked(causal), (0, 0, 0, None, None)), {}, each_way("CAUSAL"), 0.2),
    "remat": (jax.checkpoint(masked(causal)), {}, ["CAUSAL", *each_way("CAUSAL")], 0.2),
    "scan": (twice(masked(causal)), {}, each_way("CAUSAL"), 50),
    "lengths": (
        masked(lambda real: jnp.arange(T) < real.sum(-1, keepdims=True)),
        {},
        each_way("PADDING"),
        4.5,
    ),
    "padding": (masked(lambda real: real), {}, each_way("PADDING", "NO_MASK bias"), 0.2),
    "causal padding": (
        masked(lambda real: real & causal(real)),
        {},
        each_way("PADDING_CAUSAL", "CAUSAL bias"),
        0.2,
    ),
    "odd padding": (masked(lambda real: real), {"length": 197}, each_way("NO_MASK bias"), 4),
    "bias": (
        lambda q, k, v, _, bias: attend(q, k, v, lambda s: s + bias),
        {"wanted": (0, 1, 2, 4)},
        each_way("NO_MASK bias"),
        22,
    ),
    "dropout": (masked(causal, weights=dropout), {}, each_way("CAUSAL bias", "CAUSAL bias"), 15),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_cudnn_and_little_else(name):
    fn, options, expected, passes = FORMS[name]
    hlo = gradients(fn, **options)
    assert calls(hlo) == expected
    assert not [k for k in launches(hlo) if "transpose" in k.name and k.bytes > ACTIVATION]
    assert traffic(launches(hlo)) <= passes * ACTIVATION


def test_a_soft_cap_beats_float32_in_time_and_memory():
    def loss(q, k, v):
        scores = 50 * jnp.tanh(jnp.einsum("bthd,bshd->bhts", q, k) / 400)
        scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -1e30)
        return jnp.square(jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)).sum()

    step, x = jax.grad(loss, (0, 1, 2)), shaped(2, 4096, 8, 64)
    plain, fast = (hopper.compile_for_card(jit(step), x, x, x) for jit in (jax.jit, amp_jit))
    assert sum(k.ms for k in launches(fast.hlo)) < 0.8 * sum(k.ms for k in launches(plain.hlo))
    assert fast.temporary_bytes < plain.temporary_bytes / 4
