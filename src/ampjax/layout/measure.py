"""Times a function in each layout, and then each kind of its convolutions in the other one."""

from __future__ import annotations

import functools
import hashlib
import math
import re
from collections.abc import Callable

import jax

from ampjax.core.graph import Graph
from ampjax.layout import convolution
from ampjax.layout.rewrite import relayout
from ampjax.layout.sites import Request
from ampjax.layout.stand_in import StandIn
from ampjax.tuning import Choice, compile_run, fastest, sample_like
from ampjax.tuning.timer import Run

_MARGIN = 0.98  # A mix of layouts has to win by more than noise.

Layouts = dict[str, str]


class CannotMeasure(Exception):
    """Its text completes "... as"."""


def measure(
    graph: Graph, request: Request, finish: Callable[[Graph], None], settings: str, may_measure: bool
) -> tuple[Layouts, str] | None:
    """The fastest layout for each kind of convolution, and the timings. None if they are not known yet."""
    model = StandIn(graph).graph
    if any(jax.export.is_symbolic_dim(n) for node, _ in model.walk() for v in node.inputs for n in v.shape):
        raise CannotMeasure("its shapes are symbolic")
    convs = [conv for conv, _ in request.convolutions(model)]
    kinds = sorted({convolution.kind(conv) for conv in convs})
    problem = f"the layout of {len(convs)} convolutions ({_digest(model, request, settings)})"
    options = {layout: dict.fromkeys(kinds, layout) for layout in convolution.LAYOUTS}
    if not any(all(convolution.is_in(conv, layout) for conv in convs) for layout in convolution.LAYOUTS):
        options["as written"] = {}

    arguments: list[jax.Array] = []  # One set serves every candidate.

    @functools.cache
    def build(name: str) -> Run | None:
        candidate = StandIn(graph)
        relayout(candidate.graph, request._replace(layouts=options[name]))
        finish(candidate.graph)
        try:
            arguments[:] = arguments or [*map(sample_like, candidate.arguments)]
            run = compile_run(candidate, *arguments)
            jax.block_until_ready(run and run())
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                return None
            raise
        return run

    def race(names: list[str], heat: str = "") -> Choice | None:
        candidates = {name: functools.partial(build, name) for name in names}
        choice = fastest(problem + heat, candidates, may_measure=may_measure)
        if choice is None and may_measure:
            raise CannotMeasure("a copy of the function does not fit in one device's memory")
        return choice

    if (uniform := race(list(options))) is None:
        return None
    best, timings = uniform.winner, [str(uniform)]
    for kind in kinds if len(kinds) > 1 and options[best] else ():
        (other,) = set(convolution.LAYOUTS) - {options[best][kind]}
        mixed = options[best] | {kind: other}
        if mixed in options.values():
            continue
        name = " + ".join(f"{layout} {kind}" for kind, layout in mixed.items())
        options[name] = mixed
        for heat in "", ", again":  # On a busy machine, one win can be luck.
            if (choice := race([best, name], heat)) is None:
                return None
            if choice.seconds.get(name, math.inf) >= _MARGIN * choice.seconds.get(best, math.inf):
                break
        else:
            best, timings = name, [*timings, str(choice)]
    return options[best], "measured " + "; ".join(timings)


def _digest(graph: Graph, request: Request, settings: str) -> str:
    """The same in every process that traces the same program."""
    digest, numbers = hashlib.sha256(settings.encode()), {}  # type: ignore[var-annotated]
    for node, origin in graph.walk():
        values = [
            (numbers.setdefault(v, len(numbers)), v.shape, v.dtype) for v in (*node.inputs, *node.outputs)
        ]
        params = {k: v for k, v in node.params.items() if not node.bodies or isinstance(v, int)}
        line = f"{node.name} {values} {sorted(params.items())} {request.acts_at(origin)}"
        digest.update(re.sub("0x[0-9a-f]+", "", line).encode())
    return digest.hexdigest()[:16]
