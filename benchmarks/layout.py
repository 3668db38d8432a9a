"""Times networks written in NCHW under each `layout=`, beside the same networks written in NHWC.

python -m benchmarks.layout [--size full] [--level O2] [--train] [resnet unet ...]
"""

import argparse
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from ampjax import amp_jit
from ampjax.layout import autotune
from ampjax.tuning import sample_like
from benchmarks.timing import hardware, table, time_interleaved
from benchmarks.workloads import WORKLOADS, Workload


class Net(nn.Module):
    """A small network of a given `family`, in either layout."""

    family: str
    layout: str = "NCHW"
    kernel_layout: str = "OIHW"
    width: int = 32
    classes: int = 10

    @property
    def channels(self) -> int:
        return self.layout.index("C")

    @property
    def pixels(self) -> tuple[int, int]:
        return self.layout.index("H"), self.layout.index("W")

    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = getattr(self, self.family)(self.conv(images, self.width, stride=2))
        return nn.Dense(self.classes)(x.mean(self.pixels))

    @nn.nowrap
    def conv(self, x: Array, features: int, size: int = 3, stride: int = 1, groups: int = 1) -> Array:
        return Conv(features, size, stride, groups, (self.layout, self.kernel_layout, self.layout))(x)

    @nn.nowrap
    def unet(self, x: Array, depth: int = 3) -> Array:
        skip = self.conv(x, x.shape[self.channels])
        if not depth:
            return skip
        window = [2 if axis in "HW" else 1 for axis in self.layout]
        x = lax.reduce_window(skip, -jnp.inf, lax.max, window, window, "VALID")
        x = self.unet(self.conv(x, 2 * x.shape[self.channels]), depth - 1)
        x = x.repeat(2, self.pixels[0]).repeat(2, self.pixels[1])
        return self.conv(jnp.concatenate([x, skip], self.channels), skip.shape[self.channels])

    @nn.nowrap
    def mobile(self, x: Array) -> Array:
        """Depthwise convolutions with squeeze and excite."""
        for _ in range(4):
            y = self.conv(self.conv(x, 4 * self.width, 1), 4 * self.width, groups=4 * self.width)
            gate = nn.sigmoid(nn.Dense(4 * self.width)(y.mean(self.pixels)))
            x += self.conv(y * jnp.expand_dims(gate, self.pixels), self.width, 1)
        return x

    @nn.nowrap
    def dense(self, x: Array) -> Array:
        for _ in range(6):
            x = jnp.concatenate([x, self.conv(self.conv(x, self.width, 1), self.width // 2)], self.channels)
        return x

    @nn.nowrap
    def grouped(self, x: Array) -> Array:
        for _ in range(4):
            x += self.conv(
                self.conv(self.conv(x, 2 * self.width, 1), 2 * self.width, groups=4), self.width, 1
            )
        return x


class Conv(nn.Module):
    """A convolution, batch norm and relu."""

    features: int
    size: int
    stride: int
    groups: int
    layouts: tuple[str, str, str]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels, filters = self.layouts[0].index("C"), self.layouts[1]
        sizes = {"H": self.size, "W": self.size, "I": x.shape[channels] // self.groups, "O": self.features}
        init = nn.initializers.he_normal(filters.index("I"), filters.index("O"))
        kernel = self.param("kernel", init, tuple(sizes[axis] for axis in filters))
        x = lax.conv_general_dilated(
            x, kernel, (self.stride,) * 2, "SAME", None, None, self.layouts, feature_group_count=self.groups
        )
        return nn.relu(nn.BatchNorm(not self.is_mutable_collection("batch_stats"), axis=channels)(x))


NETWORKS = ("resnet", "unet", "mobile", "dense", "grouped")
_BATCH_AND_PIXELS = {"full": (128, 224), "cpu": (4, 96), "tiny": (2, 32)}


def workload(network: str, size: str, train: bool, layout: str, kernel_layout: str) -> Workload:
    if network == "resnet":
        name = "resnet" + "-nchw" * (layout == "NCHW") + "-infer" * (not train)
        base = WORKLOADS[name][size]
        return dataclasses.replace(base, model=base.model.clone(kernel_layout=kernel_layout))
    batch, pixels = _BATCH_AND_PIXELS[size]
    sizes = {"N": batch, "C": 3, "H": pixels, "W": pixels}
    return Workload(Net(network, layout, kernel_layout), tuple(sizes[axis] for axis in layout), train)


def variants(network: str, size: str, level: str, train: bool) -> dict[str, Callable[[], Any]]:
    def run(written: str, kernel_layout: str, layout: str | None) -> Callable[[], Any]:
        job = workload(network, size, train, written, kernel_layout)
        fn = job.train_step if train else job.predict
        step = jax.jit(autotune(fn, layout)) if level == "O0" else amp_jit(fn, level=level, layout=layout)
        return partial(step, jax.tree.map(sample_like, jax.eval_shape(job.init)), jax.device_put(job.batch()))

    return {
        "written NHWC": run("NHWC", "HWIO", None),
        "written NHWC, OIHW": run("NHWC", "OIHW", None),
        **{f"NCHW, {layout}": run("NCHW", "OIHW", layout) for layout in (None, "NHWC", "auto", "measure")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=NETWORKS, help=", ".join(NETWORKS))
    parser.add_argument("--size", choices=_BATCH_AND_PIXELS, default="cpu")
    parser.add_argument("--level", default="O0")
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    if unknown := set(args.networks) - set(NETWORKS):
        parser.error(f"no such network: {', '.join(sorted(unknown))}")
    rows = []
    for network in args.networks:
        runs = variants(network, args.size, args.level, args.train)
        timings = time_interleaved(runs, rounds=args.rounds)
        base, *others = timings.values()
        ratios = [f"{base.speedup_over(t):.2f} ({t.cpu_ms / base.cpu_ms:.2f})" for t in others]
        rows.append([network, f"{base.ms:.1f} ms ±{base.spread:.0%}", *ratios])
    print(hardware(), "Time as a multiple of the first column's; CPU time in brackets.", sep="\n")
    print(table(["network", *runs], rows))


if __name__ == "__main__":
    main()
