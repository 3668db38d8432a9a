import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ampjax.core import tracing
from ampjax.kernels import launch, tiling


def tiling_of(fn, *shapes):
    graph, _ = tracing.trace(fn, *(jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes))
    flat, (group,) = launch.prepare(graph)
    group.outputs = flat.outputs
    return tiling.choose(group)


def test_any_elementwise_shape_is_covered_by_aligned_tiles():
    rng = np.random.default_rng(0)
    for _ in range(100):
        shape = tuple(map(int, rng.choice([2, 3, 7, 24, 100, 128, 131, 768], rng.integers(1, 4))))
        other = tuple(dim if rng.random() < 0.5 else 1 for dim in shape)
        found = tiling_of(lambda x, y: jnp.tanh(x + y), shape, other)
        assert math.prod(found.outer) * math.prod(found.row) == math.prod(shape)
        assert found.tile <= found.width <= found.blocks[-1] * found.tile
        assert found.width % found.vector == found.tile % (found.vector * tiling.THREADS) == 0


@pytest.mark.parametrize("shape", [(16, 1024, 3072), (128, 56, 56, 64), (128, 7, 7, 2048), (8192, 50304)])
def test_common_shapes_get_wide_accesses_and_little_extra_traffic(shape):
    def fn(x, bias):
        y = jnp.tanh(x + bias).astype("float32")
        return y, y.sum(tuple(range(x.ndim - 1)))

    found, size = tiling_of(fn, shape, shape[-1:]), math.prod(shape)
    assert found.vector == 4 and found.unroll * found.tile >= 1024
    assert found.blocks[-1] * found.tile <= 1.03 * found.width
    assert math.prod(found.partials) <= size / 8
    assert math.prod(found.shape((len(shape) - 1,))) <= size / 100
