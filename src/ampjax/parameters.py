"""Parameters stored in half, for those short of memory."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ampjax import modules
from ampjax.globs import Globs, parse_globs
from ampjax.policy import half_dtype

_NORM = re.compile(r"norm(?!al(?!i))|batch_stats|(^|[/_.])(ln|bn|gn|log)(\d|[/_.]|$)", re.IGNORECASE)
_BIAS = re.compile(r"(^|[/.])(bias|b)[_\d]*$")


def cast_parameters(params: Any, dtype: Any = "bfloat16", *, keep_f32: str | Iterable[str] = ()) -> Any:
    """A copy of a pytree or module with its float32 weights in half.

    Matrices and their biases are cast. Other vectors stay float32, as do paths that match `keep_f32`
    and those named like a norm or a logarithm.

    >>> params = {"dense": {"kernel": jnp.ones((4, 4))}, "final_norm": {"scale": jnp.ones(4)}}
    >>> jax.tree.map(lambda x: x.dtype.name, cast_parameters(params))
    {'dense': {'kernel': 'bfloat16'}, 'final_norm': {'scale': 'float32'}}
    """
    dtype, globs = half_dtype(dtype), Globs(parse_globs(keep_f32))
    with_matrix = set()

    def survey(path: str, x: Any) -> Any:
        if np.ndim(x) > 1:
            with_matrix.add(path.rpartition("/")[0])
        return x

    def cast(path: str, x: Any) -> Any:
        if globs.match(path) or getattr(x, "dtype", None) != jnp.float32:
            return x
        is_dense_bias = _BIAS.search(path) and path.rpartition("/")[0] in with_matrix
        if _NORM.search(path) or not (x.ndim > 1 or is_dense_bias):
            return x
        half = x.astype(dtype)
        if not isinstance(x, jax.core.Tracer) and (jnp.isinf(half) & jnp.isfinite(x)).any():
            raise ValueError(
                f"{path!r} holds values up to {jnp.abs(x).max():.3g}, which {dtype} cannot. "
                "Name it in keep_f32=, or use bfloat16."
            )
        return half

    modules.map_parameters(survey, params)
    result = modules.map_parameters(cast, params)
    globs.warn_of_unmatched()
    return result


class MasterWeightsState(NamedTuple):
    master: Any  # Shaped like the parameters: a float32 copy of each half one, a scalar for the rest.
    inner: Any


def with_master_weights(optimizer: Any) -> Any:
    """Wraps an optax optimizer so that updates too small for half parameters add up in a float32 copy.

    The inner optimizer sees only float32. The copy is made by `init`, so call that again after
    replacing the parameters.

    >>> import optax
    >>> optimizer, w = with_master_weights(optax.sgd(1e-3)), jnp.ones(1, jnp.bfloat16)
    >>> state = optimizer.init(w)
    >>> for _ in range(100):
    ...     updates, state = optimizer.update(jnp.ones_like(w), state, w)
    ...     w = optax.apply_updates(w, updates)
    >>> round(float(w[0]), 2)
    0.9
    """
    import optax

    inner = optax.with_extra_args_support(optimizer)

    def widened(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(jnp.float32) if _is_half(x) else x, tree)

    def copies(params: Any, wide: Any) -> Any:
        return jax.tree.map(lambda p, w: w if _is_half(p) else jnp.zeros((), jnp.float32), params, wide)

    def init(params: Any) -> MasterWeightsState:
        wide = widened(params)
        return MasterWeightsState(copies(params, wide), inner.init(wide))

    def update(grads: Any, state: MasterWeightsState, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("with_master_weights needs the parameters: call update(grads, state, params).")
        wide = jax.tree.map(lambda p, copy: copy if _is_half(p) else p, params, state.master)
        updates, inner_state = inner.update(widened(grads), state.inner, wide, **extra)
        wide = optax.apply_updates(wide, updates)
        # A float32 step lands exactly, but Equinox's apply_updates would keep that dtype.
        keeps_dtype = not modules.contains_equinox(params)

        def step(p: Any, target: Any, u: Any) -> Any:
            if not _is_half(p):
                return u
            difference = target - p.astype(jnp.float32)
            return difference if keeps_dtype else difference.astype(p.dtype)

        return jax.tree.map(step, params, wide, updates), MasterWeightsState(
            copies(params, wide), inner_state
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _is_half(x: Any) -> bool:
    return getattr(x, "dtype", None) in (jnp.bfloat16, jnp.float16)
