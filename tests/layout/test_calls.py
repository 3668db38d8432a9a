"""The layout is carried through loops, branches, remat, custom derivatives and meshes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from ampjax.layout import autotune
from tests.layout.helpers import (
    SHAPE,
    assert_close,
    channel_axes,
    check,
    conv,
    loss_of,
    nodes,
    normal,
    transposes,
)

X, W = normal(*SHAPE), normal(4, 4, 3, 3) / 6


def layer(x, w):
    return jnp.tanh(conv(x, w=w))


# None of these rules is the true derivative, and each depends on where the channels are.
@jax.custom_jvp
def odd_jvp(x):
    return jnp.sin(x)


odd_jvp.defjvps(lambda t, out, x: jnp.cumsum(t * out * x, 1))


@jax.custom_vjp
def odd_vjp(x, scale):
    return x * scale, jnp.argmax(x, 1)


odd_vjp.defvjp(
    lambda x, scale: (odd_vjp(x, scale), (x, x.sum(2))),
    lambda res, g: (jnp.flip(g[0], 1) * res[0] + res[1][:, :, None], g[0].sum()),
)


@jax.custom_vjp
def recomputed(x, w):
    return layer(x, w)


recomputed.defvjp(lambda x, w: (layer(x, w), (x, w)), lambda res, g: jax.vjp(layer, *res)[1](2 * g))


@jax.custom_jvp
def masked(x, mask):
    return x * mask, ~mask


masked.defjvp(lambda args, t: (masked(*args), (3 * t[0] * args[1], np.zeros(SHAPE, jax.dtypes.float0))))


def scan_with_outputs(x, w):
    last, each = lax.scan(lambda h, _: (layer(h, w) + x, h), x, length=3)
    return lax.scan(lambda h, skip: (layer(h + skip, w), None), last, each, reverse=True)[0]


CALLS = {
    "jit": jax.jit(layer),
    "scan": lambda x, w: lax.scan(lambda h, w: (layer(h, w), None), x, jnp.stack([w, -w]))[0],
    "scan with outputs": scan_with_outputs,
    "scan that swaps": lambda x, w: sum(
        lax.scan(lambda c, _: ((c[1], layer(c[0], w)), None), (x, x), length=3)[0]
    ),
    "cond": lambda x, w: lax.cond(w[0, 0, 0, 0] > 0, layer, lambda x, w: x, x, w),
    "switch": lambda x, w: lax.switch(jnp.argmax(w[0, 0, 0]), [layer, lambda x, w: x, lambda x, w: -x], x, w),
    "remat": jax.checkpoint(layer),
    "remat in scan": lambda x, w: lax.scan(lambda h, _: (jax.checkpoint(layer)(h, w), None), x, length=2)[0],
    "custom_jvp": lambda x, w: odd_jvp(x),
    "custom_jvp of booleans": lambda x, w: sum(masked(x, x > 0)),
    "custom_vjp": lambda x, w: odd_vjp(x, w[0, 0, 0, 0])[0],
    "custom_vjp of a convolution": recomputed,
    "custom_vjp in scan": lambda x, w: lax.scan(lambda h, _: (recomputed(h, w), None), x, length=2)[0],
}


def around(call):
    return lambda x, w: layer(call(layer(x, w), w), w)


def images(shapes):
    return [shape for shape in shapes if np.prod(shape) >= X.size]


@pytest.mark.parametrize("name", CALLS)
def test_the_layout_is_carried_through(name):
    fn = around(CALLS[name])
    check(fn, X, W)
    assert channel_axes(autotune(fn, "NHWC"), X, W) == {3}
    assert len(transposes(autotune(fn, "NHWC"), X, W)) == 2


@pytest.mark.parametrize("name", CALLS)
def test_it_is_carried_through_the_backward_pass_on_either_side_of_grad(name):
    def loss(w, x):
        return (around(CALLS[name])(x, w) ** 2).sum()

    for gradient in autotune(jax.grad(loss), "NHWC"), jax.grad(autotune(loss, "NHWC")):
        assert channel_axes(gradient, W, X) == {3}
        assert images(transposes(gradient, W, X)) == [SHAPE]


def test_while():
    def loop(x, w):
        return lax.while_loop(lambda h: jnp.abs(h - x)[:, 1].max() < 0.1, lambda h: layer(h, w), x)

    tuned = autotune(around(loop), "NHWC")
    assert_close(jax.jit(tuned)(X, W), around(loop)(X, W))
    assert len(transposes(tuned, X, W)) == 2
    batched = jax.vmap(around(loop), (0, None))
    assert_close(jax.jit(autotune(batched, "NHWC"))(np.stack([X, -X]), W), batched(np.stack([X, -X]), W))


def test_scanning_over_an_axis_that_would_have_to_move():
    def rows(x, w):
        return lax.scan(lambda c, plane: (c + plane, c), x[:, 0], x.swapaxes(0, 1))[1].swapaxes(0, 1)

    check(around(rows), X, W)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x, w: jax.jvp(f, (x, w), (x, w)),
        lambda f: jax.grad(lambda x, w: (jax.grad(loss_of(f))(x, w) ** 2).sum(), 1),
        lambda f: lambda x, w: jax.vmap(jax.grad(loss_of(f)), (0, None))(jnp.stack([x, -x]), w),
        lambda f: jax.grad(loss_of(jax.checkpoint(jax.jit(f)))),
    ],
)
def test_custom_rules_under_other_transformations(transform):
    fn = around(lambda x, w: odd_jvp(jax.nn.relu(x)))
    expected = jax.jit(transform(fn))(X, W)
    assert_close(jax.jit(transform(autotune(fn, "NHWC")))(X, W), expected)
    assert_close(jax.jit(autotune(transform(fn), "NHWC"))(X, W), expected)


def test_a_custom_vjp_can_be_differentiated_twice_and_vmapped():
    def penalty(fn):
        each = jax.vmap(jax.grad(loss_of(fn)), (0, None))
        return jax.jit(jax.grad(lambda w: (each(np.stack([X, -X]), w) ** 2).sum()))(W)

    fn = around(CALLS["custom_vjp"])
    assert_close(penalty(autotune(fn, "NHWC")), penalty(fn))


def test_callbacks_and_refs_see_the_written_layout():
    seen = []

    def fn(x, w):
        ref = jax.new_ref(layer(x, w))
        ref[:, 1] = x[:, 0]
        jax.debug.callback(seen.append, layer(ref[...], w))

    jax.jit(fn)(X, W), jax.jit(autotune(fn, "NHWC"))(X, W)
    jax.effects_barrier()
    np.testing.assert_allclose(*seen, atol=1e-5)


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("batch", "model"), (kind, kind), devices=jax.devices("cpu")[:4])


def test_explicit_shardings():
    def fn(x, w):
        y = jax.nn.relu(conv(x, w=w, out_sharding=P("batch")))
        y = jax.sharding.reshard(y, P("batch", "model"))
        y = (y - y.mean((2, 3), keepdims=True)).repeat(2, 3, out_sharding=P("batch", "model"))
        return conv(jax.sharding.reshard(y, P("batch")), w=w, out_sharding=P("batch", None, "model"))

    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        x, w = jax.device_put(X, P("batch")), jax.device_put(W, P())
        assert_close(jax.jit(autotune(fn, "NHWC"))(x, w), jax.jit(fn)(x, w))
        assert len(transposes(autotune(fn, "NHWC"), x, w)) == 2

        def loss(w, x):
            return (jax.nn.relu(conv(odd_vjp(conv(x, w=w), 2.0)[0], w=w)) ** 2).mean()

        expected = jax.jit(jax.grad(loss, 1))(w, x)
        assert_close(jax.jit(jax.grad(autotune(loss, "NHWC"), 1))(w, x), expected)
        assert_close(jax.jit(autotune(jax.grad(loss, 1), "NHWC"))(w, x), expected)


def test_a_sharding_constraint_follows_its_axes():
    sharding = NamedSharding(mesh_of(AxisType.Auto), P("batch", "model", P.UNCONSTRAINED))
    fn = around(lambda x, w: lax.with_sharding_constraint(x, sharding))
    check(fn, X, W)
    (constraint,) = (n for n in nodes(autotune(fn, "NHWC"), X, W) if n.name == "sharding_constraint")
    assert constraint.params["sharding"].spec == P("batch", P.UNCONSTRAINED, None, "model")


def test_a_jit_with_shardings_keeps_its_edges():
    sharding = NamedSharding(mesh_of(AxisType.Auto), P("batch", "model"))
    check(around(jax.jit(layer, out_shardings=sharding)), X, W)


def test_shard_map():
    @functools.partial(
        jax.shard_map, mesh=mesh_of(AxisType.Auto), in_specs=(P("batch"), P()), out_specs=P("batch")
    )
    def fn(x, w):
        y = jax.nn.relu(layer(x, w))
        return recomputed(y - lax.pmean(y, "batch"), lax.pcast(w, "batch", to="varying"))

    check(fn, X, W)
    assert channel_axes(autotune(fn, "NHWC"), X, W) == {3}
    assert len(transposes(autotune(fn, "NHWC"), X, W)) == 2
