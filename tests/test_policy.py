import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

from ampjax import OpLists, amp, amp_jit, amp_scope
from tests.support import Draws, operand_dtypes, rel_error

X, W = jnp.asarray(Draws(0).normal(128, 32)), jnp.asarray(Draws(1).weight(32, 32))
BF16, F16, F32 = "bfloat16", "float16", "float32"


def net(x, w):
    return jnp.log1p(jnp.abs(x @ w)) @ w


def dots_and_log(fn):
    return operand_dtypes(fn, X, W), operand_dtypes(fn, X, W, names={"log1p"})


@pytest.mark.parametrize(
    "options, dots, log",
    [
        ({"level": "O0", "allow": "log1p"}, F32, F32),
        ({}, BF16, F32),
        ({"level": "O2", "dtype": F16}, F16, F32),
        ({"level": "O3"}, BF16, BF16),
        ({"level": "O3", "block": ["log1p"]}, BF16, F32),
        ({"allow": [lax.log1p_p]}, BF16, BF16),
        ({"block": "matmul"}, F32, F32),
        ({"lists": OpLists().edit(allow="log1p")}, BF16, BF16),
        ({"lists": OpLists().edit(remove="log1p")}, BF16, BF16),
        ({"lists": OpLists(allow=["conv"])}, F32, F32),
        ({"lists": OpLists().edit(unsupported="dot_general"), "level": "O3"}, F32, BF16),
        ({"allow": "log1p", "keep_f32": "*"}, F32, F32),
    ],
)
def test_options(options, dots, log):
    assert dots_and_log(amp(net, **options)) == ([dots] * 2, [log])
    assert rel_error(amp_jit(net, **options)(X, W), net(X, W)) < 2e-2


def test_allow_beats_the_analysis_but_not_an_explicit_precision():
    def fn(x, w):
        return jnp.sin(x @ w[:, :4]), jnp.dot(x, w, precision="highest")

    assert operand_dtypes(amp(fn), X, W) == [F32, F32]
    assert operand_dtypes(amp(fn, allow="matmul"), X, W) == [BF16, F32]
    with jax.default_matmul_precision("highest"):
        assert operand_dtypes(amp(net, level="O3"), X, W) == [F32, F32]


def test_a_scatter_can_be_allowed_and_a_solver_cannot():
    def fn(x):
        return jax.ops.segment_sum(x, jnp.arange(128) % 64, 64)

    assert 0 < rel_error(amp_jit(fn, allow="scatter_add")(X), fn(X)) < 1e-2
    with pytest.warns(UserWarning, match="unsupported list"):
        cholesky = amp_jit(jnp.linalg.cholesky, allow="cholesky")
    assert rel_error(cholesky(X.T @ X), jnp.linalg.cholesky(X.T @ X)) < 1e-6


def test_op_lists_are_values():
    edited = OpLists().edit(block="conv")
    assert "conv_general_dilated" in edited.block - edited.allow
    assert "conv_general_dilated" in OpLists().allow
    assert amp_jit(net, block="conv").lists == edited == eval(repr(edited))


def test_scopes_nest_and_cover_the_backward_pass():
    def loss(x, w):
        with amp_scope("O0"):
            x = x @ w
            with amp_scope("O1", dtype=F16):
                x = jax.jit(jnp.matmul)(x, w)
        return (x @ w).sum()

    want = [BF16] * 3 + [F16] * 3 + [F32] * 3
    assert operand_dtypes(amp(jax.grad(loss, (0, 1))), X, W) == want
    assert operand_dtypes(jax.grad(amp(loss), (0, 1)), X, W) == want


def test_a_scope_reaches_a_custom_backward_rule():
    @jax.custom_vjp
    def project(x, w):
        return x @ w

    project.defvjp(lambda x, w: (x @ w, w), lambda w, g: (g @ w.T, None))

    def loss(x, w):
        return (amp_scope("O0")(project)(x, w) + project(x, w)).sum()

    for fn in amp(jax.grad(loss)), jax.grad(amp(loss)):
        assert operand_dtypes(fn, X, W) == [BF16, BF16, F32, F32]


def test_a_scope_overrides_only_what_it_names():
    assert dots_and_log(amp(amp_scope("O3")(net), block="log1p", dtype=F16)) == ([F16] * 2, [F32])
    assert dots_and_log(amp(amp_scope(allow="log1p")(net), block="matmul")) == ([F32] * 2, [BF16])
    assert dots_and_log(amp(amp_scope("O1")(net), level="O0")) == ([BF16] * 2, [F32])


def test_a_scope_round_a_call_is_part_of_every_cache_key():
    mixed, exact = jax.jit(amp_jit(net)), jax.jit(net)(X, W)
    float32 = amp_scope("O0")
    for _ in range(2):
        assert (mixed(X, W) != exact).any()
        with pytest.raises(KeyError), float32:
            assert (mixed(X, W) == exact).all()
            raise KeyError


def test_a_scope_is_local_to_its_thread():
    mixed, seen = amp_jit(net), []
    with amp_scope("O0"):
        thread = threading.Thread(target=lambda: seen.extend(operand_dtypes(mixed, X, W)))
        thread.start()
        thread.join()
        assert operand_dtypes(mixed, X, W) == [F32, F32]
    assert seen == [BF16, BF16]


class Mixture(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(32, name="expert")(x) * nn.Dense(32, name="router")(x)


@pytest.mark.parametrize("closed_over", [False, True])
def test_keep_f32_by_scope_or_path_in_both_positions(closed_over):
    params = Mixture().init(jax.random.key(0), X)

    def loss(x, given):
        return Mixture().apply(params if closed_over else given, x).sum()

    for fn in (
        amp(jax.grad(loss), keep_f32="*/router"),
        jax.grad(amp(amp_scope("O3")(loss), keep_f32="*/router")),
    ):
        assert operand_dtypes(fn, X, params) == [BF16, BF16, F32, F32]


def test_a_glob_that_matches_nothing_lists_near_misses():
    with pytest.warns(UserWarning, match=r"'\*/ruoter' matches no .*router"):
        amp_jit(Mixture().apply, keep_f32=["*/ruoter"])(Mixture().init(jax.random.key(0), X), X)


@pytest.mark.parametrize(
    "remake",
    [
        lambda w: jnp.concatenate([w, W], 1),
        lambda w: jnp.pad(w, ((0, 0), (0, 8))),
        lambda w: w + W[:, :4] @ W[:4],
    ],
)
def test_keep_f32_follows_a_weight_to_its_matmul_and_no_further(remake):
    def fn(x, w, bias):
        return jnp.tanh(x @ remake(w) + bias[:1])[:, :32] @ W

    assert operand_dtypes(amp(fn, keep_f32=["w", "bias"]), X, W, W[0]).count(BF16) == 1
