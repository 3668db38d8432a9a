"""Deep programs, many functions, and the same program from one run to the next."""

import functools
import gc
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest

from ampjax import amp_jit
from ampjax.transforms import pipeline
from ampjax.transforms.patterns.program import Scope
from tests.support import Draws, decisions

X, W, LABELS = Draws(0).normal(2, 64, 32), Draws(1).weight(32, 32), Draws(2).integers(32, 2, 64)


def loss(ws, x):
    for w in ws:
        h = jax.nn.standardize(x) @ w
        x += jax.nn.gelu(jax.nn.softmax(h @ h.mT / 8) @ h)
    return optax.softmax_cross_entropy_with_integer_labels(x @ ws[0], LABELS).mean()


def test_depth_needs_no_deeper_stack():
    def deepest(layers):
        depth = most = 0

        def count(frame, event, _):
            nonlocal depth, most
            depth += {"call": 1, "return": -1}.get(event, 0)
            most = max(most, depth)

        step = amp_jit(jax.grad(loss), level="O2", fuse=True)
        sys.setprofile(count)
        try:
            found = decisions(step, [W] * layers, X)
        finally:
            sys.setprofile(None)
        assert sum((d.op, d.choice) == ("attention", "fused") for d in found) == layers
        return most

    assert deepest(1) >= deepest(10)


def test_dropped_functions_leave_nothing_behind():
    def make_and_drop(count):
        for _ in range(count):
            amp_jit(functools.partial(jax.grad(loss), [W]), level="O2", fuse=True).lower(X)
        gc.collect()
        return len(gc.get_objects())

    before = make_and_drop(3)
    assert make_and_drop(5) - before < 500  # One function is made of tens of thousands.


def test_a_traced_function_does_not_keep_the_patterns_tables():
    traced = amp_jit(jax.grad(loss), level="O2", fuse=True).trace([W], X)
    gc.collect()
    assert traced.jaxpr.eqns and not any(type(x) is Scope for x in gc.get_objects())


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was_even_after_an_error(enabled, monkeypatch):
    monkeypatch.setattr(pipeline, "rewrite", lambda *_: 1 / 0)
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(ZeroDivisionError):
            amp_jit(jnp.sin)(X)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_the_program_does_not_depend_on_the_hash_seed():
    script = """
import functools, hashlib, jax
from ampjax import amp_jit
from benchmarks.workloads import WORKLOADS
for name in "llama", "resnet-nchw":
    workload = WORKLOADS[name]["tiny"]
    step = workload.compiled_by(functools.partial(amp_jit, level="O2", fuse=True, layout="NHWC"))
    text = step.lower(jax.eval_shape(workload.init), workload.batch()).as_text()
    print(hashlib.sha256(text.encode()).hexdigest())
"""
    root = os.path.dirname(os.path.dirname(__file__))
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], cwd=root, env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second and len(first.split()) == 2
