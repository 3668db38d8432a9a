"""Times compiled functions against each other."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Run = Callable[[], Any]  # Starts the work, and returns the arrays to wait for.

_SAMPLE_SECONDS = 0.02  # Long enough to hide the cost of waiting for the device.
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 40


def time_runs(runs: Mapping[str, Run], *, budget: float = 2.0) -> dict[str, list[float]]:
    """Seconds per call of each run, once per round. Rounds go on for about `budget` seconds a run.

    The runs take turns, so that a slow spell of the machine falls on all of them.
    """
    calls = {}
    for name, run in runs.items():
        _sample(run, 1)  # The first call compiles, allocates and fills caches.
        calls[name] = math.ceil(_SAMPLE_SECONDS / max(_sample(run, 1), 1e-6))
    samples: dict[str, list[float]] = {name: [] for name in runs}
    order, end = list(runs), time.perf_counter() + budget * len(runs)
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > end:
            break
        for name in order:
            samples[name].append(_sample(runs[name], calls[name]))
        order.reverse()
    return samples


def _sample(run: Run, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = run()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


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
