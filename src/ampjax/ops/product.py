"""A matmul or convolution with half operands, whose derivatives are such products too.

Plain casts would not do: JAX transposes a cast into a half cotangent, which flushes to zero in
float16 and rounds a weight's gradient. So this is a primitive, linear in each operand.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from ampjax.core import compat
from ampjax.core.graph import Node
from ampjax.core.primitives import PRODUCTS
from ampjax.core.tracing import standard_promotion, trace
from ampjax.core.walker import bind, evaluate
from ampjax.ops import product_forms
from ampjax.ops.float8_dot import FLOAT8_BACKWARD, float8_dot, quantised
from ampjax.ops.lent_derivative import with_derivative_of
from ampjax.ops.scaling import lacks_range

F32 = jnp.dtype("float32")


class Operand(NamedTuple):
    scaled_to: Any = None  # A dtype with too little range to cast it to without scaling.
    round_gradient: bool = False  # Its gradient may leave the product in half.
    may_stay_wide: bool = False  # It is float32 in memory, and need not be rounded if that is slower.


@dataclasses.dataclass(frozen=True)
class Product:
    """A float32 product, and how it is narrowed."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    dtype: Any
    round_result: bool
    operands: tuple[Operand, Operand]

    @classmethod
    def of(cls, node: Node, dtype: Any, round_result: bool, operands: Sequence[Operand]) -> Product:
        lhs, rhs = operands
        # The result of scaled operands may be far outside float16's range.
        round_result &= not (lacks_range(dtype) and any(x.scaled_to is not None for x in operands))
        return cls(node.primitive, tuple(node.params.items()), dtype, round_result, (lhs, rhs))

    @property
    def result_dtype(self) -> Any:
        """A float16 result is widened again, because a float16 value would have a float16 cotangent."""
        return self.dtype if self.round_result and not lacks_range(self.dtype) else F32

    @property
    def is_float8(self) -> bool:
        return any(x.scaled_to is not None and x.scaled_to.itemsize == 1 for x in self.operands)

    @property
    def is_plain_bfloat16(self) -> bool:
        return self.dtype == jnp.bfloat16 and not self.is_float8 and "ragged" not in self.primitive.name

    @property
    def cotangent(self) -> Operand:
        """How a cotangent enters the products that give this one's gradients."""
        scaled_to = FLOAT8_BACKWARD if self.is_float8 else self.dtype if lacks_range(self.dtype) else None
        return Operand(scaled_to, round_gradient=True)

    def as_written(self, *args: Any) -> Any:
        return self.primitive.bind(*args, **dict(self.params, preferred_element_type=F32))

    def __call__(self, *args: Any) -> jax.Array:
        return _product_p.bind(*args, product=self, jaxpr=_plain.trace(self, *map(jax.typeof, args)).jaxpr)

    def __repr__(self) -> str:
        return f"{self.primitive.name}:{self.dtype}"


def _cached(*static_argnums: int) -> Callable[[Callable[..., Any]], Any]:
    """Traces a function once for each set of types: layers repeat."""
    return functools.partial(jax.jit, static_argnums=static_argnums, inline=True)


@_cached(0)
def _plain(product: Product, *args: Any) -> jax.Array:
    return product_forms.portable(product, args)


def _derived(
    product: Product,
    fn: Callable[..., Any],
    args: Sequence[Any],
    roles: Sequence[Operand],
    round_result: bool,
) -> Any:
    """Runs `fn`, a float32 transformation of the product, with the product in it narrowed.

    JAX's own rules thus supply the dimension numbers. `roles` describes the first two `args`.
    """
    avals = [jax.typeof(x) for x in args]
    graph, _ = trace(fn, *(aval.update(dtype=F32, weak_type=False) for aval in avals[:2]), *avals[2:])
    role = dict(zip(graph.inputs, roles, strict=False))

    def step(node: Node, operands: list[Any]) -> Sequence[Any]:
        if node.name in PRODUCTS:
            narrowed = Product.of(node, product.dtype, round_result, [role[v] for v in node.inputs[:2]])
            return [narrowed(*operands)]
        if known := [role[v] for v in node.inputs if v in role]:
            role.update(dict.fromkeys(node.outputs, known[0]))
        if node.name in _POLYMORPHIC:
            return bind(node, operands)
        return bind(
            node, [x.astype(v.dtype) if v in role else x for v, x in zip(node.inputs, operands, strict=True)]
        )

    return evaluate(graph, args, step)[0]


_POLYMORPHIC = frozenset({"transpose", "reshape", "rev", "squeeze"})


@_cached(0, 1, 2)
def _gradient(product: Product, i: int, aval: Any, cotangent: Any, other: Any, *rest: Any) -> jax.Array:
    """The cotangent of operand `i`, which has type `aval`."""

    def transposed(cotangent: Any, other: Any, *rest: Any) -> Any:
        def linear(x: Any) -> Any:
            return product.as_written(*((other, x) if i else (x, other)), *rest)

        return jax.linear_transpose(linear, aval.update(dtype=F32, weak_type=False))(cotangent)[0]

    roles = product.cotangent, product.operands[1 - i]
    gradient = _derived(
        product, transposed, (cotangent, other, *rest), roles, product.operands[i].round_gradient
    )
    return gradient.astype(aval.dtype)


def _transpose(cotangent: Any, *args: Any, product: Product, jaxpr: Any) -> list[Any]:
    i = 0 if ad.is_undefined_primal(args[0]) else 1
    gradients: list[Any] = [None] * len(args)
    if type(cotangent) is not ad.Zero:
        gradients[i] = _gradient(product, i, args[i].aval, cotangent, args[1 - i], *args[2:])
    return gradients


def _saved(product: Product, primals: Sequence[Any]) -> list[Any]:
    """The operands as the backward pass keeps them. float16 copies would lose second derivatives."""
    return list(primals) if lacks_range(product.dtype) else product_forms.narrowed(product, primals)


def _tangent(product: Product, saved: Sequence[Any], tangents: Sequence[Any]) -> Any:
    narrow, terms = lacks_range(product.dtype), []
    for i in (0, 1):
        if isinstance(tangents[i], ad.Zero):
            continue
        args, roles = list(saved), list(product.operands)
        args[i] = tangents[i]
        if narrow and not product.is_float8:
            roles[i] = roles[i]._replace(scaled_to=product.dtype)
        rounds = product.round_result and not narrow
        terms.append(dataclasses.replace(product, round_result=rounds, operands=(roles[0], roles[1]))(*args))
    return functools.reduce(jnp.add, terms)


def _jvp(primals: Any, tangents: Any, *, product: Product, jaxpr: Any) -> tuple[Any, Any]:
    # The plain version is inlined so that remat policies, which look for JAX's primitives, find it.
    saved = _saved(product, primals)
    value = _plain(product, *map(lax.stop_gradient, saved))
    lent = with_derivative_of(product, value, *saved, anew_on=product_forms.faster_on(product, saved))
    return lent, _tangent(product, saved, tangents)


def with_maxima(product: Product, lhs: Any, rhs: Any, maxima: dict[int, Any]) -> jax.Array:
    """A float8 product, given the largest finite magnitude of some of its operands, by position."""
    operands, known = lax.stop_gradient(((lhs, rhs), maxima))
    left, right = (quantised(operands[i], product.operands[i].scaled_to, known.get(i)) for i in (0, 1))
    value = float8_dot(left, right, product.result_dtype, **dict(product.params))
    return with_derivative_of(product, value, lhs, rhs)


def _batch(args: Any, axes: Any, *, product: Product, jaxpr: Any) -> tuple[Any, int]:
    batched = jax.vmap(product.as_written, tuple(axes))
    result = _derived(product, batched, args, product.operands, product.round_result)
    return result.astype(product.result_dtype), 0


def _run(*args: Any, product: Product, jaxpr: Any) -> Any:
    return jaxpr_as_fun(jaxpr)(*args)[0]


def _lowering(form: Callable[..., jax.Array]) -> Any:
    run = standard_promotion()(lambda *args, product, jaxpr: form(product, args))
    return mlir.lower_fun(run, multiple_results=False)


_product_p = Primitive("half_product")
_product_p.def_impl(_run)
_product_p.def_abstract_eval(lambda *avals, product, jaxpr: jaxpr.out_avals[0])
mlir.register_lowering(_product_p, mlir.lower_fun(_run, multiple_results=False))
mlir.register_lowering(_product_p, _lowering(product_forms.on_cpu), "cpu")
mlir.register_lowering(_product_p, _lowering(product_forms.on_gpu), "cuda")
compat.check_through(_product_p)
ad.primitive_jvps[_product_p] = _jvp
ad.primitive_transposes[_product_p] = _transpose
batching.primitive_batchers[_product_p] = _batch
