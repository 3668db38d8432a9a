"""The decorators: options in, a traced and rewritten function out."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from ampjax import modules
from ampjax.core.tracing import collector_paused, from_jaxpr
from ampjax.globs import parse_globs
from ampjax.policy import Level, OpLists, Ops, Overrides, Policy, half_dtype, one_of
from ampjax.transforms import pipeline
from ampjax.transforms.context import Context

_JIT_OPTIONS = [name for name in inspect.signature(jax.jit).parameters if name != "fun"]
_OWNER = "ampjax_self"  # The keyword under which a decorated module is passed to itself.


def amp(
    fn: Callable[..., Any] | None = None,
    *,
    level: str | Level = "O1",
    dtype: Any = "bfloat16",
    allow: Ops = (),
    block: Ops = (),
    lists: OpLists | None = None,
    keep_f32: str | Iterable[str] = (),
    layout: str | None = "auto",
    fuse: str | bool = "auto",
    matmul: str | None = None,
    **unknown: Any,
) -> Any:
    """The transform of `amp_jit` without the `jit`, for use inside code that is already compiled.

    Arrays among the arguments are traced. Anything else reaches `fn` as it is.

    >>> import jax.numpy as jnp
    >>> x = jnp.ones((32, 32))
    >>> jax.jit(jax.grad(amp(lambda w: (x @ w).sum(), level="O2")))(x).dtype
    dtype('float32')
    """
    _reject_unknown(amp, unknown, ())
    policy = _policy(level, dtype, allow, block, lists, keep_f32, layout, fuse, matmul)
    return functools.partial(transformed, policy=policy) if fn is None else transformed(fn, policy)


def amp_jit(
    fn: Callable[..., Any] | None = None,
    *,
    level: str | Level = "O1",
    dtype: Any = "bfloat16",
    allow: Ops = (),
    block: Ops = (),
    lists: OpLists | None = None,
    keep_f32: str | Iterable[str] = (),
    layout: str | None = "auto",
    fuse: str | bool = "auto",
    matmul: str | None = None,
    **jit_options: Any,
) -> Any:
    """`jax.jit` with mixed precision, layout tuning and fused ops. Results keep their types.

    NNX modules, optimizers and RNGs are updated in place, as by `nnx.jit`. The leaves of an
    Equinox module that are not arrays are static.

    Args:
      fn: float32 code: a forward pass, a loss, or a whole step with `jax.grad` inside.
      level: "O0" (as written), "O1" (half matmuls and convolutions), "O2" (also half storage
        between them) or "O3" (everything half, with no analysis).
      dtype: "bfloat16" or "float16".
      allow: primitives to run in half, whatever the analysis says.
      block: primitives to run in float32.
      lists: an edited `OpLists`, in place of the defaults.
      keep_f32: globs such as "*/router", matched against name scopes and the paths of weights, or
        source lines such as "model.py:42".
      layout: "auto", "NHWC", "NCHW", "measure", or None to leave convolutions as they are.
      fuse: "auto", True or False: whether patterns such as attention become fused ops.
      matmul: None, or "float8" for narrower operands in large matmuls. It costs accuracy.
      **jit_options: those of `jax.jit`, such as `static_argnames` and `donate_argnums`.

    >>> import jax.numpy as jnp
    >>> @amp_jit(level="O2")
    ... def layer(x, w):
    ...     return jax.nn.relu(x @ w)
    >>> x = jnp.ones((32, 32))
    >>> layer(x, x).dtype, "bf16" in layer.lower(x, x).as_text()
    (dtype('float32'), True)
    """
    _reject_unknown(amp_jit, jit_options, _JIT_OPTIONS)
    policy = _policy(level, dtype, allow, block, lists, keep_f32, layout, fuse, matmul)

    def decorate(fn: Callable[..., Any]) -> AmpJitted:
        recipe = Recipe(fn, policy, jit_options)
        return AmpJitted(recipe, _shared_jits(recipe))

    return decorate if fn is None else decorate(fn)


def _reject_unknown(decorator: Callable[..., Any], given: Collection[str], extra: Collection[str]) -> None:
    valid = [*(decorator.__kwdefaults__ or ()), *extra]
    for name in given:
        if name not in valid:
            near = difflib.get_close_matches(name, valid, n=1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            hint = " Options of jax.jit belong to amp_jit." if name in _JIT_OPTIONS else hint
            raise TypeError(
                f"{decorator.__name__} has no option {name!r}.{hint} Its options are {', '.join(valid)}."
            )


def _policy(
    level: Any,
    dtype: Any,
    allow: Ops,
    block: Ops,
    lists: Any,
    keep_f32: Any,
    layout: Any,
    fuse: Any,
    matmul: Any,
) -> Policy:
    policy = Policy(
        keep_f32=parse_globs(keep_f32),
        layout=one_of("layout", layout, ("auto", "NHWC", "NCHW", "measure", None)),
        fuse=one_of("fuse", fuse, ("auto", True, False)),
        matmul=one_of("matmul", matmul, (None, "float8")),
    )
    level = one_of("level", level, tuple(x.value for x in Level))
    return policy.overridden(Overrides.parse(level, half_dtype(dtype), allow, block, lists))


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """All that makes a decorated function. Reports rebuild one with another policy or `run`."""

    fn: Callable[..., Any]
    policy: Policy
    jit_options: dict[str, Any] | None = None  # None for `amp`.
    run: pipeline.Run = pipeline.run

    def __post_init__(self) -> None:
        if not callable(self.fn):
            hint = f" Pass a level by keyword: level={self.fn!r}." if isinstance(self.fn, str) else ""
            raise TypeError(f"Expected a function to decorate, but got {self.fn!r}.{hint}")

    def build(self) -> Any:
        return _unjitted(self) if self.jit_options is None else AmpJitted(self, _jits(self))

    @property
    def owner(self) -> dict[str, Any]:
        """A module that is called, or whose method is, as an argument: its weights are not constants."""
        owner = getattr(self.fn, "__self__", self.fn)
        takes_keywords = "in_shardings" not in (self.jit_options or {})
        return (
            {_OWNER: owner}
            if takes_keywords and modules.is_module(owner) and modules.holds_arrays(owner)
            else {}
        )

    def arguments(self, kind: str) -> set[int | str]:
        """Each "static" or "donate" argument, by position and by name."""
        given: set[Any] = set()
        for option in f"{kind}_argnums", f"{kind}_argnames":
            value = (self.jit_options or {}).get(option)
            given.update([value] if isinstance(value, int | str) else value or ())
        pairs = [pair for pair in enumerate(_positional_names(self.fn)) if given.intersection(pair)]
        return given.union(*pairs)

    def wraps(self, wrapper: Any) -> Any:
        return functools.update_wrapper(wrapper, self.fn, updated=())

    def _call_user(self, args: Any, kwargs: Any) -> Any:
        if _OWNER not in kwargs:
            return self.fn(*args, **kwargs)
        owner = kwargs.pop(_OWNER)
        method = getattr(self.fn, "__func__", None)
        return method(owner, *args, **kwargs) if method else owner(*args, **kwargs)

    def call(self, args: Any, kwargs: Any, enter: Callable[..., Any]) -> Any:
        """Traces the function on the arrays among its arguments, then rewrites and runs it.

        `enter(fn, args, kwargs)` makes the call, and may convert what goes in and comes out.
        """
        context = Context(self.policy.in_current_scopes())
        compiler_options = (self.jit_options or {}).get("compiler_options") or {}
        context.may_skip_roundings = compiler_options.get("xla_allow_excess_precision", True)
        if self.run is pipeline.run and (scope := context.policy.as_scope_of_caller()):
            with scope:
                return enter(lambda *args, **kwargs: self._call_user(args, kwargs), args, kwargs)
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = [x for x in leaves if _is_traced(x)]
        paths: list[str] = []

        @self.wraps
        def on_arrays(*traced_args: Any, **traced_kwargs: Any) -> Any:
            tracers = jax.tree.leaves((traced_args, traced_kwargs))

            def user_function(*args: Any, **kwargs: Any) -> Any:
                known = modules.leaf_paths(_by_name(self.fn, args, kwargs))
                paths.extend(known.get(id(x), "") for x in tracers)
                with context.policy.tracing():
                    return self._call_user(args, kwargs)

            remaining = iter(tracers)
            refilled = jax.tree.unflatten(
                structure, [next(remaining) if _is_traced(x) else x for x in leaves]
            )
            return enter(user_function, *refilled)

        only_args, only_kwargs = jax.tree.unflatten(structure, [x if _is_traced(x) else None for x in leaves])
        jaxpr, shapes = jax.make_jaxpr(on_arrays, return_shape=True)(*only_args, **only_kwargs)
        with collector_paused():
            graph = from_jaxpr(jaxpr)
            context.paths.update(zip(graph.inputs, paths, strict=True))
            context.results = [keys for keys, _ in jax.tree.leaves_with_path(shapes)]
            results = self.run(graph, context, arrays)
            del graph, jaxpr  # So that the next collection frees them, and does not promote them.
        return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.Array | jax.Ref | np.ndarray | jax.ShapeDtypeStruct)


def _by_name(fn: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    names = _positional_names(fn)
    named = {names[i] if i < len(names) else str(i): x for i, x in enumerate(args)}
    return named | {"self" if key == _OWNER else key: x for key, x in kwargs.items()}


def _positional_names(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # Some builtins have no signature.
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def transformed(fn: Callable[..., Any], policy: Policy) -> Callable[..., Any]:
    """`fn`, rewritten under `policy` each time that it is called."""
    return Recipe(fn, policy).build()


def _unjitted(recipe: Recipe) -> Callable[..., Any]:
    @recipe.wraps
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with modules.packed(args, kwargs | recipe.owner) as (args, kwargs, finish):
            try:
                return finish(recipe.call(args, kwargs, functools.partial(modules.call_unpacked, donated=())))
            except KeyError as error:
                _explain_missing_rule(error)
                raise

    wrapper.recipe, wrapper.lists = recipe, recipe.policy.lists
    return wrapper


def _explain_missing_rule(error: Exception) -> None:
    """`jax.experimental.jet` raises a bare KeyError for a primitive that it does not know."""
    if isinstance(error, KeyError) and error.args and isinstance(error.args[0], Primitive):
        raise NotImplementedError(
            f"A transformation round this decorated function, such as jet, has no rule for {error.args[0]}. "
            "If ampjax emitted that, apply the transformation inside the decorator, as in "
            "amp_jit(lambda x, s: jet(fn, (x,), (s,))), or make the call under amp_scope('O0')."
        ) from error


class _FoundModules(Exception):
    """Abandons a trace of the plain path."""


def _call_plain(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if modules.contains_modules((args, kwargs)) or modules.contains_modules(result := fn(*args, **kwargs)):
        raise _FoundModules
    return result


def _jits(recipe: Recipe) -> tuple[Any, Any]:
    """`jax.jit` of the recipe: for plain pytrees, and for arguments with modules packed in them."""

    def jit(enter: Callable[..., Any], options: dict[str, Any]) -> Any:
        return jax.jit(recipe.wraps(lambda *args, **kwargs: recipe.call(args, kwargs, enter)), **options)

    options = dict(recipe.jit_options or {})
    plain = jit(_call_plain, options)
    if "out_shardings" in options:
        options["out_shardings"] = (options["out_shardings"], None)
    return plain, jit(functools.partial(modules.call_unpacked, donated=recipe.arguments("donate")), options)


_SHARED: weakref.WeakKeyDictionary[Any, list[tuple[Any, tuple[Any, Any]]]] = weakref.WeakKeyDictionary()


def _shared_jits(recipe: Recipe) -> tuple[Any, Any]:
    """As with `jax.jit`, decorating a function again finds its programs, for as long as it lives."""
    if not isinstance(recipe.fn, types.FunctionType | functools.partial):
        return _jits(recipe)
    known, key = _SHARED.setdefault(recipe.fn, []), (recipe.policy, recipe.jit_options)
    for other, jits in known:
        if other == key:
            return jits
    jits = _jits(dataclasses.replace(recipe, fn=weakref.proxy(recipe.fn)))
    known.append((key, jits))
    return jits


class AmpJitted:
    """What `amp_jit` returns. It has the methods of a `jax.jit` function, and `lists`, its op lists.

    Calls go straight to `jax.jit` until one is found to involve modules, so plain pytrees never pay
    for a search of their leaves.
    """

    def __init__(self, recipe: Recipe, jits: tuple[Any, Any]):
        recipe.wraps(self)
        self.recipe, self.lists = recipe, recipe.policy.lists
        self._owner = recipe.owner
        self._has_modules = bool(self._owner)
        self._plain, self._packed = jits

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._has_modules:
            try:
                return self._plain(*args, **kwargs)
            except Exception as error:
                if not self._switches(error, args, kwargs):
                    _explain_missing_rule(error)
                    raise
        with modules.packed(args, kwargs | self._owner) as (args, kwargs, finish):
            try:
                return finish(self._packed(*args, **kwargs))
            except KeyError as error:
                _explain_missing_rule(error)
                raise

    def _switches(self, error: Exception, args: Any, kwargs: Any) -> bool:
        self._has_modules = isinstance(error, _FoundModules) or modules.contains_modules((args, kwargs))
        return self._has_modules

    def _stage(self, method: str, args: Any, kwargs: Any) -> Any:
        if not self._owner:
            try:
                return getattr(self._plain, method)(*args, **kwargs)
            except Exception as error:
                if not self._switches(error, args, kwargs):
                    raise
        with modules.packed(args, kwargs | self._owner) as (args, kwargs, finish):
            stage = getattr(self._packed, method)(*args, **kwargs)
            return finish(stage, update=False) if method == "eval_shape" else _ModuleStage(stage, self._owner)

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        return self._stage("trace", args, kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        return self._stage("lower", args, kwargs)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self._stage("eval_shape", args, kwargs)

    def clear_cache(self) -> None:
        self._plain.clear_cache()
        self._packed.clear_cache()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return Recipe.build, (self.recipe,)

    def __repr__(self) -> str:
        return f"<amp_jit {self.recipe.policy.level} of {self.recipe.fn!r}>"


class _ModuleStage:
    """A traced, lowered or compiled function whose arguments include modules."""

    def __init__(self, stage: Any, owner: dict[str, Any]):
        self._stage, self._owner = stage, owner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def lower(self, *args: Any, **kwargs: Any) -> _ModuleStage:
        return _ModuleStage(self._stage.lower(*args, **kwargs), self._owner)

    def compile(self, *args: Any, **kwargs: Any) -> _ModuleStage:
        return _ModuleStage(self._stage.compile(*args, **kwargs), self._owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with modules.packed(args, kwargs | self._owner) as (args, kwargs, finish):
            return finish(self._stage(*args, **kwargs))
