import jax
import jax.numpy as jnp
import pytest

from ampjax import amp, amp_jit
from ampjax.core import devices
from tests.support import Draws, decisions, equations, rel_error

D = Draws()
X, UP, DOWN = D.normal(2, 128, 256), D.weight(256, 515), D.weight(515, 256)


@pytest.fixture(autouse=True)
def _on_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "cuda_capability", lambda: 9.0)


def loss(weights, x):
    return (jnp.tanh(x @ weights[0]) @ weights[1]).std()


def sides(fn, *args):
    dots = [e for e in equations(fn, *args) if e.primitive.name == "dot_general"]
    return {n for dot in dots for v in dot.invars for n in v.aval.shape}


@pytest.mark.parametrize("options", [{"level": "O1"}, {"level": "O3"}, {"dtype": "float16"}])
@pytest.mark.parametrize("outside", [False, True])
def test_every_product_of_an_odd_layer_is_padded(outside, options):
    grad = jax.grad(amp(loss, **options)) if outside else amp(jax.grad(loss), **options)
    assert sides(grad, (UP, DOWN), X) == {2, 128, 256, 576}
    assert rel_error(jax.jit(grad)((UP, DOWN), X), jax.grad(loss)((UP, DOWN), X)) < 3e-2


def test_padding_is_explained():
    assert [d.choice for d in decisions(amp_jit(loss), (UP, DOWN), X)].count("padded") == 2


def test_a_few_rows_are_not_worth_a_copy_of_the_weight():
    assert 515 in sides(amp(loss), (UP, DOWN), X[:, :4])


def test_fuse_false_turns_it_off():
    assert 515 in sides(amp(loss, fuse=False), (UP, DOWN), X)
