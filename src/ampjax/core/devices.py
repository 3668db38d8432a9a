"""What the default device can do."""

import jax


def cuda_capability() -> float | None:
    """The compute capability of the default device, such as 9.0, if it is an NVIDIA GPU."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version else None
