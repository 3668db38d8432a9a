"""Convolutions with norms in many spellings, and how to hold them to float32."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ampjax import amp, amp_jit
from ampjax.core import devices
from tests.support import TRUE_ROUNDING, Draws, decisions, rel_error

N, H, NARROW, WIDE = 4, 16, 8, 16
PIXELS = (0, 1, 2)
QUICKLY = {**TRUE_ROUNDING, "xla_backend_optimization_level": 0}  # These tests spend their time compiling.


def conv(x, w, stride=1, numbers="NHWC", **options):
    return lax.conv_general_dilated(
        x,
        w,
        (stride,) * 2,
        options.pop("padding", "SAME"),
        dimension_numbers=(numbers, "HWIO", numbers),
        **options,
    )


def one_pass(y, p, axes=PIXELS):
    mean, square = y.mean(axes, keepdims=True), (y * y).mean(axes, keepdims=True)
    return (y - mean) * (lax.rsqrt(square - mean**2 + 1e-5) * p["scale"]) + p["shift"]


def two_passes(y, p, axes=PIXELS):
    standard = (y - y.mean(axes, keepdims=True)) / jnp.sqrt(y.var(axes, keepdims=True) + 1e-5)
    return p["shift"] + p["scale"] * standard


def in_groups(y, p):
    grouped = y.reshape(len(y), -1, 4, y.shape[-1] // 4)
    return jax.nn.standardize(grouped, (1, 3)).reshape(y.shape) * p["scale"] + p["shift"]


def arguments(window=1, seed=0):
    """The images have a mean, as after a relu, and a scale may be zero or negative."""
    d = Draws(seed)
    p = {
        "first": d.normal(window, window, NARROW, WIDE) / (3 * window),
        "last": d.weight(1, 1, WIDE, WIDE),
        "bias": d.normal(WIDE),
        "scale": np.linspace(-0.5, 1, WIDE, dtype=np.float32).round(1),
        "shift": d.normal(WIDE) / 2,
    }
    return p, d.normal(N, H, H, NARROW) + 1


def loss_of(block):
    """Its cotangent has a mean and follows the result, so every term of a norm's gradient matters."""

    def loss(p, x):
        out = conv(block(p, x), p["last"])
        return ((out + jnp.cos(jnp.arange(out.size)).reshape(out.shape)) ** 2).mean()

    return loss


def with_gradients(loss):
    return jax.value_and_grad(loss, (0, 1))


def rewrites(fn, *args, **options):
    found = decisions(amp_jit(fn, **{"level": "O2", **options}), *args)
    kinds = [(d.op, d.reason) for d in found if d.op in ("norm", "max_pool")]
    return ["folded" if "folds" in reason else op for op, reason in kinds]


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def errors(fn, want, *args):
    """Of the loss, of all the weights' gradients together, and of the images' gradient."""
    loss, (weights, images) = jax.jit(fn, compiler_options=QUICKLY)(*args)
    pairs = zip((loss, weights, images), (want[0], *want[1]), strict=True)
    return np.array([rel_error(flat(a), flat(b)) for a, b in pairs])


@functools.cache
def in_float32(loss):
    return jax.jit(with_gradients(loss), compiler_options=QUICKLY)


def check(loss, args, expected, outside=False, **options):
    """Holds the rewrites to `expected`, and the results to float32's."""
    options = {"level": "O2", **options}
    done = rewrites(loss if outside else with_gradients(loss), *args, **options)
    assert done == expected, done
    fn = with_gradients(amp(loss, **options)) if outside else amp(with_gradients(loss), **options)
    found = errors(fn, in_float32(loss)(*args), *args)
    assert found.max() < 0.02, found


@contextlib.contextmanager
def planned_for_a_gpu():
    with mock.patch.object(devices, "on_cpu", lambda: False):
        yield
