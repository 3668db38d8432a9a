"""Takes every sum of a norm, forward and backward, from two moments that one pass finds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax

from ampjax.core.graph import Value
from ampjax.transforms.convnets import frames
from ampjax.transforms.convnets.affine import FEWEST_SUMMED, Affine, Algebra, Bilinear, Sum, factors, times
from ampjax.transforms.convnets.frames import Shape
from ampjax.transforms.convnets.lazy import Expression, Lazy

Run = tuple[int, int]  # How many neighbours to sum first, and along which axis.


class Norm:
    """An array `y` whose mean and variance are taken, and the sums that involve it or its cotangents."""

    def __init__(self, y: Value):
        self.y, self.axes = y, frames.long_axes(y.shape)
        self.cotangents: set[Value] = set()
        self.sums: list[Sum] = []
        # For a cotangent that is not stored: its mean and that of its product with `y`, and both arrays anew.
        self.means: dict[Value, tuple[Expression, Expression]] = {}
        self.copies: dict[Value, dict[Value, Expression]] = {}

    @property
    def count(self) -> int:
        return frames.count(self.y.shape, self.axes)

    def total(self, wanted: Sum) -> Expression:
        means = [self._combined(factor, self.mean) for factor in factors(wanted.form)]
        mean = functools.reduce(functools.partial(Lazy, lax.mul), means)
        if isinstance(wanted.form, Bilinear):
            (a,), (b,) = (factor.arrays for factor in wanted.form)
            other = b if a is self.y else a
            spread = self.variance() if other is self.y else self.covariance(other)
            scale = times(wanted.form.left.terms[a], wanted.form.right.terms[b])
            mean = Lazy(lax.add, mean, times(scale, spread) or spread)
        shape, axes = wanted.node.inputs[0].shape, tuple(wanted.node.params["axes"])
        return Lazy(_sum_from_mean, mean, count=self.count, frame=self.y.shape, shape=shape, axes=axes)

    def value(
        self, form: Affine, like: Value, copies: Mapping[Value, Expression] | None = None
    ) -> Expression:
        read = copies or next(filter(None, map(self.copies.get, form.arrays)), {})
        total = self._combined(form, lambda array: widened(read.get(array, array)))
        return Lazy(lax.reshape, total, new_sizes=like.shape)

    def mean(self, array: Value) -> Expression:
        return self._means(array)[0]

    def variance(self) -> Expression:
        return Lazy(not_negative, self.covariance(self.y))

    def covariance(self, other: Value) -> Expression:
        mean, product = self._means(other)
        return Lazy(lax.sub, product, Lazy(lax.mul, mean, self.mean(self.y)))

    def means_with(
        self, x: Expression, y: Expression, run: Run | None = None
    ) -> tuple[Expression, Expression]:
        """The mean of `x`, and of `x * y`."""
        x, axes = widened(x), tuple(sorted(self.axes))
        product = Lazy(lax.mul, x, widened(y))
        return Lazy(_average, x, axes=axes, run=run), Lazy(_average, product, axes=axes, run=run)

    def _means(self, array: Value) -> tuple[Expression, Expression]:
        return self.means.get(array) or self.means_with(array, self.y)

    def _combined(self, form: Affine, read: Callable[[Value], Expression]) -> Expression:
        parts = (times(c, array and read(array)) for array, c in form.terms.items())
        return functools.reduce(functools.partial(Lazy, lax.add), filter(None, parts))


def find(
    algebra: Algebra, is_rounded: Callable[[Value], bool], is_activation: Callable[[Value], bool]
) -> list[Norm]:
    """A variance is taken in one pass only if it was written so, or if `y` has the larger error anyway."""
    averaged = {
        y for s in algebra.sums if isinstance(s.form, Affine) and not s.backward for y in s.form.arrays
    }
    norms: dict[Value, Norm] = {}
    inexact = set()
    products = [
        (s, s.form.left.arrays[0], s.form.right.arrays[0])
        for s in algebra.sums
        if isinstance(s.form, Bilinear)
    ]
    for wanted, y, other in products:
        if y is other and y in averaged and is_activation(y):
            norms.setdefault(y, Norm(y))
            if any(None in factor.terms for factor in factors(wanted.form)) and not is_rounded(y):
                inexact.add(y)
    norms = {y: norm for y, norm in norms.items() if y not in inexact}
    owners = dict(norms)
    for wanted, a, b in products:
        if norm := norms.get(b) or norms.get(a):
            other = a if b is norm.y else b
            if _narrows(norm, wanted) and other is not norm.y:
                norm.cotangents.add(other)
                owners.setdefault(other, norm)
    for wanted in algebra.sums:
        if isinstance(wanted.form, Affine):
            arrays = sorted(wanted.form.arrays, key=lambda array: array not in norms)
            if arrays and (norm := owners.get(arrays[0])) and norm.cotangents.issuperset(arrays[1:]):
                _narrows(norm, wanted)
    return [norm for norm in norms.values() if norm.sums]


def _narrows(norm: Norm, wanted: Sum) -> bool:
    """Adds a sum to a norm, whose moments are then over the axes that all its sums share."""
    if fits := frames.count(norm.y.shape, norm.axes & wanted.axes) >= FEWEST_SUMMED:
        norm.axes &= wanted.axes
        norm.sums.append(wanted)
    return fits


def widened(array: Expression) -> Expression:
    return Lazy(lax.convert_element_type, array, new_dtype=jnp.float32)


def not_negative(variance: jax.Array) -> jax.Array:
    """Rounding can take a variance below zero. Its derivative is right even then."""
    return variance - lax.stop_gradient(jnp.minimum(variance, 0))


def partial_sums(x: jax.Array, run: Run | None) -> jax.Array:
    """XLA would store a costly operand of a long reduction. A short one is an ordinary loop to it."""
    if not run:
        return x
    length, axis = run
    x = x.reshape(*x.shape[:axis], x.shape[axis] // length, length, *x.shape[axis + 1 :])
    return lax.optimization_barrier(lax.reduce_sum(x, (axis + 1,)))


def _average(x: jax.Array, axes: Shape, run: Run | None) -> jax.Array:
    total = lax.reduce_sum(partial_sums(x, run), axes)
    return lax.expand_dims(total, axes) * (1 / frames.count(x.shape, axes))


def _sum_from_mean(mean: jax.Array, count: int, frame: Shape, shape: Shape, axes: Shape) -> jax.Array:
    return frames.finished_sum(mean * float(count), frame, shape, axes)
