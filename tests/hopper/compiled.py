import jax
import jax.numpy as jnp

from benchmarks import hopper
from benchmarks.launches import launches


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def kernels(jitted, *args):
    return launches(hopper.compile_for_card(jitted, *args).as_text())


def traffic(kernels):
    """The bytes moved outside matmuls, convolutions and attention."""
    return sum(kernel.count * kernel.bytes for kernel in kernels if kernel.kind == "other")
