"""Convolutions, and the two forms that their gradients take."""

from __future__ import annotations

from collections.abc import Sequence

from jax import lax

from ampjax.core.graph import Node
from ampjax.layout.orders import Order, as_written, is_as_written
from ampjax.layout.rules import permute_shardings

LAYOUTS = ("NHWC", "NCHW")  # Channels last and first, with any number of spatial axes.
KINDS = ("dense", "grouped", "depthwise")


def is_convolution(node: Node) -> bool:
    return node.primitive is lax.conv_general_dilated_p and len(node.output.shape) > 2


def _images(conv: Node) -> dict[int, Sequence[int]]:
    """Which two of lhs, rhs and result are activations, with the batch, channel and spatial axes of each."""
    lhs, rhs, out = conv.params["dimension_numbers"]
    if lhs[1] == rhs[1] == 0:  # It sums over the leading axis of both: the gradient of a filter.
        return {0: (lhs[1], lhs[0], *lhs[2:]), 1: (rhs[1], rhs[0], *rhs[2:])}
    return {0: lhs, 2: out}


def orders_in(conv: Node, layout: str) -> list[Order]:
    """The orders of lhs, rhs and result that put the activations in `layout`. XLA lays out the filter."""
    orders = [as_written(len(conv.output.shape))] * 3
    for i, (batch, channels, *spatial) in _images(conv).items():
        spatial.sort()
        orders[i] = (batch, *spatial, channels) if layout == "NHWC" else (batch, channels, *spatial)
    return orders


def is_in(conv: Node, layout: str) -> bool:
    return all(map(is_as_written, orders_in(conv, layout)))


def kind(conv: Node) -> str:
    """Libraries have separate kernels for each kind, so each may prefer another layout."""
    groups = conv.params["feature_group_count"] * conv.params["batch_group_count"]
    values = (*conv.inputs, conv.output)
    channels = [values[i].shape[axes[1]] for i, axes in _images(conv).items()]
    return "dense" if groups == 1 else "depthwise" if groups in channels else "grouped"


def remap(conv: Node, orders: Sequence[Order]) -> None:
    specs = zip(conv.params["dimension_numbers"], orders, strict=True)
    conv.params["dimension_numbers"] = lax.ConvDimensionNumbers(
        *(tuple(map(order.index, spec)) for spec, order in specs)
    )
    permute_shardings(conv, orders[-1])
