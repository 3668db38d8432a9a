"""Times compiled functions against each other."""

from __future__ import annotations

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Run = Callable[[], Any]  # Starts the work, and returns the arrays to wait for.

_FEWEST_ROUNDS = 5


@dataclasses.dataclass(frozen=True)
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

    def speedup_over(self, baseline: Timing) -> float:
        """Ratios are taken within a round, so a slow spell of the machine cancels."""
        return statistics.median(theirs / ours for theirs, ours in zip(baseline.wall, self.wall, strict=True))


def time_interleaved(
    runs: Mapping[str, Run], *, rounds: int = 7, sample_seconds: float = 0.2, budget: float = math.inf
) -> dict[str, Timing]:
    """Warms up each of `runs`, then times them in turn, so that a slow spell falls on all of them.

    A sample queues enough calls to last `sample_seconds`. Rounds end early after `budget` seconds a run.
    """
    calls = {}
    for name, run in runs.items():
        _sample(run, 1)  # The first call compiles, allocates and fills caches.
        calls[name] = max(1, math.ceil(sample_seconds / max(_sample(run, 1)[0], 1e-6)))
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in runs}
    order, end = list(runs), time.perf_counter() + budget * len(runs)
    for done in range(rounds):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > end:
            break
        for name in order:
            samples[name].append(_sample(runs[name], calls[name]))
        order.reverse()  # So that no run always inherits the same caches and clocks.
    return {name: Timing(*zip(*pairs, strict=True)) for name, pairs in samples.items()}


def time_runs(runs: Mapping[str, Run], *, budget: float = 2.0) -> dict[str, list[float]]:
    """Seconds per call of each run, in many samples just long enough to hide the wait for the device."""
    timings = time_interleaved(runs, rounds=40, sample_seconds=0.02, budget=budget)
    return {name: list(timing.wall) for name, timing in timings.items()}


def _sample(run: Run, calls: int) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in range(calls):
        result = run()
    jax.block_until_ready(result)
    return (time.perf_counter() - wall) / calls, (time.process_time() - cpu) / calls


def sample_like(aval: Any) -> jax.Array:
    """Data to time with, on the default device: small positive floats, or zeros, which are valid indices."""
    if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return jnp.zeros(aval.shape, aval.dtype)
    if not jnp.issubdtype(aval.dtype, jnp.inexact):
        return jnp.asarray(np.zeros(aval.shape, aval.dtype))
    # Not constant, since a GPU draws less power on zeros and clocks higher.
    values = np.random.default_rng(0).uniform(0.01, 0.1, 4099).astype(aval.dtype)
    return jnp.asarray(np.resize(values, aval.shape))


def compile_run(fn: Callable[..., Any], *args: Any, max_temporary_bytes: int | None = None) -> Run | None:
    """`fn` compiled for `args`, which are arrays or shapes. None if it needs too much temporary memory."""
    arrays = [x if isinstance(x, jax.Array) else sample_like(x) for x in args]
    compiled = jax.jit(fn).lower(*arrays).compile()
    if max_temporary_bytes is not None:
        memory: Any = compiled.memory_analysis()
        if memory.temp_size_in_bytes > max_temporary_bytes:
            return None
    return lambda: compiled(*arrays)
