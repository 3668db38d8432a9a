"""Batch norm after a widening 1 x 1 convolution, worked out from the convolution's narrow input.

With `y = x @ W`, the mean of `y` is `mean(x) @ W` and its variance is the diagonal of `W' cov(x) W`.
So the statistics are known first, the norm folds into the weights as in inference, and `y` never exists.
Backward, the two convolutions that read `a * y + b * g + c` are split into their terms in the same way.

`x` is stored roughly centred. Otherwise a large mean would turn each rounding into an offset for every pixel.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampjax.core.fused import HalfProduct
from ampjax.core.graph import Node, Value
from ampjax.ops import pointwise_conv
from ampjax.ops.pointwise_conv import BF16
from ampjax.transforms.convnets.affine import Affine
from ampjax.transforms.convnets.frames import Shape, may_reshape
from ampjax.transforms.convnets.lazy import Expression, Lazy
from ampjax.transforms.convnets.moments import Norm, not_negative
from ampjax.transforms.precision.program import F32

# Below this, the float32 matrices cost what the passes save.
_FEWEST_PIXELS_PER_CHANNEL = 32

Users = Mapping[Value, Sequence[Node]]


class NarrowNorm(Norm):
    """A norm whose `y` is never computed."""

    def __init__(self, norm: Norm):
        vars(self).update(vars(norm))
        assert norm.y.node
        self._input, weights = norm.y.node.inputs
        params = _convolution(norm.y.node)
        self._image, (outputs, inputs, *_), _ = params["dimension_numbers"]
        self._axis, self._strides = self._image[1], tuple(params["window_strides"])
        if weights.node and weights.op == "convert_element_type" and weights.node.inputs[0].dtype == F32:
            weights = weights.node.inputs[0]  # To round them once.
        self._weights = Lazy(_matrix, weights, rows=inputs, columns=outputs)
        x = Lazy(_subsampled, self._input, image=self._image, strides=self._strides)
        x, self._centre = (Lazy(pointwise_conv.centred, x, axis=self._axis, index=i) for i in range(2))
        self._x, self._x_mean, spread = (
            Lazy(pointwise_conv.with_moments, x, axis=self._axis, index=i) for i in range(3)
        )
        self._input_mean = Lazy(lax.add, self._centre, self._x_mean)
        self._x_with_y = Lazy(_exact_matmul, spread, self._weights)

    @staticmethod
    def pays_for(norm: Norm) -> bool:
        conv = norm.y.node
        if not (conv and _is_pointwise(conv) and norm.y.dtype == BF16):
            return False
        params, (x, _) = _convolution(conv), conv.inputs
        image, _, result = params["dimension_numbers"]
        if image != result or image[0] != min(image[0], *image[2:]) or list(image[2:]) != sorted(image[2:]):
            return False
        plain = set(params["lhs_dilation"]) == {1} and not np.any(params["padding"])
        narrow, wide = x.shape[image[1]], norm.y.shape[image[1]]
        per_channel = norm.count * wide == norm.y.size
        pays = wide >= 2 * narrow and norm.count >= _FEWEST_PIXELS_PER_CHANNEL * narrow
        return (
            plain
            and per_channel
            and image[1] not in norm.axes
            and pays
            and all(map(may_reshape, conv.inputs))
        )

    def mean(self, array: Value) -> Expression:
        if array is not self.y:
            return super().mean(array)
        return self._per_channel(Lazy(_column, self._input_mean))

    def variance(self) -> Expression:
        return Lazy(not_negative, self._per_channel(self._x_with_y))

    def covariance(self, other: Value) -> Expression:
        return self._per_channel(self._x_with(other))

    def _per_channel(self, of_x: Expression) -> Expression:
        return Lazy(_through_weights, of_x, self._weights, axis=self._axis, rank=len(self.y.shape))

    def _x_with(self, g: Value) -> Expression:
        """The covariance of each channel of the input with each of a cotangent."""
        return Lazy(_covariance, self._x, _rounded(g), self._x_mean, self.mean(g), axis=self._axis)

    def replacements(self, forms: Mapping[Value, Affine], users: Users) -> dict[Value, Expression] | None:
        """New ways to all that is made of `forms`, the values that need `y`. None if it must be stored."""
        results = [value for value, form in forms.items() if len(form.arrays) == 1]
        others = [set(form.arrays) - {self.y} for form in forms.values()]
        if len(results) > 1 or any(len(arrays) > 1 or arrays - self.cotangents for arrays in others):
            return None
        new: dict[Value, Expression] = {}
        for value, form in forms.items():
            if value in results:
                new |= self._normalised(value, form, users)
                continue
            for cotangent, reader in _readers(value, users):
                if not (gradient := self._gradient(form, cotangent, reader)):
                    return None
                new[reader.output] = gradient
                if reader.inputs[0] is cotangent and set(self._strides) != {1}:
                    new |= _added_later(reader.output, users)
        return new

    def _normalised(self, value: Value, form: Affine, users: Users) -> dict[Value, Expression]:
        coefficients = self._coefficients(form, self.y, None)
        operands = self._x, self._x_mean, self._centre, self._weights, *coefficients

        def folded(like: Value) -> Expression:
            return Lazy(_folded, *operands, axis=self._axis, dtype=like.dtype, shape=like.shape)

        rounded = [
            n.output for n in users[value] if n.name == "convert_element_type" and n.output.dtype == BF16
        ]
        return {v: folded(v) for v in (value, *rounded)}

    def _gradient(self, form: Affine, cotangent: Value, conv: Node) -> Expression | None:
        """The gradient of the input or of the weights, if `conv` is either."""
        params = _convolution(conv)
        if not params or cotangent.shape != self.y.shape or conv.inputs.count(cotangent) != 1:
            return None
        (g,) = (array for array in form.arrays if array is not self.y)
        a, b = self._coefficients(form, self.y, g)
        mean = self._combined(form, self.mean)
        lhs, rhs, out = params["dimension_numbers"]
        ones = (1,) * len(self._strides)
        if conv.inputs[0] is cotangent:
            if not (_is_pointwise(conv) and lhs == out == self._image and params["window_strides"] == ones):
                return None
            matrix = Lazy(_matrix, conv.inputs[1], rows=rhs[1], columns=rhs[0])
            arrays = self._x, self._x_mean, _rounded(g), self.mean(g)
            dense = Lazy(_input_gradient, *arrays, self._weights, matrix, a, b, mean, axis=self._axis)
            pads = zip(lhs[2:], params["padding"], params["lhs_dilation"], strict=True)
            widths = tuple((axis, (*map(int, edges), step - 1)) for axis, edges, step in pads)
            return Lazy(_padded, dense, widths=widths, dtype=conv.output.dtype)
        over_batch = (self._axis, self._image[0], *self._image[2:])
        if (
            conv.inputs[0] is not self._input
            or not lhs == rhs == over_batch
            or (params["window_strides"], params["rhs_dilation"]) != (ones, self._strides)
            or any(low for low, _ in params["padding"])
            or set(params["lhs_dilation"]) != {1}
            or any(conv.output.shape[axis] != 1 for axis in out[2:])
        ):
            return None
        operands = self._x_with_y, self._x_with(g), self._input_mean, a, b, mean
        like = {"shape": conv.output.shape, "dtype": conv.output.dtype, "transposed": out[0] > out[1]}
        return Lazy(_weight_gradient, *operands, count=self.count, **like)

    def _coefficients(self, form: Affine, *arrays: Value | None) -> list[Expression]:
        size = self.y.shape[self._axis]
        found = (form.terms.get(a, Lazy(jnp.zeros, shape=())) or Lazy(jnp.ones, shape=()) for a in arrays)
        return [Lazy(_vector, c, size=size) for c in found]


def is_convolution(node: Node) -> bool:
    primitive = (
        node.primitive.product.primitive if isinstance(node.primitive, HalfProduct) else node.primitive
    )
    return primitive.name == "conv_general_dilated"


def _convolution(node: Node) -> dict[str, Any]:
    """The parameters of an ungrouped bfloat16 convolution. Any other node has none."""
    product = node.primitive.product if isinstance(node.primitive, HalfProduct) else None
    if not product or product.primitive is not lax.conv_general_dilated_p or product.result_dtype != BF16:
        return {}
    params = dict(product.params)
    return params if params["feature_group_count"] == params["batch_group_count"] == 1 else {}


def _is_pointwise(node: Node) -> bool:
    params = _convolution(node)
    window = params["dimension_numbers"].rhs_spec[2:] if params else ()
    return {node.inputs[1].shape[axis] for axis in window} == {1}


def _readers(value: Value, users: Users) -> list[tuple[Value, Node]]:
    """What reads a value, past its reshapes and its rounding to bfloat16."""
    found, copies = [], [value]
    for copy in copies:
        for node in users[copy]:
            copied = node.name in ("convert_element_type", "reshape") and not node.params.get("dimensions")
            if copied and node.output.dtype in (F32, BF16):
                copies.append(node.output)
            else:
                found.append((copy, node))
    return found


def _added_later(sparse: Value, users: Users) -> dict[Value, Expression]:
    """Keeps cuDNN from adding a mostly zero gradient to another, for which it would be stored in full."""
    sums = [node for node in users[sparse] if node.name == "add_any"]
    return {
        node.output: Lazy(lax.add, *(v if v is sparse else Lazy(_stored, v) for v in node.inputs))
        for node in sums
        if any(v is not sparse and v.op == "half_product" for v in node.inputs)
    }


def _stored(x: jax.Array) -> jax.Array:
    return lax.optimization_barrier(x)


def _rounded(array: Value) -> Expression:
    return Lazy(lax.convert_element_type, array, new_dtype=BF16)


def _matrix(weights: jax.Array, rows: int, columns: int) -> jax.Array:
    matrix = weights.astype(F32).reshape([weights.shape[axis] for axis in sorted((rows, columns))])
    return matrix if rows < columns else matrix.T


def _vector(coefficient: jax.Array, size: int) -> jax.Array:
    return jnp.broadcast_to(coefficient.reshape(-1).astype(F32), size)


def _column(vector: jax.Array) -> jax.Array:
    return vector[:, None]


def _subsampled(x: jax.Array, image: Shape, strides: Shape) -> jax.Array:
    steps = dict(zip(image[2:], strides, strict=True))
    return x[tuple(slice(None, None, steps.get(axis)) for axis in range(x.ndim))].astype(BF16)


def _padded(x: jax.Array, widths: tuple[tuple[int, Shape], ...], dtype: Any) -> jax.Array:
    config: Any = [dict(widths).get(axis, (0, 0, 0)) for axis in range(x.ndim)]
    return (lax.pad(x, np.zeros((), x.dtype), config) if np.any(config) else x).astype(dtype)


def _exact_matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def _through_weights(of_x: jax.Array, weights: jax.Array, axis: int, rank: int) -> jax.Array:
    return lax.expand_dims((of_x * weights).sum(0), [i for i in range(rank) if i != axis])


def _covariance(x: jax.Array, g: jax.Array, x_mean: jax.Array, g_mean: jax.Array, axis: int) -> jax.Array:
    return pointwise_conv.mean_outer(x, g, axis) - jnp.outer(x_mean, g_mean)


def _folded(
    x: jax.Array, x_mean: jax.Array, centre: jax.Array, *terms: jax.Array, axis: int, dtype: Any, shape: Shape
) -> jax.Array:
    """`((x + centre) @ weights) * scale + shift`."""
    weights, scale, shift = terms
    matrix = weights * scale
    mean = pointwise_conv.times(x_mean + centre, weights) * scale + shift
    bias = mean - pointwise_conv.mean_projection(x_mean, matrix)
    projected = pointwise_conv.project(x, matrix, axis).astype(dtype)
    return pointwise_conv.plus_bias(projected, bias, axis).reshape(shape)


def _input_gradient(
    x: jax.Array, x_mean: jax.Array, g: jax.Array, g_mean: jax.Array, *terms: jax.Array, axis: int
) -> jax.Array:
    """`(a * (x @ weights) + b * g + c) @ back`, where the first factor has that `mean`."""
    weights, back, a, b, mean = terms
    of_x, of_g = weights @ (a[:, None] * back), b[:, None] * back
    reached = pointwise_conv.mean_projection(x_mean, of_x) + pointwise_conv.mean_projection(
        g_mean.ravel(), of_g
    )
    bias = pointwise_conv.times(mean.ravel(), back) - reached
    return pointwise_conv.corrected(pointwise_conv.project(g, of_g, axis), x, of_x, bias, axis)


def _weight_gradient(
    x_with_y: jax.Array,
    x_with_g: jax.Array,
    x_mean: jax.Array,
    a: jax.Array,
    b: jax.Array,
    mean: jax.Array,
    count: int,
    shape: Shape,
    dtype: Any,
    transposed: bool,
) -> jax.Array:
    """`x' @ (a * y + b * g + c)`, where the second factor has that `mean`."""
    gradient = (a * x_with_y + b * x_with_g + jnp.outer(x_mean, mean)) * float(count)
    return (gradient.T if transposed else gradient).reshape(shape).astype(dtype)
