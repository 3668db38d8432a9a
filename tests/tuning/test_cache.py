import json
import subprocess
import sys

import jax
import pytest

from ampjax.tuning import cache


def as_a_new_process():
    cache._remembered.clear()


def test_timings_outlive_the_process(cache_file):
    assert cache.load("problem") is None
    cache.store("problem", {"a": 1.0})
    as_a_new_process()
    assert cache.load("problem") == {"a": 1.0}
    assert cache.load("another") is None
    assert json.loads(cache_file.read_text())["version"] == cache.VERSION


def test_the_key_holds_the_device_and_the_jax_version(cache_file, monkeypatch):
    cache.store("problem", {"a": 1.0})
    (key,) = json.loads(cache_file.read_text())["entries"]
    assert jax.devices()[0].device_kind in key
    monkeypatch.setattr(jax, "__version__", "0.0.1")
    assert cache.load("problem") is None


def test_the_default_folder_is_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("AMPJAX_CACHE_DIR")
    monkeypatch.setattr(cache.platformdirs, "user_cache_dir", lambda name: str(tmp_path / name))
    assert cache.path().parent == tmp_path / "ampjax"


def test_off_keeps_results_in_memory_only(monkeypatch, tmp_path):
    monkeypatch.setenv("AMPJAX_CACHE_DIR", "off")
    monkeypatch.chdir(tmp_path)
    cache.store("problem", {"a": 1.0})
    assert cache.load("problem") == {"a": 1.0}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"version": 1, "entr',
        b"\xff\xfe\xfd",
        b"[]",
        b'{"version": 0, "entries": {}}',
        b'{"version": 1, "entries": {"k": "fast"}}',
        b'{"version": 1, "entries": {"k": {"a": NaN}}}',
    ],
)
def test_a_damaged_file_warns_and_is_replaced(cache_file, content):
    cache_file.parent.mkdir()
    cache_file.write_bytes(content)
    with pytest.warns(UserWarning, match="cannot be read"):
        assert cache.load("problem") is None
    cache.store("problem", {"a": 1.0})
    as_a_new_process()
    assert cache.load("problem") == {"a": 1.0}


def test_an_unwritable_folder_warns_and_the_process_still_remembers(cache_file):
    cache_file.parent.write_text("a file where the folder should be")
    with pytest.warns(UserWarning, match="cannot be written.*AMPJAX_CACHE_DIR"):
        cache.store("problem", {"a": 1.0})
    assert cache.load("problem") == {"a": 1.0}


def test_processes_writing_at_once_lose_nothing():
    script = """
import sys
from ampjax.tuning import cache
cache.devices.target()
print(flush=True), input()
for i in range(100):
    cache.store(f"{sys.argv[1]}{i}", {"a": 1.0})
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", script, name], **pipes) for name in "pq"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    for writer in writers:
        writer.communicate(timeout=120)
    assert all(cache.load(f"{name}{i}") for name in "pq" for i in range(100))
