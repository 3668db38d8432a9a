"""Runs the pattern pass alone, and looks at what it did."""

import jax
import jax.numpy as jnp
import numpy as np

from ampjax.core import tracing, walker
from ampjax.policy import Level, Policy
from ampjax.transforms.context import Context
from ampjax.transforms.patterns import engine
from ampjax.transforms.patterns.attention import ATTENTION

T, S = 11, 13  # No other axis has these sizes.


class Swapped:
    """`fn` after the pass. It remembers the graph and the decisions of its last call."""

    def __init__(self, fn, patterns=(ATTENTION,), **options):
        self.fn, self.patterns = fn, patterns
        self.policy = Policy(**{"level": Level.O0, "fuse": True, **options})

    def __call__(self, *args):
        self.graph, tree = tracing.trace(self.fn, *args)
        context = Context(self.policy)
        engine.run(self.patterns, self.graph, context)
        self.decisions = context.decisions
        return tree.unflatten(walker.evaluate(self.graph, jax.tree.leaves(args)))

    def count(self, name):
        return sum(node.name == name for node, _ in self.graph.walk())

    def matrices(self):
        """The values that have a size for every query and key."""
        values = (v for node, _ in self.graph.walk() for v in node.outputs)
        return [v for v in values if sum(size in (T, S) for size in v.shape) > 1]


def quickly(fn):
    """`jax.jit` with little optimisation: these tests spend their time compiling."""
    options = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else None
    return jax.jit(fn, compiler_options=options)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in shapes]


def with_gradients(fn):
    """The result of `fn`, and its pullback of a cotangent that varies."""

    def both(*args):
        out, pull = jax.vjp(fn, *args)
        return out, pull(jnp.cos(jnp.arange(out.size, dtype=out.dtype)).reshape(out.shape))

    return both


def assert_close(got, want, tolerance=2e-5):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, atol=tolerance * max(np.abs(np.nan_to_num(b)).max(), 1e-30), rtol=0)
