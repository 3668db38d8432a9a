import gc
import os
import tempfile

import jax
import pytest

from ampjax import api

os.environ["KERAS_BACKEND"] = "jax"
_CACHE = tempfile.TemporaryDirectory()
os.environ["AMPJAX_CACHE_DIR"] = _CACHE.name
jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(100_000, 20, 100)  # Tracing makes so many objects that searching them takes much of the run.


@pytest.fixture(autouse=True)
def fresh_programs():
    """Tests decorate the same functions under different patches."""
    api._SHARED.clear()


def pytest_collection_modifyitems(items):
    if jax.default_backend() != "gpu":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def with_cudnn(monkeypatch):
    """Lets a machine without cuDNN lower its calls."""
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91002)
