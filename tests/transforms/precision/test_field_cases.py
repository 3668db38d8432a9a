import jax
import jax.numpy as jnp
import pytest

from ampjax import amp, amp_jit
from tests.support import TRUE_ROUNDING, Draws, half_share, rel_error
from tests.transforms.precision.field_cases import CASES

# Only a look at the data could tell that this one leaves float16's range.
OVERFLOWS = "gated_ffn_overflow"


@pytest.mark.parametrize("name", sorted(set(CASES) - {OVERFLOWS}))
def test_case_is_within_tolerance_with_most_work_in_half(name):
    fn, args, dtype, tolerance = CASES[name]()
    with jax.default_matmul_precision("highest"):
        want = jax.jit(fn)(*args)
    for level in "O1", "O2":
        for options in None, TRUE_ROUNDING:
            mixed = amp_jit(fn, level=level, dtype=dtype, compiler_options=options)
            assert rel_error(mixed(*args), want) <= tolerance, (level, options)
    assert half_share(mixed, *args) > 0.7


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_forward_overflow_is_loud(level):
    fn, args, dtype, _ = CASES[OVERFLOWS]()
    assert not jnp.isfinite(amp_jit(fn, level=level, dtype=dtype)(*args)).all()


def embedding_loss():
    def loss(params, tokens):
        logprobs = jax.nn.log_softmax(params[0][tokens] @ params[1])
        return -jnp.take_along_axis(logprobs, (tokens[:, None] + 1) % 64, -1).mean()

    d = Draws(16)
    return loss, (d.normal(64, 64), d.weight(64, 64)), (64 * d.uniform(0, 1, 8192) ** 4).astype("int32")


def tiny_loss():
    def loss(params, x):
        return 1e-3 * jnp.mean((jnp.tanh(x @ params[0]) @ params[1] - x) ** 2)

    d = Draws(18)
    return loss, tuple(d.weight(2, 64, 64)), d.normal(4096, 64)


def long_recurrence():
    """The weight's gradient and the bias's are sums over two thousand steps."""

    def loss(params, xs):
        def step(h, x):
            h = jnp.tanh(x @ params[0] + params[1] + 0.1 * h)
            return h, (h @ params[0]).mean()

        return jax.lax.scan(step, jnp.zeros(xs.shape[1:]), xs)[1].mean()

    d = Draws(19)
    return loss, (d.weight(16, 16), d.normal(16)), d.uniform(0, 1, 2000, 256, 16)


@pytest.mark.parametrize("dtype, tolerance", [("bfloat16", 2e-2), ("float16", 3e-3)])
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("build", [embedding_loss, tiny_loss, long_recurrence])
def test_grad_outside_the_decorator(build, level, dtype, tolerance):
    loss, params, batch = build()
    mixed = jax.jit(jax.grad(amp(loss, level=level, dtype=dtype)), compiler_options=TRUE_ROUNDING)
    assert 0 < rel_error(mixed(params, batch), jax.jit(jax.grad(loss))(params, batch)) < tolerance


@pytest.mark.parametrize("inner", ["decorated", "inside"])
def test_float16_gradient_penalty_with_the_outer_grad_outside(inner):
    def critic(w, x):
        return (jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]) @ w[2]).mean()

    def penalty(critic):
        return lambda w, x: 1e-3 * (jax.grad(critic, 1)(w, x) ** 2).sum()

    def half(fn):
        return amp(fn, level="O2", dtype="float16")

    d = Draws()
    w, x = list(d.weight(3, 64, 64)), d.normal(512, 64)
    mixed = penalty(half(critic)) if inner == "decorated" else half(penalty(critic))
    got = jax.jit(jax.grad(mixed), compiler_options=TRUE_ROUNDING)(w, x)
    assert 0 < rel_error(got, jax.grad(penalty(critic))(w, x)) < 5e-3
