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
from ampjax.ops import attention, attention_blockwise
from tests.support import Draws, rel_error
from tests.transforms.patterns.swapping import quickly, with_gradients

B, T, H, D = 2, 20, 4, 16
draws = Draws()
Q, K, V = draws.normal(B, T, H, D), draws.normal(B, T, 2, D), draws.normal(B, T, 2, D)
BIAS = draws.normal(1, H, T, T)
LEFT_PADDED = (np.arange(T) >= np.array([[0], [7]]))[:, None, None]
RIGHT_PADDED = LEFT_PADDED[..., ::-1]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(attention_blockwise, "block_size", lambda: 8)


def by_jax(q, k, v, *, causal=False, window=None, scale=None, **options):
    q, scale = (q * scale, 1.0) if isinstance(scale, jax.Array) else (q, scale)
    return jax.nn.dot_product_attention(
        q, k, v, is_causal=causal, local_window_size=window, scale=scale, **options
    )


# Each is a function of an implementation, q, k, v and a bias, with whether cuDNN's backward kernel runs.
CASES = {
    "plain": (lambda f, q, k, v, b: f(q, k, v), True),
    "causal": (lambda f, q, k, v, b: f(q, k, v, causal=True, scale=0.1), True),
    "sliding": (lambda f, q, k, v, b: f(q, k, v, causal=True, window=(3, 9)), True),
    "two-sided window": (lambda f, q, k, v, b: f(q, k, v, window=(3, 2)), True),
    "fewer queries": (lambda f, q, k, v, b: f(q[:, :6], k, v, causal=True), True),
    "empty rows": (lambda f, q, k, v, b: f(q, k, v, causal=True, mask=LEFT_PADDED), True),
    "bias": (lambda f, q, k, v, b: f(q, k, v, bias=b + 900, causal=True), True),
    "learned scale": (lambda f, q, k, v, b: f(q, k, v, scale=b[0, 0, 0, 0]), True),
    "additive padding": (lambda f, q, k, v, b: f(q, k, v, bias=np.float32(-1e9) * ~RIGHT_PADDED), True),
    "bias and empty rows": (
        lambda f, q, k, v, b: f(q, k, v, bias=BIAS[0, 0], mask=LEFT_PADDED, causal=True),
        False,
    ),
    "bias for each example": (lambda f, q, k, v, b: f(q, k, v, bias=b[0, :B, None]), False),
    "vmap": (
        lambda f, q, k, v, b: jax.vmap(lambda q: f(q, k, v, causal=True), -1)(jnp.stack([q, -q], -1)),
        True,
    ),
}


def step(case, implementation, dtype=jnp.float32):
    def fn(q, k, v, bias):
        return CASES[case][0](implementation, *(x.astype(dtype) for x in (q, k, v)), bias).astype(jnp.float32)

    return with_gradients(fn)


def error(case, dtype):
    return rel_error(*(quickly(f)(Q, K, V, BIAS) for f in (step(case, attention, dtype), step(case, by_jax))))


@pytest.mark.parametrize(
    "case", ["sliding", "fewer queries", "empty rows", "learned scale", "bias for each example"]
)
def test_blocks_agree_with_jax(case):
    assert error(case, jnp.float32) < 1e-4


def test_an_empty_batch():
    assert attention(Q[:0], K[:0], V[:0]).shape == (0, T, H, D)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query": Q[0]}, r"shape \(batch, length, heads, depth\), but got query \(20, 4, 16\)"),
        ({"query": Q[:, :, :3]}, "multiple of the key heads"),
        ({"value": V[:, :5]}, "value's batch, length and heads"),
        ({"key": K.astype(np.int32)}, "takes floats"),
        ({"mask": BIAS}, "mask= takes bool"),
        ({"bias": BIAS[..., :3]}, r"bias= has shape \(1, 4, 20, 3\)"),
        ({"scale": np.ones(2)}, "scale= must be a scalar"),
        ({"window": 3}, r"window= takes \(left, right\)"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attention(**{"query": Q, "key": K, "value": V, **options})


def causal_model(q, k, v):
    """As Flax spells it."""
    if k.shape != q.shape:
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q / jnp.sqrt(D), k)
    scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, jnp.finfo(jnp.float32).min)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def tiny_gradients(model):
    return jax.grad(lambda *args: 1e-12 * jnp.tanh(model(*args)).sum(), (0, 1, 2))


def float16_error():
    want = quickly(tiny_gradients(causal_model))(Q, K, V)
    options = {"level": "O2", "dtype": "float16", "fuse": True}
    steps = amp_jit(tiny_gradients(causal_model), **options), tiny_gradients(amp_jit(causal_model, **options))
    return max(rel_error(quickly(f)(Q, K, V), want) for f in steps)


def test_bfloat16_runs_with_transposed_operands():
    def model(q, k, v):
        return v @ jax.nn.softmax(q.T @ k).T

    args, grads = [draws.normal(D, 8) / 2 for _ in range(3)], tiny_gradients(model)
    assert 1e-4 < rel_error(amp_jit(grads, allow="matmul", fuse=True)(*args), quickly(grads)(*args)) < 2e-2


def test_float16_cotangents_are_scaled():
    assert 1e-5 < float16_error() < 4e-3


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_batches_and_heads_are_not_gathered(axis_type):
    mesh = jax.make_mesh((2, 2), ("batch", "heads"), axis_types=(axis_type,) * 2)
    args = jax.device_put((Q, Q[::-1], -Q), NamedSharding(mesh, P("batch", None, "heads")))
    grads = tiny_gradients(causal_model)
    with jax.set_mesh(mesh):
        compiled = amp_jit(grads, level="O0", fuse=True).lower(*args).compile()
        assert rel_error(compiled(*args), jax.jit(grads)(*args)) < 1e-5
    assert " while(" in compiled.as_text()
    assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", compiled.as_text())


def test_memory_grows_linearly_with_length(monkeypatch):
    monkeypatch.setattr(attention_blockwise, "block_size", lambda: 128)

    def temporary(wrap, length):
        x = jax.ShapeDtypeStruct((1, length, 2, D), jnp.float32)
        return (
            wrap(tiny_gradients(causal_model)).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes
        )

    assert temporary(amp_jit, 4096) < 2.1 * temporary(amp_jit, 2048) < temporary(jax.jit, 2048) / 4


@pytest.fixture
def with_cudnn(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)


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
    assert "cudnn$" not in lowered_for_cuda(
        lambda *args: attention(*args, bias=BIAS, mask=LEFT_PADDED), q, k, v
    )


@pytest.fixture
def simulated_cudnn(with_cudnn, monkeypatch):
    """Runs the cuDNN path on a CPU, with the kernels' arithmetic in plain JAX. Counts the kernels run."""
    ran = collections.Counter()

    def counted(name, x):
        if ran["sharded"]:  # A callback cannot run inside a partitioned call.
            ran.update([(name, x.shape)])
            return x
        return jax.pure_callback(lambda x: ran.update([name]) or x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    def scores(q, k, bias, *, scale, mask_type, sliding_window_length, variadic_args, **_):
        k = k.repeat(q.shape[2] // k.shape[2], 2)
        s = scale * jnp.einsum("btnh,bsnh->bnts", q, k) + (bias if variadic_args[0] else 0)
        offsets = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
        visible = (offsets >= 0) & (offsets < (sliding_window_length or T))
        return jnp.where(visible | (mask_type != cudnn.MaskType.CAUSAL), s, -jnp.inf)

    def mix(weights, v):
        return jnp.einsum("bnts,bsnh->btnh", weights, v.repeat(weights.shape[1] // v.shape[2], 2))

    def forward(*args, **params):
        q, k, v, bias = (x.astype(jnp.float32) for x in args[:4])
        q = counted("forward", q)
        s = scores(q, k, bias, **params)
        return [mix(jax.nn.softmax(s), v).astype(args[0].dtype), jax.nn.logsumexp(s, -1)]

    def backward(*args, **params):
        q, k, v, bias, log_sum, out, g = (x.astype(jnp.float32) for x in args if x.size or x is args[3])
        q = counted("backward", q)
        s, pull_scores = jax.vjp(lambda *xs: scores(*xs, **params), q, k, bias)
        weights = jnp.exp(s - log_sum[..., None])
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


def test_the_cudnn_path_scales_float16_cotangents(simulated_cudnn):
    assert float16_error() < 4e-3
    assert simulated_cudnn == {"forward": 2, "backward": 2}


@pytest.mark.parametrize(
    ("queries", "keys", "key_heads", "shard"),
    [
        (P("a", None, "b"), P("a", None, "b"), 2, (1, T, 2, D)),
        (P("a", None, "b"), P("a"), 1, (1, T, H, D)),
        (P("a", "b"), P("a", "b"), 2, (1, T, H, D)),
    ],
    ids=["batch and heads", "one key head", "sequence"],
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
    assert "all-gather" not in compiled.as_text() or shard[2] == H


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
def test_cudnn_keeps_tiny_float16_gradients():
    assert float16_error() < 1e-2
