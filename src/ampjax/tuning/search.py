"""Picks the fastest of several ways to do one job, and remembers it."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.experimental import multihost_utils

from ampjax.tuning import cache
from ampjax.tuning.progress import Progress
from ampjax.tuning.timer import Run, time_runs

Candidate = Callable[[], Run | None]  # Compiles one way of doing the job. None withdraws it.


@dataclasses.dataclass(frozen=True)
class Choice:
    seconds: Mapping[str, float]  # Per call, of each candidate that ran.

    @property
    def winner(self) -> str:
        return min(self.seconds, key=self.seconds.__getitem__)

    def __str__(self) -> str:
        return ", ".join(f"{name} {1e3 * seconds:.3g} ms" for name, seconds in self.seconds.items())


def fastest(problem: str, candidates: Mapping[str, Candidate], *, may_measure: bool = True) -> Choice | None:
    """The timings of `candidates`, from the cache or else measured now. It may be called while tracing.

    `problem` must spell out everything that the answer depends on, apart from the device and JAX's version.
    The result is None if every candidate withdrew, or if nothing is cached and `may_measure` is false.
    In a run of several processes, all must make the same calls with `may_measure`, and all get the
    first process's answer.

    >>> import jax.numpy as jnp
    >>> from ampjax.tuning import compile_run
    >>> x = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    >>> choice = fastest("twice a 256 x 256 matrix", {
    ...     "add": lambda: compile_run(lambda x: x + x, x),
    ...     "matmul": lambda: compile_run(lambda x: x @ (2 * jnp.eye(256)), x),
    ... })
    >>> list(choice.seconds)
    ['add', 'matmul']
    """
    names = list(candidates)
    key = f"{problem} | {', '.join(sorted(names))}"
    cached = cache.load(key) or {}
    seconds = {name: cached[name] for name in names if name in cached}
    if may_measure:
        seconds = _outside_any_trace(
            lambda: _agreed(seconds, names) or _agreed(_measure(problem, candidates), names)
        )
        if seconds and seconds != cached:
            cache.store(key, seconds)
    return Choice(seconds) if seconds else None


def _outside_any_trace(search: Callable[[], cache.Seconds]) -> cache.Seconds:
    """A new thread has none of the caller's traces, named axes and meshes. It needs these three settings."""
    x64, precision = jax.enable_x64.value, jax.default_matmul_precision.value
    device = jax.default_device.value

    def run() -> cache.Seconds:
        with jax.enable_x64(x64), jax.default_matmul_precision(precision), jax.default_device(device):
            return search()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def _measure(problem: str, candidates: Mapping[str, Candidate]) -> cache.Seconds:
    report = Progress(f"tuning {problem[:60]}")
    runs = {}
    for i, (name, build) in enumerate(candidates.items(), 1):
        report(f"compiling {name}, {i} of {len(candidates)}")
        if (run := build()) is not None:
            runs[name] = run
    report(f"timing {len(runs)} candidates")
    # Noise only ever adds time, so the fastest samples say the most.
    samples = time_runs(runs)
    return {name: statistics.fmean(sorted(times)[: len(times) // 3]) for name, times in samples.items()}


def _agreed(seconds: cache.Seconds, names: list[str]) -> cache.Seconds:
    """The first process's timings: processes that compile different programs hang in their collectives."""
    if jax.process_count() == 1:
        return seconds
    mine = np.array([seconds.get(name, math.inf) for name in names], np.float32)
    shared = multihost_utils.broadcast_one_to_all(mine)
    return {name: float(t) for name, t in zip(names, shared, strict=True) if t < math.inf}
