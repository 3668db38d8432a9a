"""Which layout a function gets: the one asked for, the device's rule, or the fastest when timed."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable

from ampjax.core import devices
from ampjax.core.graph import Graph, Node
from ampjax.core.origin import Decision, Origin
from ampjax.layout import convolution
from ampjax.layout.measure import CannotMeasure, measure
from ampjax.layout.pointwise import as_matmuls
from ampjax.layout.rewrite import relayout
from ampjax.layout.sites import Request
from ampjax.policy import Level, Policy


def apply(
    graph: Graph,
    policy: Policy,
    decisions: list[Decision],
    is_half: Callable[[Node], bool],
    finish: Callable[[Graph], None],
) -> bool:
    """Changes the layout of a float32 graph in place. Returns whether anything changed.

    `is_half` says whether the precision pass will run a convolution in half. `finish` runs the
    remaining passes on a graph with the same inputs, in place, so that a candidate can be timed.
    """
    if policy.layout is None or not _has_convolution(graph):
        return False
    request = Request({}, _scope_test(policy))
    if not (found := request.convolutions(graph)):
        return False
    on_cpu = devices.on_cpu()

    def use_matmuls(graph: Graph) -> set[Node]:
        # Only at O0: at the other levels, convolutions and matmuls have different rules of precision.
        if not on_cpu or policy.layout in convolution.LAYOUTS:
            return set()
        return as_matmuls(graph, lambda at: request.acts_at(at) and policy.at(at).level == Level.O0)

    def finish_candidate(candidate: Graph) -> None:
        use_matmuls(candidate)
        finish(candidate)

    layouts, reason = _choose(graph, policy, request, [conv for conv, _ in found], is_half, finish_candidate)
    request = request._replace(layouts=layouts)
    choices = [_describe(conv, request.layout_of(conv)) for conv, _ in found]
    transposes = relayout(graph, request) if layouts else None
    matmuls = use_matmuls(graph)
    for (conv, origin), choice in zip(found, choices, strict=True):
        choice = "NHWC, as a matmul" if conv in matmuls else choice
        decisions.append(Decision("layout", conv.name, choice, reason, origin))
    for node, origin in transposes or ():
        shapes = f"{node.inputs[0].shape} to {node.output.shape}"
        decisions.append(Decision("layout", "transpose", shapes, "it is needed in both orders", origin))
    return transposes is not None or bool(matmuls)


def _describe(conv: Node, layout: str | None) -> str:
    if layout is None:
        return "as written"
    return f"{layout}, as written" if convolution.is_in(conv, layout) else layout


def _has_convolution(graph: Graph) -> bool:
    return any(convolution.is_convolution(n) or any(map(_has_convolution, n.bodies)) for n in graph.nodes)


def _scope_test(policy: Policy) -> Callable[[Origin], bool]:
    if policy.layout_alone:  # Its own O0 does not turn "auto" off, but a scope's does.
        policy = dataclasses.replace(policy, level=Policy().in_current_scopes().level)

    def acts_at(origin: Origin) -> bool:
        here = policy.at(origin)
        return here.layout is not None and (here.layout != "auto" or here.level != Level.O0)

    return acts_at


def _choose(
    graph: Graph,
    policy: Policy,
    request: Request,
    convs: list[Node],
    is_half: Callable[[Node], bool],
    finish: Callable[[Graph], None],
) -> tuple[dict[str, str], str]:
    """A layout for each kind of convolution that gets one, and why."""
    if policy.layout in convolution.LAYOUTS:
        return dict.fromkeys(convolution.KINDS, policy.layout), f"layout={policy.layout!r}"
    halves = [is_half(conv) or conv.inputs[0].dtype.itemsize < 4 for conv in convs]
    note = ""
    if policy.layout == "measure":
        settings = f"{policy.level} {policy.dtype} fuse={policy.fuse} {halves}"
        try:
            if measured := measure(graph, request, finish, settings, policy.may_measure):
                return measured
            note = "not measured yet; "
        except CannotMeasure as error:
            note = f"not measured, as {error}; "
            if policy.may_measure:
                warnings.warn(f'layout="measure" falls back to "auto", as {error}.', stacklevel=2)
    layout, reason = device_rule(any(halves))
    return dict.fromkeys(convolution.KINDS, layout) if layout else {}, note + reason


def device_rule(half: bool) -> tuple[str | None, str]:
    """What "auto" does, and why. docs/layout.md has the evidence."""
    device = devices.target()
    if device.platform == "cpu":
        return "NHWC", "XLA's CPU convolutions are channels last"
    if device.platform != "gpu":
        return None, f"no rule has been measured on a {device.platform}"
    if half:
        return "NHWC", "tensor cores read half convolutions channels last"
    if (devices.cuda_capability() or 0) >= 9:
        return "NHWC", "XLA runs float32 convolutions channels last from Hopper on"
    return None, "XLA picks the layout of float32 convolutions on this GPU"
