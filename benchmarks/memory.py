"""The temporary memory of a decoder's train step on long sequences. It compiles, and runs nothing."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

import jax

from benchmarks import tuned
from benchmarks.runners import jit_for, label
from benchmarks.timing import hardware, table, temporary_bytes
from benchmarks.workloads import SIZES, WORKLOADS, Workload


def step_bytes(variant: str, workload: Workload) -> int:
    workload = tuned.flax_half(workload) if variant == "flax" else workload
    step = jit_for(variant)(workload.train_step, donate_argnums=0)
    return temporary_bytes(step.lower(jax.eval_shape(workload.init), workload.batch()).compile())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=["gpt2", "llama"], default=["gpt2", "llama"])
    parser.add_argument("--size", choices=SIZES, default="full", help="of the model")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--batch", type=int, default=2)
    args = parser.parse_args(argv)
    if args.length < 1 or args.batch < 1:
        parser.error("--length and --batch must be at least 1")

    print(hardware())
    for name in args.workloads:
        workload = replace(WORKLOADS[name][args.size], input_shape=(args.batch, args.length))
        used = {variant: step_bytes(variant, workload) for variant in ("float32", "flax", "O1", "O2")}
        rows = [
            [label(v), f"{size / 2**20:.1f}", f"{size / used['float32']:.2f}"] for v, size in used.items()
        ]
        print(f"\n## {name} ({args.size}), inputs {workload.input_shape}\n")
        print(table(["variant", "temporary MiB", "of float32"], rows), flush=True)


if __name__ == "__main__":
    main()
