import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ampjax.layout import autotune
from benchmarks.layout import NETWORKS, workload
from tests.layout.helpers import SHAPE, assert_close, channel_axes, loss_of, normal, transposes


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("network", NETWORKS)
def test_only_the_images_are_transposed(network, train):
    job = workload(network, "tiny", train, "NCHW", "OIHW")
    fn, args = autotune(job.train_step if train else job.predict), (jax.eval_shape(job.init), job.batch())
    assert channel_axes(fn, *args) == {3}
    assert [shape for shape in transposes(fn, *args) if len(shape) > 2] == [job.input_shape]


@pytest.mark.parametrize("batched", [False, True])
def test_equinox_layers(batched):
    keys = jax.random.split(jax.random.key(0), 3)
    layers = [
        eqx.nn.Conv2d(4, 8, 3, padding=1, key=keys[0]),
        eqx.nn.GroupNorm(2, 8),
        eqx.nn.Lambda(jax.nn.relu),
        eqx.nn.MaxPool2d(2, 2),
        eqx.nn.ConvTranspose2d(8, 7, 2, 2, key=keys[1]),
        eqx.nn.AvgPool2d(2, 1),
        eqx.nn.Conv2d(7, 3, 3, key=keys[2]),
    ]
    model, x = eqx.nn.Sequential(layers), normal(*SHAPE) if batched else normal(*SHAPE[1:])

    def fn(model, x):
        return jax.vmap(model)(x) if batched else model(x)

    assert len(transposes(lambda x: autotune(fn)(model, x), x)) == 2
    expected = eqx.filter_jit(eqx.filter_grad(loss_of(fn)))(model, x)
    for gradient in eqx.filter_grad(loss_of(autotune(fn))), autotune(eqx.filter_grad(loss_of(fn))):
        assert_close(eqx.filter_jit(gradient)(model, x), expected)


def test_nnx_state_is_updated():
    nnx = pytest.importorskip("flax.nnx")

    def build():
        return nnx.Sequential(nnx.Conv(10, 5, (3, 3), rngs=nnx.Rngs(0)), nnx.BatchNorm(5, rngs=nnx.Rngs(0)))

    plain, tuned, x = build(), build(), normal(*SHAPE)
    assert_close(autotune(lambda model, x: model(x), "NCHW")(tuned, x), plain(x))
    assert_close(tuned.layers[1].mean[...], plain.layers[1].mean[...])


def test_keras_channels_first():
    keras = pytest.importorskip("keras")
    layers, first = keras.layers, {"data_format": "channels_first"}
    image = keras.Input(SHAPE[1:])
    x = layers.Conv2D(8, 3, **first)(layers.ZeroPadding2D(2, **first)(image))
    x = layers.ReLU(6.0)(layers.BatchNormalization(axis=1)(x))
    pooled = layers.AveragePooling2D(3, 1, "same", **first)(x)
    x = layers.Concatenate(1)([layers.DepthwiseConv2D(3, padding="same", **first)(x), pooled])
    x = layers.UpSampling2D(**first)(layers.MaxPooling2D(**first)(x))
    x = layers.Conv2D(5, 3, **first)(x)
    model = keras.Model(image, layers.Dense(7)(layers.Flatten()(x)))
    weights = [normal(*v.shape, seed=i) / 3 for i, v in enumerate(model.trainable_variables)]
    state = [jnp.asarray(v.value) for v in model.non_trainable_variables]

    def fn(weights, x):
        return model.stateless_call(weights, state, x)[0]

    args = weights, normal(*SHAPE)
    assert channel_axes(autotune(fn), *args) == {3}
    assert [np.prod(shape) for shape in transposes(autotune(fn), *args)] == [480, 2 * 5 * 6 * 10]
    expected = jax.jit(jax.value_and_grad(loss_of(fn)))(*args)
    assert_close(jax.jit(jax.value_and_grad(loss_of(autotune(fn))))(*args), expected)
