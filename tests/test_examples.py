import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from ampjax import amp_jit
from examples import train_digits, train_digits_nnx
from examples.measures import half_share


@pytest.mark.parametrize(
    ("example", "jit"), [(train_digits, jax.jit), (train_digits_nnx, nnx.jit)], ids=["linen", "nnx"]
)
def test_digits_reach_the_accuracy_of_float32(example, jit):
    _, expected = example.train(jit)
    assert expected > 0.96
    for level in ("O1", "O2"):
        loss, accuracy = example.train(amp_jit(level=level))
        assert loss < 0.05
        assert accuracy >= expected - 0.01


def test_half_share_counts_convolutions_and_every_turn_of_a_scan():
    @jax.jit
    def fn(x, image, kernel):
        half = x.astype(jnp.bfloat16)
        chained, _ = jax.lax.scan(lambda carry, _: (jax.jit(jnp.dot)(carry, half), None), half, length=5)
        return chained, half @ x, jax.lax.conv(image, kernel, (1, 1), "VALID")

    share = half_share(fn, jnp.ones((4, 4)), jnp.ones((1, 2, 5, 5)), jnp.ones((7, 2, 3, 3)))
    assert share == pytest.approx(5 * 4**3 / (6 * 4**3 + (7 * 3 * 3) * (2 * 3 * 3)))
