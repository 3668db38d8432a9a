"""Other people's libraries, forward and backward."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import pytest

from ampjax import amp, amp_jit
from tests.support import TRUE_ROUNDING, Draws, half_share, rel_error


def assert_trains(loss, params, tolerance):
    want = jax.jit(jax.value_and_grad(loss))(params)
    inside = amp_jit(jax.value_and_grad(loss), level="O2", compiler_options=TRUE_ROUNDING)
    outside = jax.jit(jax.value_and_grad(amp(loss, level="O2")), compiler_options=TRUE_ROUNDING)
    for fn in inside, outside:
        assert rel_error(*(jax.flatten_util.ravel_pytree(x)[0] for x in (fn(params), want))) < tolerance
    return half_share(inside, params)


def test_a_keras_application():
    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNet(input_shape=(32, 32, 3), alpha=0.25, weights=None)
    model = keras.Model(model.input, model.get_layer("conv_pw_3_relu").output)
    x, fixed = Draws().normal(8, 32, 32, 3), [v.value for v in model.non_trainable_variables]

    def loss(weights):
        return (model.stateless_call(weights, fixed, x, training=True)[0] ** 2).mean()

    assert assert_trains(loss, [v.value for v in model.trainable_variables], 0.2) > 0.99


def test_equinox_layers():
    keys = jax.random.split(jax.random.key(0), 3)
    layers = (
        eqx.nn.Conv1d(8, 32, 3, key=keys[0]),
        eqx.nn.MultiheadAttention(2, 32, key=keys[1]),
        eqx.nn.GRUCell(32, 32, key=keys[2]),
    )
    params, static = eqx.partition(layers, eqx.is_array)

    def loss(params):
        conv, attention, cell = eqx.combine(params, static)

        def one(x):
            h = conv(x).T
            return jax.lax.scan(lambda s, x: (cell(x, s), None), h[0], h + attention(h, h, h))[0]

        return (jax.vmap(one)(Draws().normal(4, 8, 22)) ** 2).mean()

    assert assert_trains(loss, params, 3e-2) > 0.99


@pytest.mark.parametrize("adaptive", [False, True])
def test_diffrax(adaptive):
    y0 = Draws().normal(4, 32)
    controller = diffrax.PIDController(rtol=1e-6, atol=1e-8) if adaptive else diffrax.ConstantStepSize()

    def loss(ws):
        term = diffrax.ODETerm(lambda t, y, ws: jnp.tanh(y @ ws[0]) @ ws[1])
        solution = diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 1, 0.1, y0, ws, stepsize_controller=controller, max_steps=32
        )
        return (solution.ys**2).mean()

    share = assert_trains(loss, Draws(1).weight(2, 32, 32), 1e-4 if adaptive else 2e-2)
    assert share == 0 if adaptive else share > 0.8  # diffrax asks for float32 in its own sums.
