"""A convolution of an image whose pixels were repeated, as one transposed convolution of the image itself.

Taps that read copies of the same pixel are added up beforehand. After doubling, a 3 x 3 filter then
takes four multiplications for each result in place of nine, and the large image is never stored.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampjax.core import devices
from ampjax.core.graph import Node, Value, is_local
from ampjax.core.primitives import contraction
from ampjax.policy import Level, Policy
from ampjax.transforms.patterns import axes
from ampjax.transforms.patterns.axes import Label, Layout, NoMatch
from ampjax.transforms.patterns.constants import constant
from ampjax.transforms.patterns.match import Match, Pattern
from ampjax.transforms.patterns.program import Program

_MOST_MOVES = 12
_LARGEST_SHARE = 0.8  # Of the multiplications as written.
_SMALLEST = 2**24
_LARGEST_FACTOR = 4  # The filter grows with it.
_FEWEST_PIXELS = 1024  # In the batch of small images. Fewer do not repay making that filter.


def match(program: Program, conv: Node, policy: Policy) -> Match | None:
    if not _is_plain(conv) or (policy.fuse == "auto" and not _pays(conv, policy)):
        return None
    large, weights = conv.inputs
    (batch, channels, *pixels), (_, _, *window), _ = conv.params["dimension_numbers"]
    layout = axes.fresh(large.shape)
    image, image_layout = _source(program, large, layout)
    stored, wanted = axes.labels_of(image_layout), axes.signature(layout)
    kept = tuple(tuple(label for label in labels if label in stored) for labels in wanted)
    factors = [size // _size(labels) for size, labels in zip(large.shape, kept, strict=True)]
    repeats_in_place = all(labels[: len(own)] == own for labels, own in zip(wanted, kept, strict=True))
    if not repeats_in_place or factors[batch] * factors[channels] > 1 or max(factors) > _LARGEST_FACTOR:
        return None
    share = math.prod(
        _share(weights.shape[j], factors[i], _size(kept[i])) for i, j in zip(pixels, window, strict=True)
    )
    few = policy.fuse == "auto" and image.size < _FEWEST_PIXELS * large.shape[channels]
    if share > _LARGEST_SHARE or few:
        return None
    return Match(
        inputs=[image, weights],
        output=conv.output,
        hidden=[large],
        reason=f"it reads the image before its pixels are repeated, with {share:.0%} of the multiplications",
        rewrite=functools.partial(_on_the_small_image, conv, stored, kept, [factors[i] for i in pixels]),
        pulls_back=True,
        written_at=conv.output,
    )


UPSAMPLING = Pattern("upsampling", frozenset({"conv_general_dilated"}), match)


def _pays(conv: Node, policy: Policy) -> bool:
    """Only the half products of O1 and O2 skip the zeros between pixels. XLA's own gradient is very slow."""
    is_half = policy.level != Level.O3 and conv.params["precision"] is None and not policy.keep_f32
    has_forms = policy.dtype == jnp.bfloat16 or not devices.on_cpu()
    off_a_mesh = is_local(*(v.aval for v in conv.inputs))
    large = conv.output.size * contraction(conv) >= _SMALLEST
    return is_half and conv.name not in policy.lists.block and has_forms and off_a_mesh and large


def _share(taps: int, factor: int, length: int) -> float:
    """Along one axis. Pixels at the edges make a few results that are thrown away."""
    fewer = math.ceil((taps + factor - 1) / factor)
    return 1 if factor == 1 else fewer / taps * (length + 1) / length


def _is_plain(conv: Node) -> bool:
    params, values = conv.params, (*conv.inputs, conv.output)
    steps = (*params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"])
    return (
        not conv.origin.backward
        and all(n == 1 for n in (*steps, params["feature_group_count"], params["batch_group_count"]))
        and all(v.dtype == jnp.float32 and not any(v.aval.sharding.spec) for v in values)
        and all(isinstance(n, int) and n > 0 for v in values for n in v.shape)
    )


def _source(program: Program, value: Value, layout: Layout) -> tuple[Value, Layout]:
    """What a value is a rearranged and repeated copy of."""
    for _ in range(_MOST_MOVES):
        node = value.node
        if (
            not node
            or node not in program.real
            or any(node.inputs[0].aval.sharding.spec if node.inputs else ())
        ):
            break
        try:
            layout = axes.through(node, layout) if axes.is_move(node) else _ungathered(program, node, layout)
        except NoMatch:
            break
        value = node.inputs[0]
    return value, layout


def _ungathered(program: Program, node: Node, layout: Layout) -> Layout:
    """The layout of the operand of a gather that repeats along one axis, as `jax.image.resize` does."""
    if node.name != "gather":
        raise NoMatch
    (x, indices), numbers = node.inputs, node.params["dimension_numbers"]
    picked = [axis for axis in range(len(layout)) if axis not in numbers.offset_dims]
    along = tuple(numbers.collapsed_slice_dims)
    if len(picked) != 1 or len(along) != 1 or tuple(numbers.start_index_map) != along:
        raise NoMatch
    others = [labels for axis, labels in enumerate(layout) if axis not in picked]
    length, (factor, extra) = x.shape[along[0]], divmod(indices.size, x.shape[along[0]])
    if extra or x.size * factor != node.output.size or (known := constant(program, indices)) is None:
        raise NoMatch
    if not np.array_equal(known.ravel(), np.arange(indices.size) // factor):
        raise NoMatch
    others.insert(along[0], axes.regrouped((layout[picked[0]],), (length, factor))[0])
    return tuple(others)


def _size(labels: Sequence[Label]) -> int:
    return math.prod(label.size for label in labels)


def _on_the_small_image(
    conv: Node, stored: Sequence[Label], layout: Layout, factors: Sequence[int], x: jax.Array, w: jax.Array
) -> jax.Array:
    order = [stored.index(label) for labels in layout for label in labels]
    if order != sorted(order):
        x = x.reshape([label.size for label in stored]).transpose(order)
    for axis, factor in zip(conv.params["dimension_numbers"].rhs_spec[2:], factors, strict=True):
        shifts = [
            [(i, factor - 1 - i) if a == axis else (0, 0) for a in range(w.ndim)] for i in range(factor)
        ]
        w = functools.reduce(jnp.add, [jnp.pad(w, widths) for widths in shifts])
    padding = [
        (low + n - 1, high + n - 1) for (low, high), n in zip(conv.params["padding"], factors, strict=True)
    ]
    params = dict(conv.params, lhs_dilation=tuple(factors), padding=tuple(padding))
    return lax.conv_general_dilated_p.bind(x.reshape(list(map(_size, layout))), w, **params)
