"""A scan over layers stores what the unrolled layers would."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from ampjax import amp_jit
from tests.support import TRUE_ROUNDING, Draws, equations, rel_error

draws = Draws()
X, W = draws.normal(128, 64), draws.weight(64, 64)


def model(start=lambda x: x @ W, update=lambda h, dh: h + dh, remat=False):
    def loss(ws, x):
        memory = jnp.tanh(x @ ws[0, 0])  # Every layer reads it, so its gradient is a total.

        def layer(h, w):
            return update(h, (jnp.tanh(h @ w[0]) + memory) @ w[1]), None

        return (lax.scan(jax.checkpoint(layer) if remat else layer, start(x), ws)[0] @ W).std()

    return loss


def carries(fn, *args):
    """The dtypes of the carried activations of each scan."""
    scans = [e for e in equations(fn, *args) if e.primitive.name == "scan"]
    return [sorted(v.aval.dtype.name for v in scan.outvars if v.aval.shape == X.shape) for scan in scans]


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize("outside", [False, True])
def test_the_stream_and_its_cotangent_are_half_and_a_total_is_not(remat, outside):
    loss, ws = model(remat=remat), draws.weight(4, 2, 64, 64)
    step = amp_jit(jax.grad(loss), level="O2") if outside else jax.grad(amp_jit(loss, level="O2"))
    assert carries(step, ws, X) == [["bfloat16"], ["bfloat16", "float32"]]
    assert rel_error(jax.jit(step, compiler_options=TRUE_ROUNDING)(ws, X), jax.grad(loss)(ws, X)) < 3e-2


@pytest.mark.parametrize(
    ("loss", "layers"),
    [
        (model(), 65),
        (model(start=lambda x: x), 4),
        (model(update=lambda h, dh: h + 0.01 * dh), 4),
        (model(update=lambda h, dh: (h + dh) * 1.001), 4),
    ],
    ids=["too long", "from an argument", "small steps", "rescaled"],
)
def test_other_carries_stay_float32(loss, layers):
    found = carries(amp_jit(jax.grad(loss), level="O2"), jnp.zeros((layers, 2, 64, 64)), X)
    assert found == [["float32"], ["float32", "float32"]]


def test_a_scaled_embedding_may_start_a_stream():
    def loss(ws, tokens):
        h = jnp.asarray(W)[tokens] * 8
        for w in ws:
            h += jnp.tanh(h @ w) @ w.T
        return (h @ W).std()

    found = equations(amp_jit(loss, level="O2"), draws.weight(3, 64, 64), draws.integers(64, 128))
    sums = [e.outvars[0].aval for e in found if e.primitive.name == "add"]
    assert [aval.dtype.name for aval in sums if aval.shape == X.shape] == ["bfloat16"] * 3
