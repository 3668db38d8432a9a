"""The stride, padding, dilation and groups of a 2-D convolution."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
from jax import Array, lax

from ampjax.ops.attributed.kinds import POSITIVE_COUNT, Kind, is_integer, listed, pair

Pair = tuple[int, int]

_STEP, _EXTRA = pair(1), pair(0)


def _edges(value: Any) -> tuple[Any, ...]:
    """Top, bottom, left and right."""
    items = listed(value)
    if len(items) == 4:
        return items
    axes = items * 2 if len(items) == 1 else items
    return tuple(edge for axis in axes for edge in (axis if isinstance(axis, tuple) else (axis, axis)))


_PADDING = Kind(
    "'SAME', 'VALID', an integer of 0 or more, a pair (height, width), or (top, bottom, left, right)",
    lambda value: isinstance(value, str) or all(map(is_integer, _edges(value))),
    lambda value: (
        value.upper() in ("SAME", "VALID")
        if isinstance(value, str)
        else len(_edges(value)) == 4
        and min(_edges(value)) >= 0
        and all(len(listed(v)) < 3 for v in listed(value))
    ),
    lambda value: value.upper() if isinstance(value, str) else (_edges(value)[:2], _edges(value)[2:]),
)


class Geometry(NamedTuple):
    stride: Pair
    padding: Any  # "SAME", "VALID", or (low, high) for each axis.
    dilation: Pair
    groups: int
    output_padding: Pair = (0, 0)
    input_dilation: Pair = (1, 1)

    @classmethod
    def parse(
        cls, stride: Any, padding: Any, dilation: Any, groups: Any, output_padding: Any = 0
    ) -> Geometry:
        return cls(
            _STEP.parse("stride", stride),
            _PADDING.parse("padding", padding),
            _STEP.parse("dilation", dilation),
            POSITIVE_COUNT.parse("groups", groups),
            _EXTRA.parse("output_padding", output_padding),
        )

    def _window(self, w: Array) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(w.shape[2:], self.dilation, strict=True)]

    def explicit(self, pixels: Any, w: Array) -> Geometry:
        """With the padding in numbers, for an input of `pixels`."""
        if not isinstance(self.padding, str):
            return self
        return self._replace(padding=lax.padtype_to_pads(pixels, self._window(w), self.stride, self.padding))

    def transposed(self, pixels: Any, w: Array) -> Geometry:
        """Of the convolution that is this one's transpose. `pixels` is the size of this one's result."""
        if any(
            extra >= max(s, d)
            for extra, s, d in zip(self.output_padding, self.stride, self.dilation, strict=True)
        ):
            raise ValueError(
                f"output_padding= must be less than the stride {self.stride} or the dilation "
                f"{self.dilation}, but got {self.output_padding}."
            )
        padding = self.explicit([n * s for n, s in zip(pixels, self.stride, strict=True)], w).padding
        edges = []
        for (low, high), k, s, extra in zip(
            padding, self._window(w), self.stride, self.output_padding, strict=True
        ):
            unread = max(s - k, 0) if self.padding == "SAME" else 0
            edges.append((k - 1 - low, k - 1 - high + extra + unread))
        return Geometry((1, 1), tuple(edges), self.dilation, self.groups, input_dilation=self.stride)

    def check_fits(self, pixels: Any, w: Array) -> None:
        for n, d, edges, k in zip(pixels, self.input_dilation, self.padding, self._window(w), strict=True):
            if not jax.export.is_symbolic_dim(n) and (n - 1) * d + 1 + sum(edges) < k:
                raise ValueError(
                    f"With this padding and dilation, a {w.shape[2:]} filter leaves no pixel of a "
                    f"{tuple(pixels)} image. Is data_format= right?"
                )
