"""Ragged dots, as tiles of one group each."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from ampjax import amp, amp_jit
from tests.support import Draws, rel_error

ROWS, GROUPS = 1000, 16
X, UP, DOWN = Draws().normal(ROWS, 48), Draws(1).weight(GROUPS, 48, 80), Draws(2).weight(GROUPS, 80, 48)
SIZES = [
    np.full(GROUPS, 62),
    np.eye(GROUPS)[0] * ROWS,
    np.eye(GROUPS)[-1] * ROWS,
    np.zeros(GROUPS),
    np.full(GROUPS, 300),
    [1] * (GROUPS - 1) + [ROWS - GROUPS + 1],
    *np.random.default_rng(0).multinomial(ROWS, np.arange(GROUPS) % 3 / 15, 6),
]


def experts(x, up, down, sizes):
    return lax.ragged_dot(jnp.tanh(lax.ragged_dot(x, up, sizes)), down, sizes)


def with_gradients(fn):
    def both(*args):
        out, pull = jax.vjp(lambda *floats: fn(*floats, args[-1]), *args[:-1])
        return out, pull(X[: len(out)])

    return both


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_any_sizes_in_both_positions(dtype):
    plain, options = jax.jit(with_gradients(experts)), {"level": "O2", "dtype": dtype}
    for step in amp_jit(with_gradients(experts), **options), jax.jit(with_gradients(amp(experts, **options))):
        for sizes in SIZES:
            args = X, UP, DOWN, np.asarray(sizes, np.int32)
            assert rel_error(step(*args), plain(*args)) < 1.5e-2


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_no_row_meets_every_weight(platform):
    for step in amp(with_gradients(experts)), with_gradients(amp(experts)):
        traced = jax.jit(step).trace(X, UP, DOWN, np.zeros(GROUPS, np.int32))
        text = traced.lower(lowering_platforms=(platform,)).compiler_ir("hlo").as_hlo_text()
        assert len(re.findall(r" dot\(.*lhs_batch_dims", text)) >= 3
    dense = jax.jit(with_gradients(experts)).lower(X, UP, DOWN, np.zeros(GROUPS, np.int32)).compile()
    for step in amp(with_gradients(experts)), with_gradients(amp(experts)):
        tiled = jax.jit(step).lower(X, UP, DOWN, np.zeros(GROUPS, np.int32)).compile()
        assert tiled.memory_analysis().temp_size_in_bytes < dense.memory_analysis().temp_size_in_bytes / 2


def test_inside_a_shard_map():
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    specs = jax.P("rows"), jax.P(), jax.P(), jax.P("rows")
    step = with_gradients(jax.shard_map(experts, mesh=mesh, in_specs=specs, out_specs=specs[0]))
    args = X, UP, DOWN, np.full(2 * GROUPS, 31, np.int32)
    assert rel_error(amp_jit(step)(*args), jax.jit(step)(*args)) < 1.5e-2
