"""What every pass is given besides the graph."""

from __future__ import annotations

import dataclasses
from typing import Any

from ampjax.core.graph import Value
from ampjax.core.origin import Decision
from ampjax.policy import Policy


@dataclasses.dataclass
class Context:
    policy: Policy  # Of the whole function: `policy.at(origin)` adds an equation's scopes.
    paths: dict[Value, str] = dataclasses.field(default_factory=dict)  # Of inputs, as "params/dense/kernel".
    results: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)  # Each output's key path.
    decisions: list[Decision] = dataclasses.field(default_factory=list)
    may_skip_roundings: bool = True  # As XLA may, unless its options forbid that.
