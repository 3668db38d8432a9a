"""`compare`: is it worth it here?"""

from __future__ import annotations

import dataclasses
import functools
import statistics
from collections.abc import Iterator
from typing import Any

import jax

from ampjax.api import Recipe
from ampjax.core.walker import evaluate
from ampjax.policy import Level, Policy
from ampjax.report.capture import Captured, capture, recipe_of
from ampjax.report.render import Bars, Rendered, Table
from ampjax.transforms import pipeline
from ampjax.tuning import sample_like, time_runs
from ampjax.tuning.progress import Progress

_BASELINE = "jax.jit"


def compare(fn: Any, /, *args: Any, **kwargs: Any) -> Timings:
    """Times `fn` under `jax.jit` and at O1, O2 and O3, with its other options as they are.

    `fn` may be decorated or plain. No argument is changed or donated.

    >>> import jax.numpy as jnp
    >>> x = jnp.ones((64, 64))
    >>> list(compare(lambda x, w: x @ w, x, x).seconds)
    ['jax.jit', 'O1', 'O2', 'O3']
    """
    recipe, given = (
        recipe_of(fn, args, "compare") if hasattr(fn, "recipe") else (Recipe(fn, Policy(), {}), args)
    )
    captured = capture(recipe, given, kwargs)
    arrays = [sample_like(x) if isinstance(x, jax.ShapeDtypeStruct) else x for x in captured.arrays]
    arrays = [jax.new_ref(x[...]) if isinstance(x, jax.Ref) else jax.device_put(x) for x in arrays]
    options = (recipe.jit_options or {}).get("compiler_options")
    runs, memory = {}, {}
    progress = Progress("comparing")
    for level in None, Level.O1, Level.O2, Level.O3:
        name = str(level or _BASELINE)
        progress(f"compiling {name}")
        compiled = jax.jit(functools.partial(_run, captured, level)).lower(*arrays).compile(options)
        runs[name] = functools.partial(compiled, *arrays)
        memory[name] = getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0)
    progress("timing")
    seconds = {name: statistics.median(times) for name, times in time_runs(runs, budget=1.0).items()}
    return Timings(jax.devices()[0].device_kind, seconds, memory)


def _run(captured: Captured, level: Level | None, *arrays: Any) -> list[Any]:
    graph, context = captured.fresh(level=level or Level.O0)
    return pipeline.run(graph, context, arrays) if level else evaluate(graph, arrays)


@dataclasses.dataclass(frozen=True, repr=False)
class Timings(Rendered):
    device: str
    seconds: dict[str, float]  # The median for one call.
    temporary_bytes: dict[str, int]

    @property
    def speedups(self) -> dict[str, float]:
        return {name: self.seconds[_BASELINE] / seconds for name, seconds in self.seconds.items()}

    def tables(self) -> Iterator[Table]:
        fastest = max(self.speedups.values())
        rows: list[list[str | Bars]] = [
            [
                name,
                f"{self.seconds[name] * 1e3:.4g} ms",
                f"{self.temporary_bytes[name] / 2**20:,.1f} MiB",
                f"{speedup:.2f}x",
                Bars([speedup / fastest]),
            ]
            for name, speedup in self.speedups.items()
        ]
        yield Table(f"One call on {self.device}", ["", "time", "temporary memory", "speed", ""], rows)
