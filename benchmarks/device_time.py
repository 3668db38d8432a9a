"""Where a step's time goes, from JAX's profiler."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import jax

CLASSES = ("matmul", "conv", "attention", "other")
CALLS = 2

# The first match wins. Inductor names its elementwise kernels after their neighbours, so those come first.
GPU_KERNEL_NAMES = (
    ("other", "^triton_(poi|red|per)_"),
    ("attention", "sdpa|fmha|flash|dot_do_o|convert_dq|rearrange_n_convert|reduce_head|ampjax_attention"),
    ("conv", "fprop|dgrad|wgrad|conv(?!ert)|cudnn|ampjax_projection"),
    ("matmul", "gemm|nvjet|cutlass|cublas|matmul|^triton_tem_|ampjax_epilogue"),
)


class Kernel(NamedTuple):
    name: str
    kind: str
    ms: float


def by_class(kernels: Iterable[Kernel]) -> dict[str, float]:
    totals = dict.fromkeys(CLASSES, 0.0)
    for kernel in kernels:
        totals[kernel.kind] += kernel.ms
    return totals


def gpu_kernel_class(name: str) -> str:
    return next((kind for kind, pattern in GPU_KERNEL_NAMES if re.search(pattern, name)), "other")


def gpu_kernels(run: Callable[[], object]) -> list[Kernel]:
    """Milliseconds per call of `run`. XLA's numbered copies of a kernel are added up."""
    totals: defaultdict[str, float] = defaultdict(float)
    for name, start, end in _events(run, plane="/device:GPU", line="Stream"):
        totals[re.sub(r"[_.]\d+$", "", name)] += (end - start) / CALLS
    return [Kernel(name, gpu_kernel_class(name), ms) for name, ms in totals.items()]


def cpu_kernels(run: Callable[[], object], compiled: jax.stages.Compiled) -> list[Kernel]:
    """The same for a CPU, where a fusion's name says nothing and its class is read from the HLO."""
    classes = _instruction_classes(compiled.as_text() or "")
    totals: defaultdict[str, float] = defaultdict(float)
    started: dict[str, float] = {}
    # An instruction's own event ends when it hands its work to the thread pool; a marker gives the true end.
    for name, start, _ in _events(run, plane="/host:CPU", line=""):
        if name in classes:
            started[name] = start
        elif (name := name.removeprefix("end: ")) in started:
            totals[name] += (start - started.pop(name)) / CALLS
    return [Kernel(name, classes[name], ms) for name, ms in totals.items()]


def _instruction_classes(hlo: str) -> dict[str, str]:
    """Leaves out control flow, whose time is that of the instructions inside it."""
    classes: dict[str, str] = {}
    computations: dict[str, str] = {}
    # HLO lists a computation before its callers.
    for computation, body in re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S):
        for name, opcode, rest in re.findall(r"^ +(?:ROOT )?%(\S+) = .*? ([a-z][a-z\d-]*)\((.*)", body, re.M):
            if opcode in ("while", "conditional", "call"):
                continue
            callee = re.search(r"calls=%([\w.-]+)", rest)
            kind = {"dot": "matmul", "convolution": "conv"}.get(opcode, "other")
            classes[name] = computations.get(callee[1], kind) if callee else kind
            if classes[name] != "other":
                computations[computation] = classes[name]
    return classes


def _events(run: Callable[[], object], *, plane: str, line: str) -> list[tuple[str, float, float]]:
    """Names with start and end times in milliseconds, in order of starting."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(CALLS):
                jax.block_until_ready(run())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    events = [
        (event.name, event.start_ns / 1e6, event.end_ns / 1e6)
        for device in profile.planes
        if device.name.startswith(plane)
        for thread in device.lines
        if thread.name.startswith(line)
        for event in thread.events
    ]
    return sorted(events, key=lambda event: event[1])
