"""Seeded random programs, and what must hold for each. `python -m tests.fuzzing MINUTES` runs many."""

import functools
import itertools
import random
import sys
import time

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from ampjax import amp, amp_jit
from tests.support import TRUE_ROUNDING, Draws, rel_error

B, T, D = 2, 48, 64


@jax.custom_vjp
def halved_gradient(x, w):
    return jnp.tanh(x @ w)


halved_gradient.defvjp(
    lambda x, w: (jnp.tanh(x @ w), (x, w)),
    lambda saved, g: jax.vjp(lambda x, w: jnp.tanh(x @ w), *saved)[1](g / 2),
)


@jax.custom_jvp
def straight_through(x, w):
    return jnp.tanh(x @ w)


straight_through.defjvp(lambda p, t: (straight_through(*p), t[0] @ p[1] + p[0] @ t[1]))


def attention(flaw, causal):
    """Attention, or one of its near misses."""

    def run(x, y, w):
        q, k, v = (h.reshape(B, T, 2, -1) for h in (x @ w, y @ w.T, y))
        scores = jnp.einsum("bqhd,bkhd->bhqk", jnp.tanh(q), jnp.tanh(k)) / 4
        scores = jnp.where(jnp.tri(T, dtype=bool), scores, -1e9) if causal else scores
        scores = lax.stop_gradient(scores) if flaw == "stop_gradient" else scores
        weights = jax.nn.softmax(scores, axis=-2 if flaw == "axis" else -1)
        out = jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)
        return out + (weights**2).mean() if flaw == "reused" else out

    return run


def convolution(numbers, groups):
    def run(x, y, w):
        image = x.reshape(B, 8, 6, D)
        image = image.transpose(0, 3, 1, 2) if numbers == "NCHW" else image
        kernel = w[:, ::groups, None, None] * jnp.linspace(-0.5, 0.5, 9).reshape(3, 3)
        out = lax.conv_general_dilated(
            image, kernel, (1, 1), "SAME", None, None, (numbers, "OIHW", numbers), groups
        )
        window = (1, 1, 2, 2) if numbers == "NCHW" else (1, 2, 2, 1)
        out = out + lax.reduce_window(jnp.tanh(out), 0.0, lax.add, window, (1,) * 4, "SAME") / 4
        return (out.transpose(0, 2, 3, 1) if numbers == "NCHW" else out).reshape(x.shape)

    return run


def normalised_convolution(inputs, axes, flaw):
    """A norm, an activation and a pool. With few inputs, batch norm folds into the convolution."""

    def run(x, y, w):
        image, kernel = x.reshape(B, 8, 6, D)[..., :inputs], w[None, None, :inputs] * (D / inputs) ** 0.5
        h = lax.conv_general_dilated(image, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        grouped = h.reshape(B, 8, 6, 4, -1) + w[1].reshape(4, -1)
        source = lax.stop_gradient(grouped) if flaw == "stop_gradient" else grouped
        out = (grouped - grouped.mean(axes, keepdims=True)) / jnp.sqrt(source.var(axes, keepdims=True) + 0.1)
        out = jax.nn.silu(out.reshape(h.shape) * (1 + w[0]) + (h if flaw == "reused" else w[2]))
        if flaw == "pooled":  # Its steps outweigh any rounding, which would move a maximum.
            stairs = 4.0 * (jnp.arange(6) % 2)[:, None]
            out = (
                lax.reduce_window(jnp.tanh(out) + stairs, -jnp.inf, lax.max, (1, 1, 2, 1), (1,) * 4, "SAME")
                - 4
            )
        return out.reshape(x.shape)

    return run


def cross_entropy(x, y, w):
    logprobs = jax.nn.log_softmax(x @ w)
    return y - 0.1 * jnp.take_along_axis(logprobs, jnp.arange(B * T).reshape(B, T, 1) % D, -1)


# Each maps two activations and a weight to an activation of about the same size.
STEPS = [
    lambda x, y, w: x @ w,
    lambda x, y, w: x @ w + w[0],
    lambda x, y, w: x + jax.nn.gelu(y @ w) @ w.T,
    lambda x, y, w: x + jax.nn.standardize(x) @ w,
    lambda x, y, w: jax.nn.silu(x @ w) * jnp.tanh(y),
    lambda x, y, w: jax.nn.relu(x + y) ** 2 / 4 @ w,
    lambda x, y, w: (x - x.mean((0, 1))) * lax.rsqrt(x.var((0, 1)) + 1e-3) * (1 + w[0]) + w[1],
    lambda x, y, w: jnp.concatenate(jnp.split(x @ w, 2, -1)[::-1], -1),
    lambda x, y, w: jnp.where(jnp.arange(D) % 3 == 0, x, -y),
    lambda x, y, w: jnp.pad(x[:, 1:], ((0, 0), (1, 0), (0, 0))) @ w,
    lambda x, y, w: jnp.cumsum(x @ w, 1) / 7,
    lambda x, y, w: jnp.sin(x @ w),
    lambda x, y, w: x[:, jnp.arange(T) // 3].at[:, 0].add(y[:, 5]),
    lambda x, y, w: checkpoint_name(x @ w, "kept"),
    lambda x, y, w: x + lax.stop_gradient(y @ w),
    lambda x, y, w: jnp.tanh(x @ w[:, :4]) @ w[:4] + y,
    lambda x, y, w: halved_gradient(x, w),
    lambda x, y, w: straight_through(x, w),
    cross_entropy,
    *(attention(flaw, flaw != "axis") for flaw in (None, "axis", "stop_gradient", "reused")),
    attention(None, causal=False),
    *itertools.starmap(convolution, [("NCHW", 1), ("NCHW", 4), ("NHWC", 1)]),
    *(normalised_convolution(3, (0, 1, 2), flaw) for flaw in (None, "stop_gradient", "reused")),
    normalised_convolution(D, (0, 1, 2), "pooled"),
    normalised_convolution(D, (1, 2, 4), None),
]

POLICIES = jax.checkpoint_policies
WRAPPERS = [
    jax.jit,
    jax.checkpoint,
    functools.partial(jax.checkpoint, policy=POLICIES.dots_saveable),
    functools.partial(jax.checkpoint, policy=POLICIES.save_only_these_names("kept")),
    lambda f: lambda x, y, w: lax.scan(lambda h, w: (f(jnp.tanh(h), y, w), None), x, jnp.stack([w, w.T]))[0],
    lambda f: lambda x, y, w: lax.scan(lambda h, x: (h / 2, f(x, h, w)), y, jnp.stack([x, y]))[1].mean(0),
    lambda f: lambda x, y, w: lax.cond(w[0, 0] > 0, f, lambda x, y, w: f(y, x, w), x, y, w),
    lambda f: lambda x, y, w: jax.vmap(f, (0, None, None))(jnp.stack([x, y]), y, w).mean(0),
]


def block(rng, depth):
    """A few steps, some of them blocks inside a call or loop."""
    steps = [
        rng.choice(WRAPPERS)(block(rng, depth - 1)) if depth and rng.random() < 0.3 else rng.choice(STEPS)
        for _ in range(rng.randint(1, 3) + depth)
    ]
    others = [rng.randrange(i + 2) for i in range(len(steps))]

    def run(x, y, w):
        values = [y, x]
        for i, (step, other) in enumerate(zip(steps, others, strict=True)):
            values.append(step(values[-1], values[other], jnp.roll(w, i, 0)))
        return values[-1]

    return run


def program(seed):
    body, d = block(random.Random(seed), 2), Draws(seed)
    target = d.normal(B, T, D)

    def loss(x, y, w):
        out = jnp.tanh(body(x, y, w) / 2)
        return (out * target).mean(), out

    return loss, (d.normal(B, T, D), d.normal(B, T, D), d.weight(D, D))


def check(seed):
    loss, args = program(seed)
    rng = random.Random(seed)
    differentiate = functools.partial(jax.grad, argnums=(0, 2), has_aux=True)
    want = jax.jit(differentiate(loss))(*args)

    def error(**options):
        fn = (
            differentiate(amp(loss, **options)) if rng.random() < 0.5 else amp(differentiate(loss), **options)
        )
        return rel_error(jax.jit(fn, compiler_options=TRUE_ROUNDING)(*args), want)

    # How far this program amplifies a rounding of its arguments.
    rounded = [jnp.asarray(x, jnp.bfloat16).astype(jnp.float32) for x in args]
    noise = rel_error(jax.jit(differentiate(loss))(*rounded), want)
    assert error(level="O0", fuse=True, layout=rng.choice(["NHWC", "NCHW"])) < 1e-5 + 2e-3 * noise
    mixed = error(level=rng.choice(["O1", "O2", "O2"]), fuse=rng.choice(["auto", True]))
    all_half = amp_jit(differentiate(loss), level="O3", fuse=False, compiler_options=TRUE_ROUNDING)
    assert mixed < 5e-3 + 5 * noise
    if noise < 0.02:  # Beyond that, which of two roundings lands closer is chance.
        assert mixed <= 1.2 * rel_error(all_half(*args), want) + 1e-6
    if rng.random() < 0.3:
        assert error(level="O2", dtype="float16") < 1e-3 + noise


def check_second_derivative(seed):
    """A gradient penalty, with one or both of its derivatives outside the decorator."""
    loss, args = program(seed)
    rng = random.Random(seed)
    options = {"level": rng.choice(["O1", "O2"]), "fuse": rng.choice(["auto", True])}

    def penalty(grad):
        return jax.jit(jax.grad(lambda *args: jnp.square(grad(*args)[0]).sum(), (0, 2)))

    differentiate = functools.partial(jax.grad, has_aux=True)
    plain = penalty(differentiate(loss))
    want = plain(*args)
    noise = rel_error(plain(*(jnp.asarray(x, jnp.bfloat16).astype(jnp.float32) for x in args)), want)
    mixed = differentiate(amp(loss, **options)) if seed % 4 else amp(differentiate(loss), **options)
    assert rel_error(penalty(mixed)(*args), want) < 1e-2 + 5 * noise


if __name__ == "__main__":
    deadline, first = time.time() + 60 * float(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1000
    for seed in itertools.takewhile(lambda _: time.time() < deadline, itertools.count(first)):
        try:
            (check if seed % 3 else check_second_derivative)(seed)
        except Exception as error:
            print(f"seed {seed}: {error!r:.300} at line {error.__traceback__.tb_next.tb_lineno}", flush=True)
        jax.clear_caches()
    print(f"ran seeds {first} to {seed}")
