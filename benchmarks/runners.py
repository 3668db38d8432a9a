"""A variant is one way to run a workload; its runner holds what was compiled."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from benchmarks import device_time, tuned
from benchmarks.timing import temporary_bytes, timed
from benchmarks.workloads import Batch, State, Tree, Workload

PEERS = {"float32": "float32", "flax": "Flax bf16", "tuned": "hand-tuned JAX", "torch": "torch.compile"}


class Outcome(NamedTuple):
    """The first step's loss and gradients; in inference, no loss and the logits."""

    loss: float | None
    values: Tree


class Runner(Protocol):
    compile_seconds: float
    temporary_bytes: int | None

    def __call__(self) -> object: ...

    def first_outcome(self) -> Outcome: ...

    def kernel_times(self) -> list[device_time.Kernel]: ...


def label(variant: str) -> str:
    return PEERS.get(variant, f"ampjax {variant}")


def jit_for(variant: str) -> Callable[..., Any]:
    """`jax.jit` for a peer, and `amp_jit` with its options for a variant such as "O2:dtype=float16"."""
    if variant in PEERS:
        return jax.jit
    from ampjax import amp_jit

    level, *settings = variant.split(":")
    options: dict[str, Any] = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not equals:
            raise ValueError(f"{setting!r} is not of the form option=value")
        options[name] = ast.literal_eval(value) if value in ("True", "False", "None") else value
    return partial(amp_jit, level=level, **options)


@dataclass
class SharedState:
    """All JAX variants take turns on one state: a copy each would not fit on a GPU beside float32's step."""

    init: Callable[[], State]
    current: Tree = None

    def reset(self) -> State:
        self.current = None
        self.current = self.init()
        return self.current


class JaxRunner:
    """Construction traces and lowers. `compile` is apart, because it can run in a thread."""

    def __init__(self, variant: str, workload: Workload, shared: SharedState, batch: Batch) -> None:
        workload, batch, prepare = tuned.as_variant(variant, workload, batch)
        if prepare:
            init, prepared = shared.init, jax.jit(prepare)
            shared = SharedState(lambda: prepared(init()))
            shared.reset()
        self._workload, self._shared, self._batch = workload, shared, batch

        step, arguments = workload.compiled_by(jit_for(variant)), workload.arguments(shared.current, batch)
        self._lowered, self.compile_seconds = timed(lambda: step.lower(*arguments))
        self.temporary_bytes: int | None = None

    def compile(self) -> "JaxRunner":
        self._compiled, seconds = timed(self._lowered.compile)
        self.compile_seconds += seconds
        self.temporary_bytes = temporary_bytes(self._compiled)
        return self

    def __call__(self) -> jax.Array:
        shared, workload = self._shared, self._workload
        returned = self._compiled(*workload.arguments(shared.current, self._batch))
        shared.current, result = workload.advance(shared.current, returned)
        return result

    def first_outcome(self) -> Outcome:
        self._shared.reset()
        result = np.asarray(self(), np.float32)
        if not self._workload.train:
            return Outcome(None, result)
        return Outcome(float(result), self._workload.first_gradients(self._shared.current))

    def kernel_times(self) -> list[device_time.Kernel]:
        if jax.default_backend() == "gpu":
            return device_time.gpu_kernels(self)
        return device_time.cpu_kernels(self, self._compiled)
