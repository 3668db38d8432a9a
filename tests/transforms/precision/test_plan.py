"""The form of each product and the storage of each value, in both positions of grad."""

import collections
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

from ampjax import amp, amp_jit
from tests.support import TRUE_ROUNDING, Draws, decisions, equations, op_types, operand_dtypes, rel_error

D = Draws()
X, W = D.normal(128, 64), D.weight(64, 64)
BF16, F32 = "bfloat16", "float32"
HALF, WIDE, FULL = (BF16, BF16), (BF16, F32), (F32, F32)
o2 = functools.partial(amp, level="O2", fuse=False, layout=None)


def first_form(fn, *args):
    choice = next(d.choice for d in decisions(amp_jit(fn), *args) if d.multiply_adds)
    return {BF16: HALF, "bfloat16 with a float32 result": WIDE, F32: FULL}[choice]


@pytest.mark.parametrize(
    "consumer, form",
    [
        (jax.nn.gelu, HALF),
        (jax.nn.silu, HALF),
        (jax.nn.softplus, HALF),
        (jax.nn.standardize, HALF),
        (jax.nn.softmax, WIDE),
        (lambda h: lax.exp(h) * lax.expm1(h), WIDE),
        (lambda h: jnp.logaddexp(h, h[:, :1]), WIDE),
        (lambda h: h - jax.nn.logsumexp(h, -1, keepdims=True), WIDE),
        (lambda h: jnp.fft.fft(h).real, WIDE),
        (lambda h: jnp.cos(2 * h + 1), FULL),
        (lambda h: lax.map(jax.checkpoint(jnp.sin), h), FULL),
        (jnp.round, FULL),
        (lambda h: jnp.asarray(W)[h.argmax(-1)], FULL),
        (lambda h: jnp.linalg.inv(h[:64]), FULL),
    ],
)
def test_a_product_is_judged_by_its_consumer(consumer, form):
    assert first_form(lambda x, w: consumer(x @ w) @ w, X, W) == form


def test_a_beam_search_does_not_make_the_head_float32():
    def reorder(x, w):
        scores, words = lax.top_k(jax.nn.log_softmax(x @ w).reshape(32, -1), 8)
        return x[jnp.take_along_axis(words, lax.top_k(scores, 4)[1], 1) // 2000]

    assert first_form(reorder, X, D.weight(64, 2000)) == WIDE


def test_an_accuracy_metric_does_not_make_the_head_float32():
    assert first_form(lambda x, w: ((x @ w).argmax(-1) == 3).mean(), X, W) == WIDE


@pytest.mark.parametrize(
    "fn, form",
    [
        (lambda x, w: x[:2] @ w, WIDE),
        (lambda x, w: x[0] @ w, WIDE),
        (lambda x, w: jax.vmap(lambda row: w @ row)(x[:2]), WIDE),
        (lambda x, w: x @ w[:, :8], FULL),
        (lambda x, w: x[:, :8] @ w[:8], FULL),
        (lambda x, w: jax.vmap(lambda row: w[:8] @ row)(x), FULL),
        (lambda x, w: jnp.einsum("bi,oi->bo", x, w[:8]), FULL),
    ],
)
def test_width_counts_and_rows_do_not(fn, form):
    assert first_form(fn, X, W) == form


@pytest.mark.parametrize(
    "fn, narrow",
    [
        (lambda x, w, a, b: x @ w + 2 * (x @ a @ b), BF16),
        (lambda x, w, a, b: (x @ w + w[0]) + (jnp.where(x > 0, x, 0) @ a / 8) @ b, BF16),
        (lambda x, w, a, b: jax.vmap(lambda row: w @ row + b.T @ (a.T @ row))(x), BF16),
        (lambda x, w, a, b: x @ w + x[:, :3] @ a[:3] @ b, F32),
        (lambda x, w, a, b: x @ w + jnp.tanh(x @ a) @ b, F32),
        (lambda x, w, a, b: x @ (w + a @ b), F32),
        (lambda x, w, a, b: jnp.tanh(x @ w) + x @ a @ b, F32),
    ],
)
def test_a_low_rank_adapter_is_part_of_its_matmul(fn, narrow):
    def loss(*args):
        return jnp.tanh(fn(*args) @ W).sum()

    args = X, W, D.weight(64, 4), D.weight(4, 64)
    for step in o2(jax.grad(loss, (2, 3))), jax.grad(o2(loss), (2, 3)):
        assert set(operand_dtypes(step, *args)) == {BF16, narrow}
        assert rel_error(jax.jit(step)(*args), jax.grad(loss, (2, 3))(*args)) < 3e-2


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(64)(x)
        for _ in range(3):
            x += nn.Dense(64)(nn.gelu(nn.Dense(128)(nn.LayerNorm()(x))))
        return jax.nn.log_softmax(nn.Dense(32)(nn.LayerNorm()(x)))[:, 0].mean()


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.Conv(16, (3, 3))(x.reshape(8, 32, 32, 1))), (2, 2), (2, 2))
        for _ in range(3):
            x = nn.relu(x + nn.GroupNorm(4)(nn.Conv(16, (3, 3))(x)))
        return (nn.Dense(4)(x.mean((1, 2))) ** 2).mean()


def scanned(ws, x):
    return (lax.scan(lambda h, w: (h + jax.nn.gelu(h @ w[0]) @ w[1], None), x, ws)[0] @ W).std()


def rematted(ws, x):
    for w in ws:
        x = jax.checkpoint(lambda h, w: jax.nn.gelu(h @ w[0]) @ w[1])(x, w)
    return x.std()


def mixed_forms(ws, x):
    return (jnp.tanh(jnp.sin(x @ ws[0, 0]) @ ws[0, 1] + x @ ws[1, 0]) @ ws[1, 1][:, :4]).std()


def model(name):
    if name in ("Residual", "Convolutional"):
        module = globals()[name]()
        return module.apply, module.init(jax.random.key(0), X)
    return globals()[name], Draws(1).weight(3, 2, 64, 64)


@pytest.mark.parametrize("dtype", [BF16, "float16"])
@pytest.mark.parametrize("name", ["Residual", "Convolutional", "scanned", "rematted", "mixed_forms"])
def test_both_positions_of_grad_get_the_same_products(name, dtype):
    loss, params = model(name)
    inside, outside = o2(jax.value_and_grad(loss), dtype=dtype), jax.value_and_grad(o2(loss, dtype=dtype))
    assert collections.Counter(op_types(inside, params, X)) == collections.Counter(
        op_types(outside, params, X)
    )
    want = jax.jit(jax.value_and_grad(loss))(params, X)
    for fn in inside, outside:
        assert rel_error(jax.jit(fn, compiler_options=TRUE_ROUNDING)(params, X), want) < 0.1


def test_a_weights_gradient_leaves_in_float32_and_an_activations_in_half():
    grad = o2(jax.grad(lambda ws, x: (jnp.tanh(x @ ws[0]) @ ws[1]).std()))
    products = [e.outvars[0].aval for e in equations(grad, [W, W], X) if e.primitive.name == "dot_general"]
    assert sorted(a.dtype.name for a in products if a.shape == W.shape) == [F32, F32]
    assert sorted(a.dtype.name for a in products if a.shape == X.shape) == [BF16, BF16, F32]


@pytest.mark.parametrize("name", ["Residual", "Convolutional"])
def test_o2_keeps_the_residual_stream_in_half_and_o1_does_not(name):
    loss, params = model(name)

    def half_additions(level):
        found = decisions(amp_jit(jax.grad(loss), level=level), params, X)
        return {d.op for d in found if "residual stream" in d.reason}

    assert (half_additions("O1"), half_additions("O2")) == (set(), {"add", "add_any"})


@pytest.mark.parametrize(
    "norm", [jax.nn.standardize, lambda x: x * lax.rsqrt((x * x).mean(-1, keepdims=True))]
)
def test_a_stream_may_pass_through_norms(norm):
    def post_norm(ws, x):
        x = x @ ws[0]
        for w in ws[1:4]:
            x = norm(x + jnp.tanh(x @ w) @ w.T)
        return (x @ ws[4]).std()

    step, ws = amp_jit(jax.grad(post_norm), level="O2"), list(Draws(1).weight(5, 64, 64))
    assert [d.op for d in decisions(step, ws, X) if "residual stream" in d.reason].count("add") == 3
    assert (
        rel_error(
            jax.jit(o2(jax.grad(post_norm)), compiler_options=TRUE_ROUNDING)(ws, X),
            jax.grad(post_norm)(ws, X),
        )
        < 5e-2
    )


@pytest.mark.parametrize("activation", [functools.partial(jax.nn.gelu, approximate=False), jax.nn.elu])
def test_the_derivative_of_an_activation_is_no_softmax(activation):
    grad = jax.grad(lambda w, x: (activation(x @ w) @ w).std())
    assert first_form(grad, W, X) == HALF


@pytest.mark.parametrize("outside", [False, True])
def test_a_kept_bias_sums_its_float32_cotangent(outside):
    def loss(bias, x):
        x = x @ W
        with jax.named_scope("shift"):
            x += bias
        return (jax.nn.gelu(x) @ W).std()

    def roundings(**options):
        grad = jax.grad(amp(loss, **options), (0, 1)) if outside else amp(jax.grad(loss, (0, 1)), **options)
        return len(op_types(grad, X[0], X, names={"reduce_precision"})), jax.jit(grad)(X[0], X)

    (shared, rounded), (kept, exact) = roundings(), roundings(keep_f32=["shift"])
    assert shared == kept + 1
    assert rel_error(rounded, exact) < 1e-2


def test_work_that_is_interleaved_with_a_gate_is_not_saved_in_float32():
    def gated(ws, x):
        gate = jax.nn.gelu(x @ ws[0])
        keep = jax.random.bernoulli(jax.random.key(0), 0.9, gate.shape)
        return (jnp.where(keep, gate * (x @ ws[1]) / 0.9, 0) @ ws[2]).sum()

    pullback = jax.eval_shape(lambda ws, x: jax.vjp(o2(gated), ws, x)[1], [W] * 3, X)
    assert F32 not in {x.dtype.name for x in jax.tree.leaves(pullback) if x.size >= X.size}


def saved_bytes(fn, *args):
    pullback = jax.eval_shape(lambda *args: jax.vjp(fn, *args)[1], *args)
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(pullback))


@pytest.mark.parametrize("name", ["Residual", "scanned"])
def test_o2_saves_less_than_half_for_a_grad_outside(name):
    loss, params = model(name)
    x = D.normal(1024, 64)
    saved = [saved_bytes(amp(loss, level=level), params, x) for level in ("O0", "O1", "O2")]
    assert saved[2] <= saved[1] < 0.5 * saved[0] and saved[2] < 0.4 * saved[0]


def test_a_differentiated_scan_stacks_its_residuals_in_half():
    loss, params = model("scanned")
    scans = [e for e in equations(o2(jax.grad(loss)), params, X) if e.primitive.name == "scan"]
    stacked = [v.aval.dtype.name for v in scans[0].outvars if v.aval.shape == (3, *X.shape)]
    assert stacked and set(stacked) == {BF16}


@pytest.mark.parametrize("loop", ["scan", "while"])
def test_a_loops_weight_is_cast_once_outside(loop):
    def run(w, x, steps):
        return lax.fori_loop(0, 5 if loop == "scan" else steps, lambda _, h: jnp.tanh(h @ w), x)

    (eqn,) = (e for e in equations(o2(run), W, X, 5) if e.primitive.name == loop)
    assert any(v.aval.shape == W.shape and v.aval.dtype.name == BF16 for v in eqn.invars)


def test_the_gradient_of_a_maximum_stays_finite():
    def loss(w, x):
        h = jnp.maximum(x @ w, 0).reshape(64, 128)
        return (h.max(-1).mean() + (h.reshape(x.shape) @ w).mean()) + jnp.maximum(x @ w, x).mean()

    for fn in o2(jax.grad(loss)), jax.grad(o2(loss)):
        for options in None, TRUE_ROUNDING:
            assert rel_error(jax.jit(fn, compiler_options=options)(W, X), jax.grad(loss)(W, X)) < 0.1


def mlp(ws, x):
    return jnp.tanh(x @ ws[0]) @ ws[1]


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@pytest.mark.parametrize("steps", [None, 2])
def test_muon_is_never_lowered(level, steps):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.contrib.muon(1e-2, weight_decay=0.1))

    def step(state, x):
        grads = jax.grad(lambda ws: (mlp(ws, x) ** 2).mean())(state[0])
        updates, new = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), new), None

    fn = step if steps is None else lambda state, x: lax.scan(step, state, jnp.stack([x] * steps))
    state = [W, W.T], optimizer.init([W, W.T])
    assert operand_dtypes(amp(fn, level=level), state, X).count(BF16) == 5
    assert F32 in operand_dtypes(amp(fn, level=level), state, X)


def test_o3_leaves_adam_in_float32():
    optimizer = optax.adamw(1e-5)

    def step(ws, state, x):
        grads = jax.grad(lambda ws: (mlp(ws, x) ** 2).mean())(ws)
        updates, state = optimizer.update(grads, state, ws)
        return optax.apply_updates(ws, updates), state, grads

    ws = [W, W.T]
    state = step(ws, optimizer.init(ws), X)[1]
    new, new_state, grads = amp_jit(step, level="O3", compiler_options=TRUE_ROUNDING)(ws, state, X)
    updates, want_state = optimizer.update(grads, state, ws)
    assert rel_error((new, new_state), (optax.apply_updates(ws, updates), want_state)) < 1e-6


def test_a_teacher_and_both_players_of_a_gan_run_in_half():
    def sgd(loss, ws):
        return jax.tree.map(lambda w, g: w - 0.01 * g, ws, jax.grad(loss)(ws))

    def distil(student, teacher, x):
        student = sgd(lambda ws: ((mlp(ws, x) - mlp(teacher, x)) ** 2).mean(), student)
        teacher = jax.tree.map(lambda t, s: 0.99 * t + 0.01 * s, teacher, student)
        return student, teacher, mlp(teacher, x)

    def gan(generator, critic, x):
        fake = mlp(generator, jax.random.normal(jax.random.key(0), x.shape))
        critic = sgd(
            lambda ws: jax.nn.softplus(mlp(ws, fake)).mean() + jax.nn.softplus(-mlp(ws, x)).mean(), critic
        )
        return sgd(lambda ws: jax.nn.softplus(-mlp(critic, mlp(ws, x))).mean(), generator), critic

    args = [W, W.T], [W.T, -W], X
    for step in distil, gan:
        assert set(operand_dtypes(o2(step), *args)) == {BF16}
        assert rel_error(amp_jit(step, level="O2", compiler_options=TRUE_ROUNDING)(*args), step(*args)) < 1e-2


def test_greedy_decoding_runs_in_half():
    def decode(embed, w, head):
        def body(state):
            return state[0] + 1, (jnp.tanh(embed[state[1]] @ w) @ head).argmax(-1)

        return lax.while_loop(lambda s: (s[0] < 9) & (s[1] != 0).any(), body, (0, jnp.ones(4, int)))

    assert operand_dtypes(o2(decode), D.normal(2048, 64), W, D.weight(64, 2048)) == [BF16, BF16]


def test_each_decision_names_its_line_and_reason():
    def fn(x, w):
        return jnp.sin(x @ w)

    (decision,) = (d for d in decisions(amp_jit(fn), X, W) if d.stage == "precision")
    assert f"test_plan.py:{fn.__code__.co_firstlineno + 1}:" in decision.origin.source
    assert (decision.reason, decision.multiply_adds) == ("it is a phase, passed to sin", 128 * 64 * 64)


def test_validation_and_rollouts_after_an_update_are_not_the_optimizer():
    def update(ws, x):
        return jax.tree.map(lambda w, g: w - 0.1 * g, ws, jax.grad(lambda ws: mlp(ws, x).std())(ws))

    def validate(ws, x):
        return mlp(update(ws, x[0]), x[1]).std()

    def reinforce(ws, x):
        def step(state, _):
            last, seen = lax.scan(lambda x, _: (0.9 * x + mlp(state[0], x), x), state[1], length=3)
            return (update(state[0], seen), last), None

        return lax.scan(step, (ws, x[0]), length=2)[0]

    for fn in validate, reinforce:
        assert set(operand_dtypes(o2(fn), [W, W.T], [X, -X])) == {BF16}


@pytest.mark.parametrize(
    "other",
    [
        lambda x: x > 0,
        lambda x: ((x > 0).astype(int) * (x < 1)).astype(F32),
        lambda x: x.astype("float16"),
    ],
)
def test_masks_and_half_weights_do_not_keep_a_product_in_float32(other):
    def loss(w, x):
        return jnp.tanh(other(x) @ w).std()

    for grad in o2(jax.grad(loss)), jax.grad(o2(loss)):
        assert operand_dtypes(grad, W, X) == [BF16, BF16]
        assert rel_error(grad(W, X), jax.grad(loss)(W, X)) < 2e-2
