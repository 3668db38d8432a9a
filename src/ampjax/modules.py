"""Carrying NNX and Equinox modules across a trace, which takes only pytrees of arrays.

Neither library is imported: a module can only exist once the user has imported its library.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import numpy as np

_TAG = "ampjax"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Partitioned:
    """An Equinox module with leaves that are not arrays."""

    arrays: tuple[Any, ...]
    structure: Any = dataclasses.field(metadata={"static": True})
    # The position, type and value of each other leaf. 1 and True are equal, but must not share a trace.
    others: tuple[tuple[int, type, Any], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, module: Any) -> Any:
        leaves, structure = jax.tree.flatten(module)
        arrays, others = [], []
        for i, x in enumerate(leaves):
            kind: Any = type(x)
            if _is_array_type(kind):
                arrays.append(x)
            else:
                others.append((i, kind, x))
        return cls(tuple(arrays), structure, tuple(others)) if others else module

    def module(self) -> Any:
        leaves = list(self.arrays)
        for i, _, x in self.others:
            leaves.insert(i, x)
        return self.structure.unflatten(leaves)


@functools.lru_cache(256)
def _is_array_type(kind: type) -> bool:
    return issubclass(
        kind, (jax.Array, jax.core.Tracer, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.Ref)
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Split:
    """An NNX object. Variables that it shares with an earlier argument stay with that argument."""

    leaves: list[Any]
    graphdef: Any = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Unchanged:
    """Stands for an NNX argument's array, which it would be a waste to copy into the result."""

    argument: int
    leaf: int


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def _nnx_context(name: str, *args: Any) -> Any:
    return getattr(_nnx(), name)(*args) if _nnx() else contextlib.nullcontext()


def _is_nnx(x: Any) -> bool:
    return (nnx := _nnx()) is not None and isinstance(x, nnx.Pytree | nnx.Variable)


def _is_equinox(x: Any) -> bool:
    return (equinox := sys.modules.get("equinox")) is not None and isinstance(x, equinox.Module)


def is_module(x: Any) -> bool:
    return _is_nnx(x) or _is_equinox(x)


def is_whole(x: Any) -> bool:
    """Where a search for modules stops. An `nnx.State` is plain data, although it holds variables."""
    return is_module(x) or ((nnx := _nnx()) is not None and isinstance(x, nnx.State))


def holds_arrays(module: Any) -> bool:
    return _is_nnx(module) or any(isinstance(x, jax.Array | np.ndarray) for x in jax.tree.leaves(module))


def contains_equinox(tree: Any) -> bool:
    return any(map(_is_equinox, jax.tree.leaves(tree, is_leaf=is_whole)))


def contains_modules(tree: Any) -> bool:
    return any(map(is_module, jax.tree.leaves(tree, is_leaf=is_whole)))


def _is_packed(x: Any) -> bool:
    return isinstance(x, _Partitioned | _Split)


def _pack(tree: Any) -> tuple[Any, list[_Split]]:
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_whole)
    splits = []
    with _nnx_context("split_context", _TAG) as context:
        for i, leaf in enumerate(leaves):
            if _is_nnx(leaf):
                graphdef, arrays = context.flatten(leaf, with_paths=False)
                leaves[i] = _Split(arrays, graphdef)
                splits.append(leaves[i])
            elif is_module(leaf):
                leaves[i] = _Partitioned.of(leaf)
    return jax.tree.unflatten(structure, leaves), splits


def _unpack(tree: Any, *, inner: bool, tag: str | None = _TAG) -> tuple[Any, list[Any]]:
    leaves, structure = jax.tree.flatten(tree, is_leaf=_is_packed)
    merged = []
    with _nnx_context("merge_context", tag, inner) as context:
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, _Split):
                leaves[i] = context.unflatten(leaf.graphdef, leaf.leaves)
                merged.append(leaves[i])
            elif isinstance(leaf, _Partitioned):
                leaves[i] = leaf.module()
    return jax.tree.unflatten(structure, leaves), merged


@contextlib.contextmanager
def packed(args: Any, kwargs: Any) -> Iterator[tuple[Any, Any, Callable[..., Any]]]:
    """The caller's side: arguments as pytrees, and a function that finishes the call.

    Given what `call_unpacked` returned, that function updates NNX arguments in place (unless
    `update=False`) and returns the user's result.
    """
    with _nnx_context("update_context", _TAG):
        (args, kwargs), splits = _pack((args, kwargs))

        def restore(x: Any) -> Any:
            return splits[x.argument].leaves[x.leaf] if isinstance(x, _Unchanged) else x

        def finish(returned: tuple[Any, Any], update: bool = True) -> Any:
            result, updates = returned
            updates = [_Split([restore(x) for x in split.leaves], split.graphdef) for split in updates]
            return _unpack((updates, result), inner=False, tag=_TAG if update else None)[0][1]

        yield args, kwargs, finish


def call_unpacked(
    fn: Callable[..., Any], args: Any, kwargs: Any, donated: Collection[int | str]
) -> tuple[Any, Any]:
    """The traced side: calls `fn` on real modules, and returns its result and their new state."""
    before = _splits((args, kwargs))
    given_up = [x for key, x in (*enumerate(args), *kwargs.items()) if key in donated]
    consumed = {id(x) for x in jax.tree.leaves(given_up)}
    unchanged = {
        id(x): _Unchanged(i, j)
        for i, split in enumerate(before)
        for j, x in enumerate(split.leaves)
        if id(x) not in consumed
    }
    (args, kwargs), objects = _unpack((args, kwargs), inner=True)
    (after, result), _ = _pack((objects, fn(*args, **kwargs)))
    after = [_Split([unchanged.get(id(x), x) for x in split.leaves], split.graphdef) for split in after]
    # Writing nothing back is faster, and lets a transformed function close over the module.
    untouched = not _splits(result) and all(
        new.graphdef.with_no_outer_index() == old.graphdef.with_no_outer_index()
        and [x if isinstance(x, _Unchanged) else False for x in new.leaves]
        == [unchanged.get(id(x)) for x in old.leaves]
        for old, new in zip(before, after, strict=True)
    )
    return result, [] if untouched else after


def _splits(tree: Any) -> list[_Split]:
    return [x for x in jax.tree.leaves(tree, is_leaf=_is_packed) if isinstance(x, _Split)]


def _path(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def leaf_paths(tree: Any) -> dict[int, str]:
    """The path of each array in a tree that may hold modules, by the array's `id`."""
    paths: dict[int, str] = {}
    for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_nnx):
        for inner, variable in _nnx().flatten(leaf)[1] if _is_nnx(leaf) else [((), leaf)]:
            for array in jax.tree.leaves(variable):
                paths.setdefault(id(array), "/".join([_path(keys), *map(str, inner)]))
    return paths


def map_parameters(fn: Callable[[str, Any], Any], tree: Any) -> Any:
    """A copy of a tree with `fn(path, leaf)` for each leaf. Of NNX variables, only a `Param` counts.

    Equinox's convolutions are passed over: they refuse a weight whose dtype is not their input's.
    """

    def is_equinox_conv(x: Any) -> bool:
        return _is_equinox(x) and isinstance(
            x, (sys.modules["equinox"].nn.Conv, sys.modules["equinox"].nn.ConvTranspose)
        )

    def visit(keys: Any, leaf: Any) -> Any:
        if is_equinox_conv(leaf):
            return leaf
        if not _is_nnx(leaf):
            return fn(_path(keys), leaf)
        leaf = _nnx().clone(leaf)
        for inner, variable in _nnx().flatten(leaf)[1]:
            if isinstance(variable, _nnx().Param):
                path = "/".join([_path(keys), *map(str, inner)]).strip("/")
                held = variable.get_raw_value()
                is_ref = isinstance(held, jax.Ref)
                variable.set_raw_value(jax.new_ref(fn(path, held[...])) if is_ref else fn(path, held))
        return leaf

    return jax.tree.map_with_path(visit, tree, is_leaf=lambda x: _is_nnx(x) or is_equinox_conv(x))


def combine_states(fn: Callable[[Any, Any], Any], new: Any, old: Any) -> Any:
    """`jax.tree.map(fn, new, old)`, but NNX objects in `new` change in place and keep their RNG state."""

    def visit(now: Any, before: Any) -> Any:
        if not _is_nnx(now):
            return fn(now, before)
        if now is before:
            raise ValueError(
                f"The old and the new {type(now).__name__} are one object, so its earlier state is gone. "
                "Take old = nnx.clone(...) before the step."
            )
        earlier = dict(_nnx().flatten(before)[1])
        for path, variable in _nnx().flatten(now)[1]:
            if path in earlier and _is_nnx(variable) and not isinstance(variable, _nnx().RngState):
                variable.set_raw_value(
                    jax.tree.map(fn, variable.get_raw_value(), earlier[path].get_raw_value())
                )
        return now

    return jax.tree.map(visit, new, old, is_leaf=_is_nnx)


def value_and_grad(fn: Callable[..., Any], argnums: Any, args: Any) -> Callable[..., Any]:
    """The `value_and_grad`, with `has_aux`, of whichever library the arguments come from."""
    if any(map(_is_nnx, jax.tree.leaves(args, is_leaf=is_whole))):
        return _nnx().value_and_grad(fn, argnums=argnums, has_aux=True)
    if argnums == 0 and contains_equinox(args[0]):
        return sys.modules["equinox"].filter_value_and_grad(fn, has_aux=True)
    return jax.value_and_grad(fn, argnums, has_aux=True)
