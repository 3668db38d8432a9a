import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ampjax import amp
from ampjax.core.primitives import PRODUCTS
from tests.support import TRUE_ROUNDING, Draws, equations, rel_error
from tests.transforms.convnets.blocks import conv

D = Draws()
X, W, NOISE = D.normal(8, 32, 32, 8), D.normal(3, 3, 4, 8) / 6, D.normal(8, 32, 32, 8)
CASES = {
    "tiny": (X, NOISE * 1e-25),
    "huge": (X, NOISE * 1e20),
    "every term of one sign": (np.full_like(X, 3000), np.ones_like(NOISE)),
    "uneven channels": (X, NOISE * 10.0 ** -np.arange(8, dtype=np.float32)),
    "an outlier": (X, np.where(NOISE > 4, 1e4, NOISE)),
}


def gradients(x, cotangent):
    return jax.vjp(lambda x, w: conv(x, w, feature_group_count=2), x, W)[1](cotangent)


def test_both_gradients_are_float16_convolutions():
    _forward, *backward = (
        e for e in equations(amp(gradients, dtype="float16"), X, NOISE) if e.primitive.name in PRODUCTS
    )
    assert [v.aval.dtype for e in backward for v in (*e.invars, *e.outvars)] == [jnp.float16] * 6


def test_they_neither_overflow_nor_flush():
    step = jax.jit(amp(gradients, dtype="float16"), compiler_options=TRUE_ROUNDING)
    for name, args in CASES.items():
        got, want = step(*args), jax.jit(gradients)(*args)
        filters = [list(jnp.moveaxis(pair[1], -1, 0)) for pair in (got, want)]
        assert max(rel_error(got, want), rel_error(*filters)) < 1e-3, name


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_cotangent_that_is_not_finite_shows(bad):
    got = amp(gradients, dtype="float16")(X, np.where(NOISE > 4, bad, NOISE))
    assert not any(np.isfinite(g).all() for g in got)
