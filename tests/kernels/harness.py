"""Three ways to run the kernels of a function: interpreted, lowered for cuda, and on a GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.mosaic_gpu import InterpretGPUParams

from ampjax.core import tracing, walker
from ampjax.kernels import launch
from ampjax.ops.kernel_call import kernel_p
from tests.support import TRUE_ROUNDING

BACKENDS = ["interpreted", pytest.param("gpu", marks=pytest.mark.gpu)]


def interpreted(fn, *args):
    """`fn(*args)`, with every kernel call run by Pallas's interpreter. One that declines is an error."""

    def step(node, operands):
        if node.primitive is kernel_p:
            return launch.run(node.bodies[0], operands, interpret=InterpretGPUParams())
        if node.name in ("remat2", "custom_jvp_call"):  # The interpreter's effects are not allowed in these.
            return walker.evaluate(node.bodies[0], operands, step)
        return walker.bind(node, operands, step)

    graph, tree = tracing.trace(fn, *args)
    graph.prune()
    return tree.unflatten(
        exactly(lambda *leaves: walker.evaluate(graph, leaves, step), *jax.tree.leaves(args))
    )


def exactly(fn, *args):
    """`fn(*args)`, with every rounding that it asks for."""
    return jax.jit(fn, compiler_options=TRUE_ROUNDING)(*args)


def run(backend, fn, *args):
    return jax.jit(fn)(*args) if backend == "gpu" else interpreted(fn, *args)


def cuda_text(fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def count_kernels(fn, *args):
    """How many kernel launches the function has once it is lowered for cuda."""
    functions = re.split(r"func\.func \w+ @", cuda_text(fn, *args))[1:]
    bodies = dict(function.split("(", 1) for function in functions)

    def count(name):
        return bodies[name].count("@mosaic_gpu") + sum(
            map(count, re.findall(r"\bcall @(.*?)\(", bodies[name]))
        )

    return count("main")


def arrays(*specs, seed=0):
    """Normal draws for specs such as "bf16[3,128]"."""
    rng, dtypes = np.random.default_rng(seed), {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
    found = []
    for spec in specs:
        dtype, dims = spec.rstrip("]").split("[")
        draw = rng.normal(size=[int(dim) for dim in dims.split(",") if dim])
        found.append(jnp.asarray(draw > 0 if dtype == "bool" else draw.astype(jnp.dtype(dtypes[dtype]))))
    return found


def with_gradients(fn):
    """A function that gives `fn`'s results, and its pullback of fixed cotangents."""

    def both(*args):
        def floats(*args):
            out = jax.tree.leaves(fn(*args))
            return [x for x in out if x.dtype != bool], out

        out, pull, everything = jax.vjp(floats, *args, has_aux=True)
        pulled = pull([np.cos(np.arange(x.size)).reshape(x.shape).astype(x.dtype) for x in out])
        return everything, [g for g in pulled if g.dtype != jax.dtypes.float0]

    return both


def assert_close(got, want, tolerance=None):
    """Errors are relative to the largest finite entry. NaN and inf must be in the same places."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        limit = tolerance or {"bfloat16": 2e-2, "float16": 3e-3}.get(x.dtype.name, 2e-5)
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        np.testing.assert_allclose(x, y, rtol=0, atol=limit * np.abs(y[np.isfinite(y)]).max(initial=1e-30))
