"""Carries out a plan: retypes values, inserts casts and narrows products."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from ampjax.core import calls
from ampjax.core.fused import FusedProduct, HalfProduct
from ampjax.core.graph import Graph, Macro, Node, Value
from ampjax.core.origin import Origin
from ampjax.core.primitives import ELEMENTWISE
from ampjax.core.tracing import from_jaxpr
from ampjax.core.walker import evaluate
from ampjax.ops.cpu_dot import bind_fenced
from ampjax.ops.float8_dot import FLOAT8_BACKWARD, FLOAT8_FORWARD
from ampjax.ops.product import Operand, Product
from ampjax.ops.scaling import lacks_range
from ampjax.policy import Level, Policy
from ampjax.transforms.context import Context
from ampjax.transforms.patterns import rectifiers
from ampjax.transforms.precision.bias_gradients import broadcast_and_cast
from ampjax.transforms.precision.early_casts import cast_before_loop, cast_on_its_mesh, gather_in_half
from ampjax.transforms.precision.forms import Form
from ampjax.transforms.precision.plan import Plan
from ampjax.transforms.precision.program import COPIES, F32, operand_positions, operands
from ampjax.transforms.precision.storage import BF16, RETYPABLE_CALLS
from ampjax.transforms.precision.weight_reads import is_faster_uncast

_GATHERS = frozenset(
    {"all_gather", "all_gather_invariant", "all_gather_reduced", "reshard", "sharding_constraint"}
)


def apply(plan: Plan, context: Context, in_rule: bool = False) -> None:
    context.decisions.extend(plan.decisions())
    for call in plan.program.calls:
        if call.name in calls.CUSTOM_DERIVATIVES and _may_narrow_rules(plan, call):
            call.rewrite_rule = functools.partial(_rewrite_rule, context.policy, plan.program.origin[call])
    # A loop constant in a rule may be a tangent, and nothing nonlinear may touch those.
    _Rewriter(plan, hoists=not in_rule).rewrite(plan.program.graph)


def _may_narrow_rules(plan: Plan, call: Node) -> bool:
    """A rule is analysed alone, so it stays as written if anything round its call asks for float32."""
    inside = [node for node, _ in call.bodies[0].walk()]
    choices = [plan.forms[node] for node in inside if node in plan.forms]
    return not (
        call in plan.user.wide
        or any(choice.form == Form.FLOAT32 and not choice.for_speed for choice in choices)
        or any(v in plan.sensitivity.exact for v in call.outputs)
        or any(v in plan.user.kept_values for v in call.inputs)
    )


def _rewrite_rule(policy: Policy, call: Origin, graph: Graph, kind: str) -> None:
    if kind == "bwd":
        call = dataclasses.replace(call, name_stack=call.name_stack.transform("transpose"))
    context = Context(policy)
    rectifiers.apply(graph, policy, call)
    apply(Plan(graph, context, call), context, in_rule=True)


class _Rewriter:
    def __init__(self, plan: Plan, hoists: bool):
        self._plan, self._stored = plan, plan.storage.stored
        self._traced = {value: value.aval for value in self._stored}
        self._products = {node: self._narrowed(node) for node in plan.forms if plan.is_half(node)}
        loops = [call for call in plan.program.calls if hoists and call.name in calls.LOOPS]
        self._early_casts = {loop: self._constants_to_cast(loop) for loop in loops}
        for node in plan.program.nodes:
            in_float32 = (
                node.name in _GATHERS and node.output not in self._stored and node not in plan.user.wide
            )
            if in_float32 and (dtype := self._only_read_in(node.output)) is not None:
                gather = functools.partial(node.primitive.bind, **node.params)
                node.primitive, node.params = Macro(node.name, gather_in_half(dtype, gather)), {}
        self._cast_slices_before_remat()
        for value, dtype in self._stored.items():
            value.aval = value.aval.update(dtype=dtype, weak_type=False)

    def _cast_slices_before_remat(self) -> None:
        """remat's barrier would make XLA copy a scan's slice of the weights in float32, and then cast it."""
        program = self._plan.program
        for call in program.calls:
            if call.name != "remat2" or not call.params["differentiated"] or not program.enclosing[call]:
                continue
            scan = program.enclosing[call][-1]
            fixed = scan.params["num_consts"] + scan.params["num_carry"] if scan.name == "scan" else None
            slices = set(scan.bodies[0].inputs[fixed:]) if fixed is not None else ()
            for outside, inside in zip(call.inputs, call.bodies[0].inputs, strict=True):
                if outside in slices and inside not in self._stored and self._only_read_in(inside) == BF16:
                    self._traced[inside], self._stored[inside] = inside.aval, BF16

    def rewrite(self, graph: Graph, results: Sequence[Any] | None = None, call: Node | None = None) -> None:
        """Rewrites a graph so that it returns the types `results`, by default those it was traced with."""
        nodes, casts = [], dict[tuple[Value, Any], Value]()

        def cast(value: Value, aval: Any, origin: Origin) -> Value:
            if value.dtype == getattr(aval, "dtype", None) or value.dtype is None:
                return value
            if (value, aval) not in casts:
                nodes.append(_cast_node(value, aval, origin))
                casts[value, aval] = nodes[-1].output
            return casts[value, aval]

        for node in graph.nodes:
            node.inputs = [cast(v, aval, node.origin) for v, aval in self._input_types(node)]
            if node.bodies:
                self._rewrite_call(node, nodes)
            elif node in self._products:
                node.primitive, node.params = self._products[node]
            elif node in self._plan.storage.half_ops:
                _retype_params(node, self._plan.storage.half_ops[node])
            else:
                nodes.append(node)
                nodes.extend(self._round_outputs(node))
                continue
            nodes.append(node)
        results = results or [self._traced.get(v, v.aval) for v in graph.outputs]
        for i, (value, aval) in enumerate(zip(graph.outputs, results, strict=True)):
            if near := value.node or call:
                graph.outputs[i] = cast(value, aval, near.origin)
        graph.nodes = nodes

    def _input_types(self, node: Node) -> list[tuple[Value, Any]]:
        """Each input of a node, with the type in which the node takes it."""
        types = [self._traced.get(v, v.aval) for v in node.inputs]
        if node.name in RETYPABLE_CALLS:
            inside = node.bodies[0].inputs
            types = [
                t.update(dtype=x.dtype, weak_type=False) if x in self._stored else t
                for t, x in zip(types, inside, strict=True)
            ]
        elif node in self._products:
            dtype = self._plan.program.policy[node].dtype
            # Both passes share one cast, and so one all-gather. Otherwise the product casts for itself,
            # to keep the gradient in float32.
            for i in operand_positions(node):
                shares = node in self._plan.program.differentiated or self._rounds_anyway(
                    node, node.inputs[i]
                )
                if (shares and types[i].dtype == F32 and not lacks_range(dtype)) or node.inputs[
                    i
                ].dtype == dtype:
                    types[i] = types[i].update(dtype=dtype, weak_type=False)
        elif (dtype := self._plan.storage.half_ops.get(node)) is not None:
            types = [self._half_type(v, t, node, dtype) for v, t in zip(node.inputs, types, strict=True)]
        return list(zip(node.inputs, types, strict=True))

    def _rounds_anyway(self, product: Node, operand: Value) -> bool:
        """Whether an activation's only gradient comes rounded from this product."""
        plan = self._plan
        only_reader = plan.program.users[operand] == [product] and operand in plan.roles.activations
        return only_reader and product.name != "conv_general_dilated" and product not in plan.float8

    def _half_type(self, value: Value, traced: Any, node: Node, dtype: Any) -> Any:
        if traced.dtype != F32:
            return traced
        if node.name in ELEMENTWISE and value.const is None:
            traced = node.output.aval  # Broadcast before the cast, so that a gradient is summed in float32.
        return traced.update(dtype=dtype, weak_type=False)

    def _round_outputs(self, node: Node) -> list[Node]:
        """Casts, for the results of a float32 node that are stored in half."""
        casts = []
        for i, value in enumerate(node.outputs):
            if value in self._stored:
                node.outputs[i] = Value(self._traced[value], node)
                value.node = _cast_node(node.outputs[i], value.aval, node.origin)
                value.node.outputs = [value]
                casts.append(value.node)
        return casts

    def _rewrite_call(self, call: Node, nodes: list[Node]) -> None:
        for body in call.bodies:
            results = None
            if call.name in RETYPABLE_CALLS:
                results = [
                    self._traced.get(inner, inner.aval).update(dtype=outer.dtype, weak_type=False)
                    if outer in self._stored
                    else self._traced.get(inner, inner.aval)
                    for inner, outer in zip(body.outputs, call.outputs, strict=True)
                ]
            self.rewrite(body, results, call)
        for inside, dtype in self._early_casts.get(call, {}).items():
            cast_before_loop(call, inside, dtype, nodes)

    def _constants_to_cast(self, loop: Node) -> dict[Value, Any]:
        """The constants of a loop that need not be cast on each iteration."""
        found = {inside: self._only_read_in(inside) for _, inside in calls.loop_constants(loop)}
        plan = self._plan
        return {v: dtype for v, dtype in found.items() if dtype is not None and not is_faster_uncast(plan, v)}

    def _only_read_in(self, value: Value) -> Any:
        """The half dtype that every reader of a float32 value rounds it to, if there is one."""
        plan, program = self._plan, self._plan.program
        copies = set(program.downstream([value], lambda node: node.name in COPIES))
        readers = program.consumers(value)
        dtypes = {program.policy[node].dtype for node in readers}
        escapes = not (copies.isdisjoint(program.graph.outputs) and copies.isdisjoint(program.carried))
        if value.dtype != F32 or value in plan.roles.cotangents or escapes or len(dtypes) != 1:
            return None
        narrowed = all(
            node in self._products and copies.intersection(node.inputs) <= set(operands(node))
            for node in readers
        )
        return dtypes.pop() if narrowed else None

    def _narrowed(self, node: Node) -> tuple[Any, dict[str, Any]]:
        """The primitive and parameters of a product with half operands."""
        plan, policy = self._plan, self._plan.program.policy[node]
        dtypes = tuple(self._stored.get(v, v.dtype) for v in node.outputs)
        if isinstance(node.primitive, FusedProduct):
            fn = functools.partial(_with_result_dtypes, node.primitive.fn, dtypes)
            return dataclasses.replace(node.primitive, fn=fn), {**node.params, "dtype": policy.dtype}
        if policy.level == Level.O3 and node not in plan.float8:
            all_half = functools.partial(_all_half, node.primitive, policy.dtype, **node.params)
            return Macro(node.name, self._padded(node, all_half, dtypes[0])), {}
        cotangents = [False, False]
        if node in plan.program.backward:
            # The backward pass reverses a filter, which does not make that a cotangent.
            read = map(plan.program.root, node.inputs) if "conv" in node.name else operands(node)
            cotangents = [v in plan.roles.cotangents for v in read]
            cotangents = cotangents if any(cotangents) else [True, True]  # It is an argument: either one.
        plain, cotangent = None, policy.dtype if lacks_range(policy.dtype) else None
        if node in plan.float8:
            plain, cotangent = FLOAT8_FORWARD, FLOAT8_BACKWARD
        roles = [
            Operand(cotangent if is_cotangent else plain, plan.forms.rounds_gradient(node, value))
            for is_cotangent, value in zip(cotangents, operands(node), strict=True)
        ]
        product = Product.of(node, policy.dtype, plan.forms[node].form == Form.HALF, roles)
        return HalfProduct("half_product", self._padded(node, product, dtypes[0]), product), {}

    def _padded(self, node: Node, product: Callable[..., Any], dtype: Any) -> Callable[..., list[Any]]:
        run = self._plan.paddings[node].wrap(product) if node in self._plan.paddings else product
        return lambda *args: [run(*args).astype(dtype)]


def _cast_node(value: Value, aval: Any, origin: Origin) -> Node:
    if value.shape != aval.shape:
        return Node.of(_BROADCAST_AND_CAST, [value], [aval], origin, aval=aval)
    if not (mesh := value.aval.sharding.mesh).empty:
        with origin.context.manager:
            if mesh != jax.sharding.get_abstract_mesh():
                return Node.of(_CAST_ON_ITS_MESH, [value], [aval], origin, dtype=aval.dtype)
    params = {"new_dtype": aval.dtype, "weak_type": aval.weak_type, "sharding": None}
    return Node.of(lax.convert_element_type_p, [value], [aval], origin, **params)


_CAST_ON_ITS_MESH = Macro("cast_on_its_mesh", lambda x, dtype: [cast_on_its_mesh(x, dtype)])
_BROADCAST_AND_CAST = Macro("broadcast_and_cast", lambda x, aval: [broadcast_and_cast(x, aval)])


def _with_result_dtypes(fn: Any, dtypes: Sequence[Any], /, *args: Any, **params: Any) -> list[Any]:
    return [x if x.dtype == d else x.astype(d) for x, d in zip(fn(*args, **params), dtypes, strict=True)]


def _all_half(primitive: Any, dtype: Any, /, lhs: Any, rhs: Any, *rest: Any, **params: Any) -> Any:
    lhs, rhs = (lax.convert_element_type(x, dtype) for x in (lhs, rhs))
    return bind_fenced(primitive, lhs, rhs, *rest, **{**params, "preferred_element_type": dtype})


def _retype_params(node: Node, dtype: Any) -> None:
    """Updates the parameters that name float32, for a node that now runs in half."""
    if node.name == "convert_element_type":
        node.params = {**node.params, "new_dtype": dtype, "weak_type": False}
    elif (combiner := node.params.get("update_jaxpr")) is not None:
        scalars = [v.aval.update(dtype=dtype) for v in combiner.invars]
        retraced = jax.make_jaxpr(lambda *args: evaluate(from_jaxpr(combiner), args))(*scalars)
        node.params = {**node.params, "update_jaxpr": retraced}
