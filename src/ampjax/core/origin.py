"""Where an equation came from, and the record of what a pass decided about it."""

from __future__ import annotations

import dataclasses
import os
import re
from typing import Any

from jax.extend import source_info_util

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FRAMEWORKS = tuple(
    f"{os.sep}{name}{os.sep}" for name in ("flax", "equinox", "optax", "keras", "haiku", "diffrax")
)
_RECOMPUTED = "rematted_computation"


@dataclasses.dataclass(slots=True, eq=False)  # Never changed, but a frozen one is slow to make.
class Origin:
    """An equation's traceback, name stack and context (mesh, XLA metadata)."""

    traceback: Any
    name_stack: Any
    context: Any

    def within(self, outer: Origin | None) -> Origin:
        """This origin as the caller of `outer` sees it: name stacks are relative to their jaxpr."""
        if outer is None:
            return self
        return Origin(self.traceback, outer.name_stack + self.name_stack, self.context)

    @property
    def scopes(self) -> tuple[str, ...]:
        return tuple([e.name for e in self.name_stack.stack if type(e).__name__ == "Scope"])

    @property
    def transforms(self) -> tuple[str, ...]:
        return tuple(e.name for e in self.name_stack.stack if type(e).__name__ == "Transform")

    @property
    def differentiated(self) -> bool:
        """Whether it belongs to the forward or backward pass of a derivative."""
        return "jvp" in self.transforms or self.backward

    @property
    def backward(self) -> bool:
        """Whether it works on cotangents. What remat recomputes for the backward pass does not."""
        transposes = 0
        for entry in self.name_stack.stack:
            if entry.name == "transpose" and type(entry).__name__ == "Transform":
                transposes += 1
            elif entry.name == _RECOMPUTED:
                transposes = max(transposes - 1, 0)
        return transposes > 0

    @property
    def recomputed(self) -> bool:
        """Whether it is a forward equation that remat runs again."""
        return _RECOMPUTED in self.scopes and not self.backward

    def as_recomputed(self) -> Origin:
        return Origin(self.traceback, self.name_stack.extend(_RECOMPUTED), self.context)

    @property
    def line(self) -> str:
        """`source`, as `file:line`."""
        return re.sub(r"(:\d+)(:\d+)? \(.*\)$", r"\1", self.source)

    @property
    def source(self) -> str:
        """The innermost line of the user's own code, as `file:line:column (function)`."""
        info = source_info_util.SourceInfo(self.traceback, self.name_stack)
        frames = source_info_util.summarize(info, num_frames=64).splitlines()[::-1]
        frames = [f for f in frames if not f.startswith(_PACKAGE)]
        own = (f for f in frames if not ("-packages" in f and any(name in f for name in _FRAMEWORKS)))
        return next(own, frames[0] if frames else "")


@dataclasses.dataclass(frozen=True, slots=True)
class Decision:
    """One choice of one pass. Reports print these records and nothing else."""

    stage: str  # "pattern", "precision", "layout" or "kernel"
    op: str
    choice: str
    reason: str
    origin: Origin
    multiply_adds: int = 0  # With loops of known length counted in full.
