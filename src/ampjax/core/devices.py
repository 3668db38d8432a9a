"""The device that programs are planned for."""

from typing import Any

import jax


def target() -> Any:
    """JAX's default device. Every choice that depends on the hardware starts here."""
    default = jax.default_device.value
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def on_cpu() -> bool:
    return target().platform == "cpu"


def multiprocessors() -> int:
    """With no GPU in sight, those of an H100 or H200."""
    return getattr(target(), "core_count", 132)


def cuda_capability() -> float | None:
    """The compute capability, such as 9.0, if the device is an NVIDIA GPU."""
    major, dot, minor = str(getattr(target(), "compute_capability", "")).partition(".")
    return float(major + dot + minor) if major.isdigit() else None  # AMD's are names, such as "gfx942".
