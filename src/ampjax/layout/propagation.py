"""Spreads the convolutions' orders in both directions, proposing one for each site that they reach."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Hashable, Iterable, Sequence

from ampjax.core.graph import Value
from ampjax.layout.orders import Order, as_written, in_memory, inverse, permute
from ampjax.layout.rules import FIRST, LAST, Labels
from ampjax.layout.sites import Site, Sites, Slot


def propose(sites: Sites, seeds: Iterable[Slot] = ()) -> None:
    """Fills in `orders`, starting at the convolutions and at `seeds`, which are as written.

    The surest proposal wins. Each axis whose place had to be guessed adds doubt, and so does crossing one of
    the user's transposes, so that orders which disagree meet where there was a transpose anyway.
    """
    queue: list[tuple[int, int, Site, list[Order]]] = []
    arrival = itertools.count()
    offered: set[tuple[Value, Order, Order]] = set()

    def spread(slot: Slot, order: Order, doubt: int) -> None:
        source, axes = sites.source(slot.value)
        stored = permute(axes, order)
        if len(order) < 2 or (source, axes, stored) in offered:
            return
        offered.add((source, axes, stored))
        for other in sites.slots[source]:
            site = sites.at.get(other)
            if site is None or site.orders is not None:
                continue
            view = sites.source(other.value)[1]
            known, position = permute(inverse(view), stored), site.slots.index(other)
            orders, guesses = _extend(site.labels, position, known)
            if in_memory(orders[position], other.value.shape) == in_memory(known, other.value.shape):
                heapq.heappush(queue, (doubt + 2 * guesses + (view != axes), next(arrival), site, orders))

    for slot in seeds:
        spread(slot, as_written(len(slot.value.shape)), 0)
    for site in sites.all:
        for slot, order in zip(site.slots, site.orders or (), strict=False):
            spread(slot, order, 0)
    while queue:
        doubt, _, site, orders = heapq.heappop(queue)
        if site.orders is None:
            site.orders = orders
            for slot, order in zip(site.slots, orders, strict=True):
                spread(slot, order, doubt)


def _extend(labels: Sequence[Labels], position: int, known: Order) -> tuple[list[Order], int]:
    """Orders for a site's values that follow the `known` order of one, and how many axes were guessed."""
    sequence: list[Hashable] = list(dict.fromkeys([FIRST, *permute(labels[position], known)]))
    guesses = 0
    for value in labels:
        for before, label in itertools.pairwise([FIRST, *value]):
            if label not in sequence and label != LAST:
                sequence.insert(sequence.index(before) + 1, label)  # A new axis stays beside its neighbour.
                guesses += 1
    place = {label: i for i, label in enumerate(sequence)} | {LAST: len(sequence)}
    return [
        tuple(sorted(range(len(value)), key=lambda axis: place[value[axis]])) for value in labels
    ], guesses
