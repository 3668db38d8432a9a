"""A product with a one-hot is a gather."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from ampjax import amp_jit
from ampjax.transforms.patterns import PATTERNS
from tests.support import Draws, decisions, rel_error
from tests.transforms.patterns.swapping import Swapped, assert_close, normal, quickly, with_gradients

IDS = np.array([[0, 6, 6], [-1, 7, 3]], np.int32)

# Each with whether it is a lookup.
CASES = {
    "one_hot": (lambda w: jax.nn.one_hot(IDS, 7) @ w, True),
    "by hand": (lambda w: jnp.dot((IDS[..., None] == jnp.arange(7)).astype(w.dtype), w), True),
    "second": (lambda w: jnp.einsum("vd,btv->dbt", w, jax.nn.one_hot(IDS, 7)), True),
    "first axis": (lambda w: jnp.einsum("vbt,dv->btd", jax.nn.one_hot(IDS, 7, axis=0), w.T), True),
    "bytes": (lambda w: jax.nn.one_hot(IDS.astype(np.uint8), 7) @ w, True),
    "tied": (lambda w: jnp.tanh(jax.nn.one_hot(IDS, 7) @ w) @ w.T, True),
    "segments": (lambda w: jax.nn.one_hot(jnp.arange(7) // 2, 4).T @ w, False),
    "other positions": (lambda w: (IDS[..., None] == 2 * jnp.arange(7)).astype(w.dtype) @ w, False),
    "smoothed": (lambda w: (jax.nn.one_hot(IDS, 7) + 0.1) @ w, False),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_unchanged(name):
    (fn, found), args = CASES[name], normal((7, 5))
    inside, outside = Swapped(with_gradients(fn), PATTERNS), Swapped(fn, PATTERNS)
    for step in inside, with_gradients(outside):
        assert_close(quickly(step)(*args), with_gradients(fn)(*args))
    assert inside.count("gather") == outside.count("gather") == inside.count("scatter-add") == found


def test_a_language_model_keeps_only_its_output_projection():
    def loss(table, ids):
        logits = jnp.tanh(jax.nn.one_hot(ids, len(table)) @ table) @ table.T
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(ids[::-1], len(table))).mean()

    args = Draws().weight(64, 8192).T, Draws().integers(8192, 1024)
    step = amp_jit(jax.grad(loss), level="O2")
    assert {d.op for d in decisions(step, *args) if d.choice == "fused"} == {"lookup", "cross_entropy"}
    assert rel_error(step(*args), jax.grad(loss)(*args)) < 2e-2


def test_a_wide_id_out_of_range_gives_zeros():
    with jax.enable_x64():
        fn = amp_jit(lambda ids, w: jax.nn.one_hot(ids, 7, dtype=w.dtype) @ w, level="O0", fuse=True)
        assert fn(np.array([2**32 + 3, 3]), np.ones((7, 5), np.float32)).sum(1).tolist() == [0, 5]
