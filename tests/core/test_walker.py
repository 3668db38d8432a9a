"""Every kind of call survives the trip, with the products inside it narrowed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
from jax.experimental import io_callback
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from ampjax import amp, amp_jit
from tests.support import Draws, equations, op_types, operand_dtypes, rel_error

X, W = jnp.asarray(Draws(0).normal(128, 32)), jnp.asarray(Draws(1).weight(32, 32))
OFFSET = np.linspace(0, 1, 32, dtype=np.float32)


def layer(x, w):
    return jnp.tanh(x @ w + OFFSET)


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((jax.device_count(),), ("data",), axis_types=(kind,))


@jax.custom_jvp
def doubled_tangent(x, w):
    return layer(x, w)


@doubled_tangent.defjvp
def _(primals, tangents):
    out, tangent = jax.jvp(layer, primals, tangents)
    return out, 2 * tangent


@jax.custom_vjp
def reversed_gradient(x, w):
    return layer(x, w)


reversed_gradient.defvjp(lambda x, w: (layer(x, w), (x, w)), lambda saved, g: jax.vjp(layer, *saved)[1](-g))


def with_ref(x, w):
    total = jax.new_ref(jnp.zeros_like(x))

    def body(i, _):
        total[...] += layer(x * i, w)

    lax.fori_loop(0, 3, body, None)
    return total[...]


def sharded(x, w):
    def body(x, w):
        return layer(x, w) + lax.pmean(x, "data")

    return jax.shard_map(body, mesh=mesh(), in_specs=(P("data"), P()), out_specs=P("data"))(x, w)


CALLS = {
    "jit": jax.jit(layer),
    "jit with shardings": lambda x, w: jax.jit(layer, out_shardings=NamedSharding(mesh(), P("data")))(x, w),
    "scan over time": lambda x, w: lax.scan(lambda h, _: (layer(h, w), h), x, length=3, reverse=True),
    "scan over layers": lambda x, w: lax.scan(lambda h, w: (layer(h, w), None), x, jnp.stack([w, -w]))[0],
    "map": lambda x, w: lax.map(lambda rows: layer(layer(rows, w), w), jnp.stack([x, -x])),
    "cond": lambda x, w: lax.cond(x[0, 0] > 0, layer, lambda x, w: x @ w, x, w),
    "remat": jax.checkpoint(lambda x, w: layer(jax.jit(layer)(x, w), w)),
    "remat in scan": lambda x, w: lax.scan(jax.checkpoint(lambda h, _: (layer(h, w), None)), x, length=2)[0],
    "custom_jvp": doubled_tangent,
    "custom_vjp": reversed_gradient,
    "stop_gradient": lambda x, w: layer(x, w) * lax.stop_gradient(layer(x, -w)),
    "shard_map": sharded,
    "ref": with_ref,
}


def gradient(fn):
    return jax.grad(lambda x, w: sum((y**2).sum() for y in jax.tree.leaves(fn(x, w))), (0, 1))


@pytest.mark.parametrize("name", CALLS)
def test_o0_is_jit_bit_for_bit(name):
    for fn in CALLS[name], gradient(CALLS[name]):
        assert rel_error(amp_jit(fn, level="O0")(X, W), jax.jit(fn)(X, W)) == 0


@pytest.mark.parametrize("level, dtype", [("O1", "float16"), ("O2", "bfloat16"), ("O3", "bfloat16")])
@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_in_both_positions(name, level, dtype):
    fn, mixed = CALLS[name], functools.partial(amp, level=level, dtype=dtype)
    pairs = (mixed(fn), fn), (mixed(gradient(fn)), gradient(fn)), (gradient(mixed(fn)), gradient(fn))
    for got, want in pairs:
        assert rel_error(jax.jit(got)(X, W), jax.jit(want)(X, W)) < 3e-2
        assert set(operand_dtypes(got, X, W)) == {dtype}


def while_loop(x, w, steps):
    return lax.while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, layer(s[1], w)), (0, x))[1]


@pytest.mark.parametrize(
    "fn, steps", [(while_loop, 3), (jax.vmap(while_loop, (None, None, 0)), jnp.arange(3))]
)
def test_while(fn, steps):
    mixed = amp_jit(fn, level="O2")
    assert rel_error(mixed(X, W, steps), fn(X, W, steps)) < 2e-2
    assert operand_dtypes(mixed, X, W, steps) == ["bfloat16"]


def test_effects_run_once_in_order_and_see_float32():
    seen = []

    def fn(x, w):
        for i in range(3):
            x = layer(x, w) @ w
            io_callback(lambda y, i=i: seen.append((i, y.dtype)), None, x, ordered=True)
        return x @ w

    amp_jit(fn, level="O2")(X, W)
    jax.effects_barrier()
    assert seen == [(i, np.float32) for i in range(3)]


def test_a_ref_argument_is_updated():
    def fn(ref, w):
        ref[...] = ref[...] @ w

    ref = jax.new_ref(X)
    amp_jit(fn, level="O2")(ref, W)
    assert 0 < rel_error(ref[...], X @ W) < 1e-2


def test_an_unknown_primitive_gets_its_traced_dtype():
    def fn(x, w):
        return jax.pure_callback(lambda y: y + (y.dtype == np.float32), x, x @ w) @ w

    assert rel_error(amp_jit(fn, level="O3")(X, W), fn(X, W)) < 2e-2


def test_explicit_shardings_survive():
    with jax.set_mesh(mesh(AxisType.Explicit)):
        x, w = jax.device_put(X, P("data")), jax.device_put(W, P())

        def fn(x, w):
            return jax.nn.gelu(x @ w + OFFSET) @ w

        for got in amp_jit(gradient(fn), level="O2"), jax.jit(gradient(amp(fn, level="O2"))):
            want = jax.jit(gradient(fn))(x, w)
            assert [g.sharding for g in got(x, w)] == [g.sharding for g in want]
            assert rel_error(got(x, w), want) < 2e-2


def test_source_lines_and_scopes_survive():
    def fn(x, w):
        with jax.named_scope("head"):
            return jnp.arctan(x @ w)

    (eqn,) = (e for e in equations(amp(fn), X, W) if e.primitive.name == "atan")
    assert "head" in str(eqn.source_info.name_stack)
    line = fn.__code__.co_firstlineno + 2
    assert f"test_walker.py:{line}" in jax.extend.source_info_util.summarize(eqn.source_info)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("outside", [False, True])
def test_a_remat_policy_still_finds_dots(outside, dtype):
    def products(policy):
        def net(x, w):
            return layer(layer(x, w), w)

        remat = functools.partial(jax.checkpoint, policy=policy)
        mixed = functools.partial(amp, level="O2", dtype=dtype)
        return len(op_types(gradient(remat(mixed(net)) if outside else mixed(remat(net))), X, W))

    assert (products(jax.checkpoint_policies.dots_saveable), products(None)) == (6, 8)


def test_a_named_residual_is_saved_in_half(capsys):
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names("hidden"))
    def fn(x, w):
        return jnp.tanh(checkpoint_name(x @ w, "hidden")) @ w

    print_saved_residuals(amp(fn, level="O2"), X, W)
    computed = [line for line in capsys.readouterr().out.splitlines() if "argument" not in line]
    assert [line.split()[0] for line in computed] == ["bf16[128,32]"]


def test_a_long_program_needs_no_recursion():
    def fn(x, w):
        for _ in range(1200):
            x = lax.tanh(lax.dot(x, w))
        return x

    assert amp_jit(fn, level="O2").eval_shape(X, W).shape == X.shape


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_scan_saves_its_weight_once(dtype):
    mixed = amp(lambda x, w: lax.scan(lambda h, _: (layer(h, w), None), x, length=7)[0], dtype=dtype)
    saved = jax.tree.leaves(jax.eval_shape(lambda x, w: jax.vjp(mixed, x, w)[1], X, W))
    assert (7, *W.shape) not in [x.shape for x in saved]
