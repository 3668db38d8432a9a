import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from ampjax.ops.fused import FusedOp


def plain(x, w, n):
    return jnp.sin(x * w) * n


def opaque(x):
    """The identity, which reverse mode cannot pass."""
    return lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, c[1] * 1), (0, x))[1]


def forward(x, w, n):
    return opaque(plain(x, w, n)), {"slope": opaque(jnp.cos(x * w) * n), "count": n}


def backward(args, out, residuals, g, wanted):
    x, w, _ = args
    g = lax.optimization_barrier(opaque(g * residuals["slope"]))
    return [g * w if wanted[0] else None, g * x if wanted[1] else None, None]


OP = FusedOp(plain, forward, backward)
X, W = np.random.default_rng(0).normal(size=(2, 3, 3)).astype(np.float32)


def loss(op):
    return lambda x, w: (op(x, w, jnp.int32(2)) ** 2).sum()


def sharded(f):
    mesh = jax.make_mesh((1,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(
        lambda x, w: lax.psum(f(x, w), "d"), mesh=mesh, in_specs=(P("d"), P()), out_specs=P()
    )


REVERSE = {
    "grad": lambda f: jax.grad(f, (0, 1)),
    "one argument": lambda f: jax.grad(f, 1),
    "remat": lambda f: jax.grad(jax.checkpoint(f), (0, 1)),
    "vmap of grad": lambda f: jax.vmap(jax.grad(f, (0, 1)), (1, 0)),
    "grad of vmap": lambda f: jax.grad(lambda x, w: jax.vmap(f, (1, None))(x, w[0]).sum(), (0, 1)),
    "scan": lambda f: jax.grad(lambda x, w: lax.map(lambda row: f(row, w[0]), x).sum(), (0, 1)),
    "shard_map": lambda f: jax.grad(sharded(f), (0, 1)),
    "transposed jacfwd": lambda f: (
        lambda x, w: jax.linear_transpose(jax.vmap(jax.linearize(lambda x: f(x, w), x)[1]), x[None])(
            jnp.ones(1)
        )
    ),
}
OTHERS = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (w, x)),
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1)),
    "hessian": lambda f: jax.hessian(f, (0, 1)),
    "grad of grad": lambda f: jax.grad(lambda x, w: (jax.grad(f)(x, w) ** 2).sum(), (0, 1)),
    "grad of jvp": lambda f: jax.grad(lambda x, w: jax.jvp(f, (x, w), (w, x))[1], (0, 1)),
}


@pytest.mark.parametrize("name", REVERSE | OTHERS)
def test_every_transformation_agrees_with_the_plain_version(name):
    transform = (REVERSE | OTHERS)[name]
    got, want = (jax.jit(transform(loss(op)))(X, W) for op in (OP, plain))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), got, want)


@pytest.mark.parametrize("name", REVERSE)
def test_reverse_mode_runs_the_pullback(name):
    text = str(jax.make_jaxpr(REVERSE[name](loss(OP)))(X, W))
    assert "optimization_barrier" in text and "fused_tangent" not in text
