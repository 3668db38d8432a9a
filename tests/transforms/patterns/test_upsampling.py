"""A convolution after repeated pixels reads the small image."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

from ampjax import amp, amp_jit
from ampjax.transforms.patterns import PATTERNS
from tests.support import TRUE_ROUNDING, Draws, decisions, equations, op_types, rel_error
from tests.transforms.patterns.swapping import Swapped, assert_close, normal, quickly, with_gradients

NHWC = "NHWC", "HWIO", "NHWC"


def conv(x, w, padding="SAME", strides=(1, 1), numbers=NHWC):
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=numbers)


def doubled(x):
    return x.repeat(2, 1).repeat(2, 2)


def resized(x, height, width, method="nearest"):
    return jax.image.resize(x, (len(x), height, width, x.shape[3]), method)


def broadcast(x):
    n, h, w, c = x.shape
    return jnp.broadcast_to(x[:, :, None, :, None], (n, h, 2, w, 2, c)).reshape(n, 2 * h, 2 * w, c)


FOUND = {
    "repeat": lambda x, w: conv(doubled(x), w),
    "broadcast": lambda x, w: conv(broadcast(x), w),
    "resize": lambda x, w: conv(resized(x, 10, 21), w),
    "one axis": lambda x, w: conv(x.repeat(4, 2), w),
    "valid": lambda x, w: conv(doubled(x), w, "VALID"),
    "uneven padding": lambda x, w: conv(doubled(x), w, ((2, -1), (0, 3))),
    "even filter": lambda x, w: conv(doubled(x), jnp.concatenate([w, w[:1]])),
    "channels first": lambda x, w: conv(
        doubled(x).transpose(0, 3, 1, 2), w, numbers=("NCHW", "HWIO", "NCHW")
    ),
    "swapped axes": lambda x, w: conv(x.repeat(2, 1).repeat(3, 2).swapaxes(1, 2), w),
    "remat": jax.checkpoint(lambda x, w: jnp.tanh(conv(doubled(jnp.sin(x)), w))),
    "scan": lambda x, w: lax.scan(lambda c, x: (c, conv(doubled(x[None]), w)), 0, x)[1],
    "vmap": lambda x, w: jax.vmap(lambda x: conv(doubled(x[None]), w)[0])(x),
    "with a skip": lambda x, w: conv(doubled(x), w) + jnp.square(x).sum(),
}
MISSED = {
    "tiled": lambda x, w: conv(jnp.tile(x, (1, 2, 2, 1)), w),
    "bilinear": lambda x, w: conv(resized(x, 10, 14, "bilinear"), w),
    "not a whole factor": lambda x, w: conv(resized(x, 12, 18), w),
    "another gather": lambda x, w: conv(x[:, jnp.arange(10) % 5][:, :, jnp.arange(14) % 7], w),
    "strided": lambda x, w: conv(doubled(x), w, strides=(2, 2)),
    "large factor": lambda x, w: conv(x.repeat(8, 2), w),
    "pointwise": lambda x, w: conv(doubled(x), w[:1, :1]),
    "channels": lambda x, w: conv(doubled(x[..., :2]).repeat(2, 3), w),
}


def convolved(swapped):
    """How many numbers each example has as it enters the convolution."""
    (conv,) = (node for node, _ in swapped.graph.walk() if node.name == "conv_general_dilated")
    return conv.inputs[0].size // conv.inputs[0].shape[0]


@pytest.mark.parametrize("name", [*FOUND, *MISSED])
def test_values_and_gradients_are_unchanged(name):
    fn, args = (FOUND | MISSED)[name], normal((2, 5, 7, 4), (3, 3, 4, 6))
    want = quickly(with_gradients(fn))(*args)
    inside, outside = Swapped(with_gradients(fn), PATTERNS), Swapped(fn, PATTERNS)
    assert_close(quickly(inside)(*args), want)
    assert_close(quickly(with_gradients(outside))(*args), want)
    for swapped in inside, outside:
        assert [d.choice for d in swapped.decisions] == ["fused"] * (name in FOUND)
    assert (convolved(outside) <= 5 * 7 * 4) == (name in FOUND)


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.silu(nn.Conv(32, (3, 3), name="low")(x))
        x = nn.Conv(32, (3, 3), name="up")(resized(x, 32, 32))
        return jnp.square(nn.Conv(3, (3, 3))(nn.silu(nn.GroupNorm(8)(x)))).mean()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_train_step_is_half_and_as_accurate(dtype):
    x = Draws().normal(4, 16, 16, 8)
    params, step = Decoder().init(jax.random.key(0), x), jax.value_and_grad(Decoder().apply)
    fast = amp_jit(step, level="O2", dtype=dtype, fuse=True, compiler_options=TRUE_ROUNDING)
    assert [d.choice for d in decisions(fast, params, x) if d.op == "upsampling"] == ["fused"]
    traced = amp(step, level="O2", dtype=dtype, fuse=True)
    assert {t.operands for t in op_types(traced, params, x)} == {dtype}
    assert sum(e.primitive.name == "conv_general_dilated" for e in equations(traced, params, x)) == 8
    assert rel_error(fast(params, x), step(params, x)) < 2e-2


@pytest.mark.parametrize("glob", ["*/up", "*/up/kernel"])
def test_keep_f32_still_names_it(glob):
    x = Draws().normal(4, 16, 16, 8)
    step = amp(jax.grad(Decoder().apply), level="O2", fuse=True, keep_f32=[glob])
    kinds = [t.operands for t in op_types(step, Decoder().init(jax.random.key(0), x), x)]
    assert kinds.count("float32") == 3


@pytest.mark.parametrize(
    ("batch", "options", "swapped"),
    [(4, {}, True), (2, {}, False), (4, {"level": "O3"}, False), (4, {"keep_f32": "*/up"}, False)],
)
def test_auto_acts_only_where_the_zeros_are_skipped_and_the_filter_is_repaid(batch, options, swapped):
    x = Draws().normal(batch, 16, 16, 8)
    found = decisions(amp_jit(Decoder().apply, **options), Decoder().init(jax.random.key(0), x), x)
    assert any(d.op == "upsampling" for d in found) == swapped
