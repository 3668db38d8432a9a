"""Which values must not be rounded, judged by where they go."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator

import jax.numpy as jnp

from ampjax.core.graph import Node, Value, nominal
from ampjax.core.primitives import ATTRIBUTED_OP, names
from ampjax.transforms.precision.cancellation import cancelling_results
from ampjax.transforms.precision.operands import fragile_operands
from ampjax.transforms.precision.program import COPIES, Program, is_inexact, is_product, operands
from ampjax.transforms.precision.recurrences import linear_recurrences
from ampjax.transforms.precision.roles import Roles

# An absolute error in the operand is an error of the same size in the result, however large the operand.
_PERIODIC = names("sin cos tan sinpi cospi tanpi rem")
_STEPS = names("floor ceil round")
_SOLVERS = names(
    """cholesky cholesky_update eig eigh geqrf geqp3 hessenberg lu qr schur svd triangular_solve
    tridiagonal tridiagonal_solve custom_linear_solve"""
)
_EXPONENTIALS = names("exp exp2 cumlogsumexp sinh cosh")
_TOP_K = names("top_k approx_top_k")
_SELECTIONS = _TOP_K | names("argmax argmin sort")

# A selection among more than this is over a vocabulary, where float32 would cost too much.
_WIDEST_ROUTER = 1024
_ROUTES = "it routes data"


class Sensitivity:
    """Values that need a float32 product (`exact`), a float32 result (`wide`), or cannot be a half
    operand (`fragile`). Each maps to its reason.
    """

    def __init__(self, program: Program, roles: Roles):
        self._program, self._roles = program, roles
        exact: dict[str, list[Value]] = defaultdict(list)
        wide: dict[str, list[Value]] = defaultdict(list)
        for call in program.calls:
            if call.name == ATTRIBUTED_OP and call.params["attributes"]["force_fp32_output"]:
                wide["force_fp32_output is set"] += call.outputs if call not in program.backward else []
        for node in program.nodes:
            # A backward pass is linear, so these show that a custom rule recomputes its forward pass.
            recomputes = node in program.backward and node.name in _EXPONENTIALS | _PERIODIC
            if not (roles.in_forward_pass(node) or recomputes) or not any(map(is_inexact, node.inputs)):
                continue
            if reason := self._needs_exact_operand(node):
                exact[reason] += node.inputs
            elif reason := self._needs_wide_operand(node):
                wide[reason] += node.inputs
        self.exact = self._to_nearest_products(exact)
        self.exact |= dict.fromkeys(self._convergence_tests(), "a loop's convergence test depends on it")
        self.exact |= dict.fromkeys(
            linear_recurrences(program, roles), "its error compounds in a linear recurrence"
        )
        self.exact |= dict.fromkeys(
            cancelling_results(program, roles), "it cancels, as in a one-pass variance"
        )
        for product in roles.forward_products:
            if reason := self.exact.get(product.output):
                wide[reason] += operands(product)
        self.wide = self._to_nearest_products(wide) | self.exact
        self.fragile = fragile_operands(program, roles)

    def _needs_exact_operand(self, node: Node) -> str | None:
        if node.name in _PERIODIC:
            return f"it is a phase, passed to {node.name}"
        to_index = node.name == "convert_element_type" and jnp.issubdtype(node.output.dtype, jnp.integer)
        if node.name in _STEPS or to_index:
            return "it is rounded to a whole number"
        if node.name in _SOLVERS:
            return f"it goes into a solver ({node.name})"
        if node.name in _SELECTIONS and self._routes(node):
            return f"{_ROUTES}, through {node.name}"
        return None

    def _needs_wide_operand(self, node: Node) -> str | None:
        if node.name in _EXPONENTIALS and not (self._is_softplus_tail(node) or self._is_slope(node)):
            return "it goes into an exponential, such as a softmax"
        if node.name in _SELECTIONS or node.name == "fft":
            return f"it goes into {node.name}"
        if node.name == "sub" and all(self._is_sum_of_products(v, node) for v in node.inputs):
            return "it is subtracted from a similar value"
        return None

    def _is_softplus_tail(self, exp: Node) -> bool:
        """exp(-|x|) shrinks faster than the error of x grows, unless x is a difference of two activations."""
        if not (size := _negated(exp)) or size.name != "abs":
            return False
        difference = size.inputs[0].node if size.inputs[0].op == "sub" else None
        return not (difference and all(v in self._roles.activations for v in difference.inputs))

    def _is_slope(self, exp: Node) -> bool:
        """The exponential in the derivative of an ELU or an exact GELU is no more sensitive than they are."""
        square, users = _negated(exp), self._program.users
        if square and square.name in ("square", "integer_pow"):
            return any(node.name in ("erf", "erfc") for node in users[square.inputs[0]])
        # A derivative has the traceback of its function. An exp that the user wrote has its own.
        beside = users[exp.inputs[0]]
        return any(node.name == "expm1" and node.origin.traceback == exp.origin.traceback for node in beside)

    def _is_sum_of_products(self, value: Value, node: Node) -> bool:
        root = self._program.root(value, COPIES)
        summed = root.node is not None and (root.op == "add" or is_product(root.node))
        return summed and root in self._roles.activations and not self._program.is_broadcast(value, node)

    def _routes(self, selection: Node) -> bool:
        """Whether its indices pick further data, as against being returned or counted."""
        indices = [v for v in selection.outputs if not is_inexact(v)]
        if not indices or _is_over_a_vocabulary(selection):
            return False
        reached = self._program.downstream(indices, self._roles.in_forward_pass)
        return any(is_inexact(v) and v.size > indices[0].size for v in reached)

    def _to_nearest_products(self, seeds: dict[str, list[Value]]) -> dict[Value, str]:
        def passes(reason: str, node: Node) -> bool:
            # A beam search routes among a shortlist of the vocabulary.
            shortlists = node.name in _TOP_K and reason.startswith(_ROUTES) and _is_over_a_vocabulary(node)
            return not (is_product(node) or shortlists) and node not in self._roles.optimizer

        def is_new(value: Value) -> bool:
            return is_inexact(value) and value not in found

        found: dict[Value, str] = {}
        for reason, values in seeds.items():
            reached = self._program.upstream(values, functools.partial(passes, reason), is_new)
            found |= dict.fromkeys(reached, reason)
        return found

    def _convergence_tests(self) -> Iterator[Value]:
        """Noise from any layer can keep a loop from converging, so this search passes products."""

        def passes(node: Node) -> bool:
            checks_nan = node.name == "is_finite" or (node.name == "ne" and node.inputs[0] is node.inputs[1])
            return node.name not in _SELECTIONS and not checks_nan

        for loop in self._program.calls:
            if loop.name == "while":
                inside = {v for body in loop.bodies for v in body.inputs}
                for node, _ in (pair for body in loop.bodies for pair in body.walk()):
                    inside.update(node.outputs, *(body.inputs for body in node.bodies))
                yield from self._program.upstream(loop.bodies[0].outputs, passes, inside.__contains__)


def _negated(exp: Node) -> Node | None:
    """What makes the x of exp(-x)."""
    (operand,) = exp.inputs
    return operand.node.inputs[0].node if operand.node and operand.op == "neg" else None


def _is_over_a_vocabulary(selection: Node) -> bool:
    params = selection.params
    axis = params["axes"][0] if "axes" in params else params.get("dimension", -1)
    return nominal(selection.inputs[0].shape[axis]) > _WIDEST_ROUTER
