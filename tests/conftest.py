import os
import tempfile

import jax
import pytest

os.environ["KERAS_BACKEND"] = "jax"
_CACHE = tempfile.TemporaryDirectory()
os.environ["AMPJAX_CACHE_DIR"] = _CACHE.name
jax.config.update("jax_num_cpu_devices", 8)


def pytest_collection_modifyitems(items):
    if jax.default_backend() != "gpu":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))
