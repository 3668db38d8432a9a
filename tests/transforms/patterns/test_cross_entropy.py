import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from ampjax import amp, amp_jit, amp_scope
from ampjax.ops import cross_entropy, logit_chunks, logit_summary
from ampjax.transforms.patterns import token_head
from ampjax.transforms.patterns.cross_entropy import CROSS_ENTROPY
from tests.support import TRUE_ROUNDING, Draws, decisions, equations, op_types, rel_error
from tests.transforms.patterns.swapping import Swapped, assert_close, quickly

B, T, D, V = 2, 7, 16, 37
integer = optax.softmax_cross_entropy_with_integer_labels


@pytest.fixture
def three_chunks(monkeypatch):
    monkeypatch.setattr(logit_chunks, "chunk_count", lambda tokens, bytes_each: 3)


def forbid_the_exact_sweep(monkeypatch):
    def poisoned(*args):
        return jax.tree.map(lambda x: jnp.full_like(x, np.nan if x.dtype.kind == "f" else 0), sweep(*args))

    sweep = cross_entropy.sweep
    monkeypatch.setattr(cross_entropy, "sweep", poisoned)


def data(batch=B, length=T, words=V):
    draws = Draws()
    params = {"x": draws.normal(batch, length, D), "w": draws.weight(D, words), "b": draws.normal(words)}
    return params, draws.integers(words, batch, length)


def logits(p):
    return p["x"] @ p["w"] + p["b"]


def gathered(z, y, **options):
    return -jnp.take_along_axis(jax.nn.log_softmax(z), y[..., None], -1, **options)[..., 0]


def indexed(z, y):
    return -jax.nn.log_softmax(z.reshape(-1, V))[jnp.arange(y.size), y.ravel()].mean()


def ignoring(z, y):
    keep = y % 3 > 0
    return jnp.where(keep, integer(z, jnp.where(keep, y, -100)), 0).sum() / keep.sum()


def with_z_loss(z, y):
    return integer(z, y).mean() + 0.1 * jnp.mean(jax.nn.logsumexp(z, -1) ** 2)


def by_hand(z, y):
    z = z - z.max(-1, keepdims=True)
    return jnp.mean(jnp.log(jnp.exp(z).sum(-1)) - jnp.where(jnp.arange(V) == y[..., None], z, 0).sum(-1))


def tied(p, y):
    table = p["w"].T
    return integer(jnp.einsum("btd,vd->btv", table[y[:, ::-1]] + p["x"], table), y).mean()


def one_token_at_a_time(p, y):
    def token(x, label):
        return -jax.nn.log_softmax(p["w"].T @ x + p["b"])[label]

    return jax.vmap(jax.vmap(token))(p["x"], y).mean()


def ensemble(p, y):
    return jax.vmap(lambda w, b: mean_loss(p | {"w": w, "b": b}, y))(
        jnp.stack([p["w"], 2 * p["w"]]), jnp.stack([p["b"], -p["b"]])
    ).sum()


def ensemble_with_its_own_inputs(p, y):
    return jax.vmap(mean_loss, (0, None))(jax.tree.map(lambda x: jnp.stack([x, 2 * x]), p), y).sum()


def of_logits(loss):
    return lambda p, y: loss(logits(p), y)


OF_LOGITS = {
    "integer": lambda z, y: integer(z, y).mean(),
    "one_hot": lambda z, y: optax.softmax_cross_entropy(z, jax.nn.one_hot(y, V)).mean(),
    "gather": lambda z, y: gathered(z, y).sum(),
    "indexed": indexed,
    "ignored": ignoring,
    "weights": lambda z, y: jnp.average(integer(z, y), weights=1.0 + y),
    "smoothing": lambda z, y: optax.softmax_cross_entropy(
        z, optax.smooth_labels(jax.nn.one_hot(y, V), 0.1)
    ).mean(),
    "smoothing_by_mean": lambda z, y: (0.9 * gathered(z, y) - 0.1 * jax.nn.log_softmax(z).mean(-1)).mean(),
    "z_loss": with_z_loss,
    "z_loss_beside_log_softmax": lambda z, y: (gathered(z, y) + jax.nn.logsumexp(z, -1) ** 2).mean(),
    "one_sum": lambda z, y: -jnp.sum(jax.nn.log_softmax(z) * jax.nn.one_hot(y, V)) / y.size,
    "by_hand": by_hand,
    "shifted": lambda z, y: integer(z[:, :-1], y[:, 1:]).mean(),
    "trimmed_words": lambda z, y: integer(z[..., :30], y % 30).mean(),
    "soft_cap": lambda z, y: integer(2 * jnp.tanh(z / 2), y).mean(),
    "banned_words": lambda z, y: integer(jnp.where(jnp.arange(V) < 30, z, -jnp.inf), y % 30).mean(),
    "einsum": lambda z, y: -jnp.einsum("btv,btv", jax.nn.one_hot(y, V), jax.nn.log_softmax(z)),
    "entropy": lambda z, y: integer(z, y).mean() + (jax.nn.softmax(z) * jax.nn.log_softmax(z)).sum(-1).mean(),
    "mixup": lambda z, y: (0.7 * integer(z, y) + 0.3 * integer(z, y[::-1])).mean(),
    "per_sequence": lambda z, y: jax.nn.softplus(integer(z, y).mean(1) - 4).sum(),
}
SPELLINGS = {name: of_logits(loss) for name, loss in OF_LOGITS.items()}
SPELLINGS |= {"tied": tied, "vmapped": one_token_at_a_time}
SPELLINGS |= {"ensemble": ensemble, "ensemble_with_its_own_inputs": ensemble_with_its_own_inputs}
NEED_EVERY_LOGIT = {"entropy", "mixup"}
mean_loss = SPELLINGS["integer"]


def swapped(fn, **options):
    return Swapped(fn, (CROSS_ENTROPY,), **options)


def assert_fused(fn):
    assert [d.choice for d in fn.decisions] == ["fused"], [d.reason for d in fn.decisions]
    nodes = (node for node, _ in fn.graph.walk() if not node.name.startswith("cross_entropy"))
    shapes = (v.shape for node in nodes for v in node.outputs)
    assert not [shape for shape in shapes if V in shape and (T in shape or B * T in shape)]


def check_both_positions(loss, *args, has_aux=False):
    grad = functools.partial(jax.value_and_grad, has_aux=has_aux)
    outside, inside = swapped(grad(loss)), swapped(loss)
    want, *got = quickly(lambda *args: (grad(loss)(*args), outside(*args), grad(inside)(*args)))(*args)
    assert_fused(outside)
    assert_fused(inside)
    assert_close(got, [want, want])
    return want


def check_outside(loss, *args):
    step = jax.value_and_grad(loss)
    fn = swapped(step)
    assert_close(*quickly(lambda *args: (fn(*args), step(*args)))(*args))
    assert_fused(fn)


pytestmark = pytest.mark.usefixtures("three_chunks")


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name, monkeypatch):
    if name not in NEED_EVERY_LOGIT:
        forbid_the_exact_sweep(monkeypatch)
    check_both_positions(SPELLINGS[name], *data())


@pytest.mark.parametrize("name", ["by_hand", "trimmed_words", "ensemble"])
def test_spelling_in_the_exact_sweep(name, monkeypatch):
    monkeypatch.setattr(token_head, "summarised", lambda *_: None)
    check_outside(SPELLINGS[name], *data())


@pytest.mark.parametrize(
    "loss",
    [integer, functools.partial(gathered, mode="clip"), indexed, OF_LOGITS["one_hot"]],
    ids=["fill", "clip", "indexed", "one_hot"],
)
def test_labels_out_of_range(loss):
    params, labels = data()
    labels[0] = [-1, -V, -V - 1, V, V + 5, 127, 2**31 - 1]
    check_both_positions(lambda p, y: loss(logits(p), y).sum(), params, labels)


def test_learned_terms_of_a_loss_need_only_one_pass(monkeypatch):
    forbid_the_exact_sweep(monkeypatch)
    params, labels = data()
    params |= {"t": Draws(1).uniform(1, 2, B, T, 1), "margin": 0.3, "classes": Draws(2).uniform(1, 2, V)}
    labels[0, 0] = V

    def loss(p, y):
        hot = jax.nn.one_hot(y, V)
        z = (logits(p) - p["margin"] * hot) / p["t"]
        likely = jax.nn.softmax(z)
        focal = -(hot * p["classes"] * (1 - likely) ** 2 * jnp.log(likely + 1e-9)).sum(-1)
        unlikely = jnp.where(jnp.arange(V) != y[..., None], z - jax.nn.logsumexp(z, -1, keepdims=True), 0)
        return (focal - 0.1 * unlikely.mean(-1)).mean()

    check_both_positions(loss, params, labels)


BEYOND_THE_LABEL = {
    "far_logits": lambda z, y: integer(300 * z, y).mean(),
    "banned_label": lambda z, y: integer(jnp.where(jnp.arange(V) < 30, z, -1e9) - 200, y).mean(),
    "loss_on_the_maximum": lambda z, y: (integer(z, y) + z.max(-1)).mean(),
    "label_without_its_sum": lambda z, y: (
        jax.nn.logsumexp(z, -1) * (y % 2) - jnp.take_along_axis(z, y[..., None], -1)[..., 0]
    ).mean(),
}


@pytest.mark.parametrize("name", BEYOND_THE_LABEL)
def test_what_one_pass_cannot_reach_is_done_exactly(name):
    check_outside(of_logits(BEYOND_THE_LABEL[name]), *data())


@pytest.mark.parametrize("on_cpu", [True, False])
def test_half_logits_far_from_zero_lose_nothing(on_cpu, monkeypatch):
    """GPT-2's are near -100, where bfloat16 steps by 0.5. Half holds these operands exactly."""
    monkeypatch.setattr(logit_summary, "devices", SimpleNamespace(on_cpu=lambda: on_cpu))
    forbid_the_exact_sweep(monkeypatch)
    params, labels = data(4, 16, 300)
    params["x"][..., 0], params["w"][0] = 10, -10
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(np.float32), params)
    step = jax.value_and_grad(mean_loss)
    (loss, got), (exact, want) = (
        jax.jit(fn, compiler_options=TRUE_ROUNDING)(params, labels) for fn in (amp(step, fuse=True), step)
    )
    assert abs(loss - exact) < 5e-4
    assert (
        rel_error([got["w"], got["b"], got["x"][..., 1:]], [want["w"], want["b"], want["x"][..., 1:]]) < 5e-3
    )


def test_a_policy_and_its_reference_are_both_fused():
    def log_likelihood(p, y):
        return -(gathered(logits(p)[:, :-1], y[:, 1:]) * (y[:, 1:] > 2)).sum(-1)

    def dpo(p, y):
        gain = log_likelihood(p, y) - log_likelihood(lax.stop_gradient(p | {"w": 0.9 * p["w"]}), y)
        return -jax.nn.log_sigmoid(gain[:2] - gain[2:]).mean()

    step = jax.value_and_grad(dpo)
    fn = swapped(step)
    assert_close(quickly(fn)(*data(4)), quickly(step)(*data(4)))
    assert [d.choice for d in fn.decisions] == ["fused"] * 2


@pytest.mark.parametrize("derivative", [jax.grad, jax.value_and_grad])
def test_an_entropy_bonus_beside_a_reference_whose_own_is_unused(derivative):
    def likelihood_and_entropy(p, y):
        log_p = jax.nn.log_softmax(logits(p))
        return jnp.take_along_axis(log_p, y[..., None], -1)[..., 0], -(jnp.exp(log_p) * log_p).sum(-1)

    def grpo(p, y):
        own, entropy = likelihood_and_entropy(p, y)
        gap = likelihood_and_entropy(lax.stop_gradient(p | {"w": 0.9 * p["w"]}), y)[0] - own
        return (jnp.exp(gap) - gap - 1).mean() - 0.01 * entropy.mean()

    fn = swapped(derivative(grpo))
    assert_close(quickly(fn)(*data(4)), quickly(derivative(grpo))(*data(4)))
    assert [d.choice for d in fn.decisions] == ["fused"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [1, 100], ids=["one_pass", "exact"])
@pytest.mark.parametrize("matmul, tolerance", [(None, 0.05), ("float8", 0.1)])
def test_on_a_gpu(matmul, tolerance, scale):
    step, args = jax.value_and_grad(of_logits(lambda z, y: integer(scale * z, y).mean())), data(8, 128, 1000)
    with jax.default_matmul_precision("highest"):
        want = jax.jit(step)(*args)
    assert rel_error(amp_jit(step, level="O2", fuse=True, matmul=matmul)(*args), want) < tolerance


def test_float64():
    params, labels = data()
    with jax.enable_x64():
        args = jax.tree.map(np.float64, params), labels.astype(np.int64)
        step = jax.value_and_grad(SPELLINGS["z_loss"])
        fn = swapped(step)
        assert_close(quickly(fn)(*args), quickly(step)(*args), 1e-12)
    assert_fused(fn)


def test_narrow_labels():
    params, labels = data(words=300)
    check_both_positions(mean_loss, params, labels.astype(np.uint8))


def test_a_batch_with_every_label_ignored_has_a_zero_gradient():
    params, labels = data()
    loss, gradients = check_both_positions(SPELLINGS["ignored"], params, 0 * labels)
    assert np.isnan(loss) and not gradients["w"].any()


def test_soft_targets_weights_and_a_temperature_get_gradients():
    params, labels = data()
    params |= {"targets": Draws(1).uniform(0, 1, B, T, V), "weights": Draws(2).uniform(1, 2, B, 1), "t": 1.5}

    def loss(p, _):
        each = optax.softmax_cross_entropy(logits(p) / p["t"], p["targets"])
        return (each * p["weights"]).sum() / p["weights"].sum()

    check_both_positions(loss, params, labels)


def with_metrics(p, y):
    z = logits(p)
    accuracy = (z.argmax(-1) == y).mean()  # Read before the loss exists.
    each, z_loss = integer(z, y), jnp.mean(jax.nn.logsumexp(z, -1) ** 2)
    return each.mean() + 0.1 * z_loss, {"accuracy": accuracy, "sum": each.sum(), "z": z_loss, "each": each}


def test_metrics(monkeypatch):
    forbid_the_exact_sweep(monkeypatch)
    params, _ = data()
    labels = np.where(np.arange(T) < 3, logits(params).argmax(-1), 0).astype(np.int32)
    (_, metrics), _ = check_both_positions(with_metrics, params, labels, has_aux=True)
    assert metrics["accuracy"] >= 3 / T


def test_a_metric_has_its_own_derivative():
    def total(fn):
        return lambda *args: (lambda loss, aux: loss + aux["z"] + aux["each"][0, 0])(*fn(*args))

    args = data()
    assert_close(*(quickly(jax.grad(total(fn)))(*args) for fn in (swapped(with_metrics), with_metrics)))
    inside = swapped(jax.grad(total(with_metrics)))
    assert_close(quickly(inside)(*args), quickly(jax.grad(total(with_metrics)))(*args))


def test_accuracy_from_logits_that_leave_the_gradient():
    def step(p, y):
        gradients, z = jax.grad(lambda p: (integer(z := logits(p), y).mean(), z), has_aux=True)(p)
        return gradients, z.argmax(-1)

    fn = swapped(step)
    assert_close(quickly(fn)(*data()), quickly(step)(*data()))
    assert_fused(fn)


def test_two_heads_that_choose_each_others_tokens():
    def loss(p, y):
        first, second = logits(p), p["x"] @ p["w"][::-1]
        for_second, for_first = (jnp.cumsum(z.argmax(-1), 1) % 2 for z in (first, second))
        return (integer(first, y) * for_first).mean() + (integer(second, y) * for_second).mean()

    fn = swapped(jax.grad(loss))
    assert_close(quickly(fn)(*data()), quickly(jax.grad(loss))(*data()))
    assert fn.count("cross_entropy") == 1  # Each op would wait for the other.


def microbatches(loss):
    def total(p, y):
        def step(total, batch):
            return total + loss(p | {"x": batch[0][None]}, batch[1][None]), None

        return lax.scan(step, 0.0, (p["x"], y))[0]

    return total


@pytest.mark.parametrize("wrap", [jax.checkpoint, microbatches])
def test_inside_calls(wrap):
    check_both_positions(wrap(SPELLINGS["ignored"]), *data())


def test_forward_mode_second_derivatives_and_vmap():
    params, labels = data()

    def derivatives(loss):
        def curvature(p):
            return jax.jvp(lambda p: jax.value_and_grad(loss)(p, labels), (p,), (p,))

        return curvature(params), jax.vmap(jax.grad(loss), (None, 0))(params, np.stack([labels, labels // 2]))

    assert_close(*quickly(lambda: (derivatives(swapped(mean_loss)), derivatives(mean_loss)))())


@jax.custom_jvp
def straight_through(z):
    return jnp.round(z)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


def in_its_own_scope(z, y):
    with amp_scope("O2"):
        return integer(z, y).mean(), ()


NEAR_MISSES = {
    "logits_returned": lambda z, y: (integer(z, y).mean(), z),
    "top_k": lambda z, y: (integer(z, y).mean(), lax.top_k(z, 2)),
    "mixes_tokens": lambda z, y: (integer(z - z.mean(1, keepdims=True), y).mean(), ()),
    "two_windows": lambda z, y: (integer(z[:, 1:], y[:, 1:]).mean(), z.argmax(-1)),
    "two_picks": lambda z, y: (
        jnp.take_along_axis(jax.nn.log_softmax(z), jnp.stack([y, y], -1), -1).sum(),
        (),
    ),
    "other_rows": lambda z, y: (jax.nn.log_softmax(z[0])[jnp.arange(T)[::-1], y[0]].sum(), ()),
    "shuffled_rows": lambda z, y: (
        jax.nn.log_softmax(z.reshape(-1, V))[np.arange(y.size)[::-1], y.ravel()].sum(),
        (),
    ),
    "no_softmax": lambda z, y: (((z - jax.nn.one_hot(y, V)) ** 2).sum(-1).mean(), ()),
    "custom_rule": lambda z, y: (integer(straight_through(z), y).mean(), ()),
    "weighted_by_accuracy": lambda z, y: ((integer(z, y) * (1 + (z.argmax(-1) == y).mean())).mean(), ()),
    "other_scope": in_its_own_scope,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left_alone(name):
    loss = of_logits(NEAR_MISSES[name])
    for fn in loss, jax.value_and_grad(loss, has_aux=True):
        rewritten = swapped(fn)
        jax.eval_shape(rewritten, *data())
        assert not rewritten.count("cross_entropy")


def test_auto_leaves_small_logits_and_says_why():
    (decision,) = [d for d in decisions(amp_jit(mean_loss), *data()) if d.stage == "pattern"]
    assert decision.choice == "as written" and "14 x 37 logits is too small" in decision.reason


@pytest.mark.parametrize("inside, soft", [(False, False), (True, True)])
def test_a_large_vocabulary_needs_a_fraction_of_the_memory(monkeypatch, inside, soft):
    monkeypatch.undo()
    shapes = {"x": (8, 512, 256), "w": (256, 20_000), "b": (20_000,)}
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    args, loss = (params, jax.ShapeDtypeStruct((8, 512), jnp.int32)), mean_loss
    if soft:  # Targets as large as the logits must not be copied, or given a gradient.
        args = params, jax.ShapeDtypeStruct((8, 512, 20_000), jnp.float32)
        loss = of_logits(lambda z, targets: optax.softmax_cross_entropy(z, targets).mean())

    def temporary(fn):
        return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes

    step = jax.grad(amp(loss)) if inside else amp(jax.grad(loss))
    assert temporary(step) < 0.35 * temporary(jax.grad(loss))


def test_no_matmul_is_repeated_or_run_in_vain():
    def matmuls(fn, *args):
        return quickly(fn).lower(*args).compile().as_text().count(" dot(") / 2  # In each branch.

    params, labels = data()
    fused = functools.partial(amp, level="O0", fuse=True)
    assert matmuls(fused(with_metrics), params, labels) == 1
    assert matmuls(fused(jax.value_and_grad(with_metrics, has_aux=True)), params, labels) == 3
    assert matmuls(jax.value_and_grad(fused(with_metrics), has_aux=True), params, labels) == 3
    frozen = jax.value_and_grad(lambda x, p, y: mean_loss(p | {"x": x}, y))
    assert matmuls(fused(frozen), params["x"], params, labels) == 2


@pytest.mark.parametrize("level, dtype", [("O1", "float16"), ("O1", "bfloat16"), ("O2", "bfloat16")])
@pytest.mark.parametrize("inside", [False, True])
def test_half_operands_with_float32_logits_and_weight_gradient(level, dtype, inside):
    def loss(p, y):  # Small enough for float16 to flush an unscaled cotangent.
        return (1e-7 * integer(logits(p), y)).mean()

    cast = functools.partial(amp, level=level, dtype=dtype, fuse=True)
    fn = jax.value_and_grad(cast(loss)) if inside else cast(jax.value_and_grad(loss))
    args = data()
    got = jax.jit(fn, compiler_options=TRUE_ROUNDING)(*args)
    assert rel_error(got, quickly(jax.value_and_grad(loss))(*args)) < 0.01
    assert set(op_types(fn, *args)) == {(dtype, "float32")}
    assert np.mean(got[1]["w"] == got[1]["w"].astype(dtype)) < 0.1


def test_code_that_is_already_half():
    def loss(p, y):
        return integer(logits(p).astype(jnp.float32), y).mean()

    params, labels = data()
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    fn = swapped(jax.value_and_grad(loss))
    assert_close(jax.jit(fn)(half, labels), jax.jit(jax.value_and_grad(loss))(half, labels), 0.03)
    assert_fused(fn)


@pytest.mark.parametrize("options", [{"keep_f32": "*w"}, {"block": "matmul"}])
def test_the_user_can_keep_it_float32(options):
    fn = amp(jax.grad(mean_loss), fuse=True, **options)
    assert set(op_types(fn, *data())) == {("float32", "float32")}


def test_matmuls_are_aligned():
    fn = amp_jit(jax.value_and_grad(mean_loss), level="O2", fuse=True)
    dots = [e for e in equations(fn, *data()) if e.primitive.name == "dot_general"]
    assert dots and all(any(128 in v.aval.shape for v in e.invars) for e in dots)
