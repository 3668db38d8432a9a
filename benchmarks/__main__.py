"""Times ampjax beside float32, Flax bf16, hand-tuned JAX and torch.compile, and checks that they agree."""

import argparse
import gc
import importlib.util
import math
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager

import jax

from benchmarks import agreement, device_time
from benchmarks.models import Decoder, ResNet, ViT
from benchmarks.runners import PEERS, JaxRunner, Runner, SharedState, jit_for, label
from benchmarks.timing import hardware, table, time_interleaved
from benchmarks.workloads import SIZES, WORKLOADS, Workload


def say(text: str = "") -> None:
    print(text, flush=True)


class Comparison:
    """The variants of one workload. One that fails is reported and dropped, and the others go on."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.runners: dict[str, Runner] = {}
        self.failed: list[str] = []
        self._batch = jax.device_put(workload.batch())
        self._state = SharedState(jax.jit(workload.init))
        self._state.reset()

    def compile(self, variants: Sequence[str], jobs: int) -> None:
        # Nothing runs meanwhile: a step beside a compilation fails in CUDA graph capture.
        lowered = {}
        for variant in variants:
            if variant != "torch":
                with self._attempt(variant):
                    lowered[variant] = JaxRunner(variant, self.workload, self._state, self._batch)
        with ThreadPoolExecutor(jobs) as pool:
            pending = {pool.submit(runner.compile): variant for variant, runner in lowered.items()}
            for future in as_completed(pending):
                with self._attempt(pending[future]):
                    self._add(pending[future], future.result())
        if "torch" in variants and not isinstance(self.workload.model, Decoder | ResNet | ViT):
            say("torch.compile is left out: this model has no PyTorch version")
        elif "torch" in variants:
            with self._attempt("torch"):
                from benchmarks.torch_runner import TorchRunner

                self._add("torch", TorchRunner(self.workload, self._state.reset(), self._batch))
        self.runners = {variant: self.runners[variant] for variant in variants if variant in self.runners}

    def check(self) -> None:
        """A wrong variant is still timed, unless its NaNs would reach the state that the others share."""
        reference = self.runners["float32"].first_outcome()
        rows = []
        for variant, runner in list(self.runners.items())[1:]:
            with self._attempt(variant):
                errors = agreement.errors(runner.first_outcome(), reference)
                verdict = "ok" if errors.acceptable(self.workload) else "WRONG"
                shown = errors if self.workload.train else [errors.overall]
                rows.append([label(variant), *(f"{error:.1e}" for error in shown), verdict])
                if not all(map(math.isfinite, errors)):
                    self._drop(variant)
                elif verdict != "ok":
                    self.failed.append(variant)
        self._state.reset()
        columns = ["loss", "gradients", "worst gradient"] if self.workload.train else ["logits"]
        say("\n" + table(["relative error", *columns, "check"], rows))

    def time(self, rounds: int) -> None:
        timings = time_interleaved(self.runners, rounds=rounds)
        baselines = [variant for variant in ("float32", "flax", "tuned") if variant in timings]
        header = [
            "variant",
            "ms",
            "±",
            "host CPU ms",
            *(f"vs {b}" for b in baselines),
            "temporary MiB",
            "compile s",
        ]
        rows = [
            [
                label(variant),
                f"{timing.ms:.2f}",
                f"{timing.spread:.0%}",
                f"{timing.cpu_ms:.1f}",
                *(f"{timing.speedup_over(timings[baseline]):.2f}x" for baseline in baselines),
                "-" if runner.temporary_bytes is None else f"{runner.temporary_bytes / 2**20:.1f}",
                f"{runner.compile_seconds:.1f}",
            ]
            for (variant, timing), runner in zip(timings.items(), self.runners.values(), strict=True)
        ]
        say("\n" + table(header, rows))

    def profile(self, top: int) -> None:
        kernels = {variant: runner.kernel_times() for variant, runner in self.runners.items()}
        rows = [
            [label(variant), *(f"{ms:.2f}" for ms in device_time.by_class(times).values())]
            for variant, times in kernels.items()
            if times
        ]
        say("\n" + table(["kernel ms", *device_time.CLASSES], rows))
        for variant, times in kernels.items():
            if longest := sorted(times, key=lambda kernel: -kernel.ms)[:top]:
                rows = [[kernel.name[:90], kernel.kind, f"{kernel.ms:.2f}"] for kernel in longest]
                say("\n" + table([label(variant), "class", "ms"], rows))

    def _add(self, variant: str, runner: Runner) -> None:
        self.runners[variant] = runner
        say(f"compiled {label(variant)} in {runner.compile_seconds:.1f} s")

    def _drop(self, variant: str) -> None:
        self.runners.pop(variant, None)
        self.failed.append(variant)

    @contextmanager
    def _attempt(self, variant: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            if variant == "float32":
                raise
            say(f"{label(variant)} FAILED\n{traceback.format_exc(limit=-6)}")
            self._drop(variant)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    has_torch = importlib.util.find_spec("torch") is not None
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=["gpt2", "llama", "vit", "resnet"]
    )
    parser.add_argument("--size", choices=SIZES, help="default: full on a GPU, otherwise cpu")
    parser.add_argument(
        "--variants",
        nargs="+",
        default=["flax", "tuned", *["torch"] * has_torch, "O2"],
        help="flax, tuned, torch, or a level with options of amp_jit, such as O2:dtype=float16:fuse=False. "
        "float32 always runs (default: %(default)s)",
    )
    parser.add_argument("--rounds", type=int, default=7, help="timed samples of each variant")
    parser.add_argument(
        "--jobs", type=int, default=max(1, (os.cpu_count() or 1) // 4), help="XLA compilations at a time"
    )
    parser.add_argument("--kernels", type=int, default=0, help="also list this many of the longest kernels")
    args = parser.parse_args(argv)
    if args.rounds < 1 or args.jobs < 1 or args.kernels < 0:
        parser.error("--rounds and --jobs must be at least 1, and --kernels at least 0")
    if "torch" in args.variants and not has_torch:
        parser.error("the variant 'torch' needs PyTorch, which is not installed")
    for variant in args.variants:
        try:
            jit_for(variant)(lambda: None)
        except (TypeError, ValueError) as error:
            parser.error(
                f"{variant!r} is neither one of {', '.join(PEERS)} nor a level with options: {error}"
            )
    args.variants = list(dict.fromkeys(["float32", *args.variants]))
    args.size = args.size or ("full" if jax.default_backend() == "gpu" else "cpu")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    say(hardware())
    failed = []
    for name in args.workloads:
        workload = WORKLOADS[name][args.size]
        say(f"\n## {name} ({args.size}), inputs {workload.input_shape}\n")
        comparison = Comparison(workload)
        comparison.compile(args.variants, args.jobs)
        comparison.check()
        comparison.time(args.rounds)
        comparison.profile(args.kernels)
        failed += [f"{label(variant)} on {name}" for variant in comparison.failed]
        # Free the device before the next workload.
        del comparison
        gc.collect()
    if failed:
        say(f"\nFailed: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
