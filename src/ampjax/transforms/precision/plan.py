"""The whole analysis of one graph, and its record."""

from __future__ import annotations

from collections.abc import Iterator

from jax.extend.core import jaxprs_in_params

from ampjax.core.graph import Graph, Node
from ampjax.core.origin import Decision, Origin
from ampjax.core.primitives import SUMS
from ampjax.transforms.context import Context
from ampjax.transforms.precision.forms import Form, Forms, multiply_adds
from ampjax.transforms.precision.overrides import UserChoices
from ampjax.transforms.precision.program import F32, Program, operands
from ampjax.transforms.precision.roles import Roles
from ampjax.transforms.precision.sensitivity import Sensitivity
from ampjax.transforms.precision.storage import Storage


class Plan:
    """Decides the precision of a float32 graph without changing it. It is the same on every platform.

    `outer` is given for the graph of a custom derivative rule: it is the origin of the call.
    """

    def __init__(self, graph: Graph, context: Context, outer: Origin | None = None):
        self.program = program = Program(graph, context.policy, outer)
        self.roles = roles = Roles(program)
        self.sensitivity = Sensitivity(program, roles)
        self.user = UserChoices(program, roles, context.policy.keep_f32, context.paths)
        self.forms = Forms(program, roles, self.sensitivity, self.user)
        self.storage = Storage(program, roles, self.sensitivity, self.user, self.forms)

    def is_half(self, product: Node) -> bool:
        return self.forms[product].form != Form.FLOAT32

    def decisions(self) -> Iterator[Decision]:
        program = self.program
        for node, origin in program.origin.items():
            dtype = program.policy[node].dtype
            if node in self.forms:
                form, reason, _ = self.forms[node]
                written = "/".join(dict.fromkeys(str(v.dtype) for v in operands(node)))
                choice = (str(dtype), f"{dtype} with a float32 result", written)[form]
                work = multiply_adds(node) * program.repeats(node)
                yield Decision("precision", node.name, choice, reason, origin, work)
            elif node in self.storage.reasons:
                yield Decision("precision", node.name, str(dtype), self.storage.reasons[node], origin)
            elif _is_opaque(node) and not program.policy[node].decided:
                yield Decision("precision", node.name, "opaque", "ampjax has no rule for it", origin)


def _is_opaque(node: Node) -> bool:
    """Whether a node hides float32 code. The combiner of a scatter or a reduction does not count."""
    if node.bodies or node.name in SUMS or node.name.startswith(("scatter", "reduce")):
        return False
    hides_code = any(jaxprs_in_params(node.params)) or "callback" in node.params or node.name == "ffi_call"
    return hides_code and any(v.dtype == F32 for v in node.inputs)
