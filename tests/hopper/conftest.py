"""These tests compile for an H100 and run nothing. They need the `cuda` extra, and no GPU."""

import importlib.util

import jax
import pytest


@pytest.fixture(autouse=True)
def _needs_the_cuda_plugin():
    if not importlib.util.find_spec("jax_plugins"):
        pytest.skip("needs JAX's CUDA plugin")
    if jax.__version_info__ >= (0, 12):
        pytest.skip("needs jax 0.11, which compiles cuDNN's calls with no driver")
