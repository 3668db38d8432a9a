"""What many tests need: seeded data, errors, and a look at the products in a jaxpr."""

import dataclasses
import os
import socket
import subprocess
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from ampjax.core.primitives import PRODUCTS
from ampjax.transforms import pipeline

# XLA's CPU backend skips roundings that a GPU performs, unless it is given these.
TRUE_ROUNDING = {"xla_allow_excess_precision": False, "xla_cpu_experimental_ynn_fusion_type": ""}


def rel_error(got, want):
    """The worst leaf's relative L2 error, or for integer leaves their share of mismatches."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    worst = 0.0
    for g, w in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (jnp.shape(g), jnp.result_type(g)) == (jnp.shape(w), jnp.result_type(w))
        if not jnp.issubdtype(jnp.result_type(w), jnp.inexact):
            worst = max(worst, float(np.mean(np.asarray(g != w))))
            continue
        g, w = np.asarray(g).astype(np.complex128), np.asarray(w).astype(np.complex128)
        g, w = g[np.isfinite(w)], w[np.isfinite(w)]
        if not np.isfinite(g).all():
            return float("inf")
        worst = max(worst, float(np.linalg.norm(g - w) / (np.linalg.norm(w) or 1.0)))
    return worst


class Draws:
    """Seeded float32 and int32 NumPy arrays."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def weight(self, *shape):
        """A matrix, or a stack of them, that preserves the variance of its input."""
        return self.normal(*shape) / shape[-2] ** 0.5

    def uniform(self, low, high, *shape):
        return self.rng.uniform(low, high, shape).astype(np.float32)

    def integers(self, high, *shape):
        return self.rng.integers(high, size=shape, dtype=np.int32)


def equations(fn, *args):
    """Every equation of `fn`, at any depth."""
    pending, found = [jax.make_jaxpr(fn)(*args).jaxpr], []
    for jaxpr in pending:
        for eqn in jaxpr.eqns:
            found.append(eqn)
            pending.extend(jaxprs_in_params(eqn.params))
    return found


class Types(NamedTuple):
    operands: str
    result: str


def op_types(fn, *args, names=PRODUCTS):
    """The dtypes of each equation of the given primitives, sorted."""
    return sorted(
        Types("/".join(sorted({v.aval.dtype.name for v in e.invars[:2]})), e.outvars[0].aval.dtype.name)
        for e in equations(fn, *args)
        if e.primitive.name in names
    )


def operand_dtypes(fn, *args, names=PRODUCTS):
    return [types.operands for types in op_types(fn, *args, names=names)]


def decisions(decorated, *args):
    """What the passes decided for an `amp_jit` function."""
    found = []

    def run(graph, context, arrays):
        results = pipeline.run(graph, context, arrays)
        found.extend(context.decisions)
        return results

    dataclasses.replace(decorated.recipe, run=run).build().trace(*args)
    return found


def half_share(decorated, *args):
    """The share of multiply-adds that have half operands."""
    work = [d for d in decisions(decorated, *args) if d.stage == "precision"]
    return sum(d.multiply_adds for d in work if "16" in d.choice) / sum(d.multiply_adds for d in work)


def in_two_processes(script, folder):
    """What a script prints in each process of a `jax.distributed` run on loopback. `me` is 0 or 1 there."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    start = f"""
import sys, jax
me = int(sys.argv[1])
jax.distributed.initialize("{address}", 2, me, cluster_detection_method="deactivate",
                           coordinator_bind_address="{address}")
"""
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", start + script, me],
            env=os.environ
            | {"AMPJAX_CACHE_DIR": str(folder / me), "JAX_PLATFORMS": "cpu", "PYTHONHASHSEED": me},
            stdout=subprocess.PIPE,
            text=True,
        )
        for me in "01"
    ]
    try:
        return [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
