import pytest

from tests import fuzzing


@pytest.mark.parametrize("seed", range(5))
def test_the_whole_pipeline_agrees_with_jit(seed):
    fuzzing.check(seed)


def test_a_second_derivative_agrees_with_jit():
    fuzzing.check_second_derivative(1)
