"""Trains a CNN and a language model on real data, and compares each level's final loss with float32's."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

from benchmarks.models import Decoder, ResNet
from benchmarks.runners import jit_for
from benchmarks.timing import hardware, table
from benchmarks.workloads import Batch, State, Workload

LEVELS = ("O1", "O2", "O1:dtype=float16", "O2:dtype=float16")
# `fuse=True` has float8 apply at a width that a CPU can train.
HALF, FLOAT8 = "O2:fuse=True", "O2:fuse=True:matmul=float8"
FLOAT8_GAP = 0.01
# A control: float32 from weights moved by a millionth shows how much of a gap is only chaos.
NUDGE = 1e-6
EVALUATIONS = 10
HELD_OUT = 256

# XLA's CPU backend skips roundings that a GPU performs. These options bring them back.
TRUE_ROUNDING = {"xla_allow_excess_precision": False, "xla_cpu_experimental_ynn_fusion_type": ""}


@dataclass(frozen=True)
class Task:
    title: str
    workload: Workload
    load: Callable[[], Batch]


def digits() -> Batch:
    images, labels = load_digits(return_X_y=True)
    return images.reshape(-1, 8, 8, 1).astype(np.float32) / 16, labels.astype(np.int32)


def python_reference() -> Batch:
    """The topics of Python's `help()`, as 64 ASCII characters and the character after each."""
    # Topics repeat each other's paragraphs, which would leak into the held-out passages.
    paragraphs = dict.fromkeys(" ".join(p.split()) for text in topics.values() for p in text.split("\n\n"))
    text = np.frombuffer("\n".join(paragraphs).encode("ascii", "ignore"), np.uint8).astype(np.int32)
    passages = text[: len(text) // 65 * 65].reshape(-1, 65)
    return passages[:, :-1], passages[:, 1:]


def tasks(steps: int) -> dict[str, Task]:
    def schedule(peak: float) -> optax.Schedule:
        return optax.warmup_cosine_decay_schedule(0, peak, steps // 10, steps)

    # At a higher rate the CNN is chaotic: the nudged control itself ends outside the spread of float32.
    cnn = Workload(ResNet((1, 1), width=16, classes=10), (64, 8, 8, 1), learning_rate=schedule(0.02))
    decoder = Workload(Decoder(128, 64, 2, 2, 128, llama=True), (8, 64), learning_rate=schedule(5e-3))
    return {
        "cnn": Task("ResNet on handwritten digits", cnn, digits),
        "lm": Task("Llama-like model on Python's reference", decoder, python_reference),
    }


def float8_task(steps: int) -> Task:
    rate = optax.warmup_cosine_decay_schedule(0, 2e-3, steps // 10, steps)
    decoder = Workload(Decoder(128, 256, 2, 4, 512, llama=True), (8, 64), learning_rate=rate)
    return Task("Llama-like model, 256 wide, on Python's reference", decoder, python_reference)


def float8_keeps_up(seeds: int, steps: int) -> bool:
    task = float8_task(steps)
    print(f"\n## {task.title}\n", flush=True)
    half, narrow = (loss_curves(task, variant, seeds, steps)[:, -1] for variant in (HALF, FLOAT8))
    finals = {str(seed): pair for seed, pair in enumerate(zip(half, narrow, strict=True))}
    finals["mean"] = half.mean(), narrow.mean()
    rows = [[seed, f"{a:.4f}", f"{b:.4f}", f"{b / a - 1:+.2%}"] for seed, (a, b) in finals.items()]
    print(table(["seed", "bfloat16", "float8", "gap"], rows))
    return bool(narrow.mean() <= (1 + FLOAT8_GAP) * half.mean())


def loss_curves(task: Task, variant: str, seeds: int, steps: int, nudge: float = 0) -> np.ndarray:
    """Held-out loss by seed and evaluation. A seed fixes the first weights and the batches.

    The loss is always taken in float32, so that it judges the weights that were learned.
    """
    workload, (inputs, labels) = task.workload, task.load()
    held_out, training = np.split(np.random.default_rng(0).permutation(len(inputs)), [HELD_OUT])
    options = {} if variant == "float32" else {"compiler_options": TRUE_ROUNDING}
    step = jit_for(variant)(workload.train_step, donate_argnums=0, **options)

    curves = np.empty((seeds, EVALUATIONS))
    for seed in range(seeds):
        state = initial_state(workload, seed, nudge)
        batches = np.random.default_rng(seed).choice(training, (steps, workload.input_shape[0]))
        for evaluation, period in enumerate(np.array_split(batches, EVALUATIONS)):
            for batch in period:
                state, _ = step(state, (inputs[batch], labels[batch]))
            curves[seed, evaluation] = held_out_loss(workload, state, (inputs[held_out], labels[held_out]))
    return curves


@jax.jit(static_argnums=0)
def initial_state(workload: Workload, seed: int, nudge: float) -> State:
    state = workload.init(seed)
    return state._replace(params=jax.tree.map(lambda w: w * (1 + nudge * jnp.cos(1e4 * w)), state.params))


@jax.jit(static_argnums=0)
def held_out_loss(workload: Workload, state: State, batch: Batch) -> jax.Array:
    return workload.train_step(state, batch)[1]


def within_spread(final: np.ndarray, reference: np.ndarray) -> bool:
    """Whether the mean over seeds lies between float32's best seed and its worst."""
    return bool(reference.min() <= final.mean() <= reference.max())


def summary(curves: dict[str, np.ndarray]) -> str:
    reference = curves["float32"][:, -1]
    rows = [
        [
            variant,
            f"{final.mean():.4f}",
            f"{final.min():.4f} to {final.max():.4f}",
            f"{np.abs(final - reference).max():.4f}",
            "yes" if within_spread(final, reference) else "NO",
        ]
        for variant, final in ((variant, curve[:, -1]) for variant, curve in curves.items())
    ]
    return table(["variant", "final loss", "range of seeds", "largest gap, same seed", "within spread"], rows)


def plot(results: dict[str, dict[str, np.ndarray]], steps: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(results), 3.2), layout="constrained")
    at = np.linspace(0, steps, EVALUATIONS + 1)[1:]
    for axes, (title, curves) in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True
    ):
        reference = curves["float32"]
        axes.fill_between(
            at, reference.min(axis=0), reference.max(axis=0), color="0.8", label="float32, range of seeds"
        )
        for variant, marker in zip(LEVELS, "o+sx", strict=True):
            axes.plot(
                at,
                curves[variant].mean(axis=0),
                marker=marker,
                fillstyle="none",
                linewidth=0.8,
                label=variant,
            )
        axes.set(title=title, xlabel="step", ylabel="held-out loss")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=90)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=["cnn", "lm"], default=["cnn", "lm"])
    parser.add_argument("--float8", action="store_true", help="in place of those: float8 beside bfloat16")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="write the curves to this image file (needs matplotlib)")
    args = parser.parse_args(argv)
    if args.steps < EVALUATIONS or args.seeds < 2:
        parser.error(f"--steps must be at least {EVALUATIONS}, and --seeds at least 2")
    if args.float8 and args.plot:
        parser.error("--float8 draws no plot")

    print(hardware())
    if args.float8:
        return 0 if float8_keeps_up(args.seeds, args.steps) else 1
    results = {}
    for name in args.tasks:
        task = tasks(args.steps)[name]
        print(f"\n## {task.title}\n", flush=True)
        results[task.title] = {
            "float32": loss_curves(task, "float32", args.seeds, args.steps),
            "float32, nudged": loss_curves(task, "float32", args.seeds, args.steps, NUDGE),
            **{level: loss_curves(task, level, args.seeds, args.steps) for level in LEVELS},
        }
        print(summary(results[task.title]), flush=True)
    if args.plot:
        plot(results, args.steps, args.plot)
    finals = [(c[level][:, -1], c["float32"][:, -1]) for c in results.values() for level in LEVELS]
    return 0 if all(within_spread(*pair) for pair in finals) else 1


if __name__ == "__main__":
    sys.exit(main())
