"""A transformer block's step on eight devices, beside jax.jit."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from ampjax import amp, amp_jit, ops
from tests.support import Draws, decisions, in_two_processes, op_types, rel_error

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")

D = Draws()
X, LABELS = D.normal(8, 32, 64), D.integers(256, 8, 32)
PARAMS = {"qkv": D.normal(3, 64, 4, 16) / 8, "out": D.normal(4, 16, 64) / 8, "head": D.weight(64, 256)}
SPECS = {
    "data": {"qkv": P(), "out": P(), "head": P()},
    "fully sharded": {"qkv": P(None, "data"), "out": P(None, None, "data"), "head": P("data")},
    "tensor": {"qkv": P(None, None, "model"), "out": P("model"), "head": P(None, "model")},
}


def mesh(kind):
    return jax.make_mesh((4, 2), ("data", "model"), axis_types=(kind, kind))


def loss(params, x, labels):
    q, k, v = (jnp.einsum("btd,dhe->bthe", jax.nn.standardize(x), w) for w in params["qkv"])
    x += jnp.einsum("bthe,hed->btd", jax.nn.dot_product_attention(q, k, v, is_causal=True), params["out"])
    return optax.softmax_cross_entropy_with_integer_labels(x @ params["head"], labels).mean()


def gathers(compiled):
    return len(re.findall(r" all-gather(?:-start)?\(", compiled.as_text()))


@pytest.mark.parametrize("fuse", ["auto", True])
@pytest.mark.parametrize("name", SPECS)
def test_automatic_axes(name, fuse):
    def put(x, spec):
        return jax.device_put(x, NamedSharding(mesh(AxisType.Auto), spec))

    args = jax.tree.map(put, PARAMS, SPECS[name]), put(X, P("data")), put(LABELS, P("data"))
    step = jax.value_and_grad(loss)
    plain, mixed = (jit(step).lower(*args).compile() for jit in (jax.jit, amp_jit(level="O2", fuse=fuse)))
    assert rel_error(mixed(*args), jax.jit(step)(PARAMS, X, LABELS)) < 3e-2
    assert gathers(mixed) <= gathers(plain)
    for got, want in zip(*(jax.tree.leaves(f(*args)) for f in (mixed, plain)), strict=True):
        assert got.sharding.is_equivalent_to(want.sharding, want.ndim)


@pytest.mark.parametrize("name", SPECS)
def test_explicit_axes(name):
    def typed(params, x, labels):
        if name == "fully sharded":
            params = jax.reshard(params, P())
        q, k, v = (jnp.einsum("btd,dhe->bhte", jax.nn.standardize(x), w) for w in params["qkv"])
        mixed = jax.nn.softmax(q @ k.mT / 4) @ v
        x += jnp.einsum("bhte,hed->btd", mixed, params["out"], out_sharding=P("data"))
        return -(jax.nn.log_softmax(x @ params["head"]) * jax.nn.one_hot(labels, 256)).sum(-1).mean()

    step = jax.value_and_grad(typed)
    with jax.set_mesh(mesh(AxisType.Explicit)):
        args = jax.device_put((PARAMS, X, LABELS), (SPECS[name], P("data"), P("data")))
        mixed = amp_jit(step, level="O2", fuse=True)
        assert [d.op for d in decisions(mixed, *args) if d.choice == "fused"] == [
            "attention",
            "cross_entropy",
        ]
        plain, mixed = (f.lower(*args).compile() for f in (jax.jit(step), mixed))
        assert rel_error(mixed(*args), plain(*args)) < 3e-2
    assert gathers(mixed) <= gathers(plain) and mixed.out_info == plain.out_info


@pytest.mark.parametrize("outside", [False, True])
def test_a_sharded_weight_is_gathered_in_half_and_its_gradient_summed_in_float32(outside):
    @jax.shard_map(mesh=mesh(AxisType.Auto), in_specs=P("data"), out_specs=P())
    def sharded(w, x):
        return lax.pmean(jnp.tanh(x @ lax.all_gather(w, "data", tiled=True)).std(), "data")

    grad = jax.grad(amp(sharded, level="O2")) if outside else amp(jax.grad(sharded), level="O2")
    args = PARAMS["head"], X
    assert op_types(grad, *args, names={"all_gather"}) == [("bfloat16", "bfloat16")]
    assert op_types(grad, *args, names={"reduce_scatter"}) == [("float32", "float32")]
    assert rel_error(jax.jit(grad)(*args), jax.jit(jax.grad(sharded))(*args)) < 2e-2


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("activation", [jax.nn.gelu, lambda x: x], ids=["float32", "half"])
def test_a_bias_gradient_gathers_no_cotangent(kind, activation):
    def layers(w, bias, x):
        return jnp.square(activation(x @ w + bias) @ w.T).sum()

    with jax.set_mesh(mesh(kind)):
        args = PARAMS["head"], D.normal(256), jax.device_put(X, P("data"))
        mixed = jax.jit(jax.grad(amp(layers, level="O2"), (0, 1))).lower(*args).compile()
        assert gathers(mixed) == 0
        assert rel_error(mixed(*args), jax.jit(jax.grad(layers, (0, 1)))(*args)) < 2e-2


@pytest.mark.parametrize("specs", [(P(None, "data"), P()), (P(), P(None, None, None, "data"))], ids=str)
def test_attention_split_by_queries_or_features_under_explicit_axes(specs):
    def written(q, v):
        return jnp.einsum("bhts,bshe->bthe", jax.nn.softmax(jnp.einsum("bthe,bshe->bhts", q, keys)), v)

    keys = D.normal(2, 16, 2, 16) / 4
    with jax.set_mesh(mesh(AxisType.Explicit)):
        args = jax.device_put((keys + 1, keys - 1), specs)
        assert rel_error(amp_jit(written, fuse=True)(*args), jax.jit(written)(*args)) < 2e-2
        direct = jax.jit(jax.grad(lambda q, v: ops.attention(q, keys, v, scale=1).sum(), 1))(*args)
    assert rel_error(direct, jax.grad(lambda q, v: written(q, v).sum(), 1)(keys + 1, keys - 1)) < 1e-5


@pytest.mark.parametrize("outside", [False, True])
def test_a_sequence_axis_of_one_device_leaves_attention_fused(outside):
    spec = P("data", "sequence")

    def attend(q, k, v):
        scores = jnp.einsum("bthe,bshe->bhts", q, k, out_sharding=P("data", None, "sequence"))
        return jnp.einsum("bhts,bshe->bthe", jax.nn.softmax(scores), v, out_sharding=spec).std()

    with jax.set_mesh(jax.make_mesh((2, 1), tuple(spec), axis_types=(AxisType.Explicit,) * 2)):
        args = jax.device_put(tuple(D.normal(3, 2, 16, 2, 16) / 2), spec)
        plain = jax.grad(attend, (0, 1, 2))
        mixed = amp_jit(attend if outside else plain, fuse=True)
        assert ("attention", "fused") in {(d.op, d.choice) for d in decisions(mixed, *args)}
        got = jax.jit(jax.grad(mixed, (0, 1, 2)) if outside else mixed)(*args)
        assert rel_error(got, jax.jit(plain)(*args)) < 3e-2 and got[1].sharding.spec[:2] == spec[:2]


def pooled(w, x, **options):
    y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), **options)
    return lax.reduce_window(y, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID").sum()


@pytest.mark.parametrize(
    ("fn", "spec"),
    [
        (lambda w, x: pooled(w, x, out_sharding=P("data")), P(None, None, None, "data")),
        (
            jax.shard_map(lambda *a: lax.psum(pooled(*a), "data"), in_specs=(P(), P("data")), out_specs=P()),
            P(),
        ),
    ],
    ids=["fully sharded", "shard_map"],
)
def test_a_pooled_convolution_with_grad_outside(fn, spec):
    with jax.set_mesh(mesh(AxisType.Explicit)):
        args = jax.device_put((D.normal(1, 1, 16, 16), D.normal(4, 8, 8, 16)), (spec, P("data")))
        got = jax.jit(jax.grad(amp(fn, dtype="float16")))(*args)
        assert rel_error(got, jax.jit(jax.grad(fn))(*args)) < 0.1


def test_an_explicit_reshard_moves_half():
    def fn(w, x):
        return jnp.tanh(x @ jax.reshard(w, P())).std()

    with jax.set_mesh(mesh(AxisType.Explicit)):
        args = jax.device_put((PARAMS["head"], X), P("data"))
        grad = amp_jit(jax.grad(fn), level="O2")
        assert {t.result for t in op_types(grad, *args, names={"reshard"})} == {"bfloat16", "float32"}
        got, want = grad(*args), jax.jit(jax.grad(fn))(*args)
        assert got.sharding == want.sharding and rel_error(got, want) < 2e-2


def test_two_processes_emit_one_program_and_skip_the_same_steps(tmp_path):
    script = """
import hashlib, numpy as np, jax.numpy as jnp
from ampjax import LossScale, amp_jit
mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
rows = jax.NamedSharding(mesh, jax.P("data"))

def loss(w, x):
    for _ in range(2):
        h = jax.nn.standardize(x) @ w
        x += jax.nn.gelu(jax.nn.softmax(h @ h.mT / 8) @ h) @ w
    return -jax.nn.log_softmax(x @ w)[..., 0].mean()

step = amp_jit(lambda s, w, x: s.value_and_grad(loss)(w, x)[1:], level="O2", fuse=True)
scale, w, skipped = LossScale(), np.eye(64, dtype="float32"), []
for i in range(3):
    x = np.full((1, 64, 64), np.nan if (i, me) == (1, 1) else 1, "float32")
    x = jax.make_array_from_process_local_data(rows, x)
    _, scale = step(scale, w, x)
    skipped.append(bool(scale.skipped))
print("result:", skipped, hashlib.sha256(step.lower(scale, w, x).as_text().encode()).hexdigest())
"""
    first, second = (output.partition("result: ")[2] for output in in_two_processes(script, tmp_path))
    assert first == second and first.startswith("[False, True, False]")


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_values_may_cross_into_and_out_of_auto_axes_in_half(level):
    inner = jax.sharding.auto_axes(lambda h, w: jnp.tanh(h @ w) @ w, out_sharding=P("data"))
    step = jax.grad(lambda w, x: jnp.square(inner(jnp.tanh(x @ w), w) @ w).sum(), 1)
    with jax.set_mesh(mesh(AxisType.Explicit)):
        args = jax.device_put((PARAMS["head"][:, :64], X), (P(), P("data")))
        assert 0 < rel_error(amp_jit(step, level=level)(*args), jax.jit(step)(*args)) < 3e-2
