"""Classic loss scaling, for float16 at O3. O1 and O2 scale each matmul's cotangent and need none."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampjax import modules
from ampjax.policy import amp_scope

# Of consecutive skips at the floor, the tenth and every thousandth are reported.
_FIRST_REPORT, _REPORT_EVERY = 10, 1000


class LossScale(NamedTuple):
    """The state of loss scaling: a pytree to carry beside the optimizer's. Settings are saved with it.

    >>> scale = LossScale.dynamic()
    >>> weights = jnp.ones(3)
    >>> loss, grads, scale = scale.value_and_grad(lambda w: (w * jnp.inf).sum())(weights)
    >>> scale.commit(weights - 0.1 * grads, weights), bool(scale.skipped), float(scale.scale)
    (Array([1., 1., 1.], dtype=float32), True, 32768.0)
    """

    scale: Any = np.array(2.0**16, np.float32)
    factor: Any = np.array(2.0, np.float32)
    interval: Any = np.array(2000, np.int32)
    floor: Any = np.array(1.0, np.float32)
    finite_steps: Any = np.array(0, np.int32)  # Since the scale last changed.
    skipped: Any = np.array(False)  # Whether the latest step overflowed.
    total_skipped: Any = np.array(0, np.int32)
    skipped_at_floor: Any = np.array(0, np.int32)  # In a row: no scale can help such steps.

    @classmethod
    def dynamic(
        cls, initial: float = 2.0**16, *, factor: float = 2.0, interval: int = 2000, floor: float = 1.0
    ) -> LossScale:
        """Grows by `factor` after `interval` finite steps. Overflow shrinks it, down to `floor`."""
        if not 0 < floor <= initial < math.inf:
            raise ValueError(f"A loss scale needs 0 < floor <= initial < inf, but got {floor=}, {initial=}.")
        if not (1 <= factor < math.inf and interval >= 1):
            raise ValueError(
                f"A loss scale needs factor >= 1 and interval >= 1, but got {factor=}, {interval=}."
            )
        return cls(initial, factor, interval, floor)._typed()

    @classmethod
    def static(cls, scale: float) -> LossScale:
        """Never changes. Steps that overflow are still skipped."""
        return cls.dynamic(scale, factor=1.0, floor=scale)

    def _typed(self) -> LossScale:
        return LossScale(
            *(jnp.asarray(x, default.dtype) for x, default in zip(self, LossScale(), strict=True))
        )

    def value_and_grad(
        self,
        fn: Callable[..., Any],
        argnums: Any = 0,
        *,
        has_aux: bool = False,
        axis_name: Hashable | None = None,
        warn: bool = True,
    ) -> Callable[..., tuple[Any, Any, LossScale]]:
        """Like `jax.value_and_grad`, for NNX and Equinox too, but returns `(value, grads, next_scale)`.

        The value and the gradients are unscaled. If either is not finite, the gradients are zero and
        `next_scale.skipped` is true. Devices under `shard_map` or `pmap` agree on that, and so do the
        members of a `vmap`'s `axis_name`. With `warn`, overflow that persists at the floor warns through
        a host callback, which `jax.export` and the persistent compilation cache do not take.
        """
        state = self._typed()

        def scaled(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
            value = fn(*args, **kwargs)
            with amp_scope("O0"):
                return (value[0] if has_aux else value) * state.scale, value

        def run(*args: Any, **kwargs: Any) -> tuple[Any, Any, LossScale]:
            (_, value), grads = modules.value_and_grad(scaled, argnums, args)(*args, **kwargs)
            with amp_scope("O0"):
                grads = jax.tree.map(lambda g: (g / state.scale).astype(g.dtype), grads)
                checked = jax.tree.leaves((value[0] if has_aux else value, grads))
                finite = functools.reduce(jnp.logical_and, (jnp.isfinite(x).all() for x in checked))
                axes = {*jax.sharding.get_abstract_mesh().manual_axes, *([axis_name] if axis_name else [])}
                finite = lax.psum((~finite).astype(jnp.int32), tuple(sorted(axes, key=str))) == 0
                grads = jax.tree.map(lambda g: jnp.where(finite, g, 0), grads)
                return value, grads, state._after(finite, warn)

        return run

    def _after(self, finite: jax.Array, warn: bool) -> LossScale:
        steps = jnp.where(finite, self.finite_steps + 1, 0)
        grown = jnp.minimum(self.scale * self.factor, jnp.finfo(jnp.float32).max)
        shrunk = jnp.maximum(self.scale / self.factor, self.floor)
        stuck = jnp.where(~finite & (self.scale <= self.floor), self.skipped_at_floor + 1, 0)
        if warn:
            report = functools.partial(jax.debug.callback, _warn_of_stall, stuck, self.floor)
            lax.cond(_is_reported(stuck), report, lambda: None)
        return self._replace(
            scale=jnp.where(finite, jnp.where(steps >= self.interval, grown, self.scale), shrunk),
            finite_steps=steps % self.interval,
            skipped=~finite,
            total_skipped=self.total_skipped + ~finite,
            skipped_at_floor=stuck,
        )

    def commit(self, new: Any, old: Any) -> Any:
        """`new`, or `old` if the step was skipped. RNG keys and counts advance either way.

        Pass all that a step changes: parameters, optimizer state and batch statistics. NNX objects in
        `new` are rolled back in place, and `old` must then be an `nnx.clone` made before the step.
        """

        def choose(now: Any, before: Any) -> Any:
            if not isinstance(now, jax.Array | np.ndarray | np.generic) or _is_key(now):
                return now
            with amp_scope("O0"):
                return jnp.where(self.skipped, before, jnp.asarray(now))

        return modules.combine_states(choose, new, old)


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key) or (x.dtype == jnp.uint32 and x.shape[-1:] == (2,))


def _is_reported(stuck: Any) -> Any:
    return (stuck == _FIRST_REPORT) | ((stuck > 0) & (stuck % _REPORT_EVERY == 0))


def _warn_of_stall(stuck: Any, floor: Any) -> None:
    if _is_reported(stuck):  # Under vmap, both branches of a cond run.
        warnings.warn(
            f"{stuck} steps in a row were skipped with the loss scale at its floor of {floor}, so the model "
            "is not training. Look for inf or NaN in the data or the forward pass, or use bfloat16.",
            RuntimeWarning,
            stacklevel=1,
        )
