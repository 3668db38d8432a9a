"""These tests compile for an H100 and run nothing. They need the `cuda` extra, and no GPU."""

import importlib.util

import pytest


@pytest.fixture(autouse=True)
def _needs_the_cuda_plugin():
    if not importlib.util.find_spec("jax_plugins"):
        pytest.skip("needs JAX's CUDA plugin")
