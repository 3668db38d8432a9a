"""The generated kernels against XLA and a plain copy, and the `EARNED` entries that their times justify.

Large arrays come first, and each row is printed at once. On a GPU the times are the profiler's, summed
over kernels. Elsewhere no kernel runs, and XLA compiles both variants.
"""

import argparse
import functools
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampjax.core import tracing
from ampjax.kernels.group import Kind
from ampjax.ops.kernel_call import kernel_p
from ampjax.tuning.timer import time_interleaved
from benchmarks import device_time
from benchmarks.kernel_cases import CASES, Case
from benchmarks.timing import hardware

ON_GPU = jax.default_backend() == "gpu"
MEBIBYTES = [96, 24, 2] if ON_GPU else [1]  # In the largest input. The second is a GPT-2 activation.
CALLS = 10
TOLERANCE, TIE, WIN = 2e-2, 0.98, 1.03
_ROW = "{:26} {:>13} {:8} {:>8} {:>8} {:>7} {:>9} {:>6}  {}"


class Result(NamedTuple):
    kinds: frozenset[Kind]  # Those that it vouches for.
    nbytes: int
    speedup: float  # Zero if it failed or was wrong.


def passes(case: Case, fuse: bool) -> Callable[..., Any]:
    """The forward pass and, if it is given cotangents, the backward pass."""

    def run(args: Sequence[jax.Array], cotangents: Sequence[jax.Array]) -> Any:
        def forward(*args: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(case.fn(*args, fuse=fuse))

        if not cotangents:
            return forward(*args)
        results, pull = jax.vjp(forward, *args)
        # In a model the rest of the step lies between the two, so they cannot be one fusion.
        results, cotangents = lax.optimization_barrier((results, list(cotangents)))
        return results, pull(cotangents)

    return jax.jit(run)


def torch_run(case: Case, args: Sequence[jax.Array], cotangents: Sequence[jax.Array]) -> Callable[[], object]:
    import torch

    def tensor(x: jax.Array) -> Any:
        return torch.tensor(np.asarray(x, np.float32)).to(
            "cuda" if ON_GPU else "cpu", getattr(torch, x.dtype.name)
        )

    assert case.torch
    torch.compiler.reset()
    compiled = torch.compile(
        functools.partial(case.torch, torch.nn.functional), fullgraph=True, dynamic=False
    )
    inputs, seeds = [tensor(x).requires_grad_(bool(cotangents)) for x in args], list(map(tensor, cotangents))

    def run() -> None:
        results = compiled(*inputs)
        if seeds:
            torch.autograd.grad(results, inputs, seeds)
        if ON_GPU:
            torch.cuda.synchronize()

    return run


def kinds_in(jitted: Any, *args: Any) -> frozenset[Kind]:
    text = jitted.trace(*args).lower(lowering_platforms=("cuda",)).as_text(debug_info=True)
    return frozenset(kind for kind in Kind if re.search(rf"ampjax_{kind.name.lower()}\b", text))


def bytes_moved(fn: Callable[..., Any], *args: Any) -> int:
    """What the kernel calls of `fn` must read and write."""
    graph, _ = tracing.trace(fn, *args)
    graph.prune()
    bodies = [node.bodies[0] for node in graph.nodes if node.primitive is kernel_p]
    return sum(v.size * v.dtype.itemsize for body in bodies for v in {*body.inputs, *body.outputs})


def milliseconds(runs: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    if not ON_GPU:
        return {name: t.ms for name, t in time_interleaved(runs, rounds=3, sample_seconds=0.01).items()}

    def repeated(run: Callable[[], object]) -> object:
        for _ in range(CALLS - 1):
            run()
        return run()

    jax.block_until_ready([repeated(run) for run in runs.values()])
    profiles = {name: device_time.gpu_kernels(functools.partial(repeated, run)) for name, run in runs.items()}
    return {name: sum(kernel.ms for kernel in kernels) / CALLS for name, kernels in profiles.items()}


def copy_bandwidth() -> float:
    """Bytes read and written per millisecond."""
    x = jnp.ones(2**28 if ON_GPU else 2**22)
    return 2 * x.nbytes / milliseconds({"copy": functools.partial(jax.jit(jnp.negative), x)})["copy"]


@jax.jit
def worst_error(got: Any, want: Any) -> jax.Array:
    pairs = zip(*([x.astype(jnp.float32) for x in jax.tree.leaves(t)] for t in (got, want)), strict=True)
    return jnp.stack([jnp.linalg.norm(x - y) / jnp.linalg.norm(y) for x, y in pairs]).max()


def draws(types: Iterable[Any], seed: int) -> list[jax.Array]:
    return [jax.random.normal(jax.random.key(seed + i), x.shape, x.dtype) for i, x in enumerate(types)]


def measure(name: str, width: int, mebibytes: int, bandwidth: float, torch: bool) -> Iterable[Result]:
    """The forward pass vouches for its kernels, and both passes together for any others."""
    case, rows = CASES[name], max(mebibytes * 2**19 // width // 128, 1) * 128
    args, fused, plain = draws(case.types(rows, width), 0), passes(case, True), passes(case, False)
    seen = frozenset[Kind]()
    for backward in [False, True][: 1 + case.backward]:
        operands = args, draws(jax.eval_shape(plain, args, []), len(args)) if backward else []
        label = name, f"{rows}x{width}", "both" if backward else "forward"
        runs = {"XLA": functools.partial(plain, *operands), "kernel": functools.partial(fused, *operands)}
        kinds = frozenset(Kind)
        try:
            kinds = kinds_in(fused, *operands)
            error = float(worst_error(runs["kernel"](), runs["XLA"]()))
            ms = milliseconds(runs | ({"torch": torch_run(case, *operands)} if torch and case.torch else {}))
        except Exception as failure:  # The time on a GPU is better spent on the other kernels.
            print(*label, "FAILED:", repr(failure)[:500], flush=True)
            yield Result(kinds, args[0].nbytes, 0)
            return
        share = bytes_moved(fused, *operands) / ms["kernel"] / bandwidth
        ratios = (f"{ms[peer] / ms['kernel']:.2f}x" if peer in ms else "-" for peer in ("XLA", "torch"))
        note = ", ".join(sorted(kinds)) + ("" if error < TOLERANCE else "  WRONG")
        print(
            _ROW.format(*label, f"{ms['kernel']:.4f}", f"{share:.0%}", *ratios, f"{error:.0e}", note),
            flush=True,
        )
        yield Result(kinds - seen or kinds, args[0].nbytes, ms["XLA"] / ms["kernel"] * (error < TOLERANCE))
        seen = kinds


def earned(results: Sequence[Result]) -> dict[Kind, int]:
    """Each kind that never failed, from the least size at which it wins and above which it never loses."""
    found = {}
    for kind in Kind:
        own = [result for result in results if kind in result.kinds]
        lost = max((result.nbytes for result in own if result.speedup < TIE), default=0)
        # Sizes within a factor of two are one size, rounded to different widths.
        wins = [result.nbytes for result in own if result.speedup >= WIN and result.nbytes > 2 * lost]
        if wins and all(result.speedup for result in own):
            found[kind] = min(wins)
    return found


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="repeatable; by default, all")
    parser.add_argument("--torch", action="store_true", help="also time torch.compile, which compiles slowly")
    parser.add_argument("--minutes", type=float, default=6, help="start no case after this long")
    options = parser.parse_args(argv)
    deadline, bandwidth = time.monotonic() + 60 * options.minutes, copy_bandwidth()
    print(f"{hardware()}; copy {bandwidth / 1e6:.0f} GB/s" + ("" if ON_GPU else "; no kernel runs here"))
    print(_ROW.format("case", "shape", "passes", "ms", "of copy", "vs XLA", "vs torch", "error", "kernels"))
    results: list[Result] = []
    jobs = [
        (name, w, size) for size in MEBIBYTES for name in options.case or CASES for w in CASES[name].widths
    ]
    for job in jobs:
        if time.monotonic() > deadline:
            print("Out of time, so the remaining cases were not measured.")
            break
        results += measure(*job, bandwidth, options.torch)
    entries = ", ".join(f"Kind.{kind.name}: {nbytes}" for kind, nbytes in earned(results).items() if ON_GPU)
    print(f"\nEARNED: dict[Kind, int] = {{{entries}}}")


if __name__ == "__main__":
    main()
