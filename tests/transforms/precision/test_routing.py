import jax
import pytest

from ampjax import amp_jit
from tests.support import Draws, operand_dtypes


@pytest.mark.parametrize(("choices", "dtype"), [(2, "bfloat16"), (300, "float32")])
def test_a_sum_of_a_few_one_hot_choices_is_a_mask_and_of_many_a_count(choices, dtype):
    def dispatch(chosen, x):
        return jax.nn.one_hot(chosen, 64, dtype=int).sum(1).astype(x.dtype).T @ x

    draws = Draws()
    assert operand_dtypes(amp_jit(dispatch), draws.integers(64, 128, choices), draws.normal(128, 64)) == [
        dtype
    ]
