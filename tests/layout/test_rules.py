import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from ampjax.layout import autotune
from tests.layout.helpers import (
    SHAPE,
    assert_close,
    channel_axes,
    check,
    conv,
    loss_of,
    max_pool,
    nodes,
    normal,
    transposes,
)


def group_norm(x, merged):
    n, c, h, w = x.shape
    groups = 2 - c % 2
    y = x.reshape(n, groups, -1) if merged else x.reshape(n, groups, c // groups, h, w)
    axes = tuple(range(2, y.ndim))
    return ((y - y.mean(axes, keepdims=True)) * lax.rsqrt(y.var(axes, keepdims=True) + 0.1)).reshape(x.shape)


def pixel_shuffle(x):
    n, _, h, w = x.shape
    return conv(x, 12).reshape(n, 3, 2, 2, h, w).transpose(0, 1, 4, 2, 5, 3).reshape(n, 3, 2 * h, 2 * w)


def doubled(x):
    return (*x.shape[:2], 2 * x.shape[2], 2 * x.shape[3])


# The layout passes through each of these, forward and backward, with no transpose.
FREE = {
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "bias": lambda x: x + normal(x.shape[1])[:, None, None],
    "where": lambda x: jnp.where(x > 0.1, x, 0.3 * x),
    "softmax": lambda x: jax.nn.softmax(x, 1),
    "batch norm": lambda x: (x - x.mean((0, 2, 3), keepdims=True)) / (1 + x.var((0, 2, 3), keepdims=True)),
    "group norm": lambda x: group_norm(x, merged=False),
    "merged group norm": lambda x: group_norm(x, merged=True),
    "spatial softmax": lambda x: jax.nn.softmax(x.reshape(*x.shape[:2], -1)).reshape(x.shape),
    "max": lambda x: x * x.max(2)[:, :, None],
    "argmax": lambda x: x + jnp.argmax(x, 1, keepdims=True) - jnp.argmin(x, -1)[..., None],
    "max pool": max_pool,
    "max pool of ties": lambda x: max_pool(x - lax.stop_gradient(x)) + max_pool(x),
    "average pool": lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 1, 3, 2), (1, 1, 2, 1), "SAME"),
    "concatenate": lambda x: jnp.concatenate([x, jnp.sin(x)], 1),
    "concatenate rows": lambda x: jnp.concatenate([x, jnp.sin(x)], -2),
    "split": lambda x: jnp.split(x, [1], 3)[-1] if x.shape[3] > 1 else x,
    "stack": lambda x: jnp.stack(jnp.unstack(x, axis=2)[::-1], 2),
    "slice": lambda x: x[:, ::2, ::-1, x.shape[3] // 3 :],
    "index": lambda x: x * x[:, 0][:, None],
    "set": lambda x: x.at[:, 0].set(x[:, -1]),
    "pad": lambda x: jnp.pad(x, ((0, 0), (0, 1), (2, 0), (1, 3))),
    "reflect": lambda x: jnp.pad(x, ((0, 0), (0, 0), (1, 1), (2, 2)), "reflect"),
    "roll": lambda x: jnp.roll(x, (1, 2), (1, 3)),
    "dynamic slice": lambda x: lax.dynamic_update_slice(
        x, lax.dynamic_slice(x, (0, 1, 2, 3), (2, *(1 + n // 2 for n in x.shape[1:]))), (0, 0, 1, 2)
    ),
    "cumsum": lambda x: jnp.cumsum(x, 2) / 3,
    "sort": lambda x: jnp.sort(x, 1),
    "top k": lambda x: lax.top_k(x, 1 + x.shape[3] // 2)[0],
    "iota": lambda x: x + lax.broadcasted_iota(x.dtype, x.shape, 3) / 9,
    "take": lambda x: x[:, np.arange(x.shape[1])[::-1]],
    "take along axis": lambda x: x * jnp.take_along_axis(x, jnp.argmax(x, 1, keepdims=True), 1),
    "repeat": lambda x: x.repeat(2, 2).repeat(2, 3),
    "tile": lambda x: jnp.tile(x, (1, 1, 2, 1)),
    "nearest": lambda x: jax.image.resize(x, doubled(x), "nearest"),
    "through NHWC": lambda x: jnp.cumsum(x.transpose(0, 2, 3, 1), 3).transpose(0, 3, 1, 2),
    "strided": lambda x: conv(x, 8, stride=2),
    "dilated": lambda x: conv(x, size=1, lhs_dilation=(2, 1)),
    "depthwise": lambda x: conv(x, groups=x.shape[1]),
}
COSTLY = {
    "pointwise matmul": lambda x: jnp.einsum("nchw,cd->ndhw", x, normal(x.shape[1], 5)),
    "pixel shuffle": pixel_shuffle,
    "bilinear": lambda x: jax.image.resize(x, doubled(x), "linear"),
    "swap": lambda x: x.swapaxes(2, 3),
    "channels as rows": lambda x: x.swapaxes(1, 2),
    "scramble": lambda x: x.reshape(x.shape[0], x.shape[3], x.shape[1], x.shape[2]),
    "fortran reshape": lambda x: x.reshape(x.shape[0], x.shape[1], x.shape[3], x.shape[2], order="F"),
    "no rule": lambda x: jnp.fft.fft(x).real / 3,
    "dropout": lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.7, x.shape),
    "attention": lambda x: jnp.einsum("nchw,ndhw,ndij->ncij", x, jnp.tanh(x), x) / x[0].size,
    "pool over channels": lambda x: lax.reduce_window(
        jnp.round(x) + (x - lax.stop_gradient(x)), -jnp.inf, lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "SAME"
    ),
    "points": lambda x: x + x[:, :, np.array([0, -1]), np.array([-1, 0])].sum(-1)[..., None, None],
}
STEPS = FREE | COSTLY


def between_convolutions(step):
    return lambda x, w: conv(step(conv(x, w=w)))


@pytest.mark.parametrize("name", STEPS)
def test_values_and_gradients(name):
    check(between_convolutions(STEPS[name]), normal(*SHAPE), normal(8, 4, 3, 3) / 6)


@pytest.mark.parametrize("name", FREE)
def test_only_the_edges_are_transposed(name):
    fn, args = between_convolutions(FREE[name]), (normal(*SHAPE), normal(8, 4, 3, 3))
    assert channel_axes(autotune(fn, "NHWC"), *args) == {3}
    assert len(transposes(autotune(fn, "NHWC"), *args)) == 2
    gradient = jax.grad(lambda w, x: (fn(x, w) ** 2).sum())
    assert channel_axes(autotune(gradient, "NHWC"), *args[::-1]) == {3}
    # The gradient of a depthwise filter, and of a matmul's weight, has a transpose of its own.
    assert [s for s in transposes(autotune(gradient, "NHWC"), *args[::-1]) if s[0] == 2] == [SHAPE]


@pytest.mark.parametrize("name", ["pixel shuffle", "bilinear", "pointwise matmul"])
def test_a_transpose_that_any_layout_needs_is_not_doubled(name):
    fn = autotune(between_convolutions(COSTLY[name]), "NHWC")
    assert len(transposes(fn, normal(*SHAPE), normal(8, 4, 3, 3))) == 3


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed):
    def fn(x, w):
        rng = np.random.default_rng(seed)
        values = [x, conv(x, w=w)]
        for _ in range(7):
            small = [v for v in values if v.size < 3000]
            y = STEPS[rng.choice(list(STEPS))](small[-1 - rng.integers(2)])
            twins = [v for v in values if v.shape == y.shape]
            y = y + twins[0] if twins and rng.random() < 0.6 else y
            values.append(conv(y) if rng.random() < 0.4 else y)
        return values[-1], values[rng.integers(len(values))], values[-2].sum(rng.integers(4))

    check(fn, normal(*SHAPE), normal(8, 4, 3, 3) / 6, tolerance=1e-4)


@pytest.mark.parametrize("shape", [(2, 4, 7), (2, 4, 3, 5, 6), (1, 4, 6, 5), (2, 4, 1, 1)])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_convolutions_of_each_rank_and_grouping(shape, groups):
    def fn(x, w):
        return conv(jnp.tanh(conv(x, w=w, groups=groups, stride=2)), size=1, rhs_dilation=(2,) * (x.ndim - 2))

    args = normal(*shape), normal(8, 4 // groups, *[3] * (len(shape) - 2)) / 6
    check(fn, *args)
    assert channel_axes(autotune(jax.grad(loss_of(fn), (0, 1)), "NHWC"), *args) == {len(shape) - 1}


def test_channels_last_can_be_run_channels_first():
    def fn(x, w):
        y = lax.conv_transpose(x, w, (2, 2), "SAME")
        return lax.conv_transpose(jax.nn.relu(y), w, (1, 1), "SAME", transpose_kernel=True)

    args = normal(2, 6, 10, 4), normal(3, 3, 4, 5)
    check(fn, *args, layout="NCHW")
    assert channel_axes(autotune(fn, "NCHW"), *args) == {1}


def test_per_example_gradients():
    fn = jax.vmap(jax.grad(lambda w, x: (conv(max_pool(conv(x[None], w=w))) ** 2).sum()), (None, 0))
    args = normal(8, 4, 3, 3), normal(*SHAPE)
    assert_close(jax.jit(autotune(fn, "NHWC"))(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize("axis", [0, 1, 2, 3, -1, -3])
@pytest.mark.parametrize("keepdims", [False, True])
def test_argmax_of_a_result(axis, keepdims):
    def fn(x):
        return jnp.argmax(conv(x), axis, keepdims=keepdims)

    np.testing.assert_array_equal(jax.jit(autotune(fn, "NHWC"))(normal(*SHAPE)), fn(normal(*SHAPE)))
    assert all(np.prod(s) < np.prod(SHAPE) for s in transposes(autotune(fn, "NHWC"), normal(*SHAPE))[1:])


@pytest.mark.parametrize(("batch", "classes", "moved"), [(8, 3, (4, 6, 10, 3)), (3, 8, (3, 6, 10, 4))])
def test_a_dense_head_keeps_its_feature_order_by_the_smaller_move(batch, classes, moved):
    def fn(x, w):
        return jax.nn.relu(conv(x)).reshape(batch, -1) @ w

    args = normal(batch, 4, 6, 10), normal(240, classes)
    check(fn, *args)
    assert transposes(autotune(fn, "NHWC"), *args)[1:] == [moved]


@pytest.mark.parametrize("last", [lambda x: x.mean((2, 3), keepdims=True), lambda x: conv(x, 1)])
def test_a_flatten_is_free_with_one_pixel_or_one_channel(last):
    def fn(x):
        return last(conv(x)).reshape(2, -1)

    check(fn, normal(*SHAPE))
    assert transposes(autotune(fn, "NHWC"), normal(*SHAPE)) == [SHAPE]


def test_a_batch_is_transposed_and_not_the_data_set_it_is_read_from():
    fn = autotune(lambda data, i: jax.image.resize(conv(data[i]), (2, 4, 24, 40), "nearest"), "NHWC")
    assert transposes(fn, normal(50, 4, 6, 10), np.array([3, 7])) == [SHAPE, (2, 6, 10, 4)]


def test_transposes_round_channels_last_layers_cancel():
    def fn(x, w):
        for _ in range(3):
            y = conv(x.transpose(0, 2, 3, 1), w=w, dimension_numbers=("NHWC", "HWIO", "NHWC"))
            x = x + jax.nn.relu(y.transpose(0, 3, 1, 2))
        return x

    args = normal(*SHAPE), normal(3, 3, 4, 4) / 6
    check(fn, *args)
    assert len(transposes(autotune(fn, "NHWC"), *args)) == 2


def test_code_that_is_already_in_the_layout_is_left_alone():
    fn = jax.grad(loss_of(between_convolutions(FREE["merged group norm"])))
    args = normal(*SHAPE), normal(8, 4, 3, 3)
    written = {(n.name, n.output.shape) for n in nodes(fn, *args)}
    assert {(n.name, n.output.shape) for n in nodes(autotune(fn, "NCHW"), *args)} <= written


def test_symbolic_shapes():
    def fn(x):
        return conv(group_norm(jax.nn.relu(conv(x)), merged=False)).mean((2, 3))

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, h, 10"), jnp.float32)
    exported = jax.export.export(jax.jit(autotune(fn, "NHWC")))(spec)
    assert_close(exported.call(normal(*SHAPE)), fn(normal(*SHAPE)))
    assert len(transposes(autotune(fn, "NHWC"), spec)) == 1
