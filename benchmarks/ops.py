"""Times each op with attributes beside the same maths in plain JAX, both under `jax.jit`.

python -m benchmarks.ops [--dtype bfloat16] [conv2d matmul ...]
"""

import argparse
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ampjax import ops
from benchmarks.timing import hardware, table, time_interleaved

NHWC = {"data_format": "NHWC"}
# Batch, side and channels.
SIZES = {"small": (1, 8, 16), "large": (128, 28, 256) if jax.default_backend() == "gpu" else (4, 28, 128)}


class Case(NamedTuple):
    operands: str  # Each is an image, a filter, a depthwise filter, a matrix or a vector.
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    differentiable: bool = True


def conv(x: Array, w: Array, **options: Any) -> Array:
    options = {"padding": [(1, 1)] * 2, "dimension_numbers": ("NHWC", "OIHW", "NHWC")} | options
    return lax.conv_general_dilated(x, w, (1, 1), **options)


def batch_norm(x: Array, scale: Array, bias: Array) -> Array:
    wide = x.astype(jnp.float32)
    y = (wide - wide.mean((0, 1, 2))) * (scale * lax.rsqrt(wide.var((0, 1, 2)) + 1e-5)) + bias
    return jax.nn.relu(y).astype(x.dtype)


def int8_conv(x: Array, w: Array) -> Array:
    x, w = (jnp.round(30 * a.astype(jnp.float32)).astype(jnp.int8) for a in (x, w))
    return conv(x, w, preferred_element_type=jnp.int32).astype(jnp.float32) / 900


INT8 = {"mkldnn_data_type": "int8", "Scale_in": 30, "Scale_weights": 30, "force_fp32_output": True}
CASES = {
    "conv2d": Case(
        "ifvi",
        lambda x, w, b, r: ops.conv2d(x, w, bias=b, residual=r, padding=1, fuse_relu=True, **NHWC),
        lambda x, w, b, r: jax.nn.relu(conv(x, w) + b + r),
    ),
    "depthwise": Case(
        "id",
        lambda x, w: ops.conv2d(x, w, padding=1, groups=len(w), fuse_relu_before_depthwise_conv=True, **NHWC),
        lambda x, w: conv(jax.nn.relu(x), w, feature_group_count=len(w)),
    ),
    "int8": Case("if", functools.partial(ops.conv2d, padding=1, **NHWC, **INT8), int8_conv, False),
    "conv2d_transpose": Case(
        "ifv",
        lambda x, w, b: ops.conv2d_transpose(x, w, bias=b, stride=2, padding=1, **NHWC),
        lambda x, w, b: conv(x, jnp.flip(w, (2, 3)).swapaxes(0, 1), lhs_dilation=(2, 2)) + b,
    ),
    "conv2d_grad": Case(
        "ifi",
        lambda x, w, g: ops.conv2d_grad(x, w, g, padding=1, **NHWC)[:2],
        lambda x, w, g: jax.vjp(conv, x, w)[1](g),
        False,
    ),
    "matmul": Case(
        "imv",
        lambda x, w, b: ops.matmul(x, w, bias=b, fuse_activation="gelu_tanh"),
        lambda x, w, b: jax.nn.gelu(x @ w + b),
    ),
    "batch_norm": Case(
        "ivv", lambda x, s, b: ops.batch_norm(x, s, b, b, s, fuse_with_relu=True, **NHWC).y, batch_norm
    ),
    "softplus": Case(
        "i",
        functools.partial(ops.softplus, fuse_activation_type="tanh"),
        lambda x: jnp.tanh(jnp.where(x > 20, x, jax.nn.softplus(x))),
    ),
    "add": Case("ii", functools.partial(ops.add, fuse_activation="relu"), lambda x, y: jax.nn.relu(x + y)),
    "mul": Case("iv", ops.mul, jnp.multiply),
}


def measure(name: str, size: str, dtype: str, backward: bool) -> list[str]:
    case, (batch, side, c), rng = CASES[name], SIZES[size], np.random.default_rng(0)
    shapes = {"i": (batch, side, side, c), "f": (c, c, 3, 3), "d": (c, 1, 3, 3), "m": (c, c), "v": (c,)}
    args = [jnp.asarray(rng.standard_normal(shapes[kind]), dtype) for kind in case.operands]

    def passes(fn: Callable[..., Any], *args: Array) -> Any:
        y, pull = jax.vjp(fn, *args)
        return y, pull(y)

    fns = {"ours": case.ours, "plain": case.plain}
    jitted = {k: jax.jit(functools.partial(passes, fn) if backward else fn) for k, fn in fns.items()}
    compiled = {k: fn.lower(*args).compile() for k, fn in jitted.items()}
    runs: dict[str, Callable[[], Any]] = {k: functools.partial(fn, *args) for k, fn in compiled.items()}
    pairs = zip(*(jax.tree.leaves(run()) for run in runs.values()), strict=True)
    error = max(
        np.linalg.norm(np.float64(a) - np.float64(b)) / np.linalg.norm(np.float64(b)) for a, b in pairs
    )
    ours, plain = time_interleaved(runs, rounds=9, sample_seconds=0.03).values()
    return [
        name,
        size,
        "both" if backward else "forward",
        f"{ours.ms:.3f}",
        f"{ours.speedup_over(plain):.2f}x",
        f"{plain.cpu_ms / ours.cpu_ms:.2f}x",
        " / ".join(str(kernels(fn.as_text() or "")) for fn in compiled.values()),
        f"{error:.0e}",
    ]


def kernels(hlo: str) -> int:
    return len(re.findall(r" (?:fusion|custom-call|convolution|dot)\(", hlo.partition("ENTRY")[2]))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="case", help=f"any of {', '.join(CASES)}; by default, all"
    )
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    options = parser.parse_args(argv)
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case is called {', '.join(sorted(unknown))}")
    rows = [
        measure(name, size, options.dtype, backward)
        for name in options.cases or CASES
        for size in SIZES
        for backward in (False, True)[: 1 + CASES[name].differentiable]
    ]
    header = ["case", "size", "passes", "ms", "vs plain", "in CPU time", "kernels, ours / plain", "error"]
    print(f"{hardware()}, {options.dtype}\n{table(header, rows)}")


if __name__ == "__main__":
    main()
