"""The whole analysis of one graph, and its record."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

from jax.extend.core import jaxprs_in_params

from ampjax.core import devices
from ampjax.core.graph import Graph, Node
from ampjax.core.origin import Decision, Origin
from ampjax.core.primitives import ATTRIBUTED_OP, SUMS
from ampjax.transforms.context import Context
from ampjax.transforms.precision import padding
from ampjax.transforms.precision.float8 import Float8
from ampjax.transforms.precision.forms import Form, Forms, multiply_adds
from ampjax.transforms.precision.overrides import UserChoices
from ampjax.transforms.precision.program import F32, Program, operands
from ampjax.transforms.precision.roles import Roles
from ampjax.transforms.precision.sensitivity import Sensitivity
from ampjax.transforms.precision.storage import Storage

_OPAQUE = ("ffi_call", "call_hi_primitive")  # The second is what jax_remat3 and its kin produce.
_FIRST_BFLOAT16_GPU = 8.0


class Plan:
    """Decides the precision of a float32 graph without changing it. Only padding depends on the device.

    `outer` is given for the graph of a custom derivative rule: it is the origin of the call.
    """

    def __init__(self, graph: Graph, context: Context, outer: Origin | None = None):
        self.program = program = Program(graph, context.policy, outer)
        self.roles = roles = Roles(program)
        self.sensitivity = Sensitivity(program, roles)
        self.user = UserChoices(program, roles, context.policy.keep_f32, context.paths)
        self.forms = Forms(program, roles, self.sensitivity, self.user)
        self.float8 = Float8(program, roles, self.forms)
        self.storage = Storage(program, roles, self.sensitivity, self.user, self.forms)
        dots = [n for n in self.forms if self._may_reshape(n)]
        self.paddings = {n: p for n in dots if (p := padding.choose(n))}
        # The dimension numbers of the half matmuls that are left as they are.
        self.plain_dots = {
            n: n.params["dimension_numbers"]
            for n in dots
            if n not in self.paddings and n not in self.float8 and _is_local(n)
        }

    def is_half(self, product: Node) -> bool:
        return self.forms[product].form != Form.FLOAT32

    def _may_reshape(self, product: Node) -> bool:
        fixed = all(isinstance(n, int) for v in product.inputs for n in v.shape)
        is_half_dot = product.name == "dot_general" and self.is_half(product)
        return is_half_dot and fixed and self.program.policy[product].fuses

    def warn(self) -> None:
        """Of options that do not do what the user hopes."""
        self.user.globs.warn_of_unmatched()
        self.float8.warn()
        dtypes = {self.program.policy[node].dtype.name for node in self.forms if self.is_half(node)}
        if "bfloat16" in dtypes and (devices.cuda_capability() or _FIRST_BFLOAT16_GPU) < _FIRST_BFLOAT16_GPU:
            warnings.warn(
                'This GPU has no bfloat16 matmuls. Pass dtype="float16" to gain speed.', stacklevel=2
            )

    def decisions(self) -> Iterator[Decision]:
        program = self.program
        for node, origin in program.origin.items():
            dtype = program.policy[node].dtype
            if node in self.forms:
                form, reason, _ = self.forms[node]
                written = "/".join(dict.fromkeys(str(v.dtype) for v in operands(node)))
                dtype = "float8" if node in self.float8 else dtype
                if node in self.float8.declined:
                    reason += f"; not float8, as {self.float8.declined[node]}"
                choice = (str(dtype), f"{dtype} with a float32 result", written)[form]
                work = multiply_adds(node) * program.repeats(node)
                yield Decision("precision", node.name, choice, reason, origin, work)
                if node in self.paddings:
                    yield Decision("kernel", node.name, "padded", padding.REASON, origin)
            elif node in self.storage.reasons:
                yield Decision("precision", node.name, str(dtype), self.storage.reasons[node], origin)
            elif node.name == ATTRIBUTED_OP:
                attributes = node.params["attributes"]
                yield Decision("attributes", attributes.op, repr(attributes), "the call sets them", origin)
            elif _is_opaque(node) and not program.policy[node].decided:
                yield Decision("precision", node.name, "opaque", "ampjax has no rule for it", origin)


def _is_local(node: Node) -> bool:
    """Whether XLA has no mesh to spread a node over."""
    meshes = (v.aval.sharding.mesh for v in node.inputs)
    return all(n == 1 or axis in mesh.manual_axes for mesh in meshes for axis, n in mesh.shape.items())


def _is_opaque(node: Node) -> bool:
    """Whether a node hides float32 code. The combiner of a scatter or a reduction does not count."""
    if node.bodies or node.name in SUMS or node.name.startswith(("scatter", "reduce")):
        return False
    hides_code = any(jaxprs_in_params(node.params)) or "callback" in node.params or node.name in _OPAQUE
    return hides_code and any(v.dtype == F32 for v in node.inputs)
