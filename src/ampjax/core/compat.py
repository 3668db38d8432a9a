"""What JAX keeps private, and what differs between its supported versions."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many operands of a scan are constants, and how many are carried."""
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def is_annotated(context: Any) -> bool:
    """Whether an equation has XLA metadata, or `compute_on` placed it. In 0.12 that is a call instead."""
    return bool(context.xla_metadata or getattr(context, "compute_type", None))


@contextlib.contextmanager
def manual_axes(axes: Any, check_vma: bool) -> Iterator[None]:
    """Binds (name, size) mesh axes as `shard_map` does for its body. JAX has no public way to."""
    from jax._src import config, core

    with core.extend_axis_env_nd(axes), config._check_vma(check_vma):
        yield


def batch_jaxpr(jaxpr: Any, mapped: Any, axes: Any) -> tuple[Any, Any]:
    """The jaxpr under `vmap`, and which of its results are mapped. JAX has no public way to tell."""
    from jax._src.interpreters import batching

    return batching.batch_jaxpr2(jaxpr, mapped, tuple(axes))


def check_through(primitive: Any) -> None:
    """Lets `checkify` check the plain version that a primitive carries as `jaxpr`. It has no public way to.

    The values still come from the primitive, which has its own derivatives and schedules.
    """
    from jax._src import checkify

    def rule(*args: Any, **params: Any) -> tuple[Any, Any]:
        first = len(args) - len(params["jaxpr"].in_avals)
        context, error, enabled = args[:first]
        error, _ = checkify.checkify_jaxpr(context, params["jaxpr"], enabled, error, *args[first:])
        return error, primitive.bind(*args[first:], **params)

    checkify.error_checks[primitive] = rule


# From 0.12, a differentiated scan stacks whatever its body computes from constants, once for each step.
SCAN_HOISTS_INVARIANTS = jax.__version_info__ < (0, 12)

# The parameters that JAX's cuDNN attention primitives gained in 0.12.
CUDNN_ATTENTION_DEFAULTS = {} if jax.__version_info__ < (0, 12) else {"score_mod": None}


def ref_union(*refs: Any) -> Any:
    from jax.experimental import pallas  # Slow to import.
    from jax.experimental.pallas import mosaic_gpu

    home: Any = mosaic_gpu if jax.__version_info__ < (0, 12) else pallas
    return home.RefUnion(*refs)


def has_ragged_kernel() -> bool:
    """Whether the user asked for JAX's own kernel for `ragged_dot`. 0.12 has no such flag."""
    return getattr(jax.config, "jax_ragged_dot_use_gpu_pallas_triton_lowering", False)
