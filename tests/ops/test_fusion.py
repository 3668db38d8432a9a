import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn

from ampjax import ops
from ampjax.core import tracing
from ampjax.operations import operations
from ampjax.ops.kernel_call import kernel_p
from tests.kernels.harness import arrays, assert_close, count_kernels, interpreted, with_gradients

X, Y, BIAS = arrays("f32[4,128]", "f32[4,128]", "f32[128]")


@pytest.fixture
def insert(monkeypatch):
    """Inserts into the table for the length of one test."""
    monkeypatch.setattr(operations, "_entries", dict(operations._entries))
    return lambda *fields: operations.insert(ops.Operation(*fields))


def test_trees_keywords_and_closures_pass_through():
    def loss(bias, wrap):
        def fn(tree, *, gain):
            return {"y": jnp.tanh(tree["x"] + bias) * gain * Y, "same": tree["x"], "one": 1.0}

        out = wrap(fn)({"x": X}, gain=2.0)
        return (out["y"] + out["same"] + out["one"]).sum()

    assert_close(jax.value_and_grad(loss)(BIAS, ops.fuse), jax.value_and_grad(loss)(BIAS, jax.jit))
    assert count_kernels(lambda bias: jax.value_and_grad(loss)(bias, ops.fuse), BIAS) == 2


@pytest.mark.parametrize(
    ("fn", "name"),
    [(lambda x: x @ x.T, "transpose"), (jnp.arctan, "atan"), (lambda x: x.cumsum(0), "cumsum")],
)
def test_an_op_outside_the_table_is_named(fn, name):
    with pytest.raises(ValueError, match=f"fuse cannot take '{name}', used at .*not in the operation table"):
        ops.fuse(fn)(X)


def test_fused_functions_nest():
    def outer(wrap):
        return with_gradients(wrap(lambda x, bias: wrap(lambda x: nn.silu(x + bias))(x) * x))

    assert count_kernels(outer(ops.fuse), X, BIAS) == 2
    assert_close(outer(ops.fuse)(X, BIAS), outer(jax.jit)(X, BIAS))


def test_a_declined_shape_runs_as_written():
    x = X[:, :100]
    assert count_kernels(with_gradients(ops.fuse(nn.softmax)), x) == 0
    assert_close(with_gradients(ops.fuse(nn.softmax))(x), with_gradients(nn.softmax)(x))


def test_a_function_that_needs_two_passes_gets_two_kernels():
    def batch_norm(x, bias):
        return nn.relu(nn.standardize(x, 0) + bias)

    assert count_kernels(ops.fuse(batch_norm), X, BIAS) == 2
    assert_close(
        interpreted(with_gradients(ops.fuse(batch_norm)), X, BIAS), with_gradients(batch_norm)(X, BIAS)
    )


def test_a_new_operation_and_its_gradient_work_in_kernels(insert):
    # The gradient is not the true one, so only the registered expression can give it.
    binarise = insert("binarise", 1, jnp.sign, [lambda g, z, x: g * (abs(x) < 1)])

    def reference(x, bias):
        return jax.lax.stop_gradient(jnp.sign(x + bias) - jnp.clip(x + bias, -1, 1)) + jnp.clip(
            x + bias, -1, 1
        )

    for fn in (
        lambda x, bias: ops.bias_activation(x, bias, "binarise", fuse=True),
        ops.fuse(lambda x, bias: binarise(x + bias)),
    ):
        assert count_kernels(with_gradients(fn), X, BIAS) == 2
        assert_close(interpreted(with_gradients(fn), X, BIAS), with_gradients(reference)(X, BIAS))


def test_an_operation_with_a_primitives_name_stands_for_it(insert):
    insert("tan", 1, lambda x: jnp.sin(x) / jnp.cos(x), [lambda g, z, x: g * (1 + z * z)])

    def fn(x):
        return jnp.tan(x) + x

    assert count_kernels(with_gradients(ops.fuse(fn)), X) == 2
    assert_close(interpreted(with_gradients(ops.fuse(fn)), X), with_gradients(fn)(X))


@pytest.mark.parametrize("name", ["atan", "arctangent"])
def test_an_operation_that_mosaic_cannot_express_is_left_to_xla(insert, name):
    entry = insert(name, 1, jnp.arctan, [lambda g, z, x: g / (1 + x * x)])
    fn = ops.fuse(lambda x: entry(2 * x + 1))
    assert "chlo.atan" in jax.jit(fn).trace(X).lower(lowering_platforms=("cuda",)).as_text()
    assert_close(with_gradients(fn)(X), with_gradients(lambda x: jnp.arctan(2 * x + 1))(X))


def test_an_unused_output_is_not_stored():
    fn = ops.fuse(lambda x: (jnp.exp(x) + 1, jnp.tanh(x).astype("float16")))
    assert "f16" not in jax.jit(lambda x: fn(x)[0]).trace(X).lower(lowering_platforms=("cuda",)).as_text()


def test_an_unused_output_adds_no_nan_to_a_gradient():
    fn = ops.fuse(lambda x, y: (jnp.square(2 * x), jnp.sqrt(x * y)))
    assert not np.any(jax.grad(lambda x, y: fn(x, jnp.sqrt(y))[0].sum(), (0, 1))(0 * X, 0 * Y))


def test_a_norms_backward_kernel_reads_the_stream_and_not_its_two_terms():
    def pull(x, y, scale, g):
        return jax.vjp(lambda *args: ops.residual_rms_norm(*args, fuse=True), x, y, scale)[1]((g, 2 * g))

    graph, _ = tracing.trace(pull, X, Y, BIAS, X)
    *_, backward = (node for node, _ in graph.walk() if node.primitive is kernel_p)
    assert sum(value.shape == X.shape for value in backward.inputs) == 3
    assert len({value for value in backward.bodies[0].outputs if value.shape == X.shape}) == 1


def normalised(h, centred, eps):
    h = np.float64(h) - (np.mean(np.float64(h), -1, keepdims=True) if centred else 0)
    return h / np.sqrt(np.mean(h * h, -1, keepdims=True) + eps)


@pytest.mark.parametrize("fuse", ["auto", True, False])
def test_blocks_against_numpy(fuse):
    x, y, bias = map(np.asarray, (X + 100, Y, BIAS))
    close = lambda got, want: np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)  # noqa: E731
    close(
        ops.bias_activation(y, bias, "leaky_relu", alpha=0.2, fuse=fuse),
        np.maximum(y + bias, 0.2 * (y + bias)),
    )
    close(
        ops.bias_activation(y, bias, ops.ActivationDescriptor("clipped_relu", 1), fuse=fuse),
        np.clip(y + bias, 0, 1),
    )
    close(ops.gated_activation(y, x, fuse=fuse), y / (1 + np.exp(-y)) * x)
    close(
        ops.residual_layer_norm(x, y, bias, -bias, fuse=fuse),
        (normalised(x + y, True, 1e-5) * bias - bias, x + y),
    )
    close(ops.residual_rms_norm(x, y, eps=0.5, fuse=fuse), (normalised(x + y, False, 0.5), x + y))
    assert count_kernels(lambda: ops.gated_activation(X, Y, fuse=fuse)) == (fuse is True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.bias_activation(X, BIAS[:4]), r"bias must have shape \(128,\), but has \(4,\)"),
        (lambda: ops.bias_activation(X, BIAS, "gleu"), "Did you mean"),
        (lambda: ops.bias_activation(X, BIAS, nn.relu), "takes a name in the table"),
        (lambda: ops.bias_activation(X, BIAS, "gelu", alpha=2.0), "takes no parameters"),
        (lambda: ops.bias_activation(X, BIAS, ops.ActivationDescriptor(), alpha=2.0), "own coefficient"),
        (lambda: ops.bias_activation(X.astype(int), BIAS), "float dtype"),
        (lambda: ops.gated_activation(X, Y[:2]), "value must have shape"),
        (lambda: ops.residual_rms_norm(X, Y, eps=-1.0), "eps=-1.0"),
        (lambda: ops.residual_layer_norm(X, Y, fuse="yes"), "fuse= must be one of"),
        (lambda: ops.fuse("gelu"), "takes a function"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
