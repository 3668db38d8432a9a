import functools
import gc
import inspect
import pickle
import subprocess
import sys
import traceback
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, jet

from ampjax import Level, amp, amp_jit, amp_scope, ops
from tests.support import Draws, operand_dtypes, rel_error

X, W = jnp.asarray(Draws(0).normal(128, 32)), jnp.asarray(Draws(1).weight(32, 32))


def net(x, w):
    """Two layers."""
    return jax.nn.gelu(x @ w) @ w


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"level": "O4"}, ValueError, "level= must be one of 'O0', 'O1', 'O2', 'O3', but got 'O4'"),
        ({"level": None}, ValueError, "level= must be one of"),
        ({"dtype": jnp.float32}, ValueError, "'bfloat16', 'float16', but got 'float32'"),
        ({"dtype": "fp16"}, ValueError, "'bfloat16', 'float16', but got 'fp16'"),
        ({"block": ["reduce_summ"]}, ValueError, "'reduce_summ'.*Did you mean 'reduce_sum'"),
        ({"block": [jnp.exp]}, TypeError, "names of primitives"),
        ({"allow": "matmul", "block": [jax.lax.dot_general_p]}, ValueError, "dot_general.*both"),
        ({"lists": ["exp"]}, TypeError, "takes an OpLists"),
        ({"keep_f32": [3]}, TypeError, "takes globs"),
        ({"layout": "nhwc"}, ValueError, "'auto', 'NHWC', 'NCHW', 'measure', None"),
        ({"fuse": 1}, ValueError, "'auto', True, False"),
        ({"levle": "O2"}, TypeError, "Did you mean 'level'.*keep_f32"),
    ],
)
@pytest.mark.parametrize("decorator", [amp, amp_jit])
def test_a_bad_option_fails_at_decoration(decorator, options, error, message):
    with pytest.raises(error, match=message):
        decorator(**options)


def test_misplaced_options():
    with pytest.raises(TypeError, match="level='O2'"):
        amp_jit("O2")
    with pytest.raises(TypeError, match="belong to amp_jit"):
        amp(net, static_argnums=0)


@pytest.mark.parametrize("body", [lambda x: x @ x, lambda x: x if x.sum() > 0 else -x])
def test_an_error_points_at_the_users_line(body):
    with pytest.raises(TypeError) as raised:
        amp_jit(body)(X)
    frames = [f for f in traceback.extract_tb(raised.tb) if f.filename == __file__]
    assert frames[-1].lineno == body.__code__.co_firstlineno
    assert "api.py" not in str(raised.value).replace("test_api.py", "")
    assert "_FoundModules" not in "".join(traceback.format_exception(raised.value))


def test_the_surface_of_jit():
    mixed = amp_jit(net, level=Level.O2, dtype=jnp.float16)
    assert (mixed.__name__, mixed.__doc__, inspect.signature(mixed)) == (
        "net",
        "Two layers.",
        inspect.signature(net),
    )
    assert mixed.eval_shape(X, w=W) == jax.jit(net).eval_shape(X, W)
    assert "xf16>" in mixed.lower(jax.ShapeDtypeStruct(X.shape, X.dtype), W).as_text()
    assert (mixed.trace(X, W).lower().compile()(X, W) == mixed(X, W)).all()
    assert (pickle.loads(pickle.dumps(mixed))(X, W) == mixed(X, W)).all()


def test_static_and_traced_arguments():
    traces = []

    @amp_jit(static_argnames="mode")
    def fn(x, scale, mode, *, extra=None):
        traces.append(mode)
        return {"y": x * scale if mode == ("times", 1) else x, "extra": extra, "n": 3}

    assert fn(1.0, 2.0, ("times", 1)) == {"y": 2, "extra": None, "n": 3}
    assert fn(1.0, 3.0, ("times", 1))["y"].weak_type
    assert fn(1.0, 3.0, mode="same", extra=[np.int8(2)])["extra"] == [2]
    fn.clear_cache()
    fn(1.0, 2.0, ("times", 1))
    assert traces == [("times", 1), "same", ("times", 1)]


def test_amp_passes_other_arguments_as_they_are():
    fn = amp(lambda x, act, train: act(x @ W) if train else x)
    assert 0 < rel_error(fn(X, jnp.tanh, train=True), jnp.tanh(X @ W)) < 1e-2


def test_donation():
    x = X + 0
    amp_jit(net, donate_argnums=0)(x, W)
    assert x.is_deleted()


def test_it_binds_as_a_method():
    class Model:
        @amp_jit(static_argnums=0)
        def apply(self, x):
            return net(x, W)

    assert 0 < rel_error(Model().apply(X), net(X, W)) < 2e-2


def summed(fn):
    return lambda x, w: (fn(x, w) ** 2).mean()


POSITIONS = {
    "vmap over rows": lambda f: lambda x, w: jax.vmap(f, (0, None))(jnp.stack([x, -x]), w),
    "vmap over weights": lambda f: lambda x, w: jax.vmap(f, (None, 2))(x, jnp.stack([w, -w], -1)),
    "per-example grad": lambda f: (
        lambda x, w: jax.vmap(jax.grad(summed(f), 1), (0, None))(x.reshape(2, -1, 32), w)
    ),
    "grad of vmap": lambda f: jax.grad(summed(lambda x, w: jax.vmap(f, (None, 0))(x, w[None])), 1),
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (1e-7 * x, 1e-7 * w.T)),
    "hessian-vector": lambda f: (
        lambda x, w: jax.jvp(functools.partial(jax.grad(summed(f), 1), x), (w,), (w.T,))
    ),
    "jacfwd": lambda f: lambda x, w: jax.jacfwd(lambda s: f(s * x, w))(jnp.ones(32)),
    "scan": lambda f: jax.grad(
        summed(lambda x, w: jax.lax.scan(lambda h, _: (f(h, w), None), x, length=2)[0]), 1
    ),
    "checkify": lambda f: lambda x, w: checkify.checkify(f, checkify.float_checks)(x, w)[1],
    "closed-over tracer": lambda f: jax.grad(
        summed(lambda x, w: amp(lambda x: f(x, w))(x) if f is not net else f(x, w)), 1
    ),
}


@pytest.mark.parametrize("dtype, tolerance", [("bfloat16", 3e-2), ("float16", 4e-3)])
@pytest.mark.parametrize("name", POSITIONS)
def test_it_works_under_other_transforms(name, dtype, tolerance):
    mixed = POSITIONS[name](amp_jit(net, level="O2", dtype=dtype))
    assert 0 < rel_error(jax.jit(mixed)(X, W), jax.jit(POSITIONS[name](net))(X, W)) < tolerance
    assert set(operand_dtypes(mixed, X, W)) == {dtype}


@pytest.mark.parametrize("fn", [jnp.matmul, ops.matmul, jax.grad(lambda x, w: (x @ w).std())])
def test_checkify_outside_sees_a_matmul_and_changes_nothing(fn):
    mixed = amp_jit(fn, level="O2")
    checked = checkify.checkify(mixed, checkify.all_checks)
    error, result = checked(X, W)
    assert error.get() is None and rel_error(result, mixed(X, W)) < 1e-6
    assert "dot_general" in checked(X * jnp.inf, W)[0].get()


def test_a_checked_function_keeps_its_scaled_derivative():
    checked = checkify.checkify(amp(jnp.matmul, dtype="float16"), checkify.float_checks)
    got, want = (
        jax.grad(lambda w, f=f: 1e-12 * f(X, w).sum())(W) for f in (lambda *a: checked(*a)[1], jnp.matmul)
    )
    assert rel_error(got, want) < 4e-3


@pytest.mark.parametrize("decorator", [amp, amp_jit])
def test_jet_outside_says_what_to_do_and_both_ways_work(decorator):
    def taylor(fn):
        return lambda x: jet.jet(lambda x: fn(x, W), (x,), ([x, x],))

    with pytest.raises(NotImplementedError, match=r"such as jet.*inside the decorator.*amp_scope\('O0'\)"):
        taylor(decorator(net))(X)
    want = jax.jit(taylor(net))(X)
    assert 0 < rel_error(jax.jit(decorator(taylor(net)))(X), want) < 3e-2
    with amp_scope("O0"):
        assert rel_error(jax.jit(taylor(decorator(net)))(X), want) < 1e-6


def test_a_linear_function_can_be_transposed():
    def linear(x):
        return (x @ W) @ W

    assert 0 < rel_error(*(jax.linear_transpose(f, X)(X) for f in (amp(linear, level="O2"), linear))) < 1e-2


@pytest.mark.parametrize("options", [{"block": "matmul"}, {"keep_f32": "w"}, {"level": "O0"}])
def test_an_inner_decorators_choices_stand(options):
    inner = amp_jit(net, **options)
    assert operand_dtypes(amp(lambda x, w: inner(x, w) @ w, level="O3"), X, W) == [
        "bfloat16",
        "float32",
        "float32",
    ]


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_other_dtypes_and_random_draws_are_untouched(level):
    def fn(x, w, key):
        others = [x.astype(t) @ w.astype(t) for t in ("float64", "complex64", "int32", "float16")]
        return others, jax.random.normal(key, x.shape), jax.random.bernoulli(key, 0.3, x.shape)

    with jax.enable_x64():
        args = X, W, jax.random.key(0)
        assert rel_error(amp_jit(fn, level=level)(*args), jax.jit(fn)(*args)) == 0


def test_export_with_a_symbolic_batch():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 32"), jnp.float32)
    for fn in net, jax.grad(summed(net), 1):
        exported = jax.export.export(jax.jit(amp(fn, level="O2")))(rows, W)
        assert 0 < rel_error(exported.call(X, W), fn(X, W)) < 2e-2


def test_export_with_a_symbolic_number_of_layers():
    def layers(x, stack):
        return jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, stack)[0].sum()

    stack = jnp.stack([jnp.eye(32) / 3] * 3)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 32, 32"), jnp.float32)
    exported = jax.export.export(jax.jit(amp(jax.grad(layers, 1), level="O2")))(X, shape)
    assert 0 < rel_error(exported.call(X, stack), jax.grad(layers, 1)(X, stack)) < 2e-2


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_empty_arrays(dtype):
    fn = jax.grad(lambda x, w: net(x, w).sum(), 1)
    assert not amp_jit(fn, level="O2", dtype=dtype)(X[:0], W).any()


def test_a_weak_result_stays_weak():
    square = amp_jit(lambda s: jnp.full((32, 32), s) @ jnp.full((32, 32), s))
    assert (square(2.0) * jnp.bfloat16(1)).dtype == jnp.bfloat16 and not square(jnp.float32(2)).weak_type


def test_decorating_again_does_not_trace_again_or_keep_the_function():
    traces = []

    def fn(x, n):
        traces.append(n)
        return x @ x.T * n

    for level in "O1", "O1", "O2", "O1":
        amp_jit(fn, level=level, static_argnames=["n"])(X, 2)
    assert len(traces) == 2
    alive = weakref.ref(fn)
    del fn
    gc.collect()
    assert alive() is None


def test_disable_jit_and_debug_nans():
    with jax.disable_jit():
        assert 0 < rel_error(amp_jit(net, level="O2")(X, W), net(X, W)) < 2e-2
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="log"):
        amp_jit(lambda x, w: jnp.log(x @ w))(X, W)


def test_a_dropped_function_is_freed():
    def fn(x):
        return jax.nn.relu(x @ W) @ W

    jax.vjp(amp_jit(fn, level="O2"), X)[1](X)
    reference = weakref.ref(fn)
    del fn
    gc.collect()
    assert reference() is None


def test_import_changes_and_loads_nothing():
    script = """
import os, sys, jax
before = dict(os.environ), dict(jax.config.values)
import ampjax
assert before == (dict(os.environ), dict(jax.config.values))
assert not {"flax", "optax", "equinox", "jax.experimental.pallas"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # Refused once a backend has started.
"""
    subprocess.run([sys.executable, "-c", script], check=True)
