import pytest

from ampjax.tuning import cache


@pytest.fixture(autouse=True)
def cache_file(tmp_path, monkeypatch):
    monkeypatch.setenv("AMPJAX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_remembered", {})
    return cache.path()
