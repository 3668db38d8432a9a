"""What the user's options settle before any analysis: levels, op lists and `keep_f32`."""

from __future__ import annotations

from collections.abc import Mapping

from ampjax.core.fused import FusedProduct
from ampjax.core.graph import Node, Value
from ampjax.core.primitives import ELEMENTWISE, PRODUCTS
from ampjax.globs import Globs
from ampjax.policy import DEFAULT_LISTS, Level, user_scopes
from ampjax.transforms.precision.program import COPIES, Program, is_product
from ampjax.transforms.precision.roles import Roles


class UserChoices:
    """`wide` maps the nodes that must stay float32 to the reason; `half` holds those forced to half."""

    def __init__(self, program: Program, roles: Roles, globs: tuple[str, ...], paths: Mapping[Value, str]):
        self.globs = Globs(globs)
        self.wide: dict[Node, str] = {}
        self.half: set[Node] = set()
        self.kept_values = self._kept_weights(program, roles, paths)
        for node in (*program.calls, *program.nodes):
            if reason := self._why_wide(program, node):
                self.wide[node] = reason
            elif any(self._is_allowed(program, n) for n in (node, *program.enclosing[node])):
                self.half.add(node)

    def _why_wide(self, program: Program, node: Node) -> str | None:
        policy, name = program.policy[node], _listed_name(node)
        if policy.decided:
            return "another decorated function has decided"
        if policy.level == Level.O0:
            return "the level is O0"
        if policy.keep_f32 and (glob := self.globs.match("/".join(user_scopes(program.origin[node])))):
            return f"keep_f32 {glob!r} matches its scope"
        if self.globs.names_lines and (glob := self.globs.match(program.origin[node].line)):
            return f"keep_f32 {glob!r} matches its line"
        if not node.bodies and (kept := next((v for v in node.inputs if v in self.kept_values), None)):
            return f"keep_f32 {self.kept_values[kept]!r} matches its weight"
        for listed in (name, *(call.name for call in program.enclosing[node])):
            if listed in policy.lists.unsupported:
                return f"{listed} is in the unsupported list"
            if listed in policy.block or listed in policy.lists.block - DEFAULT_LISTS.block:
                return f"{listed} is in the block list"
        if name in PRODUCTS and name not in policy.lists.allow:
            return f"{name} is not in the allow list"
        return None

    def _is_allowed(self, program: Program, node: Node) -> bool:
        """Whether the user put the op in the allow list. The defaults there yield to the analysis."""
        policy, name = program.policy[node], _listed_name(node)
        return name in policy.allow or (name in policy.lists.allow and name not in DEFAULT_LISTS.allow)

    def _kept_weights(self, program: Program, roles: Roles, paths: Mapping[Value, str]) -> dict[Value, str]:
        """Matching weights, and what is made of them on the way to a product: a concatenation, w + a @ b."""

        def remakes_a_weight(node: Node) -> bool:
            if is_product(node) or not roles.in_forward_pass(node):
                return False
            if node.name in COPIES:
                return True
            if node.name in ELEMENTWISE and all(
                program.is_broadcast(v, node) for v in node.inputs if v in kept
            ):
                return False
            if roles.activations.isdisjoint(node.inputs):
                return True
            return any(is_product(user) for v in node.outputs for user in program.consumers(v))

        kept: dict[Value, str] = {}
        for weight, path in paths.items():
            if glob := self.globs.match(path):
                for value in program.downstream([weight], remakes_a_weight):
                    kept[value] = glob
        return kept


def _listed_name(node: Node) -> str:
    return "dot_general" if isinstance(node.primitive, FusedProduct) else node.name
