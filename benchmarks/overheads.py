"""What the decorator itself costs beside `jax.jit`: a cached call, and tracing plus lowering.

python -m benchmarks.overheads [--layers 8 80 320]
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from flax import nnx

from ampjax import amp_jit
from benchmarks.models import Decoder
from benchmarks.workloads import Workload


def call_microseconds(runs: Sequence[Callable[[], Any]], calls: int) -> list[float]:
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(15):
        for run, found in zip(runs, samples, strict=True):
            start = time.thread_time()
            for _ in range(calls):
                result = run()
            found.append((time.thread_time() - start) / calls * 1e6)
            jax.block_until_ready(result)
    return [statistics.median(found[1:]) for found in samples]


def cached_calls() -> None:
    x, rngs = jnp.ones((4, 8)), nnx.Rngs(0)
    model = nnx.Sequential(*(nnx.Linear(8, 8, rngs=rngs) for _ in range(20)))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    mlp = eqx.nn.MLP(8, 8, 8, 20, key=jax.random.key(0))

    def train(model: Any, optimizer: Any, x: Any) -> None:
        optimizer.update(model, nnx.grad(lambda m: m(x).sum())(model))

    cases = [
        ("one array", jax.jit, lambda x: x + 1, (x,), 2000),
        ("100 arrays", jax.jit, sum, ([x] * 100,), 200),
        ("NNX forward", nnx.jit, lambda m, x: m(x), (model, x), 20),
        ("NNX train step", nnx.jit, train, (model, optimizer, x), 10),
        ("Equinox forward", eqx.filter_jit, lambda m, x: jax.vmap(m)(x), (mlp, x), 50),
    ]
    for name, peer, fn, args, calls in cases:
        runs = [functools.partial(jit(fn), *args) for jit in (peer, amp_jit(level="O2"))]
        theirs, ours = call_microseconds(runs, calls)
        print(f"{name:16} peer {theirs:8.1f} us, ampjax {ours:8.1f} us, {ours / theirs:.2f}x", flush=True)


def lowering(layers: int) -> None:
    workload = Workload(Decoder(8192, 256, layers, 4, 1024), (2, 1024))
    args = jax.eval_shape(workload.init), workload.batch()
    seconds = []
    for jit in jax.jit, amp_jit(level="O2"):
        jax.clear_caches()
        start = time.process_time()
        jit(workload.train_step).lower(*args)
        seconds.append(time.process_time() - start)
    theirs, ours = seconds
    print(
        f"lower {layers:4} layers: jax.jit {theirs:.1f} s, ampjax {ours:.1f} s, {ours / theirs:.2f}x",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="*", default=[8, 80])
    for count in parser.parse_args().layers:
        lowering(count)
    cached_calls()
