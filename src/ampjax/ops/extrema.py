"""max, min and relu that are safe to run in bfloat16 on a CPU.

On jax 0.11, XLA's CPU backend hands a reduction to a library, along with all that leads up to it. The
library returns NaN if two bfloat16 maxima or minima in there read the same broadcast scalar, as any two
relus of one shape do. So on a CPU they compare in float32, which gives the same result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


class Extremum(Primitive):
    """Stands in for `plain`, under its name so that every pass treats the two alike."""

    def __init__(self, plain: Primitive):
        super().__init__(plain.name)
        self._plain = plain
        self.def_impl(plain.bind)
        self.def_effectful_abstract_eval(plain.abstract_eval)
        mlir.register_lowering(self, mlir.lower_fun(plain.bind, multiple_results=False))
        mlir.register_lowering(self, mlir.lower_fun(self._on_cpu, multiple_results=False), "cpu")
        ad.primitive_jvps[self] = self._jvp
        batching.defbroadcasting(self)

    def bind(self, x: Any, y: Any) -> Any:  # type: ignore[override]
        return super().bind(x, y) if jax.typeof(x).dtype == jnp.bfloat16 else self._plain.bind(x, y)

    def _on_cpu(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return self._plain.bind(x.astype(jnp.float32), y.astype(jnp.float32)).astype(x.dtype)

    def _jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        return self.bind(*primals), ad.primitive_jvps[self._plain](primals, tangents)[1]


EXTREMA = {plain: Extremum(plain) for plain in (lax.max_p, lax.min_p)}


@jax.custom_jvp
def relu(x: jax.Array) -> jax.Array:
    """`jax.nn.relu`, whose derivative at zero is zero."""
    return EXTREMA[lax.max_p].bind(x, lax.full_like(x, 0, shape=()))


@relu.defjvp
def _relu_jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (x,), (tangent,) = primals, tangents
    return relu(x), lax.select(x > 0, tangent, lax.full_like(tangent, 0))


@jax.custom_jvp
def relu_by_result(x: jax.Array) -> jax.Array:
    """A relu whose derivative reads its result, so that a convolution need not write its operand."""
    return relu(x)


@relu_by_result.defjvp
def _by_result_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    out, (tangent,) = relu_by_result(*primals), tangents
    # Without the cast, XLA would turn this back into a test of the operand.
    return out, lax.select(out.astype(jnp.float32) > 0, tangent, lax.full_like(tangent, 0))


@jax.custom_jvp
def relu_stored_for_derivative(x: jax.Array) -> jax.Array:
    """A relu whose derivative reads its result, which the next matmul keeps. XLA would keep its operand."""
    return relu(x)


@relu_stored_for_derivative.defjvp
def _stored_jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    out, (tangent,) = lax.optimization_barrier(relu(*primals)), tangents
    return out, lax.select(out > 0, tangent, lax.full_like(tangent, 0))
