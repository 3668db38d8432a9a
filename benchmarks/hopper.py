"""Compiles for an H100 on a machine with no GPU. It needs the `cuda` extra and `JAX_PLATFORMS=cpu`.

Convolutions and attention also need jax 0.11: later ones ask NVIDIA's driver for cuDNN's plans.
"""

import contextlib
import functools
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies

from ampjax.core import devices

_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 12 minor: 9 }
dnn_version_info { major: 9 minor: 29 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84929347584  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
# Choosing each matmul's kernel needs the card. XLA does it after fusion, so the rest is as it would be.
_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_disable_hlo_passes": "config-assigner"}


@dataclass(frozen=True)
class Program:
    """What `jax.stages.Compiled` would say of a program that has been fused, scheduled and given memory."""

    hlo: str
    temporary_bytes: int

    def as_text(self) -> str:
        return self.hlo

    def memory_analysis(self) -> SimpleNamespace:
        return SimpleNamespace(temp_size_in_bytes=self.temporary_bytes)


@functools.cache
def cards(count: int = 1) -> list[Any]:
    """Devices that can be compiled for, and not run on."""
    return topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology=f"1x1x{count}").devices


@contextlib.contextmanager
def as_target() -> Iterator[None]:
    """Makes ampjax, and JAX's checks for cuDNN, choose as they would beside the card."""
    card = cards()[0]
    with (
        mock.patch.object(devices, "target", lambda: card),
        mock.patch.object(cudnn, "check_compute_capability", lambda needed: float(needed) <= 9),
        mock.patch.object(cudnn, "is_cuda_compute_capability_equal", lambda other: other == "9.0"),
    ):
        yield


def compile_for_card(jitted: Callable[..., Any], *args: Any) -> Program:
    """`jitted` is from `jax.jit` or `amp_jit`, and has not been traced for this machine."""
    sharding = jax.sharding.SingleDeviceSharding(cards()[0])
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    with as_target():
        return compile_lowered(jitted.lower(*shapes))


def compile_lowered(lowered: jax.stages.Lowered) -> Program:
    with tempfile.TemporaryDirectory() as folder:
        try:
            lowered.compile({**_OPTIONS, "xla_dump_to": folder, "xla_dump_compact_gte": False})
        except jax.errors.JaxRuntimeError as error:
            if "Block level fusion config is required" not in str(error):  # The first matmul with no kernel.
                raise
        hlo, buffers = (
            next(Path(folder).glob(f"*_after_optimizations{suffix}.txt")).read_text()
            for suffix in ("", "-buffer-assignment")
        )
    return Program(hlo, sum(map(int, re.findall(r"size (\d+).*preallocated-temp", buffers))))
