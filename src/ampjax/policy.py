"""What the user asked for: levels, op lists, options and scopes."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import enum
import functools
import textwrap
import threading
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from ampjax.core import primitives
from ampjax.core.origin import Origin

Ops = str | Primitive | Iterable[str | Primitive]


class Level(enum.StrEnum):
    """How much runs in half precision.

    >>> Level("O2") is Level.O2
    True
    """

    O0 = "O0"  # Nothing.
    O1 = "O1"  # Matmuls and convolutions.
    O2 = "O2"  # Those, and what is stored between them.
    O3 = "O3"  # Everything, with no analysis.


_ALIASES = {"matmul": "dot_general", "conv": "conv_general_dilated", "ragged_dot": "ragged_dot_general"}
_NO_HALF_VERSION = primitives.names(
    """cholesky cholesky_update eig eigh geqrf geqp3 hessenberg householder_product lu ormqr qr schur svd
    symmetric_product triangular_solve tridiagonal tridiagonal_solve custom_linear_solve fft"""
)


def _op_names(option: str, ops: Ops) -> frozenset[str]:
    """Primitive names from what a user may write: one or several names, aliases or primitives."""
    known = primitives.known_names() | _NO_HALF_VERSION
    found = set()
    for op in [ops] if isinstance(ops, str) or not isinstance(ops, Iterable) else ops:
        if isinstance(op, Primitive):
            found.add(op.name)
        elif not isinstance(op, str):
            raise TypeError(
                f"{option}= takes names of primitives such as 'exp', or primitives such as jax.lax.exp_p, "
                f"but got {op!r}."
            )
        elif spellings := {_ALIASES.get(op, op), op.replace("_", "-")} & known:
            found |= spellings - {"ragged_dot"}
        else:
            near = difflib.get_close_matches(op, sorted(known | set(_ALIASES)), n=1)
            hint = f"Did you mean {near[0]!r}?" if near else "Valid names include 'matmul', 'conv' and 'exp'."
            if any(callable(getattr(module, op, None)) for module in (jax.nn, jnp)):
                hint = f"{op} is made of primitives: put amp_scope round the call, or name those."
            raise ValueError(
                f"{option}= names {op!r}, which is not a JAX primitive. {hint} "
                "jax.make_jaxpr shows the primitives of a function."
            )
    return frozenset(found)


def _allow_and_block(allow: Ops, block: Ops) -> tuple[frozenset[str], frozenset[str]]:
    allowed, blocked = _op_names("allow", allow), _op_names("block", block)
    if both := allowed & blocked:
        raise ValueError(f"{sorted(both)} cannot be in both allow= and block=. Keep each in one of them.")
    return allowed, blocked


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class OpLists:
    """Which primitives run in half (`allow`), in float32 (`block`), or have no half version.

    A set that is not given is the default one. Editing gives a new value, to pass as `lists=`.

    >>> lists = OpLists().edit(allow=["exp"], unsupported=["conv"])
    >>> "exp" in lists.allow, "exp" in lists.block, "exp" in OpLists().block
    (True, False, True)
    """

    allow: frozenset[str]
    block: frozenset[str]
    unsupported: frozenset[str]

    def __init__(self, allow: Ops | None = None, block: Ops | None = None, unsupported: Ops | None = None):
        allowed, blocked = _allow_and_block(allow or (), block or ())
        if allow is None:
            allowed = primitives.PRODUCTS - blocked
        if block is None:
            blocked = (primitives.TRANSCENDENTALS | primitives.SUMS) - allowed
        no_half = _NO_HALF_VERSION if unsupported is None else _op_names("unsupported", unsupported)
        self._fill(allowed, blocked, no_half)

    def _fill(self, *sets: frozenset[str]) -> OpLists:
        for field, ops in zip(dataclasses.fields(self), sets, strict=True):
            object.__setattr__(self, field.name, ops)
        return self

    def edit(self, *, allow: Ops = (), block: Ops = (), unsupported: Ops = (), remove: Ops = ()) -> OpLists:
        """A copy with ops moved into a list, or taken out of all three by `remove`."""
        return self._moved(
            *_allow_and_block(allow, block),
            _op_names("unsupported", unsupported),
            _op_names("remove", remove),
        )

    def _moved(
        self,
        allow: frozenset[str],
        block: frozenset[str],
        unsupported: frozenset[str] = frozenset(),
        remove: frozenset[str] = frozenset(),
    ) -> OpLists:
        return object.__new__(OpLists)._fill(
            self.allow - remove - block | allow,
            self.block - remove - allow | block,
            self.unsupported - remove | unsupported,
        )

    def __repr__(self) -> str:
        lines = (f"{name}={sorted(ops)}," for name, ops in vars(self).items())
        wrapped = (textwrap.fill(x, 100, initial_indent=" " * 4, subsequent_indent=" " * 8) for x in lines)
        return "\n".join(["OpLists(", *wrapped, ")"])


DEFAULT_LISTS = OpLists()


def one_of(option: str, value: Any, choices: tuple[Any, ...]) -> Any:
    """`value`, if it is among the `choices` of an option."""
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"{option}= must be one of {', '.join(map(repr, choices))}, but got {value!r}.")
    return value


def half_dtype(dtype: Any) -> Any:
    """bfloat16 or float16, from its name or from any spelling of the dtype."""
    with contextlib.suppress(TypeError):
        dtype = dtype if isinstance(dtype, str) or dtype is None else jnp.dtype(dtype).name
    return jnp.dtype(one_of("dtype", dtype, ("bfloat16", "float16")))


@dataclasses.dataclass(frozen=True)
class Overrides:
    """The fields that a decorator or a scope names."""

    level: Level | None = None
    dtype: Any = None
    allow: frozenset[str] = frozenset()
    block: frozenset[str] = frozenset()
    lists: OpLists | None = None
    is_fused_op: bool | None = None

    @classmethod
    def parse(cls, level: Any, dtype: Any, allow: Ops, block: Ops, lists: OpLists | None) -> Overrides:
        if not isinstance(lists, OpLists | None):
            raise TypeError(f"lists= takes an OpLists, such as OpLists().edit(...), but got {lists!r}.")
        allowed, blocked = _allow_and_block(allow, block)
        if stuck := allowed & (lists or DEFAULT_LISTS).unsupported:
            warnings.warn(
                f"allow= names {sorted(stuck)}, which the unsupported list keeps in float32. "
                "To change that list, pass lists=OpLists().edit(remove=...).",
                stacklevel=4,
            )
        level = None if level is None else Level(one_of("level", level, tuple(x.value for x in Level)))
        return cls(level, None if dtype is None else half_dtype(dtype), allowed, blocked, lists)


class _Mark(str):
    """A name-stack entry that carries overrides.

    Equations keep their name stack through every transformation, so a mark also reaches the
    backward pass. Its text spells out the overrides, since JAX compares marks as text.
    """

    overrides: Overrides | None

    @classmethod
    def of(cls, overrides: Overrides) -> _Mark:
        fields = {k: v for k, v in vars(overrides).items() if v is not None and v != frozenset()}
        if lists := fields.pop("lists", None):
            fields |= {f"lists.{k}": ops ^ getattr(DEFAULT_LISTS, k) for k, ops in vars(lists).items()}
        spelled = (f"{k}={'+'.join(sorted(v)) if isinstance(v, frozenset) else v}" for k, v in fields.items())
        mark = cls(f"amp_scope[{','.join(spelled)}]")
        mark.overrides = overrides
        return mark


# Round what a decorated function emits, so that another one round it leaves those choices alone.
DECIDED = _Mark("amp")
DECIDED.overrides = None


def user_scopes(origin: Origin) -> tuple[str, ...]:
    """The name scopes of an equation, without ampjax's own marks."""
    return tuple(scope for scope in origin.scopes if not isinstance(scope, _Mark))


@dataclasses.dataclass(frozen=True)
class Policy:
    """Every option, validated. `at` gives the policy of one equation."""

    level: Level = Level.O1
    dtype: Any = jnp.dtype("bfloat16")  # noqa: RUF009
    allow: frozenset[str] = frozenset()
    block: frozenset[str] = frozenset()
    base_lists: OpLists = DEFAULT_LISTS
    keep_f32: tuple[str, ...] = ()
    layout: str | None = "auto"
    fuse: str | bool = "auto"
    matmul: str | None = None
    layout_alone: bool = False  # The user asked for the layout pass itself, so "auto" acts at O0.
    may_measure: bool = True  # False while explaining, which reads the tuning cache and runs nothing.
    is_fused_op: bool = False  # The plain version of an op that the user called for its fused one.
    decided: bool = False  # Inside another decorated function, whose choices stand.

    def overridden(self, new: Overrides | None) -> Policy:
        if self.decided:
            return self
        if new is None:
            return dataclasses.replace(
                self, level=Level.O0, layout=None, fuse=False, is_fused_op=False, decided=True
            )
        return dataclasses.replace(
            self,
            level=new.level or self.level,
            dtype=self.dtype if new.dtype is None else new.dtype,
            allow=self.allow - new.block | new.allow,
            block=self.block - new.allow | new.block,
            base_lists=new.lists or self.base_lists,
            is_fused_op=new.is_fused_op or self.is_fused_op,
        )

    def at(self, origin: Origin) -> Policy:
        """This policy under the scopes that enclosed an equation."""
        policy = self
        for scope in origin.scopes:
            if isinstance(scope, _Mark):
                policy = policy.overridden(scope.overrides)
        return policy

    def in_current_scopes(self) -> Policy:
        """This policy under the scopes that the calling thread is inside."""
        policy = self
        for overrides in _ACTIVE_SCOPES.value:
            policy = policy.overridden(overrides)
        return policy

    @property
    def _is_just_overrides(self) -> bool:
        return (self.layout, self.fuse, self.matmul, self.layout_alone) == ("auto", "auto", None, False)

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        """Round the trace of a function that will be rewritten under this policy."""
        return _CALLER_REWRITES(self._is_just_overrides)

    def as_scope_of_caller(self) -> contextlib.AbstractContextManager[Any] | None:
        """A scope that says as much as this policy, if a decorated caller is there to act on it.

        One analysis then sees both functions, and so do the reports.
        """
        if not (_CALLER_REWRITES.value and self._is_just_overrides) or self.keep_f32:
            return None
        return jax.named_scope(
            _Mark.of(Overrides(self.level, self.dtype, self.allow, self.block, self.base_lists))
        )

    @functools.cached_property
    def lists(self) -> OpLists:
        return self.base_lists._moved(self.allow, self.block)

    @property
    def fuses(self) -> bool:
        return self.is_fused_op or (self.level != Level.O0 if self.fuse == "auto" else bool(self.fuse))


# Both are part of the key of every jit cache, so that a change retraces.
_ACTIVE_SCOPES = jax.make_user_context(())
_CALLER_REWRITES = jax.make_user_context(False)


def fused_by_caller() -> contextlib.AbstractContextManager[Any] | None:
    """A scope in which patterns are swapped at any size, if a decorated caller is there to do so.

    An op can write its plain version inside it, and so leave its precision to that caller's plan.
    """
    return jax.named_scope(_Mark.of(Overrides(is_fused_op=True))) if _CALLER_REWRITES.value else None


class amp_scope(contextlib.ContextDecorator):
    """Overrides options for the code traced inside it, and for decorated functions called inside it.

    It works as a context manager or a decorator, nests, is local to its thread, and covers the
    backward pass of what it encloses. It does nothing to eager code, or under a plain `jax.jit`.

    >>> from ampjax import amp_jit
    >>> @amp_jit(level="O2")
    ... def project(x, w):
    ...     with amp_scope("O0"):
    ...         return x @ w
    >>> project(jnp.full((16, 16), 1.001), jnp.eye(16))[0, 0]
    Array(1.001, dtype=float32)
    """

    def __init__(
        self,
        level: str | Level | None = None,
        *,
        dtype: Any = None,
        allow: Ops = (),
        block: Ops = (),
        lists: OpLists | None = None,
    ):
        self._overrides = Overrides.parse(level, dtype, allow, block, lists)
        self._thread = threading.local()

    def __enter__(self) -> None:
        exits = contextlib.ExitStack()
        exits.enter_context(_ACTIVE_SCOPES((*_ACTIVE_SCOPES.value, self._overrides)))
        exits.enter_context(jax.named_scope(_Mark.of(self._overrides)))
        vars(self._thread).setdefault("entered", []).append(exits)

    def __exit__(self, *exception: object) -> None:
        self._thread.entered.pop().close()
