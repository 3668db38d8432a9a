"""The fused loss on eight devices."""

import jax
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.transforms.patterns.swapping import assert_close, quickly
from tests.transforms.patterns.test_cross_entropy import (
    SPELLINGS,
    D,
    assert_fused,
    data,
    integer,
    logits,
    mean_loss,
    of_logits,
    swapped,
)

pytestmark = pytest.mark.skipif(jax.device_count() != 8, reason="needs eight devices")


def sharded(args, x, w, kind=AxisType.Auto):
    mesh = Mesh(np.array(jax.devices()), ("devices",), axis_types=(kind,))
    specs = {"x": P(*x), "w": P(None, w), "b": P(w)}, P(*x)
    return jax.device_put(args, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def constrained(p, y):
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("devices",)), P(None, None, "devices"))
    return integer(lax.with_sharding_constraint(logits(p), sharding), y).mean()


def flattened(p, y):
    return integer(p["x"].reshape(-1, D) @ p["w"], y.ravel()).mean()


@pytest.mark.parametrize(
    "loss, shape, x, w",
    [
        (mean_loss, (8, 7), ["devices"], None),
        (mean_loss, (32, 2), ["devices"], None),
        (flattened, (8, 7), ["devices"], None),
        (mean_loss, (2, 32), [None, "devices"], None),
        (mean_loss, (2, 7), [], "devices"),
        (constrained, (2, 7), [], "devices"),
    ],
    ids=["batch", "short_rows", "flattened", "sequence", "vocabulary", "constraint"],
)
def test_sharding(loss, shape, x, w):
    args, step = data(*shape, words=200), jax.value_and_grad(loss)
    fn = swapped(step)
    compiled = quickly(fn).lower(*sharded(args, x, w)).compile()
    assert fn.count("cross_entropy_pullback") == 1
    assert_close(compiled(*sharded(args, x, w)), quickly(step)(*args))
    assert w or not any(op in compiled.as_text() for op in ("all-gather", "all-to-all", "collective-permute"))


@pytest.mark.parametrize("x, w", [(["devices"], None), ([], "devices")], ids=["batch", "vocabulary"])
def test_explicit_sharding(x, w):
    args, loss = data(8, words=40), SPELLINGS["z_loss"]
    if w:
        loss = of_logits(lambda z, y: optax.softmax_cross_entropy(z, jax.nn.one_hot(y, 40)).mean())
    want = quickly(jax.value_and_grad(loss))(*args)
    placed = sharded(args, x, w, AxisType.Explicit)
    outside, inside = swapped(jax.value_and_grad(loss)), swapped(loss)
    with jax.set_mesh(placed[1].sharding.mesh):
        compiled = quickly(lambda *a: (outside(*a), jax.value_and_grad(inside)(*a))).lower(*placed).compile()
    assert_close(compiled(*placed), (want, want))
    assert outside.count("cross_entropy_pullback") == inside.count("cross_entropy") == 1
    assert w or "all-gather" not in compiled.as_text()


def test_shard_map():
    mesh = Mesh(np.array(jax.devices()), ("devices",))
    specs = {"x": P("devices"), "w": P(), "b": P()}

    def mean(p, y):
        return lax.pmean(SPELLINGS["ignored"](p, y), "devices")

    def mapped(fn, out_specs):
        return jax.shard_map(fn, mesh=mesh, in_specs=(specs, P("devices")), out_specs=out_specs)

    args = data(8)
    want = quickly(jax.value_and_grad(mapped(mean, P())))(*args)
    for step in mapped(jax.value_and_grad(mean), (P(), specs)), jax.value_and_grad(mapped(mean, P())):
        fn = swapped(step)
        assert_close(quickly(fn)(*args), want)
        assert_fused(fn)
    assert_close(quickly(jax.value_and_grad(swapped(mapped(mean, P()))))(*args), want)
