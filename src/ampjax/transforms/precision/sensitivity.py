"""Which values must not be rounded, judged by where they go."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import jax.numpy as jnp

from ampjax.core import calls
from ampjax.core.graph import Node, Value, nominal
from ampjax.core.primitives import contraction, names
from ampjax.transforms.precision.program import COPIES, Program, is_float, is_product, operands
from ampjax.transforms.precision.roles import Roles

# An absolute error in the operand is an error of the same size in the result, however large the operand.
_PERIODIC = names("sin cos tan sinpi cospi tanpi rem")
_STEPS = names("floor ceil round")
_SOLVERS = names(
    """cholesky cholesky_update eig eigh geqrf geqp3 hessenberg lu qr schur svd triangular_solve
    tridiagonal tridiagonal_solve custom_linear_solve"""
)
_EXPONENTIALS = names("exp exp2 cumlogsumexp sinh cosh")
_SELECTIONS = names("argmax argmin top_k approx_top_k sort")
_SUMS = names("add sub add_any neg")
_SQUARES = names("mul square integer_pow")

# A selection among more than this is over a vocabulary, where float32 would cost too much.
_WIDEST_ROUTER = 1024


class Sensitivity:
    """`exact` values need a float32 product, `wide` ones a float32 result. Each maps to its reason."""

    def __init__(self, program: Program, roles: Roles):
        self._program, self._roles = program, roles
        exact: dict[str, list[Value]] = defaultdict(list)
        wide: dict[str, list[Value]] = defaultdict(list)
        for node in filter(roles.in_forward_pass, program.nodes):
            if not any(map(is_float, node.inputs)):
                continue
            if reason := self._needs_exact_operand(node):
                exact[reason] += node.inputs
            elif reason := self._needs_wide_operand(node):
                wide[reason] += node.inputs
        self.exact = self._to_nearest_products(exact)
        self.exact |= dict.fromkeys(self._convergence_tests(), "a loop's convergence test depends on it")
        self.exact |= dict.fromkeys(self._linear_recurrences(), "its error compounds in a linear recurrence")
        self.exact |= dict.fromkeys(self._cancellations(), "it cancels against sums over its own operands")
        for product in roles.forward_products:
            if reason := self.exact.get(product.output):
                wide[reason] += operands(product)
        self.wide = self._to_nearest_products(wide) | self.exact
        self.counts = set(self._counts())

    def _needs_exact_operand(self, node: Node) -> str | None:
        if node.name in _PERIODIC:
            return f"it is a phase, passed to {node.name}"
        to_index = node.name == "convert_element_type" and jnp.issubdtype(node.output.dtype, jnp.integer)
        if node.name in _STEPS or to_index:
            return "it is rounded to a whole number"
        if node.name in _SOLVERS:
            return f"it goes into a solver ({node.name})"
        if node.name in _SELECTIONS and self._routes(node):
            return f"it routes data, through {node.name}"
        return None

    def _needs_wide_operand(self, node: Node) -> str | None:
        if node.name in _EXPONENTIALS and not self._is_softplus_tail(node):
            return "it goes into an exponential, such as a softmax"
        if node.name in _SELECTIONS or node.name == "fft":
            return f"it goes into {node.name}"
        if node.name == "sub" and all(self._is_sum_of_products(v, node) for v in node.inputs):
            return "it is subtracted from a similar value"
        return None

    def _is_softplus_tail(self, exp: Node) -> bool:
        """exp(-|x|) shrinks faster than the error of x grows."""
        operand = exp.inputs[0].node
        return operand is not None and operand.name == "neg" and operand.inputs[0].op == "abs"

    def _is_sum_of_products(self, value: Value, node: Node) -> bool:
        root = self._program.root(value, COPIES)
        summed = root.node is not None and (root.op == "add" or is_product(root.node))
        return summed and root in self._roles.activations and not self._program.is_broadcast(value, node)

    def _routes(self, selection: Node) -> bool:
        """Whether its indices pick further data, as against being returned or counted."""
        indices = [v for v in selection.outputs if not is_float(v)]
        if not indices:
            return False
        params, scores = selection.params, selection.inputs[0]
        axis = params["axes"][0] if "axes" in params else params.get("dimension", -1)
        if nominal(scores.shape[axis]) > _WIDEST_ROUTER:
            return False
        reached = self._program.downstream(indices, self._roles.in_forward_pass)
        return any(is_float(v) and v.size > indices[0].size for v in reached)

    def _to_nearest_products(self, seeds: dict[str, list[Value]]) -> dict[Value, str]:
        def passes(node: Node) -> bool:
            return not is_product(node) and self._roles.in_forward_pass(node)

        def is_new(value: Value) -> bool:
            return is_float(value) and value not in found

        found: dict[Value, str] = {}
        for reason, values in seeds.items():
            reached = self._program.upstream(values, passes, is_new)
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

    def _linear_recurrences(self) -> Iterator[Value]:
        """Results of products that map a loop's state to itself with nothing to squash the error."""
        program = self._program

        def linear(node: Node) -> bool:
            scales = node.name in ("mul", "div") and any(program.is_broadcast(v, node) for v in node.inputs)
            return scales or node.name in _SUMS or node.name in COPIES

        def one_iteration(value: Value) -> bool:
            return value not in program.carried

        for loop in filter(self._roles.in_forward_pass, program.calls):
            for before, after in calls.loop_state(loop):
                feeding = program.upstream([after], linear, one_iteration)
                if found := [v.node for v in feeding if v.node and v.op == "dot_general"]:
                    state = set(program.downstream([before], linear, one_iteration))
                    yield from (dot.output for dot in found if not state.isdisjoint(dot.inputs))

    def _cancellations(self) -> Iterator[Value]:
        """Results such as the middle term of |a|² - 2ab + |b|², or the first of E[xy] - E[x]E[y]."""
        for dot in self._roles.forward_products:
            if dot.name == "dot_general":
                roots = {self._program.root(v) for v in dot.inputs}
                terms = (term for total in self._sums_with(dot.output) for term in total.inputs)
                if any(self._is_statistic(term, roots) for term in terms):
                    yield dot.output

    def _sums_with(self, value: Value, depth: int = 2) -> Iterator[Node]:
        """The additions that a multiple of `value` takes part in, and those just before and after."""
        for node in self._program.consumers(value, COPIES | names("mul div neg")):
            if node.name in ("add", "sub") and self._roles.in_forward_pass(node):
                yield node
                yield from (v.node for v in node.inputs if v.node and v.op in ("add", "sub"))
                if depth > 1:
                    yield from self._sums_with(node.output, depth - 1)

    def _is_statistic(self, value: Value, of: set[Value]) -> bool:
        """Whether a value is built only of constants and of sums over `of` or their squares."""
        program, summed, pending = self._program, False, [value]
        while pending:
            root = program.root(pending.pop())
            node = program.producer(root)
            if root.const is not None:
                continue
            if node is None:
                return False
            if node.name == "reduce_sum":
                inner = program.root(node.inputs[0])
                factors = inner.node.inputs if inner.node and inner.op in _SQUARES else [inner]
                if inner not in of and any(program.root(v) not in of for v in factors):
                    return False
                summed = True
            elif node.name in _SQUARES or node.name in ("div", "neg") or _is_outer_product(node):
                pending += dict.fromkeys(node.inputs)
            else:
                return False
        return summed

    def _counts(self) -> Iterator[Value]:
        """Whole numbers held as floats (positions, timesteps, pixel coordinates): half has 8 or 11 bits."""
        program = self._program

        def is_source(node: Node) -> bool:
            if node.name == "iota":
                return is_float(node.output)
            if node.name != "convert_element_type" or not is_float(node.output):
                return False
            source = program.root(node.inputs[0])
            return jnp.issubdtype(source.dtype, jnp.integer) and source.dtype.itemsize > 1 and source.size > 1

        def keeps_magnitude(node: Node) -> bool:
            return node.name in COPIES or node.name in _SUMS

        seeds = [node.output for node in program.nodes if is_source(node)]
        return program.downstream(seeds, keeps_magnitude, lambda v: v not in self._roles.activations)


def _is_outer_product(node: Node) -> bool:
    return node.name == "dot_general" and contraction(node) == 1
