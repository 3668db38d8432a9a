"""Matmuls that leave a scan."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from ampjax import amp, amp_jit, amp_scope, explain
from ampjax.core.primitives import PRODUCTS
from tests.support import Draws, equations, rel_error

T, B, N = 6, 8, 64
D = Draws()
PARAMS = {name: D.weight(N, N) for name in ("in", "state", "out")} | {"bias": D.normal(N)}
XS = D.normal(T, B, N)


def cell(p, h, x):
    return jnp.tanh(x @ p["in"] + h @ p["state"] + p["bias"])


def scanned(step, **options):
    return lambda p, xs: lax.scan(lambda h, x: step(p, h, x), xs[0], xs, **options)


def rnn(p, h, x):
    h = cell(p, h, x)
    return h, jnp.tanh(h @ p["out"])


def tied(p, h, x):
    h = jnp.tanh(x @ p["in"].T + jnp.tanh(h @ p["state"]) @ p["state"]) + p["state"][0]
    return h, h


def attending(p, xs):
    def step(h, x):
        h = (
            cell(p, h, x)
            + jnp.einsum("bs,bsn->bn", jnp.tanh(jnp.einsum("bn,bsn->bs", h, memory) / 8), memory) / 8
        )
        return h, h

    memory = jnp.tile(xs.swapaxes(0, 1), (1, 4, 1)) @ p["out"]
    return lax.scan(step, xs[0], xs)


def with_integers(p, xs):
    def step(state, x):
        h = cell(p, state[0], p["out"][x[1]] + x[0])
        return (h, state[1] + 1), (h * state[1], 2.0, x[0])

    (h, _), ys = lax.scan(step, (xs[0], 0), (xs, jnp.arange(T * B).reshape(T, B)))
    return h, ys


MODELS = {
    "rnn": scanned(rnn),
    "reversed": scanned(rnn, reverse=True, unroll=2),
    "one row": lambda p, xs: scanned(rnn)(p, xs[:, 0]),
    "each example": lambda p, xs: jax.vmap(scanned(rnn), (None, 1))(p, xs),
    "tied": scanned(tied),
    "attending": attending,
    "integers": with_integers,
    "nested": lambda p, xs: lax.scan(lambda h, x: scanned(rnn)(p, xs + h + x), xs[0], xs[:4]),
    "ragged": scanned(
        lambda p, h, x: rnn(p, h, lax.ragged_dot(x, jnp.stack([p["in"], p["out"]]), np.int32([3, 5])))
    ),
    "in a checkpoint": jax.checkpoint(scanned(rnn)),
}


def loss_of(model):
    return lambda p, xs: sum(jnp.square(y - 0.3).sum() for y in jax.tree.leaves(model(p, xs)))


def products_in_loops(fn, *args):
    """The number of matmuls in each scan."""
    bodies = (e.params["jaxpr"] for e in equations(jax.jit(fn), *args) if e.primitive.name == "scan")
    runs = ((jax.extend.core.jaxpr_as_fun(body), *body.in_avals) for body in bodies)
    return sorted(sum(e.primitive.name in PRODUCTS for e in equations(*run)) for run in runs)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("options", "error"), [({"level": "O0", "fuse": True}, 2e-5), ({"level": "O2"}, 3e-2)]
)
def test_values_and_gradients_in_both_positions(name, options, error):
    loss = loss_of(MODELS[name])
    step = jax.value_and_grad(loss, (0, 1))
    want = jax.jit(step)(PARAMS, XS)
    for got in amp(step, **options), jax.value_and_grad(amp(loss, **options), (0, 1)):
        assert rel_error(jax.jit(got)(PARAMS, XS), want) < error


def test_only_the_recurrent_matmul_stays_in_each_direction():
    loss = loss_of(MODELS["rnn"])
    assert products_in_loops(jax.grad(loss, (0, 1)), PARAMS, XS) == [3, 6]
    assert products_in_loops(amp(loss), PARAMS, XS) == [1]
    for step in amp(jax.grad(loss, (0, 1))), jax.grad(amp(loss), (0, 1)):
        assert products_in_loops(step, PARAMS, XS) == [1, 1]
    assert "2 loop_matmul" in str(explain(amp_jit(loss), PARAMS, XS))


@pytest.mark.parametrize("kind", [nn.OptimizedLSTMCell, nn.GRUCell])
def test_flax_cells(kind):
    model = nn.RNN(kind(128), time_major=True)
    params, loss = model.init(jax.random.key(0), XS), loss_of(model.apply)
    recurrent = 1 if kind is nn.OptimizedLSTMCell else 3
    for step in amp(jax.grad(loss), level="O2"), jax.grad(amp(loss, level="O2")):
        assert products_in_loops(step, params, XS) == [recurrent, recurrent]
        assert rel_error(jax.jit(step)(params, XS), jax.jit(jax.grad(loss))(params, XS)) < 3e-2


def test_inside_a_shard_map():
    mesh, split = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,)), jax.P(None, "batch")

    def sharded(fn):
        def total(p, xs):
            return lax.psum(fn(p, xs), "batch")

        return jax.grad(jax.shard_map(total, mesh=mesh, in_specs=(jax.P(), split), out_specs=jax.P()))

    loss, options = loss_of(MODELS["rnn"]), {"level": "O0", "fuse": True}
    for step in amp(sharded(loss), **options), sharded(amp(loss, **options)):
        assert rel_error(jax.jit(step)(PARAMS, XS), jax.grad(loss)(PARAMS, XS)) < 2e-5


def twice(fn):
    return jax.grad(lambda p, xs: sum(jnp.square(g).sum() for g in jax.tree.leaves(jax.grad(fn)(p, xs))))


TRANSFORMS = {
    "twice": twice,
    "forward": lambda fn: lambda *args: jax.jvp(fn, args, args),
    "hessian product": lambda fn: lambda *args: jax.jvp(jax.grad(fn), args, args),
    "frozen weights": lambda fn: jax.grad(fn, 1),
    "one weight": lambda fn: lambda p, xs: jax.grad(lambda w: fn(p | {"state": w}, xs))(p["state"]),
    "per example": lambda fn: jax.vmap(jax.grad(fn), (None, 1)),
    "twice in a scan": lambda fn: twice(
        lambda p, xs: lax.map(lambda xs: fn(p, xs), jnp.stack([xs, -xs])).sum()
    ),
    "ensemble": lambda fn: (
        lambda p, xs: jax.vmap(jax.grad(fn), (0, None))(jax.tree.map(lambda w: jnp.stack([w, -w]), p), xs)
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(
    ("options", "error"), [({"level": "O0", "fuse": True}, 1e-4), ({"level": "O2"}, 5e-2)]
)
def test_other_derivatives_from_outside(name, options, error):
    loss = loss_of(MODELS["rnn"])
    got, want = (jax.jit(TRANSFORMS[name](fn))(PARAMS, XS) for fn in (amp(loss, **options), loss))
    assert rel_error(got, want) < error


def test_a_total_that_is_read_on_the_way_stays_in_the_loop():
    def fast_weights(p, xs):
        def step(w, x):
            return w + x.T @ x / 64, jnp.tanh(x @ w)

        def running(w, x):
            w += x.T @ x
            return w, w[0]

        return lax.scan(step, p["state"], xs), lax.scan(running, p["state"], xs)

    fn = amp(fast_weights, level="O0", fuse=True)
    assert products_in_loops(fn, PARAMS, XS) == [1, 2]
    assert rel_error(jax.jit(fn)(PARAMS, XS), fast_weights(PARAMS, XS)) < 1e-5


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn"])
def test_a_term_is_rounded_before_it_is_summed(dtype):
    def total(xs):
        def step(total, x):
            return total + (x.T @ x).astype(dtype).astype(total.dtype), None

        return lax.scan(step, jnp.zeros((N, N)), xs)[0]

    xs = 4 * jnp.abs(D.normal(1000, 1, N))
    assert rel_error(amp_jit(total, level="O0", fuse=True)(xs), jax.jit(total)(xs)) < 1e-5


def test_a_backward_rule_on_a_weight_sees_each_step():
    clipped = jax.custom_vjp(lambda w: w)
    clipped.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))
    loss = loss_of(scanned(lambda p, h, x: rnn(jax.tree.map(clipped, p), h, x)))
    got = jax.jit(jax.grad(amp(loss, level="O0", fuse=True)))(PARAMS, XS)
    assert rel_error(got, jax.grad(loss)(PARAMS, XS)) < 1e-5


def test_forward_mode_keeps_no_step_of_a_loop_that_keeps_none():
    def iterate(w):
        return lax.fori_loop(0, 1000, lambda i, h: jnp.tanh(h @ w), XS[0])

    tangent = jax.jit(lambda w: jax.jvp(amp(iterate), [w], [w]))
    assert tangent.lower(PARAMS["state"]).compile().memory_analysis().temp_size_in_bytes < 100 * XS[0].nbytes


def test_a_loop_that_is_there_to_save_memory_stays():
    def chunks(w, xs):
        return lax.map(lambda x: jnp.tanh(x @ w).sum(), xs)

    def accumulated(w, xs):
        def step(total, x):
            return total + jax.grad(lambda w: jnp.tanh(x @ w).sum())(w), None

        return lax.scan(step, jnp.zeros_like(w), xs)[0]

    w = D.weight(N, 16 * N)
    assert products_in_loops(amp(chunks), w, XS) == [1]
    assert products_in_loops(amp(accumulated), w, XS) == [2]


@pytest.mark.parametrize(("examples", "products"), [(2, 1), (100, 3)])
def test_rows_that_a_vmap_adds_are_counted(examples, products):
    def counted(p, xs):
        def step(state, x):
            h, y = rnn(p, state[0], x)
            return (h, state[1] + 1), y

        return lax.scan(step, (xs[0], 0), xs)

    def mapped(fn):
        return jax.vmap(fn, (None, 0), ((0, None), 0))

    xs = D.normal(examples, T, N)
    fn = mapped(amp_jit(counted, level="O0", fuse=True))
    assert products_in_loops(mapped(amp_jit(counted)), PARAMS, xs) == [products]
    assert rel_error(fn(PARAMS, xs), mapped(counted)(PARAMS, xs)) < 1e-5


def test_a_linear_loop_can_be_transposed():
    def smooth(xs):
        return lax.scan(lambda h, x: (h / 2 + x @ PARAMS["in"],) * 2, 0 * XS[0], xs)[1]

    got, want = (jax.linear_transpose(fn, XS)(XS) for fn in (amp_jit(smooth, level="O0", fuse=True), smooth))
    assert rel_error(got, want) < 1e-5


def test_what_is_left_as_written():
    def scoped(p, h, x):
        with amp_scope("O0"):
            return rnn(p, h, x)

    assert products_in_loops(amp(scanned(scoped)), PARAMS, XS) == [3]
    assert products_in_loops(amp(scanned(rnn), fuse=False), PARAMS, XS) == [3]
    assert products_in_loops(amp(scanned(rnn), dtype="float16"), PARAMS, XS) == [3]
    assert products_in_loops(amp(scanned(rnn)), PARAMS, D.normal(T, 8 * N, N)) == [3]
