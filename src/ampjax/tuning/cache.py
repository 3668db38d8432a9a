"""What past searches measured, in one JSON file that processes share.

`AMPJAX_CACHE_DIR` moves the file. Set to `off`, it leaves results in this process's memory only.
"""

from __future__ import annotations

import json
import math
import os
import warnings
from pathlib import Path
from typing import Any

import filelock
import jax
import platformdirs

from ampjax.core import devices

VERSION = 1
_LOCK_SECONDS = 10

Seconds = dict[str, float]  # Per call, by candidate.

# By file and key. It spares a second search where the file is off or cannot be written.
_remembered: dict[tuple[Path | None, str], Seconds] = {}


def path() -> Path | None:
    """The cache file, or None if it is turned off."""
    folder = os.environ.get("AMPJAX_CACHE_DIR") or platformdirs.user_cache_dir("ampjax")
    return None if folder == "off" else Path(folder).expanduser() / f"tuning-v{VERSION}.json"


def load(problem: str) -> Seconds | None:
    """The timings of `problem` on this kind of device and this version of JAX, if there are any."""
    file, key = path(), _key(problem)
    if (file, key) in _remembered or file is None:
        return _remembered.get((file, key))
    try:
        return _read(file).get(key)
    except (OSError, ValueError) as error:
        warnings.warn(
            f"The tuning cache {file} cannot be read ({error}), so it is ignored. "
            "The next measurement replaces it.",
            stacklevel=2,
        )
        return None


def store(problem: str, seconds: Seconds) -> None:
    file, key = path(), _key(problem)
    _remembered[file, key] = seconds
    if file is None:
        return
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        # The lock keeps one writer from dropping another's entry. Readers need none: the swap is atomic.
        with filelock.FileLock(file.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            try:
                entries = _read(file)
            except ValueError:
                entries = {}
            draft = file.with_suffix(".draft")
            draft.write_text(json.dumps({"version": VERSION, "entries": entries | {key: seconds}}, indent=1))
            draft.replace(file)
    except OSError as error:
        warnings.warn(
            f"The tuning cache {file} cannot be written ({error}), so the next process will measure again. "
            "Set AMPJAX_CACHE_DIR to another folder, or to 'off'.",
            stacklevel=2,
        )


def _key(problem: str) -> str:
    return f"{devices.target().device_kind} | jax {jax.__version__} | {problem}"


def _read(file: Path) -> dict[str, Seconds]:
    try:
        content = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    if not isinstance(content, dict) or content.get("version") != VERSION:
        raise ValueError(f"it is not a version {VERSION} cache")
    entries = content.get("entries")
    if not isinstance(entries, dict) or not all(map(_are_seconds, entries.values())):
        raise ValueError("its entries are not timings")
    return entries


def _are_seconds(entry: Any) -> bool:
    times = list(entry.values()) if isinstance(entry, dict) else []
    return bool(times) and all(isinstance(t, int | float) and 0 < t < math.inf for t in times)
