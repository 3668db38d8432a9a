import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from ampjax.ops import convolution_sum
from tests.support import Draws, rel_error


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize(
    "summed, features, result",
    [("data", None, P()), (("data", "model"), None, P("data")), ("data", "model", P("data", "model"))],
)
def test_the_parts_add_up_and_are_sharded_as_asked(summed, features, result):
    x, w = (jnp.bfloat16(Draws().normal(*shape)) for shape in [(4, 8, 5, 5), (6, 8, 3, 3)])
    want = lax.conv(x.astype(float), w.astype(float), (1, 1), "VALID")
    with jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"), (AxisType.Explicit,) * 2)):
        x, w = jax.device_put((x, w), (P(None, summed), P(features, summed)))
        conv = jax.make_jaxpr(
            lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "VALID", out_sharding=result)
        )
        params = conv(x, w).eqns[-1].params
        got = jax.jit(lambda x, w: convolution_sum.convolve(x, w, params))(x, w)
        assert got.sharding.is_equivalent_to(jax.NamedSharding(x.sharding.mesh, result), 4)
    assert rel_error(got, want) < 4e-3
