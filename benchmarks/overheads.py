"""What the decorator itself costs beside its peers: a cached call, tracing and lowering, and compiling."""

import argparse
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from flax import nnx

from ampjax import amp_jit
from benchmarks import tuned
from benchmarks.models import Decoder
from benchmarks.timing import hardware, table, time_interleaved
from benchmarks.workloads import WORKLOADS, Workload

MIXED = functools.partial(amp_jit, level="O2")
PARTS = ("calls", "lowering", "compiling")
# Without a card, XLA generates code only if it has no kernels to choose between.
_WITHOUT_CARD = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def cached_calls() -> Iterator[list[str]]:
    x, rngs = jnp.ones((4, 8)), nnx.Rngs(0)
    model = nnx.Sequential(*(nnx.Linear(8, 8, rngs=rngs) for _ in range(20)))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    mlp = eqx.nn.MLP(8, 8, 8, 20, key=jax.random.key(0))

    def train(model: Any, optimizer: Any, x: Any) -> None:
        optimizer.update(model, nnx.grad(lambda m: m(x).sum())(model))

    cases: list[tuple[str, Any, Any, tuple]] = [
        ("1 array", jax.jit, lambda x: x + 1, (x,)),
        ("100 arrays", jax.jit, sum, ([x] * 100,)),
        ("NNX forward pass", nnx.jit, lambda m, x: m(x), (model, x)),
        ("NNX train step", nnx.jit, train, (model, optimizer, x)),
        ("Equinox forward pass", eqx.filter_jit, lambda m, x: jax.vmap(m)(x), (mlp, x)),
    ]
    for name, peer, fn, args in cases:
        runs = {"peer": functools.partial(peer(fn), *args), "ampjax": functools.partial(MIXED(fn), *args)}
        timings = time_interleaved(runs, rounds=40, sample_seconds=0.05)
        theirs, ours = (1e6 * min(timing.cpu) for timing in timings.values())  # Noise only adds time.
        yield [name, f"{theirs:.1f} us", f"{ours:.1f} us", f"{ours / theirs:.2f}x"]


def from_cold(name: str, jobs: Mapping[str, Callable[[], Any]], rounds: int) -> list[str]:
    """The mean CPU time of two jobs with empty caches. It counts the collector, and child processes."""
    seconds = dict.fromkeys(jobs, 0.0)
    for round_ in range(rounds):
        for key in reversed(list(jobs)) if round_ % 2 else jobs:
            jax.clear_caches()
            start = sum(os.times()[:4])
            jobs[key]()
            seconds[key] += (sum(os.times()[:4]) - start) / rounds
    theirs, ours = seconds.values()
    return [name, f"{theirs:.2f} s", f"{ours:.2f} s", f"{ours / theirs:.2f}x"]


def lowering_job(workload: Workload, jit: Callable[..., Any], device: Any) -> Callable[[], Any]:
    sharding = jax.sharding.SingleDeviceSharding(device)
    args = workload.arguments(jax.eval_shape(workload.init), workload.batch())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    return lambda: workload.compiled_by(jit).lower(*shapes)


def lowering(name: str, workload: Workload, device: Any, rounds: int) -> list[str]:
    jobs = {"peer": lowering_job(workload, jax.jit, device), "ampjax": lowering_job(workload, MIXED, device)}
    return from_cold(name, jobs, rounds)


def compiling(name: str, workload: Workload, device: Any, options: Any, rounds: int) -> list[str]:
    flax, ours = (
        lowering_job(tuned.flax_half(workload), jax.jit, device),
        lowering_job(workload, MIXED, device),
    )
    jobs = {"peer": lambda: flax().compile(options), "ampjax": lambda: ours().compile(options)}
    return from_cold(name, jobs, rounds)


def decoder(layers: int) -> Workload:
    return Workload(Decoder(8192, 256, layers, 4, 1024), (2, 1024))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overheads", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--layers", type=int, nargs="*", default=[8, 80, 320], help="of a decoder to lower")
    parser.add_argument(
        "--workloads", nargs="*", choices=WORKLOADS, default=["gpt2", "llama", "vit", "resnet"]
    )
    parser.add_argument("--size", default="full", help="of the workloads")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--h100", action="store_true", help="lower and compile for one, with no GPU")
    args = parser.parse_args(argv)
    print(f"CPU time on {hardware()}" + ", compiling for an H100" * args.h100)

    def show(title: str, peer: str, rows: Any) -> None:
        print(f"\n{table([title, peer, 'ampjax O2', 'ratio'], rows)}", flush=True)

    if "calls" in args.parts:
        show("a cached call", "its framework's jit", cached_calls())
    workloads = {name: WORKLOADS[name][args.size] for name in args.workloads}
    with contextlib.ExitStack() as stack:
        device, options = jax.devices()[0], None
        if args.h100:
            from benchmarks import hopper

            stack.enter_context(hopper.as_target())
            device, options = hopper.cards()[0], _WITHOUT_CARD
        lowering("imports and first uses", decoder(1), device, 1)
        if "lowering" in args.parts:
            steps = {f"decoder, {layers} layers": decoder(layers) for layers in args.layers} | workloads
            show(
                "tracing and lowering", "jax.jit", (lowering(*x, device, args.rounds) for x in steps.items())
            )
        if "compiling" in args.parts:
            rows = (compiling(*x, device, options, args.rounds) for x in workloads.items())
            show("the full compile", "Flax bf16", rows)


if __name__ == "__main__":
    main()
