"""An order lists a value's axes as they are stored: NCHW kept as NHWC has the order (0, 2, 3, 1)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.sharding import NamedSharding

Order = tuple[int, ...]


def as_written(rank: int) -> Order:
    return tuple(range(rank))


def is_as_written(order: Order) -> bool:
    return order == as_written(len(order))


def permute[T](items: Sequence[T], order: Order) -> tuple[T, ...]:
    return tuple(items[axis] for axis in order)


def inverse(order: Order) -> Order:
    """The stored position of each axis."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def in_memory(order: Order, shape: Sequence[Any]) -> Order:
    """What of an order matters to the bytes: an axis of size 1 moves for free."""
    return tuple(axis for axis in order if shape[axis] != 1)


def permute_sharding(sharding: NamedSharding, order: Order) -> NamedSharding:
    parts = tuple(sharding.spec.partitions) + (None,) * len(order)
    return sharding.update(spec=sharding.spec.update(partitions=permute(parts, order)))


def permute_aval(aval: Any, order: Order) -> Any:
    return aval.update(shape=permute(aval.shape, order), sharding=permute_sharding(aval.sharding, order))


def reshape_aval(aval: Any, shape: Sequence[Any]) -> Any:
    """Of a value that is not sharded."""
    spec = aval.sharding.spec.update(partitions=(None,) * len(shape))
    return aval.update(shape=tuple(shape), sharding=aval.sharding.update(spec=spec))


def is_sharded(aval: Any) -> bool:
    return any(part is not None for part in aval.sharding.spec.partitions)
