"""A slice moves up past the matmuls that treat its rows alone."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

from ampjax import amp_jit
from ampjax.transforms.patterns import PATTERNS
from tests.support import TRUE_ROUNDING, Draws, decisions, half_share, rel_error
from tests.transforms.patterns.swapping import Swapped, T, assert_close, normal, quickly, with_gradients


def mlp(x, a, b, act=jax.nn.gelu):
    return x + act(jax.nn.standardize(x) @ a + 1) @ b


def heads(x, a, b):
    h = (x @ a).reshape(2, T, 2, 3).transpose(0, 2, 1, 3)
    return jnp.einsum("bhtd,hde->tbe", h[..., :2] * jnp.arange(T)[:, None], b.reshape(2, 3, 4)[:, :2])


def dropped(x, a, b):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.8, x.shape), mlp(x, a, b), 0)


def used_twice(x, a, b):
    h = x @ a
    return (jnp.tanh(h + h.mean(1, keepdims=True)) @ b)[:, 0]


# Each with the number of matmuls that keep all their rows.
CASES = {
    "last token": (lambda *p: mlp(*p)[:, -1], 0),
    "first two": (lambda *p: mlp(*p, jax.nn.relu)[:, :2], 0),
    "strided": (lambda *p: lax.slice_in_dim(mlp(*p), 1, T, 7, 1), 0),
    "traced": (lambda x, *p: mlp(x, *p)[:, x[0, :, 0].argmax()], 0),
    "out of range": (lambda x, *p: lax.dynamic_slice_in_dim(mlp(x, *p), 99 + x.argmax(), 2, 1), 0),
    "each last": (lambda x, *p: mlp(x, *p)[jnp.arange(2), x[..., 0].argmax(1)], 0),
    "any pairs": (lambda x, *p: mlp(x, *p)[jnp.array([[1, 1], [0, 1]]), jnp.array([[3, 3], [-1, 0]])], 0),
    "along": (lambda x, *p: jnp.take_along_axis(mlp(x, *p), x[..., :1].argmax(1)[:, None], 1), 0),
    "mapped index": (lambda x, *p: jax.vmap(lambda y, i: y[i])(mlp(x, *p), x[..., 0].argmax(1)), 0),
    "shared indices": (lambda *p: mlp(*p)[:, jnp.array([7, 2])], 0),
    "one example": (lambda x, *p: mlp(x[:1], *p)[jnp.array([0]), jnp.array([4])], 0),
    "filled": (lambda *p: mlp(*p).at[jnp.arange(2), jnp.array([99, 3])].get(mode="fill", fill_value=7), 0),
    "clamped": (lambda *p: mlp(*p)[jnp.arange(2), jnp.array([T, 3])], 0),
    "positions": (lambda x, a, b: ((x @ a + jnp.arange(T)[:, None]) @ b)[jnp.arange(2), jnp.arange(2)], 1),
    "elements": (lambda x, *p: jnp.take_along_axis(mlp(x, *p), x.argmax(-1)[..., None], -1), 2),
    "one feature": (lambda *p: mlp(*p)[..., 1], 1),
    "heads": (lambda *p: heads(*p)[3], 0),
    "split": (lambda x, a, b: (jnp.multiply(*jnp.split(x @ a, 2, -1)) @ b[:3])[:, 0], 0),
    "dropout": (lambda *p: dropped(*p)[:, 0], 0),
    "stopped": (lambda x, a, b: ((x @ a + lax.stop_gradient(jnp.sin(x @ a))) @ b)[:, 0], 0),
    "both sides": (lambda x, a, b: jnp.einsum("btd,bsd->bts", x, x)[:, 0], 0),
    "rows mix": (used_twice, 1),
    "vmap": (jax.vmap(lambda *p: mlp(*p)[0], (0, None, None)), 0),
    "remat": (jax.checkpoint(lambda *p: jnp.sin(mlp(*p)[:, 0])), 0),
    "scan": (lambda x, *p: lax.map(lambda x: mlp(x, *p)[0], x), 0),
    "after remat": (lambda x, a, b: (jax.checkpoint(mlp)(x, a, b) @ a)[:, 0], 2),
    "also summed": (lambda *p: (y := mlp(*p))[:, 0] + y.sum(1), 2),
    "most rows": (lambda *p: mlp(*p)[:, 1:], 2),
    "cumulative": (lambda *p: mlp(*p).cumsum(1)[:, -1], 2),
    "custom rule": (lambda *p: mlp(*p, jax.nn.softplus)[:, 0], 1),
}


def whole_matmuls(swapped):
    dots = [n for n, origin in swapped.graph.walk() if n.name == "dot_general" and not origin.recomputed]
    return sum(any(T in v.shape for v in dot.inputs) and min(dot.output.shape) > 1 for dot in dots)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_unchanged(name):
    (fn, left), args = CASES[name], normal((2, T, 4), (4, 6), (6, 4))
    want = quickly(with_gradients(fn))(*args)
    inside, outside = Swapped(with_gradients(fn), PATTERNS), Swapped(fn, PATTERNS)
    assert_close(quickly(inside)(*args), want)
    assert_close(quickly(with_gradients(outside))(*args), want)
    assert whole_matmuls(outside) == left
    assert [d.choice for d in inside.decisions] == [d.choice for d in outside.decisions]


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        for name in "first", "last":
            x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
            x += nn.Dense(64, name=f"{name}_down")(nn.gelu(nn.Dense(256)(nn.LayerNorm()(x))))
        return -nn.log_softmax(nn.Dense(32)(nn.LayerNorm()(x)[:, 0]))[:, 0].mean()


def work(fn, *args):
    return sum(d.multiply_adds for d in decisions(fn, *args) if d.stage == "precision")


@pytest.mark.parametrize("options", [{}, {"fuse": True}, {"dtype": "float16"}])
def test_a_class_token_spares_most_of_the_last_layer(options):
    x = Draws().normal(8, 96, 64)
    params, step = Classifier().init(jax.random.key(0), x), jax.value_and_grad(Classifier().apply)
    fast = amp_jit(step, level="O2", compiler_options=TRUE_ROUNDING, **options)
    assert work(fast, params, x) < 0.75 * work(amp_jit(step, fuse=False), params, x)
    assert half_share(fast, params, x) > 0.99
    got, want = (jnp.concatenate(list(map(jnp.ravel, jax.tree.leaves(f(params, x))))) for f in (fast, step))
    assert rel_error(got, want) < 2e-2


def test_each_matmul_keeps_its_line_and_scope():
    x = Draws().normal(8, 96, 64)
    params = Classifier().init(jax.random.key(0), x)

    def places(**options):
        found = decisions(amp_jit(jax.grad(Classifier().apply), **options), params, x)
        return {(d.origin.line, d.origin.scopes[:2], d.origin.backward) for d in found if d.multiply_adds}

    assert places() == places(fuse=False)


def test_a_fill_has_the_dtype_of_the_rows():
    def fn(x, w):
        return jnp.take_along_axis(abs(9 * x @ w).astype("uint32"), jnp.array([[[3]], [[99]]]), 1)

    args = normal((2, T, 4), (4, 6))
    assert (amp_jit(fn, level="O0", fuse=True)(*args) == fn(*args)).all()
