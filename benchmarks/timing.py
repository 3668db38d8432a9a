"""Timing, compilation and tables, shared by every benchmark."""

import os
import platform
import time
from collections.abc import Callable, Iterable, Sequence

import jax

from ampjax.tuning.timer import Timing, time_interleaved

__all__ = ["Timing", "hardware", "table", "temporary_bytes", "time_interleaved", "timed"]


def timed[T](action: Callable[[], T]) -> tuple[T, float]:
    """The result of `action`, and the seconds that it took."""
    start = time.perf_counter()
    return action(), time.perf_counter() - start


def temporary_bytes(compiled: jax.stages.Compiled) -> int:
    """The memory that XLA reserves for a call, beyond its arguments and results."""
    return compiled.memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]


def hardware() -> str:
    """One line to print above any figure."""
    device = jax.devices()[0]
    return f"{device.device_kind} ({platform.machine()} host, {os.cpu_count()} cores), jax {jax.__version__}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table that also reads well in a terminal."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
