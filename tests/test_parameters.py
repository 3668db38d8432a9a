import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from ampjax import amp_jit, cast_parameters, with_master_weights
from tests.support import Draws, operand_dtypes, rel_error

X = Draws().normal(64, 32)


def half_paths(tree):
    leaves = jax.tree.leaves_with_path(tree)
    found = [path for path, x in leaves if getattr(x, "dtype", None) == jnp.bfloat16]
    return {jax.tree_util.keystr(path, simple=True, separator="/") for path in found}


def test_linen_norms_statistics_and_kept_paths_stay_float32():
    model = nn.Sequential([nn.Dense(32), nn.LayerNorm(), nn.BatchNorm(True), nn.Dense(32)])
    variables = model.init(jax.random.key(0), X)
    half = cast_parameters(variables, keep_f32="*/layers_3")
    assert half_paths(half) == {"params/layers_0/kernel", "params/layers_0/bias"}
    assert operand_dtypes(amp_jit(model.apply), half, X) == ["bfloat16"] * 2


def test_nnx_is_copied_and_keeps_tied_weights():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        *(nnx.Linear(32, 32, use_bias=False, rngs=rngs) for _ in "ab"), nnx.RMSNorm(32, rngs=rngs)
    )
    model.layers[1].kernel = model.layers[0].kernel
    half = cast_parameters(model)
    assert half.layers[1].kernel is half.layers[0].kernel
    assert (half_paths(nnx.state(half)), half_paths(nnx.state(model))) == ({"layers/0/kernel/value"}, set())


def test_nnx_parameters_held_in_refs():
    with nnx.var_defaults(ref=True):
        model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    half = cast_parameters(model)
    assert isinstance(half.kernel.get_raw_value(), jax.Ref)
    assert (half.kernel[...].dtype, model.kernel[...].dtype) == (jnp.bfloat16, jnp.float32)


def test_a_weight_out_of_range_and_a_stray_glob_are_named():
    with pytest.raises(ValueError, match="'head/w' holds values up to 1e\\+06"):
        cast_parameters({"head": {"w": jnp.full((2, 2), 1e6)}}, "float16")
    with pytest.warns(UserWarning, match="'haed'.*'head/w'"):
        cast_parameters({"head": {"w": jnp.ones((2, 2))}}, keep_f32="haed")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_master_weights_follow_float32_training(dtype):
    def train(optimizer, params):
        @amp_jit(level="O2", dtype=dtype)
        def step(params, state):
            grads = jax.grad(lambda p: (X @ p["w"] * p["gain"]).sum())(params)
            updates, state = optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        state = optimizer.init(params)
        for _ in range(200):
            params, state = step(params, state)
        return params, state

    start = {"w": jnp.ones((32, 32)), "gain": jnp.ones(32)}
    want, _ = train(optax.adam(1e-4), start)
    params, state = train(with_master_weights(optax.adam(1e-4)), cast_parameters(start, dtype))
    assert rel_error(state.master["w"] - 1, want["w"] - 1) < 1e-2
    assert rel_error(params["gain"], want["gain"]) < 1e-4
    assert (params["w"] == state.master["w"].astype(dtype)).all()


def test_equinox_and_nnx_parameters_stay_half():
    optimizer = with_master_weights(optax.sgd(0.25))
    linear = cast_parameters(eqx.nn.Linear(4, 4, key=jax.random.key(0)))
    updates, _ = optimizer.update(linear, optimizer.init(linear), linear)
    assert half_paths(eqx.apply_updates(linear, updates)) == {"weight", "bias"}

    model = cast_parameters(nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    want = 0.75 * model.kernel[...]
    nnx.Optimizer(model, optimizer, wrt=nnx.Param).update(model, nnx.state(model))
    assert rel_error(model.kernel[...], want) == 0


def test_equinox_convolutions_and_delicate_parameters_stay_float32():
    conv = cast_parameters(eqx.nn.Conv1d(64, 16, 3, key=jax.random.key(0)))
    assert operand_dtypes(lambda x: amp_jit(conv)(x), X) == ["bfloat16"]
    mixer = {"A_log": X, "dt_bias": X[0], "inv_freq": X[0], "normal_head": {"w": X, "b": X[0]}}
    assert half_paths(cast_parameters(mixer)) == {"normal_head/w", "normal_head/b"}
