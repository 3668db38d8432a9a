"""Weights that a scan's body derives from constants."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from ampjax import amp
from tests.support import Draws, equations, rel_error

T, B, N = 5, 4, 32
D = Draws()
W, V, XS = D.weight(N, N), D.weight(N, N), D.normal(T, B, N)
EXACT = {"level": "O0", "fuse": True}

WEIGHTS = {
    "transposed": lambda w, v: w.T,
    "joined": lambda w, v: jnp.concatenate([w[:, :8], v[:, 8:]], 1),
    "normalised": lambda w, v: w / jnp.linalg.norm(w, axis=0),
    "masked": lambda w, v: w * (v > 0),
}


def loss(weight, nested=False):
    def run(w, v, xs):
        def step(h, x):
            return jnp.tanh(h @ weight(w, v) + x), h

        def sweep(h, x):
            return lax.scan(step, h + x, xs[:2], reverse=True)

        return jnp.square(lax.scan(sweep if nested else step, xs[0], xs)[1]).sum()

    return run


def stacked_weights(fn):
    scans = [eqn for eqn in equations(fn, W, V, XS) if eqn.primitive.name == "scan"]
    return [v.aval for eqn in scans for v in eqn.outvars if v.aval.shape == (T, N, N)]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", WEIGHTS)
def test_a_derived_weight_is_saved_once(name, nested):
    fn = loss(WEIGHTS[name], nested)
    want = jax.jit(jax.grad(fn, (0, 2)))(W, V, XS)
    for grad in amp(jax.grad(fn, (0, 2)), **EXACT), jax.grad(amp(fn, **EXACT), (0, 2)):
        assert not stacked_weights(grad)
        assert rel_error(jax.jit(grad)(W, V, XS), want) < 1e-5


def test_a_returned_weight_is_still_stacked():
    def fn(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ (double := 2 * w) + x), double), xs[0], xs)

    assert rel_error(jax.jit(amp(fn, **EXACT))(W, XS), fn(W, XS)) < 1e-5


def test_a_quantised_weight_is_widened_in_the_loop():
    fn = amp(loss(lambda w, v: w.astype(jnp.float32) * v[0]), **EXACT)
    outside = jax.make_jaxpr(fn)(W.astype(jnp.int8), V, XS[:3]).eqns
    assert "scan" in [eqn.primitive.name for eqn in outside]
    assert not [v for eqn in outside for v in eqn.outvars if v.aval.shape == (N, N)]
