"""Runs convolutions in the layout that suits the device, with transposes only at a function's edges."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ampjax.policy import Level, Policy, one_of

__all__ = ["autotune"]


def autotune(fn: Callable[..., Any] | None = None, layout: str | None = "auto") -> Any:
    """The layout transform alone, for float32 code. Like `amp`, it does not `jit`.

    Args:
      fn: a forward pass, a loss or a whole step. Its arguments and results keep their axis order.
      layout: "auto" (the device's rule), "NHWC", "NCHW", "measure" (time them, once) or None.

    >>> import jax, jax.numpy as jnp
    >>> conv = autotune(lambda x, w: jax.lax.conv(x, w, (1, 1), "SAME"), layout="NHWC")
    >>> x, w = jnp.ones((2, 3, 8, 6)), jnp.ones((4, 3, 3, 3))
    >>> conv(x, w).shape, "[b, 0, 1, f]x" in jax.jit(conv).lower(x, w).as_text()
    ((2, 4, 8, 6), True)
    """
    from ampjax.api import transformed  # The API is built on this package.

    layout = one_of("layout", layout, ("auto", "NHWC", "NCHW", "measure", None))
    policy = Policy(level=Level.O0, layout=layout, fuse=False, layout_alone=True)
    return functools.partial(transformed, policy=policy) if fn is None else transformed(fn, policy)
