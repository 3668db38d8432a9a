"""Follows a bad result back to the op where it went bad."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from ampjax.core.graph import Value
from ampjax.core.origin import Origin
from ampjax.policy import user_scopes
from ampjax.report.probes import Probe, error
from ampjax.report.render import short
from ampjax.transforms.precision.program import Program


@dataclasses.dataclass(frozen=True)
class Finding:
    kind: str  # "overflow", "underflow" or "drift"
    op: str
    line: str
    scope: str
    backward: bool
    dtype: Any
    error: float
    detail: str
    exponents: Mapping[int, int] = dataclasses.field(repr=False)  # Base 2, of a sample of float32 values.


@dataclasses.dataclass(frozen=True)
class _Site:
    op: str
    origin: Origin
    operands: list[Value]
    dtype: Any


def _error(got: Probe, want: Probe) -> float:
    """A wrong index spoils its whole row, so a share of mismatches counts as its root, as in an L2 norm."""
    return error([got], [want]) ** (0.5 if want.exact else 1)


class Blame:
    """Made from the float32 program before it is rewritten. The rewrite keeps its `Value`s."""

    def __init__(self, program: Program):
        self._sources = dict(program.sources)
        self._sites = {
            value: _Site(node.name, program.origin[node], list(node.inputs), program.policy[node].dtype)
            for node in program.nodes
            for value in node.outputs
        }
        self._want: Mapping[Value, list[Probe]] = {}
        self.errors: dict[Value, float] = {}

    def compare(self, got: Mapping[Value, list[Probe]], want: Mapping[Value, list[Probe]]) -> None:
        self._got, self._want = got, want
        self.errors = {
            value: max(_error(g, w) for g, w in zip(got[value], want[value], strict=False))
            for value in self._sites
            if value in got and value in want
        }

    def findings(self, outputs: Iterable[Value], tolerance: float) -> list[Finding]:
        culprits = {self._culprit(output, tolerance) for output in outputs}
        found = (self._finding(value) for value in self._sites if value in culprits)
        return list({(f.kind, f.line): f for f in reversed(list(found))}.values())[::-1]

    def _made_by(self, values: Iterable[Value]) -> list[Value]:
        """The results of ops that these values are, past calls and loops."""
        pending = list(dict.fromkeys(values))
        seen = set(pending)
        for value in pending:
            pending += (v for v in self._sources.get(value, ()) if v not in seen)
            seen.update(self._sources.get(value, ()))
        return [value for value in pending if value in self.errors]

    def _culprit(self, output: Value, tolerance: float) -> Value | None:
        culprit, operands, visited = None, [output], set()
        while candidates := [v for v in self._made_by(operands) if v not in visited]:
            worst = max(candidates, key=self.errors.__getitem__)
            if culprit is not None:
                overflowed = self.errors[culprit] == np.inf
                if self.errors[worst] <= tolerance or (overflowed and self.errors[worst] < np.inf):
                    break
            culprit, operands = worst, self._sites[worst].operands
            visited.add(worst)
        return culprit

    def _finding(self, value: Value) -> Finding:
        site = self._sites[value]
        dtype, info = site.dtype, jnp.finfo(site.dtype)
        operands = self._made_by(site.operands)
        near = [p for v in (value, *site.operands, *operands) for p in self._want.get(v, ()) if not p.exact]
        constants = [np.abs(v.const) for v in site.operands if v.const is not None and not v.shape]
        largest = max([p.largest for p in near] + [float(c) for c in constants if np.isfinite(c)], default=0)
        got, want = (np.concatenate([p.sample for p in side[value]]) for side in (self._got, self._want))
        got, want = got[: want.size], np.abs(want[: got.size].astype(np.complex128))
        typical = float(np.median(want[want > 0])) if (want > 0).any() else 0.0
        if self.errors[value] == np.inf and largest > float(info.max):
            kind, detail = (
                "overflow",
                f"values reach {largest:.3g}, and {dtype} ends at {float(info.max):.3g}",
            )
        elif 0 < typical < float(info.tiny):
            kind = "underflow"
            detail = f"values are near {typical:.3g}, and {dtype} loses digits below {float(info.tiny):.3g}"
        else:
            kind = "overflow" if self.errors[value] == np.inf else "drift"
            effect = "gives inf or NaN" if kind == "overflow" else f"is off by {self.errors[value]:.1%}"
            lines = dict.fromkeys(short(self._sites[v].origin.line) for v in operands if self.errors[v])
            detail = f"it {effect}: {dtype} keeps {info.nmant + 1} bits of values up to {largest:.3g}"
            detail += f", rounded at {' and '.join(lines)}" if lines else ""
        magnitudes = np.abs(np.concatenate([p.sample.astype(np.complex128) for p in near] or [want]))
        powers = np.frexp(magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)])[1] - 1
        exponents = {int(k): int(n) for k, n in zip(*np.unique(powers, return_counts=True), strict=True)}
        origin = site.origin
        scope = "/".join(user_scopes(origin))
        return Finding(
            kind, site.op, origin.line, scope, origin.backward, dtype, self.errors[value], detail, exponents
        )
