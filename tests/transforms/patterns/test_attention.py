import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from ampjax import amp_jit
from ampjax.ops import attention_blockwise, attention_kernels
from ampjax.ops.attention_spec import Band
from ampjax.policy import Level
from tests.support import equations
from tests.transforms.patterns.swapping import S, Swapped, T, assert_close, normal, quickly, with_gradients

B, H, D = 2, 4, 8
SELF, CROSS = [(B, T, H, D)] * 3, [(B, T, H, D), (B, S, H, D), (B, S, H, D)]
GROUPED = [(B, T, H, D), (B, T, 2, D), (B, T, 2, D)]
KEY = jax.random.key(0)
LOWEST = float(np.finfo(np.float32).min)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(attention_blockwise, "block_size", lambda: 4)


def attend(q, k, v, scores=lambda s: s, softmax=jax.nn.softmax, weights=lambda p: p):
    return jnp.einsum("bhts,bshd->bthd", weights(softmax(scores(jnp.einsum("bthd,bshd->bhts", q, k)))), v)


def using(**options):
    return lambda q, k, v: attend(q, k, v, **options)


def causal():
    return jnp.tril(jnp.ones((T, T), bool))


def real_tokens(q):
    """Padding on the left that is not known while tracing, so that some causal rows see nothing."""
    return jnp.arange(T) >= jnp.array([[0], [6]]) * (q[0, 0, 0, 0] < 99)


def padded(fill, padding_fill=None):
    def fn(q, k, v):
        pad = real_tokens(q)[:, None, None]
        if padding_fill is None:
            return attend(q, k, v, lambda s: jnp.where(causal() & pad, s, fill))
        return attend(q, k, v, lambda s: jnp.where(pad, jnp.where(causal(), s, fill), padding_fill))

    return fn


def by_hand(s):
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def exp_twice(s):
    s = s - lax.stop_gradient(s).max(-1, keepdims=True)
    return jnp.exp(s) / jnp.exp(s).sum(-1)[..., None]


def with_matmuls(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    scores = jnp.where(np.tril(np.ones((16, 16), np.float32))[:T, :T] == 0, -jnp.inf, q @ k.mT / D**0.5)
    return (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(B, T, -1)


def merged_heads(q, k, v):
    q, k, v = (x.swapaxes(1, 2).reshape(B * H, -1, D) for x in (q, k, v))
    scores = (q @ k.mT).reshape(B, H, T, S) + jnp.arange(H)[:, None, None] * jnp.arange(S) / 9
    return jax.nn.softmax(scores.reshape(B * H, T, S)) @ v


def normalised_last(q, k, v):
    s = jnp.einsum("bthd,bshd->bhts", q, k)
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return jnp.einsum("bhts,bshd->bhtd", e, v) / e.sum(-1, keepdims=True)


def one_bias(q, k, v):
    mask = (causal() & real_tokens(q)[:, None, None]).astype(jnp.float32)
    bias = lax.select(mask > 0, jnp.zeros(mask.shape), jnp.full(mask.shape, LOWEST))
    return attend(q, k, v, lambda s: s + bias)


def sink_appended(q, k, v, sinks):
    def softmax(s):
        both = jnp.concatenate([s, jnp.broadcast_to(sinks.reshape(1, H, 1, 1), (B, H, T, 1))], -1)
        return jax.nn.softmax(both - both.max(-1, keepdims=True))[..., :-1]

    return attend(q, k, v, lambda s: jnp.where(causal() & real_tokens(q)[:, None, None], s, LOWEST), softmax)


def sink_in_the_sum(q, k, v, sinks):
    def softmax(s):
        top = lax.stop_gradient(jnp.maximum(s.max(-1, keepdims=True), sinks[:, None, None]))
        e = jnp.exp(s - top)
        return e / (e.sum(-1, keepdims=True) + jnp.exp(sinks[:, None, None] - top))

    return attend(q, k, v, softmax=softmax)


def off_by_one(s):
    top = s.max(-1, keepdims=True, initial=0)
    return (e := jnp.exp(s - top)) / (jnp.exp(-top) + e.sum(-1, keepdims=True))


def with_epsilon(epsilon, combine=jnp.add):
    def softmax(s):
        e = jnp.exp(s - s.max(-1, keepdims=True))
        return e / combine(e.sum(-1, keepdims=True), epsilon)

    return using(softmax=softmax)


def masked_then(fill, weights):
    def fn(q, k, v):
        mask = causal() & real_tokens(q)[:, None, None]
        return attend(q, k, v, lambda s: jnp.where(mask, s, fill), weights=lambda p: weights(mask, p))

    return fn


def distance():
    return jnp.arange(T)[:, None] - jnp.arange(T)


def linen(dropout=0.0, **options):
    def fn(q, k, v):
        nn = pytest.importorskip("flax.linen")
        real = real_tokens(q)
        mask = nn.combine_masks(nn.make_causal_mask(real), nn.make_attention_mask(real, real))
        return nn.dot_product_attention(q, k, v, mask=mask, dropout_rate=dropout, dropout_rng=KEY, **options)

    return fn


def nnx(q, k, v):
    module = pytest.importorskip("flax.nnx")
    return module.dot_product_attention(q, k, v, mask=jnp.broadcast_to(causal(), (B, 1, T, T)))


def equinox(q, k, v):
    eqx = pytest.importorskip("equinox")
    layer = eqx.nn.MultiheadAttention(2, H * D, key=KEY)
    return jax.vmap(lambda *xs: layer(*(x.reshape(T, -1) for x in xs), mask=causal()))(q, k, v)


def keras(q, k, v):
    layer = pytest.importorskip("keras").layers.MultiHeadAttention(2, D)
    with jax.ensure_compile_time_eval():
        layer.build((B, T, H * D), (B, T, H * D))
    weights = [w / 4 for w in normal(*(w.shape for w in layer.trainable_variables))]
    q, k, v = (x.reshape(B, T, -1) for x in (q, k, v))
    return layer.stateless_call(weights, [], q, v, k, use_causal_mask=True)[0]


def jax_nn(**options):
    return lambda q, k, v, *bias: jax.nn.dot_product_attention(q, k, v, *bias, **options)


CAUSAL, FULL = Band(high=0), Band()
# Each with its shapes, the band that should be found, and how many of its inputs are a matrix.
SPELLINGS = {
    "@": (with_matmuls, SELF, CAUSAL, 0),
    "merged heads": (merged_heads, CROSS, FULL, 0),
    "one query": (attend, [(B, 1, H, D), *CROSS[1:]], FULL, 0),
    "wider values": (attend, [*CROSS[:2], (B, S, H, 3)], FULL, 0),
    "scale on both": (lambda q, k, v: attend(q * D**-0.25, D**-0.25 * k, v), CROSS, FULL, 0),
    "learned scale": (lambda q, k, v, t: attend(q, k, v, lambda s: s * t), [*CROSS, (H, 1, 1)], FULL, 0),
    "scale after mask": (using(scores=lambda s: jnp.where(causal(), s, -1e20) / 3), SELF, CAUSAL, 0),
    "soft cap": (using(scores=lambda s: jnp.where(causal(), 5 * jnp.tanh(s / 5), -1e9)), SELF, CAUSAL, 0),
    "cap after mask": (using(scores=lambda s: jnp.tanh(jnp.where(causal(), s, -1e9))), SELF, FULL, 0),
    "mild fill": (using(scores=lambda s: jnp.where(causal(), s, -2.0)), SELF, FULL, 0),
    "by hand": (using(softmax=by_hand), CROSS, FULL, 0),
    "shifted twice": (
        using(softmax=lambda s: jax.nn.softmax(s - jax.lax.stop_gradient(s.max(-1, keepdims=True)))),
        CROSS,
        FULL,
        0,
    ),
    "exp twice": (using(softmax=exp_twice), CROSS, FULL, 0),
    "no shift": (using(softmax=lambda s: (e := jnp.exp(s)) * (1 / e.sum(-1)[..., None])), CROSS, FULL, 0),
    "log_softmax": (using(softmax=lambda s: jnp.exp(jax.nn.log_softmax(s))), CROSS, FULL, 0),
    "logsumexp": (
        using(softmax=lambda s: jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True))),
        CROSS,
        FULL,
        0,
    ),
    "normalised last": (normalised_last, CROSS, FULL, 0),
    "softmax where": (
        lambda q, k, v: attend(
            q, k, v, softmax=lambda s: jax.nn.softmax(s, where=causal() & real_tokens(q)[:, None, None])
        ),
        SELF,
        CAUSAL,
        0,
    ),
    "sink appended": (sink_appended, [*SELF, (H,)], CAUSAL, 0),
    "sink first": (
        using(softmax=lambda s: jax.nn.softmax(jnp.concatenate([jnp.ones((B, H, T, 1)), s], -1))[..., 1:]),
        CROSS,
        FULL,
        0,
    ),
    "sink in the sum": (sink_in_the_sum, [*CROSS, (H,)], FULL, 0),
    "off by one": (using(softmax=off_by_one), CROSS, FULL, 0),
    "one more, unshifted": (
        using(softmax=lambda s: (e := jnp.exp(s)) / (e.sum(-1)[..., None] + 3)),
        CROSS,
        FULL,
        0,
    ),
    "epsilon": (with_epsilon(1e-6), CROSS, FULL, 0),
    "floor": (with_epsilon(1e-3, jnp.maximum), CROSS, FULL, 0),
    "nan_to_num": (masked_then(-jnp.inf, lambda _, p: jnp.nan_to_num(p)), SELF, CAUSAL, 0),
    "masked again": (masked_then(-1e4, lambda mask, p: jnp.where(mask, p, 0)), SELF, CAUSAL, 0),
    "set by indices": (using(scores=lambda s: s.at[..., *jnp.triu_indices(T, 1)].set(-1e9)), SELF, CAUSAL, 0),
    "set by slice": (using(scores=lambda s: s.at[1, :, :, 5:].set(-jnp.inf)), CROSS, FULL, 0),
    "set, then added": (
        using(scores=lambda s: s + jnp.zeros((T, T)).at[np.triu_indices(T, 1)].set(-1e9)),
        SELF,
        CAUSAL,
        0,
    ),
    "sliding": (
        using(scores=lambda s: jnp.where((distance() >= 0) & (distance() < 3), s, -1e9)),
        SELF,
        Band(-2, 0),
        0,
    ),
    "strictly causal": (using(scores=lambda s: jnp.where(distance() <= 0, -1e9, s)), SELF, Band(high=-1), 0),
    "strided": (using(scores=lambda s: jnp.where(lax.rem(distance(), 2) == 0, s, -1e9)), SELF, FULL, 0),
    "additive causal": (using(scores=lambda s: s - 1e9 * (1 - jnp.tri(T))), SELF, CAUSAL, 0),
    "additive padding": (
        lambda q, k, v: attend(
            q, k, v, lambda s: s + jnp.triu(jnp.full((T, T), -1e9), 1) + ~real_tokens(q)[:, None, None] * -1e9
        ),
        SELF,
        CAUSAL,
        0,
    ),
    "one bias for two masks": (one_bias, SELF, CAUSAL, 0),
    "masked rows, finite": (padded(LOWEST), SELF, CAUSAL, 0),
    "masked rows, two fills": (padded(-1e9, -1e4), SELF, CAUSAL, 0),
    "alibi": (
        lambda q, k, v, m: attend(q, k, v, lambda s: s - m * abs(distance())),
        [*SELF, (H, 1, 1)],
        FULL,
        0,
    ),
    "bias": (lambda q, k, v, b: attend(q, k, v, lambda s: b + s), [*CROSS, (H, T, S)], FULL, 1),
    "full bias": (lambda q, k, v, b: attend(q, k, v, lambda s: s + b), [*CROSS, (B, H, T, S)], FULL, 1),
    "head gates": (lambda q, k, v, g: attend(q, k, v, weights=lambda p: p * g), [*CROSS, (H, 1, 1)], FULL, 0),
    "repeat": (lambda q, k, v: attend(q, jnp.repeat(k, 2, 2), jnp.repeat(v, 2, 2)), GROUPED, FULL, 0),
    "tile": (
        lambda q, k, v: attend(q, jnp.tile(k, (1, 1, 2, 1)), jnp.tile(v, (1, 1, 2, 1))),
        GROUPED,
        FULL,
        0,
    ),
    "multi-query": (
        lambda q, k, v: attend(q, *(jnp.broadcast_to(x, q.shape) for x in (k, v))),
        [SELF[0], (B, T, 1, D), (B, T, 1, D)],
        FULL,
        0,
    ),
    "shared queries": (
        lambda q, k, v: jax.nn.softmax(jnp.einsum("td,bsd->bts", q, k)) @ v,
        [(T, D), (B, S, D), (B, S, D)],
        FULL,
        0,
    ),
    "dropout": (
        using(weights=lambda p: jnp.where(jax.random.bernoulli(KEY, 0.7, p.shape), p / 0.7, 0)),
        CROSS,
        FULL,
        1,
    ),
    "linen": (linen(), SELF, CAUSAL, 0),
    "linen dropout": (linen(0.3), SELF, CAUSAL, 1),
    "nnx": (nnx, SELF, CAUSAL, 0),
    "equinox": (equinox, SELF, CAUSAL, 0),
    "keras": (keras, SELF, CAUSAL, 0),
    "jax.nn grouped": (jax_nn(is_causal=True), GROUPED, CAUSAL, 0),
    "jax.nn bias": (jax_nn(local_window_size=(3, 1)), [*GROUPED, (1, H, T, T)], Band(-3, 1), 1),
    "jax.nn lengths": (
        jax_nn(query_seq_lengths=np.int32([T, 3]), key_value_seq_lengths=np.int32([5, S])),
        CROSS,
        FULL,
        0,
    ),
}


def spec_of(swapped):
    (node,) = (node for node, _ in swapped.graph.walk() if node.name == "attention")
    return node.primitive.fn.args[1].args[2](None).plain.args[0], node


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    fn, shapes, band, matrices = SPELLINGS[name]
    args, step = normal(*shapes), with_gradients(fn)
    swapped = Swapped(step)
    assert_close(quickly(swapped)(*args), quickly(step)(*args))
    assert [d.choice for d in swapped.decisions] == ["fused"], swapped.decisions
    assert swapped.count("attention_pullback") == 1
    spec, node = spec_of(swapped)
    assert spec.visible[0] == band
    assert sum({spec.row, spec.column} <= set(sum(axes, ())) for axes in spec.inputs) == matrices
    assert matrices or not swapped.matrices()
    assert all(node.inputs[i].size <= args[i].size for i in (1, 2))


@pytest.mark.parametrize("seed", range(3))
def test_axes_in_any_order_and_of_one_size(seed):
    rng = np.random.default_rng(seed)
    q, k, v, s, bias, out = (
        "".join(rng.permutation(list(x))) for x in ("bhgtd", "bhsd", "bhse", "bhgts", "hts", "bhgte")
    )

    def fn(*args):
        scores = jnp.einsum(f"{q},{k}->{s}", *args[:2])
        spread = jnp.einsum(f"{bias}->{''.join(c for c in s if c in bias)}", args[3])
        scores += jnp.expand_dims(spread, [s.index("b"), s.index("g")])
        return jnp.einsum(f"{s},{v}->{out}", jax.nn.softmax(scores, s.index("s")), args[2])

    args, swapped = normal(*((3,) * len(x) for x in (q, k, v, bias))), Swapped(with_gradients(fn))
    assert_close(quickly(swapped)(*args), quickly(with_gradients(fn))(*args))
    assert swapped.count("attention_pullback") == 1


def test_rows_of_minus_infinity_are_nan_as_in_the_original():
    args, step = normal(*SELF), with_gradients(padded(-jnp.inf))
    want = quickly(step)(*args)
    assert np.isnan(want[0][1, :6]).all() and not np.isnan(want[0][1, 6:]).any()
    assert_close(quickly(Swapped(step))(*args), want)


def test_a_bias_shared_by_layers_gets_its_gradient():
    def fn(q, k, v, table):
        bias = table[abs(distance())].transpose(2, 0, 1)[None]
        return attend(attend(q, k, v, lambda s: s + bias), k, v, lambda s: s + bias)

    args, swapped = normal(*SELF, (T, H)), Swapped(with_gradients(fn))
    assert_close(quickly(swapped)(*args), quickly(with_gradients(fn))(*args))
    assert swapped.count("attention_pullback") == 2


def test_code_that_is_already_half_is_swapped_and_stays_half():
    args, step = normal(*SELF), with_gradients(linen(force_fp32_for_softmax=True, dtype=jnp.bfloat16))
    swapped = Swapped(step)
    assert_close(quickly(swapped)(*args), quickly(step)(*args), 3e-2)
    assert swapped.count("attention_pullback") == 1 and spec_of(swapped)[0].dtype == jnp.bfloat16


def test_float64_stays_float64():
    with jax.enable_x64():
        args, step = [x.astype(float) for x in normal(*SELF)], with_gradients(padded(-1e9))
        assert_close(quickly(Swapped(step))(*args), quickly(step)(*args), 1e-12)


def test_highest_precision_is_honoured():
    with jax.default_matmul_precision("highest"):
        found = equations(amp_jit(with_gradients(attend), level="O2", fuse=True), *normal(*CROSS))
    dots = [e for e in found if e.primitive.name == "dot_general"]
    assert len(dots) == 7  # The pullback computes the scores again.
    assert {(e.params["precision"][0], e.invars[0].aval.dtype.name) for e in dots} == {
        (lax.Precision.HIGHEST, "float32")
    }


@pytest.mark.parametrize(
    ("fn", "options", "reason"),
    [
        (attend, {"fuse": "auto", "level": Level.O2}, "11 x 11 attention is too small"),
        (with_epsilon(0.1), {}, "looks like attention, but its softmax"),
        (using(scores=jnp.sin), {}, "looks like attention, but has sin at"),
        (attend, {"keep_f32": ("bthd,bshd->bhts",)}, "keep_f32 matches only part"),
        (
            lambda q, k, v: jax.nn.softmax(jnp.matmul(q, k.mT, precision="highest")) @ v,
            {},
            "different precisions",
        ),
    ],
)
def test_declines_say_why(fn, options, reason):
    swapped = Swapped(fn, **options)
    jax.eval_shape(swapped, *normal(*SELF))
    assert reason in swapped.decisions[0].reason and not swapped.count("attention")


NEAR_MISSES = {
    "softmax over queries": using(softmax=lambda s: jax.nn.softmax(s, -2)),
    "softmax over heads": using(softmax=lambda s: jax.nn.softmax(s, 1)),
    "softmax over two axes": using(softmax=lambda s: jax.nn.softmax(s, (-2, -1))),
    "a large epsilon": with_epsilon(0.1),
    "a sink with another shift": using(
        softmax=lambda s: (
            (e := jnp.exp(s - s.max(-1, keepdims=True)))
            / (e.sum(-1, keepdims=True) + jnp.exp(-s.min(-1, keepdims=True)))
        )
    ),
    "the sink kept, a key cut": using(
        softmax=lambda s: jax.nn.softmax(jnp.concatenate([s, jnp.ones((B, H, T, 1))], -1))[..., 1:]
    ),
    "NaN to one": using(weights=lambda p: jnp.nan_to_num(p, nan=1)),
    "another sum": using(softmax=lambda s: jnp.exp(s) / jnp.exp(2 * s).sum(-1, keepdims=True)),
    "a sum broadcast the wrong way": using(softmax=lambda s: jnp.exp(s) / jnp.exp(s).sum(-1)[..., None, :]),
    "a frozen sum": using(
        softmax=lambda s: jnp.exp(s) / lax.stop_gradient(jnp.exp(s).sum(-1, keepdims=True))
    ),
    "frozen scores": using(scores=lax.stop_gradient, softmax=by_hand),
    "sigmoid": using(softmax=jax.nn.sigmoid),
    "squared weights": using(weights=lambda p: p * p),
    "thresholded weights": using(weights=lambda p: jnp.where(p > 0.1, p, 0)),
    "shifted weights": using(weights=lambda p: p + 1),
    "scores squared": using(scores=lambda s: s * s),
    "top scores only": using(scores=lambda s: jnp.where(s > s.mean(), s, -1e9)),
    "mixed heads": using(scores=lambda s: jnp.einsum("bhts,hg->bgts", s, jnp.ones((H, H)))),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    for fn in NEAR_MISSES[name], with_gradients(NEAR_MISSES[name]):
        swapped = Swapped(fn)
        jax.eval_shape(swapped, *normal(*SELF))
        assert not swapped.count("attention")


def test_a_normalised_layer_is_not_taken_for_attention():
    def fn(x, w):
        h = jax.nn.softplus(x @ w) + jnp.exp(x @ w) / 2
        return h @ w

    swapped = Swapped(fn)
    jax.eval_shape(swapped, *normal((T, D), (D, D)))
    assert not swapped.decisions


@pytest.mark.parametrize("argnums", [0, (0, 1, 2)])
def test_gradients_for_each_of_many_queries(argnums):
    step = jax.vmap(
        jax.grad(lambda *args: jnp.sin(SPELLINGS["repeat"][0](*args)).sum(), argnums), (0, None, None)
    )
    args, swapped = normal((3, *GROUPED[0]), *GROUPED[1:]), Swapped(step)
    assert_close(quickly(swapped)(*args), quickly(step)(*args))
    # The region's own VJP sums the gradient of a shared key over the queries.
    assert [d.choice for d in swapped.decisions] == ["as written" if argnums else "fused"]


@pytest.mark.parametrize(("key_heads", "choice"), [(2, "fused"), (H, "as written")])
def test_one_token_is_one_row_whose_heads_may_share_keys(monkeypatch, key_heads, choice):
    def fn(*args):
        q, k, v = (x.astype(jnp.bfloat16) for x in args)
        return jax.nn.dot_product_attention(q, k, v, mask=(jnp.arange(40) < 30)[None, None, None])

    monkeypatch.setattr(attention_kernels, "why_not", lambda *_: None)
    swapped = Swapped(fn, fuse="auto", level=Level.O1)
    jax.eval_shape(swapped, *normal((B, 1, H, D), *[(B, 40, key_heads, D)] * 2))
    (decision,) = swapped.decisions
    assert decision.choice == choice and decision.reason.startswith("1 x 40 attention")
