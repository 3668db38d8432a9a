"""Decides which sites take their proposal, so that the transposes move the fewest bytes.

Following a layout as far as it goes would transpose a whole data set to read one batch of it. Each array
costs its size once for every order that it is needed in, and that sum is minimised as a minimum cut.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from ampjax.core.graph import Value
from ampjax.layout.orders import Order, in_memory, is_as_written, permute
from ampjax.layout.sites import Site, Sites

_TAKEN, _LEFT = "taken", "left"  # The two sides of the cut.
_LAUNCH = 4  # What a transpose costs besides its bytes, where moving an axis of size 1 costs 1.
_BUDGET, _UNCUTTABLE = 2**28, 2**30  # SciPy's capacities have 32 bits.

Edges = dict[tuple[Hashable, Hashable], float]


def taken(sites: Sites) -> list[Site]:
    """The sites to rewrite."""
    changing = [site for site in sites.all if not all(map(is_as_written, site.orders or ()))]
    optional = {site for site in changing if not site.required}
    edges: Edges = {(site, _LEFT): site.cost for site in changing if site.cost}
    for source in dict.fromkeys(sites.source(slot.value)[0] for site in changing for slot in site.slots):
        edges.update(_costs(sites, source, optional))
    left = _sink_side(edges) if edges else set()
    return [site for site in changing if site not in left]


def _costs(
    sites: Sites, source: Value, optional: set[Site]
) -> Iterator[tuple[tuple[Hashable, Hashable], float]]:
    """Edges of which one is cut for each order of `source` that a choice makes necessary."""
    needs: list[tuple[Order, str | None, Site | None]] = []
    for slot in sites.slots[source]:
        if slot.owner in sites.matmuls and not slot.is_output:
            continue
        site, written = sites.at.get(slot), sites.source(slot.value)[1]
        proposed = permute(written, site.orders[site.slots.index(slot)]) if site and site.orders else written
        if site in optional and proposed != written:
            needs += [(proposed, _TAKEN, site), (written, _LEFT, site)]
        else:
            needs.append((proposed, None, None))
    if not needs:
        return
    size = source.size * source.dtype.itemsize * max(sites.trips[slot.owner] for slot in sites.slots[source])
    for cost, moves in (size, True), (0, False):
        by_order = defaultdict(list)
        for order, side, site in needs:
            by_order[in_memory(order, source.shape) if moves else order].append((side, site))
        for order, wanting in by_order.items():
            if len(by_order) == 1 or (None, None) in wanting:
                continue
            for side, site in wanting:
                any_of = source, order, moves, side
                yield ((site, any_of) if side == _TAKEN else (any_of, site)), math.inf
                yield ((any_of, _LEFT) if side == _TAKEN else (_TAKEN, any_of)), cost


def _sink_side(edges: Edges) -> set[Hashable]:
    """The smallest such side, so that in a tie a transpose moves out to the function's edge."""
    from scipy.sparse import csgraph, csr_array  # Slow to import, and few functions get here.

    vertices = list(dict.fromkeys([_TAKEN, _LEFT, *(vertex for edge in edges for vertex in edge)]))
    number = {vertex: i for i, vertex in enumerate(vertices)}
    unit = max(1.0, sum(cost for cost in edges.values() if cost < math.inf) / _BUDGET)
    capacities = [
        _UNCUTTABLE if cost == math.inf else int(cost / unit) + _LAUNCH if cost else 1
        for cost in edges.values()
    ]
    ends = np.array([(number[tail], number[head]) for tail, head in edges], np.int32)
    network = csr_array((np.array(capacities, np.int32), tuple(ends.T)), shape=(len(vertices),) * 2)
    spare = (network - csgraph.maximum_flow(network, 0, 1).flow) > 0
    return {vertices[i] for i in csgraph.breadth_first_order(spare.T, 1, return_predecessors=False)}
