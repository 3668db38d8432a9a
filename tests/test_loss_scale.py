import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training.dynamic_scale import DynamicScale
from flax.training.train_state import TrainState
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from ampjax import LossScale, amp_jit
from tests.support import TRUE_ROUNDING, Draws, rel_error

X, W = Draws(0).normal(256, 32), Draws(1).weight(32, 32)
POISONED = jnp.asarray(X).at[0, 0].set(jnp.nan)
o3 = amp_jit(level="O3", dtype="float16", compiler_options=TRUE_ROUNDING)


def tiny_loss(w, x):
    return 1e-4 * (jnp.tanh(x @ w) ** 2).mean(1).mean()


def advance(scale, poison):
    return scale.value_and_grad(lambda w: w * jnp.where(poison, jnp.inf, 1.0))(1.0)[2]


def test_it_rescues_gradients_that_o3_flushes():
    want = jax.grad(tiny_loss)(W, X)
    loss, grads, scale = o3(lambda s, w, x: s.value_and_grad(tiny_loss)(w, x))(LossScale(), W, X)
    assert not scale.skipped
    assert rel_error((loss, grads), (tiny_loss(W, X), want)) < 1e-2
    assert rel_error(o3(jax.grad(tiny_loss))(W, X), want) > 0.5


def test_the_schedule_under_scan():
    def step(scale, poison):
        scale = advance(scale, poison)
        return scale, (scale.scale, scale.skipped)

    poison = jnp.array([0, 0, 0, 1, 0, 1, 1, 1], bool)
    final, (scales, skipped) = jax.lax.scan(
        step, LossScale.dynamic(16, factor=4, interval=2, floor=2), poison
    )
    assert scales.tolist() == [16, 64, 64, 16, 16, 4, 2, 2]
    assert skipped.tolist() == poison.tolist()
    assert (final.total_skipped, final.skipped_at_floor) == (4, 1)


def test_a_static_scale_skips_and_reports_a_stall():
    scale, step = LossScale.static(128), jax.jit(advance)
    with pytest.warns(RuntimeWarning, match="10 steps in a row .* floor of 128"):
        for _ in range(10):
            scale = step(scale, True)
        jax.effects_barrier()
    assert (scale.scale, scale.skipped_at_floor) == (128, 10)
    assert step(scale, False).skipped_at_floor == 0


def test_a_skipped_train_state_rolls_back_and_its_key_advances():
    model = nn.Sequential([nn.Dense(32), nn.BatchNorm(False)])
    variables = model.init(jax.random.key(0), X)
    state = TrainState.create(apply_fn=model.apply, params=variables["params"], tx=optax.adamw(0.1))

    @o3
    def step(old, scale, x):
        state, stats, key = old

        def loss(params):
            y, new = model.apply({"params": params, "batch_stats": stats}, x, mutable="batch_stats")
            return jnp.abs(y - 1).mean(1).mean(), new["batch_stats"]

        (_, stats), grads, scale = scale.value_and_grad(loss, has_aux=True)(state.params)
        return scale.commit(
            (state.apply_gradients(grads=grads), stats, jax.random.fold_in(key, 1)), old
        ), scale

    good, scale = step((state, variables["batch_stats"], jax.random.key(1)), LossScale.dynamic(128), X)
    after, scale = step(good, scale, POISONED)
    assert (good[0].step, scale.skipped, scale.scale) == (1, True, 64)
    assert rel_error(after[:2], good[:2]) == 0
    assert after[2] != good[2]


def test_a_skipped_nnx_step_rolls_back_in_place():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(32, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
    )
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    @o3
    def step(model, optimizer, scale, x):
        old = nnx.clone((model, optimizer))
        _, grads, scale = scale.value_and_grad(lambda m: jnp.abs(m(x) - 1).mean(1).mean())(model)
        optimizer.update(model, grads)
        scale.commit((model, optimizer), old)
        return scale

    def snapshot():
        return jax.tree.leaves(nnx.state((model, optimizer), nnx.Not(nnx.RngState)))

    scale = step(model, optimizer, LossScale.dynamic(128), X)
    before = snapshot()
    assert step(model, optimizer, scale, POISONED).skipped
    assert rel_error(snapshot(), before) == 0
    assert (optimizer.step[...], model.layers[2].rngs.count[...]) == (1, 2)
    with pytest.raises(ValueError, match=r"nnx\.clone"):
        scale.commit(model, model)


def test_equinox():
    model = eqx.nn.MLP(32, 32, 32, 1, key=jax.random.key(0))

    def loss(model):
        return (jax.vmap(model)(X) ** 2).mean()

    _, grads, _ = LossScale().value_and_grad(loss)(model)
    assert rel_error(grads, eqx.filter_grad(loss)(model)) < 1e-6


def test_devices_agree_when_one_overflows():
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"), check_vma=False)
    def skipped(scale, x):
        return scale.value_and_grad(tiny_loss)(W, x)[2].skipped[None]

    assert amp_jit(skipped)(LossScale.dynamic(), POISONED).all()
    assert not amp_jit(skipped)(LossScale.dynamic(), X).any()


def test_every_field_survives_a_checkpoint(tmp_path):
    scale = advance(LossScale.dynamic(8, factor=4, interval=7, floor=8), True)._replace(
        finite_steps=jnp.int32(3)
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", {"scale": scale})
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", {"scale": LossScale.dynamic()})["scale"]
    assert restored == scale
    assert serialization.from_bytes(LossScale(), serialization.to_bytes(scale)) == scale


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_flax_dynamic_scale_keeps_working(level):
    def loss(w):
        return 3 + tiny_loss(w, X)

    step = amp_jit(lambda scale, w: scale.value_and_grad(loss)(w), level=level, dtype="float16")
    _, finite, value, grads = step(DynamicScale(), W)
    assert finite
    assert rel_error((value, grads), jax.value_and_grad(loss)(W)) < 1e-2


@pytest.mark.parametrize("settings", [{"initial": 0}, {"floor": 1e9}, {"factor": 0.5}, {"interval": 0}])
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))}="):
        LossScale.dynamic(**settings)
