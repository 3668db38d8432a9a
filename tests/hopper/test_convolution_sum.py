"""A filter's gradient over a batch that is sharded across eight cards."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ampjax import amp, amp_jit
from benchmarks import hopper


def loss(w, x):
    w = jax.reshard(w, P())
    return jnp.tanh(
        lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    ).std()


def by_shard(w, x):
    return jax.shard_map(lambda w, x: lax.pmean(loss(w, x), "data"), out_specs=P())(w, x)


@pytest.mark.parametrize(
    "loss, outside, spec", [(loss, False, P()), (loss, True, P(None, None, "data")), (by_shard, False, P())]
)
def test_it_is_convolved_in_half_and_summed_in_float32(loss, outside, spec):
    mesh = Mesh(np.reshape(hopper.cards(8), (4, 2)), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)
    w = jax.ShapeDtypeStruct((3, 3, 64, 64), jnp.float32, sharding=NamedSharding(mesh, spec))
    x = jax.ShapeDtypeStruct((16, 32, 32, 64), jnp.float32, sharding=NamedSharding(mesh, P("data")))
    step = jax.jit(jax.grad(amp(loss, level="O2"))) if outside else amp_jit(jax.grad(loss), level="O2")
    with hopper.as_target(), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        hlo = hopper.compile_lowered(step.trace(w, x).lower(lowering_platforms=("cuda",))).as_text()
    assert set(re.findall(r"= \((\w+)\[(?:64,3,3,64|3,3,64,64)\].*cudnn\$conv", hlo)) == {"bf16"}
    assert set(re.findall(r"= \(?(\w+)\[\d.* (?:all-reduce|reduce-scatter)(?:-start)?\(", hlo)) == {"f32"}
