"""What a flattened group computes, as plain data. Equal layers have equal formulas, and share a kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ampjax.core.graph import Value
from ampjax.kernels import vocabulary
from ampjax.kernels.group import Axes, Group, Member, is_literal
from ampjax.kernels.spellings import SPELLINGS
from ampjax.kernels.vocabulary import EQUALITIES, REDUCTIONS
from ampjax.operations import operations


class Step(NamedTuple):
    name: str  # An entry of the table, or the reduction of a row.
    operands: tuple[int | str, ...]  # A register, or a literal as its `repr`: -0 is not 0, and NaN is NaN.
    params: tuple[tuple[str, Any], ...]
    rounded_to: Any


class Load(NamedTuple):
    argument: int
    axes: Axes


class Result(NamedTuple):
    register: int
    shape: tuple[int, ...]
    dtype: Any
    axes: Axes  # Where it lies or, for a side output, what it reduces.
    reduction: str = ""  # Of a side output. Its register holds the terms.


@dataclasses.dataclass(frozen=True)
class Formula:
    """Its registers hold the loads, and then the result of each step."""

    loads: tuple[Load, ...]
    steps: tuple[Step, ...]
    results: tuple[Result, ...]

    @classmethod
    def of(cls, group: Group) -> Formula:
        """It maps the group's `inputs` to its `outputs`."""
        loads, inputs, sides, axes = group.loads, group.inputs, group.sides, group.axes
        made = {member.node.output: len(loads) + i for i, member in enumerate(group.members)}
        exact = any(member.node.name in EQUALITIES for member in group.members)

        def operand(value: Value, axes: Axes) -> int | str:
            if is_literal(value):
                literal = np.asarray(value.const, value.dtype).item()
                return repr(bool(literal) if value.dtype.name in vocabulary.MASKS else float(literal))
            return made[value] if value in made else loads.index((value, axes))

        def step(member: Member) -> Step:
            node, operands = member.node, list(map(operand, member.node.inputs, member.reads))
            # Readers inside and outside the kernel must see the same number, and so must a test for equality.
            rounds = exact or node.name == "convert_element_type" or node.output in group.outputs
            dtype = node.output.dtype if rounds and not member.side else None
            if entry := vocabulary.entry_of(node):
                operands, params = vocabulary.arguments(node, operands)
                return Step(entry.name, tuple(operands), tuple(params.items()), dtype)
            return Step(node.name if member.row else "identity", tuple(operands), (), dtype)

        def result(value: Value) -> Result:
            if side := sides.get(value):
                return Result(made[value], value.shape, value.dtype, side.side, side.node.name)
            return Result(made[value], value.shape, value.dtype, axes[value])

        return cls(
            tuple(Load(inputs.index(value), axes) for value, axes in loads),
            tuple(map(step, group.members)),
            tuple(map(result, group.outputs)),
        )

    def __call__(self, loaded: Sequence[Array], as_tile: Callable[[Array], Array]) -> list[Array]:
        """The results, from loads in their stored dtypes. What is the same along the row is a scalar."""
        registers = [
            x.astype(jnp.int32) != 0 if x.dtype == jnp.int8 else x.astype(jnp.float32) for x in loaded
        ]
        for name, operands, params, dtype in self.steps:
            args = [registers[i] if isinstance(i, int) else _literal(i) for i in operands]
            if name in REDUCTIONS:
                x = REDUCTIONS[name].over_axes(as_tile(args[0]))
            else:
                x = SPELLINGS.get(name, operations.get(name).forward)(
                    *jnp.broadcast_arrays(*args), **dict(params)
                )
            registers.append(
                x if dtype is None or x.dtype == jnp.bool else x.astype(dtype).astype(jnp.float32)
            )
        return [registers[result.register] for result in self.results]


def _literal(text: str) -> Array:
    return jnp.asarray(text == "True") if text in ("True", "False") else jnp.asarray(float(text), jnp.float32)
