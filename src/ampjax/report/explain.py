"""`explain`: the decisions that make up a decorated function, without running it."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from ampjax.core.origin import Decision
from ampjax.core.tracing import collector_paused
from ampjax.policy import Policy, user_scopes
from ampjax.report.capture import capture, recipe_of
from ampjax.report.render import Bars, Rendered, Table, short
from ampjax.report.residuals import as_emitted, saved_bytes, with_backward_pass
from ampjax.transforms import pipeline

_MOST_ROWS = 40


def explain(fn: Any, /, *args: Any, **kwargs: Any) -> Report:
    """What `amp_jit` does to `fn` for these arguments, and why. They may be `jax.ShapeDtypeStruct`s.

    >>> import jax.numpy as jnp
    >>> from ampjax import amp_jit
    >>> x = jnp.ones((64, 64))
    >>> report = explain(amp_jit(lambda x, w: jnp.sin(x @ w) @ w), x, x)
    >>> report.shares
    {'float32': 0.5, 'bfloat16': 0.5}
    >>> report.records()[0]["reason"]
    'it is a phase, passed to sin'
    """
    recipe, given = recipe_of(fn, args, "explain")
    captured = capture(recipe, given, kwargs)
    with collector_paused():
        original, _ = captured.fresh()
        graph, context = captured.fresh(may_measure=False)
        pipeline.rewrite(graph, context)
        if captured.has_backward_pass:
            saved: Any = saved_bytes(original), saved_bytes(as_emitted(graph))
        else:
            before, after = with_backward_pass(original), with_backward_pass(graph)
            saved = (saved_bytes(before), saved_bytes(after)) if before and after else None
    return Report(getattr(fn, "__name__", type(recipe.fn).__name__), context.policy, context.decisions, saved)


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Rendered):
    """Prints as text, shows as HTML in a notebook, and gives `records()` for pandas."""

    name: str
    policy: Policy
    decisions: list[Decision]
    saved_bytes: tuple[int, int] | None  # For the backward pass, in float32 and now. An estimate.

    @property
    def shares(self) -> dict[str, float]:
        """The share of multiply-adds by the dtype of their operands."""
        work: Counter[str] = Counter()
        for decision in self._of("precision"):
            work[decision.choice.split()[0]] += decision.multiply_adds
        return {dtype: count / work.total() for dtype, count in work.most_common() if count}

    def records(self) -> list[dict[str, Any]]:
        """One flat dictionary for each decision."""
        return [
            {
                "stage": d.stage,
                "op": d.op,
                "choice": d.choice,
                "reason": d.reason,
                "scope": "/".join(user_scopes(d.origin)),
                "line": d.origin.line,
                "backward": d.origin.backward,
                "multiply_adds": d.multiply_adds,
            }
            for d in self.decisions
        ]

    def _of(self, stage: str) -> list[Decision]:
        return [decision for decision in self.decisions if decision.stage == stage]

    def tables(self) -> Iterator[Table]:
        yield Table(f"{self.name} at {self.policy.level}, {self.policy.dtype}", (), list(self._summary()))
        precision = self._of("precision")
        yield _folded("Matmuls and convolutions", [d for d in precision if d.multiply_adds])
        yield _folded(
            "Other ops in half", [d for d in precision if "float" in d.choice and not d.multiply_adds]
        )
        yield _folded("Left opaque", [d for d in precision if d.choice == "opaque"])
        yield _folded("Ops with attributes", self._of("attributes"))
        yield _folded("Patterns", self._of("pattern"))
        yield _folded("Layout", self._of("layout"))
        yield _folded("Kernels", self._of("kernel"))

    def _summary(self) -> Iterator[tuple[str, str]]:
        yield (
            "multiply-adds",
            ", ".join(f"{share:.1%} {dtype}" for dtype, share in self.shares.items()) or "none",
        )
        if self.saved_bytes:
            before, after = (f"{size / 2**20:,.2f} MiB" for size in self.saved_bytes)
            yield "saved for the backward pass", f"about {after}, against {before} in float32"
        layouts = Counter(d.choice for d in self._of("layout") if d.op != "transpose")
        if layouts:
            transposes = len(self._of("layout")) - layouts.total()
            yield "convolutions", f"{_counted(layouts)}; {transposes} transposes added"
        fused = Counter(d.op for d in self._of("pattern") if d.choice == "fused")
        declined = len(self._of("pattern")) - fused.total()
        yield "patterns fused", (_counted(fused) or "none") + (f"; {declined} declined" if declined else "")


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def _folded(title: str, decisions: list[Decision]) -> Table:
    """One row for decisions that differ only in the number of their layer, the most work first."""
    groups: dict[tuple[str, ...], list[Decision]] = defaultdict(list)
    for d in decisions:
        scope = re.sub(r"(?<=[_/])\d+(?=/|$)", "*", "/".join(user_scopes(d.origin)))
        groups[scope, short(d.origin.line), d.op, d.choice, d.reason].append(d)
    work = {key: sum(d.multiply_adds for d in group) for key, group in groups.items()}
    total = sum(work.values())
    rows: list[list[str | Bars]] = []
    for key in sorted(groups, key=work.__getitem__, reverse=True)[:_MOST_ROWS]:
        scope, line, op, choice, reason = key
        count = f" x{len(groups[key])}" * (len(groups[key]) > 1)
        rows.append([f"{scope} {line}".strip(), op + count, choice, reason])
        rows[-1] += [f"{work[key] / total:.1%}"] if total else []
    if len(groups) > _MOST_ROWS:
        title += f" ({_MOST_ROWS} of {len(groups)} rows; records() has all)"
    return Table(title, ["where", "op", "choice", "why", "work"][: 5 if total else 4], rows)
