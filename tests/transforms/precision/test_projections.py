import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from ampjax import amp, amp_jit
from ampjax.core import devices
from tests.support import TRUE_ROUNDING, Draws, decisions, equations, rel_error

D = Draws()
X = D.normal(2, 512, 32)
PARAMS = {"in": D.weight(32, 256), "qkv": D.weight(256, 192), "bias": D.normal(192), "out": D.weight(64, 32)}
BIAS, SPLIT = "its bias is a row of its weight", "its weight is split"


@pytest.fixture(autouse=True)
def _on_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "cuda_capability", lambda: 9.0)


def heads(x):
    return x.reshape(2, 512, -1, 16)


def split(x, w, b):
    return map(heads, jnp.split(x @ w + b, 3, -1))


def grouped_without_bias(x, w, b):
    y = x @ w[:, :128]
    return heads(y[..., :64]), heads(y[..., 64:96]), heads(y[..., 96:])


def stacked(x, w, b):
    return (part.swapaxes(1, 2) for part in (b + x @ w).reshape(2, 512, 3, 4, 16).transpose(2, 0, 3, 1, 4))


def interleaved(x, w, b):
    return jnp.split((x @ w + b).reshape(2, 512, 4, 48), 3, -1)


def separate(x, w, b):
    w, b = w.reshape(256, 3, 4, 16), b.reshape(3, 4, 16)
    return (jnp.einsum("btd,dhe->bthe", x, w[:, i]) + b[i] for i in range(3))


def mapped(x, w, b):
    return map(heads, jnp.split(jax.vmap(jax.vmap(lambda x: w.T @ x + b))(x), 3, -1))


def by_position(x, w, b):
    return map(heads, jnp.split(x @ w + jnp.outer(jnp.linspace(-1, 1, 512), b), 3, -1))


def normalised(x, w, b):
    return map(jax.nn.standardize, split(x, w, b))


def model(project):
    def loss(params, x):
        q, k, v = project(jnp.tanh(x @ params["in"]), params["qkv"], params["bias"])
        return (
            (jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(2, 512, 64) @ params["out"]) * x
        ).sum()

    return loss


def rewrites(fn, **options):
    found = decisions(amp_jit(fn, level="O2", **options), PARAMS, X)
    return {d.reason for d in found if d.choice == "feeds attention"}


@pytest.mark.parametrize(
    "project, inside, reasons",
    [
        (split, True, {f"{BIAS} and {SPLIT}"}),
        (stacked, False, {f"{BIAS} and {SPLIT}"}),
        (mapped, True, {f"{BIAS} and {SPLIT}"}),
        (grouped_without_bias, False, {SPLIT}),
        (interleaved, False, {BIAS}),
        (separate, True, {BIAS}),
    ],
)
def test_each_spelling(project, inside, reasons):
    loss = model(project)
    assert rewrites(jax.grad(loss) if inside else loss) == reasons
    grad = amp(jax.grad(loss), level="O2") if inside else jax.grad(amp(loss, level="O2"))
    got = jax.jit(grad, compiler_options=TRUE_ROUNDING)(PARAMS, X)
    assert rel_error(got, jax.jit(jax.grad(loss))(PARAMS, X)) < 3e-2


@pytest.mark.parametrize("project", [by_position, normalised])
def test_other_arithmetic_is_left_to_xla(project):
    assert not rewrites(model(project))


@pytest.mark.parametrize("project", [split, mapped])
def test_the_bias_gradient_needs_no_sum(project):
    found = equations(amp(jax.grad(model(project)), level="O2"), PARAMS, X)
    assert not [
        e for e in found if e.primitive.name == "reduce_sum" and e.invars[0].aval.size == 2 * 512 * 192
    ]


@pytest.mark.parametrize("options", [{"fuse": False}, {"keep_f32": ["*bias"]}, {"dtype": "float16"}])
def test_it_yields_to_options(options):
    assert BIAS not in " ".join(rewrites(model(split), **options))


def test_under_remat_scan_and_shard_map():
    def loss(params, x):
        layer = jax.checkpoint(model(split))
        return lax.scan(lambda total, x: (total + layer(params, x), None), 0 * x.sum(), x)[0]

    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))
    mapped = jax.shard_map(
        lambda *a: lax.pmean(loss(*a), "data"), mesh=mesh, in_specs=(P(), P("data")), out_specs=P()
    )
    xs = jnp.stack([X] * jax.device_count())
    step = amp_jit(jax.grad(mapped), level="O2")
    assert "feeds attention" in {d.choice for d in decisions(step, PARAMS, xs)}
    assert rel_error(step(PARAMS, xs), jax.jit(jax.grad(model(split)))(PARAMS, X)) < 3e-2
