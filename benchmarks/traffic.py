"""What a step compiled for an H100 would move and compute. It needs no GPU, and runs nothing."""

import argparse
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jax

from benchmarks import hopper, tuned
from benchmarks.device_time import CLASSES
from benchmarks.launches import Launch, launches
from benchmarks.runners import jit_for, label
from benchmarks.timing import table, temporary_bytes
from benchmarks.workloads import WORKLOADS, Workload


def compile_step(variant: str, workload: Workload) -> hopper.Program:
    state = jax.eval_shape(workload.init)
    workload, batch, prepare = tuned.as_variant(variant, workload, workload.batch())
    state = jax.eval_shape(prepare, state) if prepare else state
    return hopper.compile_for_card(workload.compiled_by(jit_for(variant)), *workload.arguments(state, batch))


def kernel_table(kernels: Sequence[Launch], rows: int) -> str:
    """The costliest kernels. Those with one name and the same arrays share a row."""
    alike = defaultdict(list)
    for kernel in kernels:
        alike[re.sub(r"[_.\d]+$", "", kernel.name), kernel.signature].append(kernel)
    lines = [
        f"{sum(k.ms for k in group):6.2f} ms {sum(k.count for k in group):4} x {name}  {signature}"
        f"  ({'/'.join(group[0].source.split('/')[-3:])})"
        for (name, signature), group in sorted(alike.items(), key=lambda item: -sum(k.ms for k in item[1]))
    ]
    return "\n".join(lines[:rows])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traffic", description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=["gpt2", "llama", "vit", "resnet"]
    )
    parser.add_argument("--variants", nargs="+", default=["flax", "tuned", "O2"])
    parser.add_argument("--layers", type=int, help="in a transformer, or in each stage of a ResNet")
    parser.add_argument("--kernels", type=int, default=0, help="list this many of the costliest")
    parser.add_argument("--hlo", type=Path, help="a folder to write each compiled program to")
    args = parser.parse_args(argv)
    jax.config.update("jax_platforms", "cpu")

    header = ["variant", "kernels", "other GB", *(f"{kind} ms" for kind in CLASSES), "ms", "temporary GiB"]
    for name in args.workloads:
        workload = WORKLOADS[name]["full"]
        if args.layers:
            depth = (
                {"stages": (args.layers,) * 4}
                if hasattr(workload.model, "stages")
                else {"layers": args.layers}
            )
            workload = replace(workload, model=workload.model.clone(**depth))
        print(f"\n## {name}, compiled for an H100; times are estimates\n", flush=True)
        rows = []
        for variant in args.variants:
            compiled = compile_step(variant, workload)
            kernels = launches(hlo := compiled.as_text() or "")
            if args.hlo:
                args.hlo.mkdir(parents=True, exist_ok=True)
                (args.hlo / f"{name}-{variant}.hlo").write_text(hlo)
            if args.kernels:
                print(f"{label(variant)}\n{kernel_table(kernels, args.kernels)}\n", flush=True)
            times = [sum(k.ms for k in kernels if k.kind == kind) for kind in CLASSES]
            moved = sum(k.count * k.bytes for k in kernels if k.kind == "other")
            figures = [moved / 1e9, *times, sum(times), temporary_bytes(compiled) / 2**30]
            rows.append([label(variant), str(sum(k.count for k in kernels)), *(f"{x:.2f}" for x in figures)])
        print(table(header, rows), flush=True)


if __name__ == "__main__":
    main()
