"""An output projection and its loss as one op, which never holds all of the logits."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from ampjax.ops.fused import Flags, FusedOp
from ampjax.ops.logit_chunks import (
    Chunks,
    Projection,
    Some,
    Vocabulary,
    floats,
    is_float,
    replaced,
    sweep,
    wide,
)
from ampjax.ops.logit_summary import Softmax, summarised_sweep
from ampjax.ops.scaling import lacks_range

Arrays = Sequence[jax.Array]


class Row(NamedTuple):
    """A value with one number for each token. `restore` makes it from an array of shape (*tokens, 1)."""

    aval: Any
    restore: Callable[[jax.Array], jax.Array]


class Result(NamedTuple):
    """`compute(rows, args)` is linear in the float rows that it `reads`."""

    compute: Callable[[Arrays, Arrays], jax.Array]
    reads: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Head:
    """A loss in three stages. Each is given half floats as float32.

    - `arrange(*args)` gives the arrays that `Chunks` takes, after an axis for each `vmap` over the weight.
    - `per_token(vocabulary, logits, *others)` gives an array for each of `rows`.
    - `results` are the loss, and then by-products such as predictions.
    """

    # Of the arguments. One may arrive narrower, and its gradient is still of this type.
    avals: tuple[Any, ...]
    arrange: Callable[..., Arrays]
    per_token: Callable[..., list[jax.Array]]
    rows: tuple[Row, ...]
    results: tuple[Result, ...]
    softmax: Softmax | None  # `per_token` again, if one pass over the logits can give all that it needs.
    projection: Projection
    # The loss is a scalar, so each token's cotangent is known beforehand, but for one factor. The gradient
    # is then formed while the logits are at hand. If nothing reads it, it is dead code.
    one_pass: bool


def fused_head(head: Head) -> FusedOp:
    """The op that gives the loss. Its first residuals are the by-products, and those have derivatives."""
    plain, forward = functools.partial(_plain, head, 0), functools.partial(_forward, head)
    return _HeadOp(plain, forward, functools.partial(_backward, head), head)


@dataclasses.dataclass(frozen=True)
class _HeadOp(FusedOp):
    head: Head

    def with_residuals(self, *args: Any) -> tuple[Any, Any]:
        out, residuals = super().with_residuals(*args)
        count = len(self.head.results) - 1
        # An op for each, so that one with no cotangent costs nothing, and cannot turn 0 * inf into NaN.
        extras = [
            _by_product(self.head, i)(value, *args) if is_float(value) else value
            for i, value in enumerate(residuals[:count], 1)
        ]
        return out, (*extras, *residuals[count:])


def _by_product(head: Head, index: int) -> FusedOp:
    """`(value, *args) -> value`, with the derivative of result `index`."""

    def backward(args: Arrays, out: Any, residuals: Any, cotangent: jax.Array, wanted: Flags) -> list[Any]:
        gradients = _gradients(head, index, _widened(args[1:]), cotangent)[1]
        return [None, *map(gradients.get, range(len(head.avals)))]

    return FusedOp(lambda _, *args: _plain(head, index, *args), lambda value, *_: (value, ()), backward)


def _plain(head: Head, index: int, *args: jax.Array) -> jax.Array:
    def whole(*args: jax.Array) -> list[jax.Array]:
        x, w, *others = head.arrange(*args)
        project = functools.partial(jnp.matmul, precision=head.projection.precision)
        logits = _for_each_weight(project, w)(x, w)
        return _restored(head, head.per_token(Vocabulary(w.shape[-1]), logits, *others))

    rows = _with_automatic_sharding(head, whole, [row.aval for row in head.rows])(*_widened(args))
    return head.results[index].compute(rows, _widened(args))


def _forward(head: Head, *given: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    args = _widened(given)
    rows, gradients = _gradients(head, 0, args, None) if head.one_pass else _in_chunks(head, args, {})
    out, *extras = (result.compute(rows, args) for result in head.results)
    return out, (*extras, *gradients.values())


def _backward(head: Head, args: Arrays, out: Any, residuals: Arrays, cotangent: Any, wanted: Flags) -> list:
    if head.one_pass:
        saved = zip(floats(args), residuals[len(head.results) - 1 :], strict=True)
        gradients: Some = {i: unit * cotangent.astype(unit.dtype) for i, unit in saved}
    else:
        _, gradients = _gradients(head, 0, _widened(args), cotangent)
    return [gradients[i].astype(aval.dtype) if i in gradients else None for i, aval in enumerate(head.avals)]


def _gradients(head: Head, index: int, args: Arrays, cotangent: jax.Array | None) -> tuple[Arrays, Some]:
    """The rows, and the pullback of one result. With no cotangent, that is its gradient."""
    result = head.results[index]

    def pulled(rows: Arrays) -> tuple[Some, Some]:
        def compute(read: Some, moving: Some) -> jax.Array:
            return result.compute(replaced(rows, read), replaced(args, moving))

        out, pull = jax.vjp(compute, {i: rows[i] for i in result.reads}, floats(args))
        return pull(lax.full_like(out, 1) if cotangent is None else cotangent.astype(out.dtype))

    # The result is linear in the rows, so any rows give their cotangents.
    d_rows, _ = pulled([ad.zeros_like_aval(row.aval) for row in head.rows])
    rows, through_rows = _in_chunks(head, args, d_rows)
    return rows, jax.tree.map(jnp.add, through_rows, pulled(rows)[1])


def _in_chunks(head: Head, args: Arrays, d_rows: Some) -> tuple[Arrays, Some]:
    """The rows and, if some have cotangents, their pullback to the float arguments."""

    def run(args: Arrays, d_rows: Some) -> tuple[Arrays, Some]:
        def arrange(moving: Some) -> tuple[Some, Arrays]:
            arrays = head.arrange(*replaced(args, moving))
            return floats(arrays), arrays

        _, pull, arrays = jax.vjp(arrange, floats(args), has_aux=True)
        seeds = {}
        for i, cotangent in d_rows.items():
            like = jnp.zeros_like(arrays[0][..., :1], wide(cotangent.dtype))
            (seeds[i],) = jax.vjp(head.rows[i].restore, like)[1](cotangent)
        rows, gradients = _for_each_weight(functools.partial(_sweep, head), arrays[1])(arrays, seeds)
        return _restored(head, rows), pull(gradients)[0] if seeds else {}

    avals = [row.aval for row in head.rows], {i: head.avals[i] for i in floats(args) if d_rows}
    return _with_automatic_sharding(head, run, avals)(args, d_rows)


def _sweep(head: Head, arrays: Arrays, seeds: Some) -> tuple[Arrays, Some]:
    chunks = Chunks(arrays, head.projection)
    exact = functools.partial(sweep, head.per_token, chunks, seeds)
    if head.softmax and not lacks_range(head.projection.dtype):
        rows, gradients = summarised_sweep(head.softmax, chunks, seeds, exact)
    else:
        rows, gradients = exact()
    return rows, chunks.unpadded(gradients)


def _for_each_weight(fn: Callable[..., Any], w: jax.Array) -> Callable[..., Any]:
    for _ in w.shape[:-2]:
        fn = jax.vmap(fn)
    return fn


def _with_automatic_sharding(head: Head, fn: Callable[..., Any], avals: Any) -> Callable[..., Any]:
    """Where types name shardings, XLA is left to find those of the chunks. `avals` are `fn`'s results."""
    meshes = (aval.sharding.mesh for aval in head.avals if any(aval.sharding.spec))
    if (mesh := next(meshes, None)) is None:
        return fn
    shardings = jax.tree.map(lambda aval: jax.NamedSharding(mesh, aval.sharding.spec), avals)
    return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=shardings)


def _restored(head: Head, arrays: Arrays) -> list[jax.Array]:
    return [row.restore(x) for row, x in zip(head.rows, arrays, strict=True)]


def _widened(args: Arrays) -> list[jax.Array]:
    return [x.astype(wide(x.dtype)) for x in args]
