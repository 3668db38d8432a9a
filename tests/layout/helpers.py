"""Layers in NCHW, and checks of a transformed function against the original."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampjax.core.tracing import trace
from ampjax.layout import autotune

SHAPE = (2, 4, 6, 10)  # No two sizes are equal, so that a swap of axes cannot pass.


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def conv(x, features=None, size=3, *, stride=1, groups=1, w=None, **options):
    rank = x.ndim - 2
    if w is None:
        shape = (features or x.shape[1], x.shape[1] // groups, *[size] * rank)
        w = normal(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))
    padding = [(size // 2, size // 2)] * rank
    return lax.conv_general_dilated(x, w, (stride,) * rank, padding, feature_group_count=groups, **options)


def max_pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "SAME")


def nodes(fn, *args):
    return [node for node, _ in trace(fn, *args)[0].walk()]


def transposes(fn, *args):
    """The shapes of the operands of the transposes."""
    return [node.inputs[0].shape for node in nodes(fn, *args) if node.name == "transpose"]


def channel_axes(fn, *args):
    """Where the convolutions' left operands have their channels."""
    specs = [n.params["dimension_numbers"].lhs_spec for n in nodes(fn, *args) if n.name.startswith("conv_g")]
    return {spec[1] or spec[0] for spec in specs}


def loss_of(fn):
    def loss(*args):
        results = [y for y in jax.tree.leaves(fn(*args)) if jnp.issubdtype(y.dtype, jnp.floating)]
        return sum((y * normal(*y.shape, seed=1)).sum() for y in results)

    return loss


def assert_close(actual, expected, tolerance=2e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(a) == jax.typeof(e)
        assert np.isfinite(e).all()
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * np.abs(np.float32(e)).max())


def check(fn, *args, layout="NHWC", tolerance=2e-5):
    """Values and gradients are the original's, with the transform inside `grad` and outside it."""

    def grad(fn):
        return jax.grad(loss_of(fn), range(len(args)))

    def both(*args):
        tuned = autotune(fn, layout)
        found = tuned(*args), grad(tuned)(*args), autotune(grad(fn), layout)(*args)
        return found, (fn(*args), *[grad(fn)(*args)] * 2)

    quick = {"xla_backend_optimization_level": 0}
    assert_close(*jax.jit(both, compiler_options=quick)(*args), tolerance)
