"""`check`: the mixed program beside the float32 one, on the user's data."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ampjax.core.tracing import standard_promotion
from ampjax.core.walker import evaluate
from ampjax.report import remedy
from ampjax.report.blame import Blame, Finding
from ampjax.report.capture import Captured, capture, recipe_of
from ampjax.report.probes import Run, error
from ampjax.report.render import Bars, Rendered, Table, short
from ampjax.report.residuals import with_backward_pass
from ampjax.transforms import patterns, pipeline, precision
from ampjax.tuning.progress import Progress

_GRADIENTS = "gradients"
_TOLERANCES = {"bfloat16": 2e-2, "float16": 5e-3}
# A rounding that flips one relu in a hundred moves a gradient by a tenth, and does no harm.
_GRADIENT_SLACK = 10
_EXPONENTS = range(-32, 32)


def check(fn: Any, /, *args: Any, tolerance: float | None = None, **kwargs: Any) -> CheckReport:
    """Runs `fn` beside float32, names the line where they part, and looks for a fix.

    A function with no derivative inside is checked backward too. No argument is changed or donated.

    Args:
      fn: a function decorated with `amp_jit` or `amp`.
      tolerance: the relative L2 error allowed in each part of the result: by default 2e-2 in bfloat16
        and 5e-3 in float16. Gradients, and what is computed from them, are allowed ten times as much.

    >>> from ampjax import amp_jit
    >>> @amp_jit(dtype="float16")
    ... def project(x, w_up, w_down):
    ...     return (x @ w_up) ** 2 @ w_down
    >>> x = jnp.ones((32, 32))
    >>> report = check(project, x, 10 * x, x)
    >>> report.findings[0].kind, report.options
    ('overflow', {'keep_f32': ['w_down']})
    """
    recipe, given = recipe_of(fn, args, "check")
    if tolerance is not None and not tolerance > 0:
        raise ValueError(f"tolerance= is a relative error and must be positive, but got {tolerance!r}.")
    captured = capture(recipe, given, kwargs)
    if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in captured.arrays):
        raise TypeError("check needs real arrays, outside any jit. explain takes shapes alone.")
    with standard_promotion():
        checker = _Checker(_including_gradients(captured), tolerance)
        report = checker.report(getattr(fn, "__name__", type(recipe.fn).__name__))
        fix = None if report.ok else checker.search()
        fixed_errors = checker.trial(fix) if fix else {}
    if fix is None:
        return report
    keep_f32 = (*recipe.policy.keep_f32, *fix)
    fixed = dataclasses.replace(recipe, policy=dataclasses.replace(recipe.policy, keep_f32=keep_f32)).build()
    return dataclasses.replace(
        report,
        options={"keep_f32": list(keep_f32)},
        fixed=fixed.__get__(given[0]) if len(given) > len(args) else fixed,
        fixed_errors=fixed_errors,
    )


def _including_gradients(captured: Captured) -> Captured:
    graph = None if captured.has_backward_pass else with_backward_pass(captured.fresh()[0])
    if graph is None:
        return captured
    jaxpr = jax.make_jaxpr(lambda *args: evaluate(graph, args))(*(v.aval for v in graph.inputs))
    parts = [*captured.parts, *[_GRADIENTS] * (len(graph.outputs) - len(captured.parts))]
    return dataclasses.replace(captured, jaxpr=jaxpr, parts=parts)


class _Checker:
    def __init__(self, captured: Captured, tolerance: float | None):
        self._captured, self._progress, self._trials = captured, Progress("checking"), 0
        self._tolerance = tolerance or _TOLERANCES[captured.policy.dtype.name]
        self._graph, self._context = graph, context = captured.fresh()
        patterns.apply(graph, context)
        self._plan = plan = precision.Plan(graph, context)
        self._want = Run(graph, captured.arrays, watch=True)
        self._parts: dict[str, list[int]] = defaultdict(list)
        for i, part in enumerate(captured.parts):
            self._parts[part].append(i)
        from_gradients = set(plan.program.downstream(plan.roles.cotangents, lambda node: True))
        self._limits = {
            part: self._tolerance
            * (_GRADIENT_SLACK if any(graph.outputs[i] in from_gradients for i in found) else 1)
            for part, found in self._parts.items()
        }
        self._candidates = remedy.candidates(plan, context.paths)

    def report(self, name: str) -> CheckReport:
        self._progress("running mixed precision")
        blame, outputs = Blame(self._plan.program), list(self._graph.outputs)
        precision.apply(self._plan, self._context)
        got = Run(self._graph, self._captured.arrays, watch=True)
        blame.compare(got.probes, self._want.probes)
        if pipeline.rearrange(self._plan, self._context):  # Its steps have no float32 twins to blame.
            got = Run(self._graph, self._captured.arrays, watch=False)
        errors = self._errors(got)
        worst = [
            outputs[max(self._parts[part], key=lambda i: error([got.outputs[i]], [self._want.outputs[i]]))]
            for part in errors
            if errors[part] > self._limits[part]
        ]
        dtype = self._captured.policy.dtype
        findings = blame.findings(worst, self._tolerance)
        by_depth = [e for value, e in blame.errors.items() if value.size > 1 and e]
        broken = sum(p.non_finite for p in self._want.outputs)
        return CheckReport(name, dtype, errors, self._limits, findings, by_depth, broken)

    def _errors(self, run: Run) -> dict[str, float]:
        return {
            part: error([run.outputs[i] for i in found], [self._want.outputs[i] for i in found])
            for part, found in self._parts.items()
        }

    def trial(self, keep_f32: Sequence[str]) -> dict[str, float]:
        self._trials += 1
        self._progress(f"looking for a fix, trial {self._trials}")
        graph, context = self._captured.fresh(keep_f32=(*self._captured.policy.keep_f32, *keep_f32))
        patterns.apply(graph, context)
        plan = precision.Plan(graph, context)
        precision.apply(plan, context)
        pipeline.rearrange(plan, context)
        return self._errors(Run(graph, self._captured.arrays, watch=False))

    def search(self) -> list[str] | None:
        def is_enough(keep_f32: Sequence[str]) -> bool:
            return all(e <= self._limits[part] for part, e in self.trial(keep_f32).items())

        return remedy.smallest(self._candidates, is_enough)


@dataclasses.dataclass(frozen=True, repr=False)
class CheckReport(Rendered):
    """`findings` is empty if all is well. If not, `options` and `fixed` hold any fix that was found."""

    name: str
    dtype: Any
    errors: dict[str, float]  # For each part of the result.
    limits: dict[str, float]
    findings: list[Finding]  # In the order in which they happen.
    error_by_depth: list[float]
    non_finite_in_float32: int
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    fixed: Any = None
    fixed_errors: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return all(self.errors[part] <= limit for part, limit in self.limits.items())

    def tables(self) -> Iterator[Table]:
        verdict = "matches float32" if self.ok else "does not match float32"
        columns = ["part", "error", "allowed", *["with the fix"] * bool(self.options)]
        sources = self.errors, self.limits, self.fixed_errors
        rows = [[part, *(f"{s[part]:.2g}" for s in sources if s)] for part in self.errors]
        yield Table(f"{self.name} in {self.dtype} {verdict}", columns, rows)
        if self.non_finite_in_float32:
            note = f"{self.non_finite_in_float32} results are inf or NaN in float32 too. Try jax_debug_nans."
            yield Table("Not caused by mixed precision", (), [[note]])
        found = [
            [f.kind, f"{f.scope} {short(f.line)}".strip(), f.op + " (backward)" * f.backward, f.detail]
            for f in self.findings
        ]
        yield Table("Where it goes wrong", ["fault", "where", "op", "what"], found)
        if not self.ok:
            fix = (
                f"keep_f32={self.options['keep_f32']}" if self.options else "No keep_f32 entries are enough."
            )
            yield Table("Fix", (), [[fix]])
        yield Table("Plots", (), list(self._plots()))

    def _plots(self) -> Iterator[list[str | Bars]]:
        if len(self.error_by_depth) > 1:
            heights = [min(max(math.log10(min(e, 1)) / 5 + 1, 0), 1) for e in self.error_by_depth]
            yield ["error of each op in order, from 1e-5 to 1", Bars(heights)]
        for finding in self.findings:
            counts = [0] * len(_EXPONENTS)
            for power, count in finding.exponents.items():
                counts[min(max(power - _EXPONENTS.start, 0), len(counts) - 1)] += count
            label = f"magnitudes at {short(finding.line)}, from 2^{_EXPONENTS.start} to 2^{_EXPONENTS.stop}"
            yield [label, Bars([math.log1p(n) / math.log(max(counts) + 2) for n in counts])]
            info = jnp.finfo(finding.dtype)
            yield [
                f"range of {finding.dtype}",
                Bars([0.25 * (info.minexp <= e < info.maxexp) for e in _EXPONENTS]),
            ]
