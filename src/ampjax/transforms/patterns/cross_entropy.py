"""An output projection and the loss after it: whatever takes a log-sum-exp of each token's logits.

The search walks forward from the product. First come the nodes that treat each token alone, and then
the sums, which are linear in what those give. Taking in the sums lets the op form its gradient at once.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ampjax.core import tracing
from ampjax.core.graph import Node, Value
from ampjax.core.primitives import names
from ampjax.ops import float8_dot
from ampjax.ops.cross_entropy import fused_head
from ampjax.ops.fused import FusedOp
from ampjax.policy import Policy
from ampjax.transforms.patterns import proof, routing
from ampjax.transforms.patterns.axes import NoMatch
from ampjax.transforms.patterns.match import Declined, Match, Pattern
from ampjax.transforms.patterns.program import Program
from ampjax.transforms.patterns.proof import is_float
from ampjax.transforms.patterns.token_head import Stages, needed_steps
from ampjax.transforms.patterns.token_rows import Rows

_LARGE = 2**22  # Fewer logits than this take too little memory and time to be worth a loop.
_WORTH_A_BRANCH = 2**25  # A branch makes the host wait for a GPU, which must save more than that.
_MOST_VISITS = 512  # Keeps the search from one product bounded.
_MOST_LOSSES = 4
_MOST_ANCESTORS = 48

_LINEAR = names(
    """add sub neg reduce_sum reshape squeeze transpose broadcast_in_dim slice convert_element_type
    select_n mul div dot_general"""
)


class _Search:
    """The forward nodes that follow from one product, whose operand `side` is taken to be the weight.

    With `joins`, it goes on past a sum with a term from other logits.
    """

    def __init__(self, program: Program, dot: Node, side: int, joins: bool = False):
        self._program, self._dot, self._joins = program, dot, joins
        self.rows = Rows(program, dot, side)
        self._sums: dict[Value, Node] = {}
        self._found = [dot.output]  # In running order.
        self._moving = {dot.output}  # What has a derivative with respect to the logits.
        pending, seen = [(program.order[dot], dot)], {dot}
        while pending and len(seen) < _MOST_VISITS:
            _, node = heapq.heappop(pending)
            if node is dot or self._add(node):
                for user in program.users(node.output, dead=True):
                    if user not in seen and self._is_alongside(user):
                        seen.add(user)
                        heapq.heappush(pending, (program.order[user], user))

    def _is_alongside(self, node: Node) -> bool:
        program = self._program
        if node not in program.real or len(node.outputs) != 1 or node.origin.backward:
            return False
        return program.homes[node.output] is program.homes[self._dot.output]

    def _has(self, value: Value) -> bool:
        return value in self.rows.known or value in self._sums

    def _add(self, node: Node) -> bool:
        if node.name in ("add", "sub") and not self._joins and self._joins_another_loss(node):
            return False
        try:
            if any(x in self._sums for x in node.inputs):
                raise NoMatch
            self.rows.read(node)
        except NoMatch:
            rest = self._after_summing_words(node)
            if not rest and node.name == "dot_general" and any(map(self.rows.has_words, node.inputs)):
                raise  # A hidden layer or attention, of which no report should speak as a loss.
            if not rest and not self._is_linear(node):
                return False
            self._sums[node.output] = rest or node
        self._found.append(node.output)
        if (
            is_float(node.output)
            and node.name != "stop_gradient"
            and not self._moving.isdisjoint(node.inputs)
        ):
            self._moving.add(node.output)
        return True

    def _joins_another_loss(self, node: Node) -> bool:
        """Whether a sum has a term from other logits, as DPO's has. One loss at most may take it in."""
        if not node.output.shape or any(map(self.rows.has_words, node.inputs)):
            return False
        found = [x for x in node.inputs if not self._has(x)]
        for value in itertools.islice(found, _MOST_ANCESTORS):
            if value.op == "exp" and self.rows.words.size in value.shape:
                return True
            if (inside := self._program.inside(value)) is not value:
                found.append(inside)
            elif value.node and value.op != "dot_general":
                found += (x for x in value.node.inputs if is_float(x) and x not in found)
        return False

    def _after_summing_words(self, node: Node) -> Node | None:
        """Of a sum over both words and tokens: the sum over tokens, once the other has been read as a row."""
        side = int(len(node.inputs) == 2 and node.inputs[0] not in self._moving)
        axis = self.rows.word_axis(node.inputs[side])
        if axis is None or node.inputs[side] not in self._moving:
            return None
        if node.name == "reduce_sum" and axis in node.params["axes"]:
            rest = tuple(other - (other > axis) for other in node.params["axes"] if other != axis)
            over_words = functools.partial(lax.reduce_sum, axes=(axis,))
        elif node.name == "dot_general" and axis in node.params["dimension_numbers"][0][side]:
            (lhs, rhs), (lhs_batch, rhs_batch) = node.params["dimension_numbers"]
            i = (lhs, rhs)[side].index(axis)
            batch = (*lhs_batch, *lhs[:i], *lhs[i + 1 :]), (*rhs_batch, *rhs[:i], *rhs[i + 1 :])
            rest = tuple(range(len(lhs_batch), len(batch[0])))
            over_words = functools.partial(lax.dot_general, dimension_numbers=(((lhs[i],), (rhs[i],)), batch))
        else:
            return None
        if not rest or len({x.size for x in node.inputs}) > 1:
            return None
        nodes: list[Node] = []
        with routing.tracing_at(node.origin, node.inputs):
            tracing.splice(lambda *xs: lax.reduce_sum(over_words(*xs), rest), node.inputs, node.origin, nodes)
        self.rows.read(nodes[0])
        return dataclasses.replace(nodes[1], outputs=node.outputs)

    def _is_linear(self, node: Node) -> bool:
        own = [x for x in node.inputs if self._has(x)]
        if node.name not in _LINEAR or not is_float(node.output) or any(map(self.rows.has_words, own)):
            return False
        if node.name in ("mul", "div", "dot_general") and len(own) > 1:
            return False
        return self._moving.issuperset(own) and not (node.name == "div" and self._has(node.inputs[1]))

    def _ancestors(self, values: Iterable[Value]) -> set[Value]:
        found = set(values)
        for value in reversed(self._found[1:]):
            if value in found and value.node:
                found.update(filter(self._has, value.node.inputs))
        return found

    def _readers(self, value: Value) -> list[Node]:
        """The live nodes that read a value, but for the backward pass and what remat recomputes for it."""
        users = self._program.users(value)
        return [n for n in users if not n.origin or not (n.origin.backward or n.origin.recomputed)]

    def _is_loss(self, value: Value) -> bool:
        steps = needed_steps(self.rows, self._ancestors([value]) & self.rows.known.keys())
        return {"exp", "reduce_sum", "log"} <= {step.name for step in steps}

    def losses(self) -> Iterator[Value]:
        """The values through which every derivative might flow, likeliest first."""
        ends = dict.fromkeys(v for v in self._found if v in self._moving and not self.rows.has_words(v))
        for value in self._moving:
            residual = self._program.users(value) and not self._readers(value)
            for used in [value] if residual or not value.node else value.node.inputs:
                ends.pop(used, None)
        losses = sorted(filter(self._is_loss, ends), key=lambda v: (v.size > 1, -len(self._ancestors([v]))))
        for loss in losses:
            chain = [loss]
            while (node := self._sums.get(chain[-1])) and len(own := [*filter(self._has, node.inputs)]) == 1:
                if own[0].shape != loss.shape:
                    break
                chain += own
            # A mean keeps its division, so that if every token is ignored, the gradient is what it was.
            if len(chain) > 1 and chain[-2].op == "div":
                yield chain[-2]
            yield chain[-1]

    def by_products(self, loss: Value) -> list[Value]:
        """The other values that the program needs, and that cannot be had without the logits."""
        needed: set[Value] = set()
        for value in reversed(self._found):
            if any(self._needs(node, needed) for node in self._readers(value)):
                needed.add(value)
        per_token = [v for v in self._found if not self.rows.has_words(v) and v.node]
        reductions = [v for v in per_token if v.node and any(map(self.rows.has_words, v.node.inputs))]
        inside = self._ancestors([loss, *needed.intersection(reductions)])
        views = self._program.views
        extras = {
            views[v].term: v
            for v in reversed(per_token)
            if v in inside
            and any(self._needs(n, needed) and inside.isdisjoint(n.outputs) for n in self._readers(v))
        }
        extras.pop(views[loss].term, None)
        return list(extras.values())

    def _needs(self, reader: Node, needed: set[Value]) -> bool:
        return not reader.outputs or not self._has(reader.output) or reader.output in needed

    def match(self, loss: Value, policy: Policy) -> Match:
        dot, rows = self._dot, self.rows
        extras = self.by_products(loss)
        stages = Stages(rows, self._sums, [loss, *extras])
        tokens, words, depth = math.prod(t.size for t in rows.tokens), rows.words.size, rows.depth[0].size
        summary = f"the loss on {tokens} x {words} logits"
        if policy.fuse == "auto" and tokens * words < _LARGE:
            raise Declined(f"{summary} is too small to gain from chunks")
        # A loop or a vmap would stack the weight's gradient, where it used to stack the logits.
        unstacked = dot.origin.differentiated and not self._program.homes[dot.output].loops
        if policy.fuse == "auto" and tokens < depth and not unstacked:
            raise Declined(f"{summary} needs less memory than its weight's gradient")
        written, precision = jnp.result_type(*(x.dtype for x in dot.inputs)), dot.params["precision"]
        lowerable = written == jnp.float32 and precision in (None, (lax.Precision.DEFAULT,) * 2)
        one_pass = not loss.shape
        always = policy.fuse is True
        softmax = stages.softmax() if always or tokens * words >= _WORTH_A_BRANCH else None
        # Two matmuls gain, for one more read of the logits and a narrow copy of the weight.
        gains = always or float8_dot.pays(2 * tokens * words * depth, 2 * tokens * words + 5 * words * depth)
        float8 = (
            bool(softmax)
            and policy.matmul == "float8"
            and policy.dtype == jnp.bfloat16
            and lowerable
            and gains
        )
        float8 &= float8_dot.device_has_float8() and depth % float8_dot.ALIGNMENT == 0
        how = "forms its gradient in the same pass" if one_pass else "recomputes them for its gradient"
        how += ", in float8 where it would be half" * float8

        def op(dtype: Any) -> FusedOp:
            narrow = float8 and dtype is not None
            return fused_head(
                stages.head(softmax, one_pass, written if dtype is None else dtype, precision, narrow)
            )

        return Match(
            inputs=stages.inputs,
            output=loss,
            extras=extras,
            hidden=[dot.output],
            reason=f"{summary} runs in chunks, and {how}",
            op=op,
            trusted=frozenset(rows.trusted),
            operands=(0, 1) if lowerable else (),
            weights=(1,),
            width=min(depth, words),
            multiply_adds=tokens * words * depth,
        )


def _is_proved(program: Program, match: Match) -> bool:
    region = proof.region_of(program, match)
    with contextlib.suppress(Declined):
        passes = proof.backward_passes(program, region)
        proof.check_hidden_values_die(program, match, region, passes)
        return bool(passes or program.users(match.output))
    return False


def _first_proved(program: Program, search: _Search, losses: list[Value], policy: Policy) -> Match | None:
    matches = (search.match(loss, policy) for loss in losses)
    return next((match for match in matches if _is_proved(program, match)), None)


def _losses(search: _Search) -> list[Value]:
    return list(dict.fromkeys(search.losses()))[:_MOST_LOSSES]


def _match(program: Program, dot: Node, policy: Policy) -> Match | None:
    if dot.origin.backward or not all(
        is_float(x) and x.dtype.itemsize > 1 and x.size and not any(map(jax.export.is_symbolic_dim, x.shape))
        for x in dot.inputs
    ):
        return None
    for side in (1, 0):
        with contextlib.suppress(NoMatch):
            search = _Search(program, dot, side)
            if not (losses := _losses(search)):
                continue
            if dot.origin.differentiated and len(losses) > 1:  # Only the backward pass can tell.
                if proved := _first_proved(program, search, losses, policy):
                    return proved
                joined = _Search(program, dot, side, joins=True)
                if proved := _first_proved(program, joined, _losses(joined), policy):
                    return proved
            live = [loss for loss in losses if program.users(loss)]
            return search.match((losses if dot.origin.differentiated else live or losses)[0], policy)
    return None


CROSS_ENTROPY = Pattern("cross_entropy", frozenset({"dot_general"}), _match)
