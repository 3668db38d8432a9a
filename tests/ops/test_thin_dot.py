"""A large weight that meets only a few rows."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from ampjax import amp, amp_jit
from tests.support import TRUE_ROUNDING, Draws, operand_dtypes, rel_error

N = 512
SPELLINGS = {
    "x @ w": lambda w, x: x @ w,
    "x @ w.T": lambda w, x: x @ w.T,
    "w @ x": lambda w, x: jax.vmap(lambda row: w @ row)(x),
    "heads": lambda w, x: jnp.einsum("hnk,rhk->hrn", w.reshape(2, N, -1), x.reshape(len(x), 2, -1)),
}


def data(rows):
    return Draws().weight(N, N), Draws(1).normal(rows, N)


def dots(jitted, *args, platform="cpu"):
    """The operand types of each dot that XLA is given."""
    text = jitted.trace(*args).lower(lowering_platforms=(platform,)).as_text()
    return re.findall(r"dot_general.*\(tensor<(\S+)>, tensor<(\S+)>\)", text)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_values_and_gradients_in_every_position(spelling, rows):
    def gradient(fn):
        return jax.value_and_grad(lambda w, x: jnp.cos(jnp.tanh(fn(w, x))).sum(), (0, 1))

    fn, args = SPELLINGS[spelling], data(rows)
    for got in amp(gradient(fn), level="O2"), gradient(amp(fn, level="O2")):
        assert rel_error(jax.jit(got)(*args), gradient(fn)(*args)) < 1e-2
    half = args[0].astype(jnp.bfloat16), args[1]
    assert rel_error(amp_jit(fn)(*half), fn(*half)) < 1e-2


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_float32_weight_is_read_as_it_lies(spelling, platform):
    fn = amp_jit(SPELLINGS[spelling], level="O2", allow=["dot_general"])
    assert operand_dtypes(fn, *data(4)) == ["bfloat16"]
    for rows, dtype in (4, "f32"), (64, "bf16"):
        assert [rhs.endswith(dtype) for _, rhs in dots(fn, *data(rows), platform=platform)] == [True]


def test_a_computed_operand_is_written_in_half():
    fn = amp_jit(lambda w, x: x @ (w * w[0]), level="O2")
    assert [rhs for _, rhs in dots(fn, *data(4), platform="cuda")] == ["512x512xbf16"]


def test_rows_that_vmap_adds_are_counted():
    w, x = data(64)
    assert dots(jax.jit(jax.vmap(amp(lambda w, x: x @ w), (None, 0))), w, x)[0][1] == "512x512xbf16"


@pytest.mark.parametrize("options", [{"compiler_options": TRUE_ROUNDING}, {"fuse": False}])
def test_every_rounding_can_be_asked_for(options):
    w, x = data(4)
    rounded = (v.astype(jnp.bfloat16).astype(jnp.float32) for v in (x, w))
    assert rel_error(amp_jit(lambda w, x: x @ w, **options)(w, x), jnp.matmul(*rounded)) < 1e-5


@pytest.mark.parametrize(("rows", "dtype"), [(1, "f32"), (2, "bf16")])
def test_a_loop_casts_its_weights_once_unless_a_cpu_has_one_row(rows, dtype):
    def generate(w, x):
        return lax.fori_loop(0, 3, lambda i, x: jnp.tanh(jax.nn.relu(x) @ w), x)

    fn = amp_jit(generate, level="O2")
    assert [rhs for _, rhs in dots(fn, *data(rows))] == [f"512x512x{dtype}"]
    assert rel_error(fn(*data(rows)), generate(*data(rows))) < 1e-2


def test_a_half_weight_meets_two_rows_on_a_cpu():
    w, x = data(1)
    assert dots(amp_jit(SPELLINGS["w @ x"]), w.astype(jnp.bfloat16), x) == [("1x2x512xbf16", "512x512xbf16")]


def test_a_transposed_weight_is_not_copied():
    lowered = amp_jit(SPELLINGS["x @ w.T"]).lower(*data(64)).as_text()
    assert "transpose" not in lowered


@pytest.mark.parametrize("dtype", ["int8", "bool", "bfloat16"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_cast_that_the_user_wrote_is_performed(dtype, transposed):
    def fn(w, x):
        return x @ (w.T if transposed else w).astype(dtype)

    w, x = 40 * data(4)[0], jnp.sign(data(4)[1])
    assert rel_error(amp_jit(fn)(w, x), fn(w, x)) < 1e-5
