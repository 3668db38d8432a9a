"""Timing, compilation and tables, shared by every benchmark."""

import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax

T = TypeVar("T")


@dataclass(frozen=True)
class Timing:
    """Seconds per call, one sample per round. `cpu` is summed over the process's threads."""

    wall: tuple[float, ...]
    cpu: tuple[float, ...]

    @property
    def ms(self) -> float:
        return 1e3 * statistics.median(self.wall)

    @property
    def cpu_ms(self) -> float:
        return 1e3 * statistics.median(self.cpu)

    @property
    def spread(self) -> float:
        """The median absolute deviation, as a share of the median."""
        median = statistics.median(self.wall)
        return statistics.median(abs(sample - median) for sample in self.wall) / median

    def speedup_over(self, baseline: "Timing") -> float:
        """Ratios are taken within a round, so a slow spell of the machine cancels."""
        return statistics.median(theirs / ours for theirs, ours in zip(baseline.wall, self.wall, strict=True))


def time_interleaved(
    runs: Mapping[str, Callable[[], object]], *, rounds: int = 7, sample_seconds: float = 0.2
) -> dict[str, Timing]:
    """Warms up each of `runs`, then times them in turn, `rounds` times.

    A run returns the arrays to wait for. A sample queues enough calls to last `sample_seconds`.
    """
    calls = {}
    for name, run in runs.items():
        jax.block_until_ready(run())
        calls[name] = max(1, math.ceil(sample_seconds / _sample(run, 1)[0]))
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in runs}
    for round_ in range(rounds):
        # Alternate the order, so that no run always inherits the same caches and clocks.
        for name in reversed(list(runs)) if round_ % 2 else runs:
            samples[name].append(_sample(runs[name], calls[name]))
    return {name: Timing(*zip(*pairs, strict=True)) for name, pairs in samples.items()}


def _sample(run: Callable[[], object], calls: int) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in range(calls):
        result = run()
    jax.block_until_ready(result)
    return (time.perf_counter() - wall) / calls, (time.process_time() - cpu) / calls


def timed(action: Callable[[], T]) -> tuple[T, float]:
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
