"""The cuDNN path: lowered for cuda, run on a CPU with the kernels simulated, and run on a GPU."""

import collections
import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.interpreters import mlir
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from ampjax import amp_jit
from ampjax.core import devices
from ampjax.ops import attention, attention_kernels, attention_masking
from tests.ops.test_attention import (
    BIAS,
    CASES,
    LEFT_PADDED,
    RIGHT_PADDED,
    B,
    D,
    H,
    K,
    Q,
    T,
    V,
    by_jax,
    causal_model,
    draws,
    error,
    float16_error,
    step,
    tiny_gradients,
)
from tests.support import rel_error
from tests.transforms.patterns.swapping import assert_close, quickly, with_gradients


def lowered_for_cuda(fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("position", ["outside", "inside"])
def test_a_causal_mask_reaches_cudnn_as_its_flag(with_cudnn, position):
    def model(x, w):
        q, k, v = (part.reshape(B, T, H, D) for part in jnp.split(x @ w, 3, -1))
        return jnp.square(causal_model(q, k, v).reshape(x.shape) @ w).sum()

    grad = (
        amp_jit(jax.grad(model, 1), level="O2")
        if position == "outside"
        else jax.grad(amp_jit(model, level="O2"), 1)
    )
    args = Q.reshape(B, T, -1), draws.weight(H * D, 3 * H * D)
    text = lowered_for_cuda(grad, *args)
    kernels = re.findall(r'custom_call @"?(__cudnn\$\w+)', text)
    assert kernels == ["__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"]
    assert text.count(r"\22mask_type\22: \22CAUSAL\22") == 2
    assert f"{T}x{T}" not in text and f"{B}x{T}x{H}x{D}xf32" not in text
    # JAX's own lowering relabels the output and the three gradients.
    assert len(re.findall(rf"stablehlo.transpose.*x{D}xbf16>\) ->", text)) == 4


def test_what_cudnn_cannot_take_runs_in_blocks(with_cudnn):
    q, k, v = (x.astype(jnp.bfloat16) for x in (Q, K, V))
    assert "cudnn$" in lowered_for_cuda(attention, q, k, v)
    assert rel_error(quickly(attention)(q, k, v), quickly(by_jax)(q, k, v)) < 2e-2
    assert "cudnn$" not in lowered_for_cuda(attention, Q, K, V)
    assert "cudnn$" not in lowered_for_cuda(attention, q[..., :12], k[..., :12], v[..., :12])


@pytest.mark.parametrize(("batch", "runs"), [(32, True), (1024, False)])
def test_a_bias_and_a_mask_are_joined_for_cudnn_up_to_a_size(with_cudnn, batch, runs):
    q = jax.ShapeDtypeStruct((batch, 512, 12, 64), "bfloat16")
    bias, mask = jax.ShapeDtypeStruct((12, 512, 512), "float32"), np.ones((batch, 1, 1, 512), bool)
    text = lowered_for_cuda(lambda q, bias, mask: attention(q, q, q, bias=bias, mask=mask), q, bias, mask)
    assert ("cudnn$" in text) == runs


@pytest.fixture
def simulated_cudnn(with_cudnn, monkeypatch):
    """Runs the cuDNN path on a CPU, with the kernels' arithmetic in plain JAX. Counts the kernels run."""
    ran = collections.Counter()

    def counted(name, x, bias, lengths):
        if ran["sharded"]:  # A callback cannot run inside a partitioned call.
            ran.update([(name, x.shape)])
            return x
        kind = " with ".join([name, *["lengths"] * bool(lengths.size), *["bias"] * bool(bias.size)])
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(lambda x: ran.update({name, kind}) or x, like, x)

    def scores(q, k, bias, lengths, *, scale, mask_type, sliding_window_length, variadic_args, **_):
        """And which rows are computed."""
        assert not bias.size or (
            bias.shape[2:] == (q.shape[1], k.shape[1]) and not np.any(np.mod(bias.shape[2:], 2))
        )
        k = k.repeat(q.shape[2] // k.shape[2], 2)
        s = scale * jnp.einsum("btnh,bsnh->bnts", q, k) + (bias if variadic_args[0] else 0)
        rows, columns, live = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1]), True
        if "CAUSAL" in mask_type.name:
            s = jnp.where((rows >= columns) & (rows - columns < (sliding_window_length or 99)), s, -jnp.inf)
        if "PADDING" in mask_type.name:
            s = jnp.where(columns < lengths[1][:, None, None, None], s, -jnp.inf)
            live = rows < lengths[0][:, None, None, None]
        return s, jnp.broadcast_to(live, s[..., :1].shape)

    def mix(weights, v):
        return jnp.einsum("bnts,bsnh->btnh", weights, v.repeat(weights.shape[1] // v.shape[2], 2))

    def forward(*args, **params):
        q, k, v, bias = (x.astype(jnp.float32) for x in args[:4])
        s, live = scores(counted("forward", q, bias, args[4]), k, bias, args[4:6], **params)
        out = mix(jnp.where(live, jax.nn.softmax(s), 0), v)
        return [out.astype(args[0].dtype), jnp.where(live[..., 0], jax.nn.logsumexp(s, -1), jnp.nan)]

    def backward(*args, **params):
        q, k, v, bias, log_sum, out, g = (x.astype(jnp.float32) for x in (*args[:4], *args[10:]))
        q = counted("backward", q, bias, args[4])
        s, pull_scores, live = jax.vjp(lambda *xs: scores(*xs, args[4:6], **params), q, k, bias, has_aux=True)
        weights = jnp.where(live, jnp.exp(s - log_sum[..., None]), 0)
        d_weights, dv = jax.vjp(mix, weights, v)[1](g)
        dq, dk, dbias = pull_scores(weights * (d_weights - (out * g).sum(-1).mT[..., None]))
        return [x.astype(args[0].dtype) for x in (dq, dk, dv, dbias)][: 3 + params["variadic_args"][1]]

    rules = mlir._platform_specific_lowerings
    for primitive, fn in (
        (cudnn._dot_product_attention_fwd_p, forward),
        (cudnn._dot_product_attention_bwd_p, backward),
    ):
        entry = dataclasses.replace(rules["cuda"][primitive], rule=mlir.lower_fun(fn))
        monkeypatch.setitem(rules["cpu"], primitive, entry)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cuda, default: cuda(*args))
    return ran


@pytest.mark.parametrize("case", CASES)
def test_the_cudnn_path_agrees_with_jax(simulated_cudnn, case):
    assert error(case, jnp.bfloat16) < (6e-2 if case == "learned scale" else 2e-2)
    assert simulated_cudnn["backward"] == CASES[case][1]
    assert simulated_cudnn["forward"] == (case != "bias and empty rows")


@pytest.mark.parametrize("version", [91002, 91800])
def test_a_learned_bias_beside_padding(simulated_cudnn, monkeypatch, version):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: version)

    def fn(q, k, v, bias):
        return model(lambda s, real: jnp.where(real, s + bias, -1e9))(RIGHT_PADDED, q, k, v, bias)

    run, args = with_gradients(fn), (Q, K, V, BIAS)
    assert_close(quickly(amp_jit(run, level="O2"))(*args), quickly(run)(*args), 2e-2)
    assert (simulated_cudnn["forward"], simulated_cudnn["backward"]) == (1, version == 91800)


def test_the_cudnn_path_scales_float16_cotangents(simulated_cudnn):
    assert float16_error() < 4e-3
    assert simulated_cudnn == {"forward": 2, "backward": 2}


HOLED = RIGHT_PADDED & (np.arange(T) != 3)
ONE_EMPTY = RIGHT_PADDED & np.array([False, True])[:, None, None, None]
TRIANGLE = np.tri(T, dtype=bool)


def model(scores=lambda s, real: s, weights=lambda p: p, softmax=jax.nn.softmax, rows=T, columns=T):
    def fn(real, q, k, v, bias):
        k, v = (x[:, :columns].repeat(2, 2) for x in (k, v))
        s = scores(jnp.einsum("bqhd,bkhd->bhqk", q[:, :rows], k) / 4, real[..., :columns])
        p = softmax(s, bias) if softmax is with_sinks else softmax(s)
        return jnp.einsum("bhqk,bkhd->bqhd", weights(p), v)

    return fn


def with_sinks(s, bias):
    return jax.nn.softmax(jnp.concatenate([s, jnp.broadcast_to(bias[..., :1, :1], s[..., :1].shape)], -1))[
        ..., :-1
    ]


def masked(mask, fill=-1e9, **options):
    return model(lambda s, real: jnp.where(mask(real), s, fill), **options)


def keys(real):
    return real


def both(real):
    return real & real.mT


def causal_keys(real):
    return real & TRIANGLE


def counted_keys(real):
    return jnp.arange(T) < real.sum(-1, keepdims=True)


def dropout(p):
    return jnp.where(jax.random.bernoulli(jax.random.key(1), 0.6, p.shape), p / 0.6, 0)


def shared_dropout(p):
    return p * (jax.random.bernoulli(jax.random.key(1), 0.6, (1, 1, T, T)).astype(p.dtype) / 0.6)


def added(mask):
    return model(lambda s, real: s + jnp.where(mask(real), 0, -1e9))


# A model, its padding, and what the kernels should be given.
MODELS = {
    "keys": (masked(keys), RIGHT_PADDED, "lengths"),
    "keys with a hole": (masked(keys), HOLED, "bias"),
    "keys, one example empty": (masked(keys), ONE_EMPTY, "bias"),
    "keys and queries": (masked(both), ONE_EMPTY, "lengths"),
    "causal keys": (masked(causal_keys, -jnp.inf), RIGHT_PADDED, "lengths"),
    "causal keys on the left": (masked(causal_keys), LEFT_PADDED, "bias"),
    "a window and keys": (
        masked(lambda real: causal_keys(real) & ~np.tri(T, k=-4, dtype=bool)),
        RIGHT_PADDED,
        "bias",
    ),
    "counted keys": (masked(counted_keys), ONE_EMPTY, "lengths"),
    "counted causal keys": (masked(lambda real: causal_keys(counted_keys(real))), ONE_EMPTY, "lengths"),
    "one query": (masked(counted_keys, rows=1), ONE_EMPTY, "lengths"),
    "added": (added(causal_keys), RIGHT_PADDED, "lengths"),
    "added with a hole": (added(keys), HOLED, "bias"),
    "odd lengths": (masked(keys, rows=19, columns=17), LEFT_PADDED, "bias"),
    "dropout": (masked(causal_keys, weights=dropout), LEFT_PADDED, "bias"),
    "causal dropout": (masked(lambda _: TRIANGLE, weights=dropout), RIGHT_PADDED, "bias"),
    "shared dropout": (masked(keys, weights=shared_dropout), RIGHT_PADDED, "lengths with bias"),
    "dropout in padded rows": (masked(both, weights=shared_dropout), RIGHT_PADDED, "bias"),
    "sinks": (masked(causal_keys, softmax=with_sinks), LEFT_PADDED, "bias"),
    "sinks in padded rows": (masked(both, -jnp.inf, softmax=with_sinks), RIGHT_PADDED, "lengths"),
    "nan_to_num": (masked(causal_keys, -jnp.inf, weights=jnp.nan_to_num), LEFT_PADDED, "bias"),
    "NaN rows": (masked(causal_keys, -jnp.inf), LEFT_PADDED, "bias"),
}


@pytest.fixture
def small_branches(monkeypatch):
    monkeypatch.setattr(attention_masking, "_WORTH_A_BRANCH", 0)


def check_model(name):
    fn, real, _ = MODELS[name]

    def run(real, *args):
        return with_gradients(lambda *args: fn(real, *args))(*args)

    args = real, Q, K, V, BIAS
    assert_close(quickly(amp_jit(run, level="O2", fuse=True))(*args), quickly(run)(*args), 2e-2)


@pytest.mark.parametrize("name", MODELS)
def test_masks_dropout_and_sinks_reach_cudnn(simulated_cudnn, small_branches, name):
    check_model(name)
    kernels = {f"{which} with {MODELS[name][2]}" for which in ("forward", "backward")}
    assert {kind for kind in simulated_cudnn if "with" in kind} == kernels


def test_each_of_many_queries_gets_its_own_gradients(simulated_cudnn):
    def each(fn):
        grad = jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1, 2))
        return quickly(jax.vmap(grad, (0, None, None)))(np.stack([Q, -Q]), K, V)

    assert rel_error(each(amp_jit(causal_model, level="O2")), each(causal_model)) < 2e-2
    assert simulated_cudnn["backward"] == 1


@pytest.mark.parametrize(
    ("capability", "keys", "depth", "features", "runs"),
    [
        (9.0, 64, 256, 256, True),
        (10.0, 64, 256, 256, False),
        (8.6, 64, 256, 256, False),
        (9.0, 64, 192, 128, True),
        (9.0, 64, 128, 256, False),
        (8.0, 64, 64, 32, False),
        (9.0, 64, 64, 12, False),
        (9.0, 1, 64, 64, False),
    ],
)
def test_shapes_that_cudnn_would_refuse_are_kept_from_it(
    with_cudnn, monkeypatch, capability, keys, depth, features, runs
):
    monkeypatch.setattr(devices, "cuda_capability", lambda: capability)
    assert (
        attention_kernels.why_not(jnp.bfloat16, (2, 64, 4, depth), (2, keys, 4, features)) is None
    ) == runs


def test_an_exported_function_runs_in_blocks(with_cudnn):
    fn = amp_jit(with_gradients(causal_model), level="O2")
    assert "cudnn$" in lowered_for_cuda(fn, Q, K, V)
    exported = jax.export.export(jax.jit(fn), platforms=("cpu", "cuda"))(Q, K, V)
    assert "cudnn$" not in exported.mlir_module()
    assert rel_error(exported.call(Q, K, V), quickly(with_gradients(causal_model))(Q, K, V)) < 2e-2


@pytest.mark.parametrize(
    ("queries", "keys", "key_heads", "shard"),
    [
        (P("a", None, "b"), P("a", None, "b"), 2, (1, T, 2, D)),
        (P("a", None, "b"), P("a"), 1, (1, T, 2, D)),
        (P(None, None, ("a", "b")), P(), 2, (B, T, 1, D)),
        (P("a", "b"), P("a", "b"), 2, (1, T, 2, D)),
    ],
    ids=["batch and heads", "one key head", "fewer key heads than shards", "sequence"],
)
def test_the_cudnn_path_takes_any_sharding(simulated_cudnn, queries, keys, key_heads, shard):
    simulated_cudnn["sharded"] = True
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
    args = Q, K[:, :, :key_heads], V[:, :, :key_heads], BIAS
    placed = [
        jax.device_put(x, NamedSharding(mesh, spec))
        for x, spec in zip(args, (queries, keys, keys, P()), strict=True)
    ]
    compiled = quickly(step("bias", attention, jnp.bfloat16)).lower(*placed).compile()
    assert rel_error(compiled(*placed), quickly(step("bias", by_jax))(*args)) < 2e-2
    assert simulated_cudnn["forward", shard] and simulated_cudnn["backward", shard]
    gathered = re.findall(r"= \w+(\S+){\S+ all-gather", compiled.as_text())
    assert set(gathered) <= {f"[{B},{T},2,{D}]"} or queries[1]  # At most the keys and values.


def test_the_cudnn_path_keeps_explicit_shardings(simulated_cudnn):
    simulated_cudnn["sharded"] = True
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Explicit,) * 2)
    args = Q, Q[::-1], -Q
    with jax.set_mesh(mesh):
        placed = jax.device_put(args, P("a", None, "b"))
        got = quickly(amp_jit(tiny_gradients(causal_model), level="O2"))(*placed)
    assert rel_error(got, quickly(tiny_gradients(causal_model))(*args)) < 2e-2
    assert simulated_cudnn["backward", (1, T, 2, D)] and got[0].sharding.is_equivalent_to(
        placed[0].sharding, 4
    )


def test_additive_masks_that_empty_a_row_leave_cudnn(simulated_cudnn):
    def model(q, k, v, real):
        bias = jnp.where(jnp.tri(T, dtype=bool) & real, 0, -1e4)
        return by_jax(q, k, v, bias=bias)

    for real, kernels in (LEFT_PADDED, 0), (RIGHT_PADDED, 1):
        assert rel_error(quickly(amp_jit(model))(Q, K, V, real), quickly(model)(Q, K, V, real)) < 2e-2
        assert simulated_cudnn["forward"] == kernels


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_cudnn_agrees_with_jax(case, dtype):
    assert "cudnn$fmha" in jax.jit(step(case, attention, dtype)).lower(Q, K, V, BIAS).as_text()
    assert error(case, dtype) < (6e-2 if case == "learned scale" else 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_cudnn_agrees_on_masks_dropout_and_sinks(small_branches, name):
    check_model(name)


@pytest.mark.gpu
def test_cudnn_keeps_tiny_float16_gradients():
    assert float16_error() < 1e-2
