"""The precision plan against real tensor cores, with XLA's default options."""

import jax
import pytest

from ampjax import amp_jit
from tests import fuzzing
from tests.support import rel_error
from tests.transforms.precision import test_float8
from tests.transforms.precision.field_cases import CASES

pytestmark = pytest.mark.gpu


def exact(fn, *args):
    with jax.default_matmul_precision("highest"):
        return jax.jit(fn)(*args)


@pytest.mark.parametrize("name", sorted(set(CASES) - {"gated_ffn_overflow"}))
def test_field_case(name):
    fn, args, dtype, tolerance = CASES[name]()
    want = exact(fn, *args)
    # What stays float32 runs as TF32, as it does under jax.jit.
    assert rel_error(amp_jit(fn, level="O2", dtype=dtype)(*args), want) <= tolerance + 2 * rel_error(
        jax.jit(fn)(*args), want
    )


@pytest.mark.parametrize("seed", range(3))
def test_random_program(seed):
    loss, args = fuzzing.program(seed)
    grad = jax.grad(loss, (0, 2), has_aux=True)
    assert rel_error(amp_jit(grad, level="O2")(*args), exact(grad, *args)) < 0.2


def test_float8_gradients():
    grad, args = jax.grad(test_float8.loss), (test_float8.WS, test_float8.X)
    assert rel_error(amp_jit(grad, level="O2", matmul="float8", fuse=True)(*args), exact(grad, *args)) < 0.15
