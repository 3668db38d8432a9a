"""The generated kernels against XLA, torch.compile and a plain copy: `python -m benchmarks.kernels`.

On a GPU the times are the profiler's, summed over kernels. Elsewhere no kernel runs, and XLA
compiles every variant.
"""

import argparse
import functools
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampjax import amp, ops
from ampjax.core import tracing
from ampjax.ops.kernel_call import kernel_p
from benchmarks import device_time
from benchmarks.timing import hardware, table, time_interleaved

ON_GPU = jax.default_backend() == "gpu"
SHAPES = [(256, 768), (16384, 768), (16384, 3072), (32768, 2048)] if ON_GPU else [(512, 768)]
ROUNDS = 5


class Case(NamedTuple):
    fn: Callable[..., Any]  # Takes `fuse=`.
    matrices: int  # In bfloat16.
    vectors: int  # In float32.


def through_amp(fn: Callable[..., Any]) -> Callable[..., Any]:
    # At O0 nothing else changes, but "auto" means off.
    return lambda *args, fuse: amp(fn, level="O1" if fuse == "auto" else "O0", fuse=fuse)(*args)


def softmax(x: jax.Array) -> jax.Array:
    return jax.nn.softmax(x.astype(jnp.float32)).astype(x.dtype)


def add_and_moments(x: jax.Array, y: jax.Array) -> tuple[jax.Array, ...]:
    wide = (x + y).astype(jnp.float32)
    return wide.astype(x.dtype), wide.sum(0), jnp.square(wide).sum(0)


CASES = {
    "bias + gelu": Case(ops.bias_activation, 1, 1),
    "bias + gelu_tanh": Case(functools.partial(ops.bias_activation, activation="gelu_tanh"), 1, 1),
    "SwiGLU": Case(ops.gated_activation, 2, 0),
    "residual + LayerNorm": Case(ops.residual_layer_norm, 2, 2),
    "residual + RMSNorm": Case(ops.residual_rms_norm, 2, 1),
    "softmax": Case(through_amp(softmax), 1, 0),
    "add + column moments": Case(through_amp(add_and_moments), 2, 0),
}


def torch_run(name: str, args: Sequence[jax.Array], cotangents: Sequence[jax.Array]) -> Callable[[], object]:
    import torch
    import torch.nn.functional as F

    def layer_norm(x: Any, y: Any, scale: Any, bias: Any) -> tuple[Any, ...]:
        return F.layer_norm((h := x + y).float(), scale.shape, scale, bias).to(x.dtype), h

    functions: dict[str, Callable[..., tuple[Any, ...]]] = {
        "bias + gelu": lambda x, b: (F.gelu(x + b).to(x.dtype),),
        "bias + gelu_tanh": lambda x, b: (F.gelu(x + b, approximate="tanh").to(x.dtype),),
        "SwiGLU": lambda x, y: (F.silu(x) * y,),
        "residual + LayerNorm": layer_norm,
        "residual + RMSNorm": lambda x, y, w: (
            F.rms_norm((h := x + y).float(), w.shape, w, 1e-6).to(x.dtype),
            h,
        ),
        "softmax": lambda x: (F.softmax(x, -1),),
        "add + column moments": lambda x, y: (h := x + y, h.float().sum(0), h.float().square().sum(0)),
    }

    def tensor(x: jax.Array) -> Any:
        return torch.tensor(np.asarray(x, np.float32)).to(
            "cuda" if ON_GPU else "cpu", getattr(torch, x.dtype.name)
        )

    torch.compiler.reset()
    compiled = torch.compile(functions[name], fullgraph=True, dynamic=False)
    inputs, seeds = [tensor(x).requires_grad_(bool(cotangents)) for x in args], list(map(tensor, cotangents))

    def run() -> None:
        results = compiled(*inputs)
        if seeds:
            torch.autograd.grad(results, inputs, seeds)
        if ON_GPU:
            torch.cuda.synchronize()

    return run


def passes(case: Case, fuse: str | bool) -> Callable[..., Any]:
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


def bytes_moved(fn: Callable[..., Any], *args: Any) -> int:
    """What the kernel calls of `fn` must read and write."""
    graph, _ = tracing.trace(fn, *args)
    graph.prune()
    bodies = [node.bodies[0] for node, _ in graph.walk() if node.primitive is kernel_p]
    return sum(v.size * v.dtype.itemsize for body in bodies for v in {*body.inputs, *body.outputs})


def milliseconds(runs: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    if not ON_GPU:
        return {name: t.ms for name, t in time_interleaved(runs, rounds=ROUNDS, sample_seconds=0.05).items()}
    jax.block_until_ready([run() for run in runs.values()])
    rounds = [
        [sum(k.ms for k in device_time.gpu_kernels(run)) for run in runs.values()] for _ in range(ROUNDS)
    ]
    return dict(zip(runs, np.median(rounds, axis=0), strict=True))


def copy_bandwidth() -> float:
    """Bytes read and written per millisecond."""
    x = jnp.ones(2**28 if ON_GPU else 2**24)
    return 2 * x.nbytes / milliseconds({"copy": functools.partial(jax.jit(jnp.negative), x)})["copy"]


def worst_error(got: Any, want: Any) -> float:
    pairs = zip(*([x.astype(jnp.float32) for x in jax.tree.leaves(t)] for t in (got, want)), strict=True)
    return float(np.max([jnp.linalg.norm(x - y) / jnp.linalg.norm(y) for x, y in pairs]))


def measure(name: str, shape: tuple[int, int], backward: bool, bandwidth: float, torch: bool) -> list[str]:
    case, keys = CASES[name], iter(jax.random.split(jax.random.key(0), 8))
    args = [jax.random.normal(next(keys), shape, jnp.bfloat16) for _ in range(case.matrices)]
    args += [jax.random.normal(next(keys), shape[1:]) for _ in range(case.vectors)]
    results = jax.eval_shape(passes(case, False), args, []) if backward else []
    cotangents = [jax.random.normal(next(keys), x.shape, x.dtype) for x in results]
    fns = {"XLA": passes(case, False), "kernel": passes(case, True), "auto": passes(case, "auto")}
    runs: dict[str, Callable[[], object]] = {
        k: functools.partial(f, args, cotangents) for k, f in fns.items()
    }
    if torch:
        runs["torch"] = torch_run(name, args, cotangents)
    ms = milliseconds(runs)
    return [
        name,
        "x".join(map(str, shape)),
        "both" if backward else "forward",
        f"{ms['kernel']:.4f}",
        f"{bytes_moved(fns['kernel'], args, cotangents) / ms['kernel'] / bandwidth:.0%}",
        f"{ms['XLA'] / ms['kernel']:.2f}x",
        f"{ms['torch'] / ms['kernel']:.2f}x" if torch else "-",
        f"{ms['XLA'] / ms['auto']:.2f}x",
        f"{worst_error(runs['kernel'](), runs['XLA']()):.0e}",
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="repeatable; by default, all")
    parser.add_argument(
        "--no-torch", action="store_true", help="skip torch.compile, which is slow to compile"
    )
    options = parser.parse_args(argv)
    torch = not options.no_torch and importlib.util.find_spec("torch") is not None
    bandwidth = copy_bandwidth()
    print(f"{hardware()}; copy {bandwidth / 1e6:.0f} GB/s" + ("" if ON_GPU else "; no kernel runs here"))
    header = ["case", "shape", "passes", "ms", "of copy", "vs XLA", "vs torch", "auto vs XLA", "error"]
    for name in options.case or CASES:
        rows = [measure(name, shape, back, bandwidth, torch) for shape in SHAPES for back in (False, True)]
        print(table(header, rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
