"""A function of one token's logits, as a list of steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax

from ampjax.core.graph import Value
from ampjax.ops.logit_chunks import Vocabulary
from ampjax.transforms.patterns.axes import Label, Layout


@dataclasses.dataclass(eq=False)
class Step:
    """`fn(vocabulary, logits, *operands)` on arrays that broadcast to (*tokens, words), or a `leaf`."""

    name: str
    fn: Any = None
    operands: Sequence[Step] = ()
    leaf: tuple[Value, Layout] | None = None
    over: Label | None = None  # The words that it reduces or counts.
    layout: Layout | None = None  # The axes that a chunk must have, for one that names them.
    has_words: bool = False
    key: Hashable = None  # Equal for leaves that hold the same numbers.

    def __post_init__(self) -> None:
        self.has_words |= not self.reduces and any(x.has_words for x in self.operands)

    @property
    def reduces(self) -> bool:
        return bool(self.over and self.operands)


def needed(steps: Sequence[Step], outputs: Iterable[Step]) -> list[Step]:
    """Those of `steps`, which are in running order, that `outputs` are made from."""
    found = set(outputs)
    for step in reversed(steps):
        if step in found:
            found.update(step.operands)
    return [step for step in steps if step in found]


def evaluate(
    steps: Sequence[Step],
    outputs: Sequence[Step],
    leaves: Sequence[Step],
    vocabulary: Vocabulary,
    logits: jax.Array,
    *given: Any,
) -> list[jax.Array]:
    known = dict(zip(leaves, given, strict=True))
    for step in needed(steps, outputs):
        if step not in known:
            known[step] = step.fn(vocabulary, logits, *(known[x] for x in step.operands))
    return [known[step] for step in outputs]
