"""With default compiler options, XLA's CPU backend fails on some bfloat16 dots next to a transpose."""

import jax
import jax.numpy as jnp
import pytest

from ampjax import amp
from tests.support import Draws, rel_error

SIZES = {"b": 3, "h": 2, "m": 32, "k": 48, "n": 64}


@pytest.mark.parametrize(
    "spec", ["bmk,kn->bmn", "bmk,kn->nbm", "km,nk->nm", "kbm,kbn->bnm", "bmhk,bnhk->bhnm", "bkm,bkn->nm"]
)
def test_every_order_of_axes_runs_forward_and_backward(spec):
    operands = spec.split("->")[0].split(",")
    x, w = (Draws(i).normal(*(SIZES[c] for c in axes[::-1])) for i, axes in enumerate(operands))

    def fn(x, w):
        return jnp.tanh(jnp.einsum(spec, x.T, w.T) / 8).T

    def gradient(fn):
        return jax.value_and_grad(lambda x, w: (fn(x, w) ** 2).mean(), (0, 1))

    for got, want in (amp(fn), fn), (amp(gradient(fn)), gradient(fn)), (gradient(amp(fn)), gradient(fn)):
        assert rel_error(jax.jit(got)(x, w), jax.jit(want)(x, w)) < 2e-2


def test_fences_leave_nothing_on_a_gpu():
    x = jnp.ones((4, 32, 32))
    lowered = jax.jit(amp(lambda x: x @ x[0])).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert "bf16" in lowered and "barrier" not in lowered and "reduce_precision" not in lowered
