import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from ampjax import amp, amp_jit
from tests.support import Draws, operand_dtypes, rel_error

X = jnp.asarray(Draws().normal(64, 32))


class Net(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.hidden, self.router, self.tied = (
            nnx.Linear(32, 32, use_bias=False, rngs=rngs) for _ in range(3)
        )
        self.tied.kernel = self.hidden.kernel
        self.norm, self.dropout = nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        return self.tied(jnp.tanh(self.router(self.dropout(self.norm(self.hidden(x))))))


def train_step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda m: ((m(x) - x) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss


def trained(step):
    model = Net()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
    losses = [step(model, optimizer, X) for _ in range(3)]
    assert model.tied.kernel is model.hidden.kernel
    return losses, jax.tree.leaves(nnx.state((model, optimizer)))


@pytest.mark.parametrize(
    "step, tolerance",
    [
        (amp_jit(train_step, level="O0"), 0),
        (amp_jit(train_step, level="O2"), 3e-2),
        (amp_jit(train_step, level="O2", donate_argnames=("model", "optimizer")), 3e-2),
        (nnx.jit(amp(train_step, level="O2")), 3e-2),
    ],
)
def test_nnx_training_matches_nnx_jit(step, tolerance):
    assert rel_error(trained(step), trained(nnx.jit(train_step))) <= tolerance


def test_nnx_grad_outside_still_updates_statistics():
    got, want = Net(), Net()

    def loss(model):
        return (model(X) ** 2).mean()

    assert 0 < rel_error(nnx.grad(amp_jit(loss))(got), nnx.grad(loss)(want)) < 3e-2
    assert 0 < rel_error(got.norm.mean[...], want.norm.mean[...]) < 3e-2


def test_inference_copies_no_weights_and_follows_eval():
    model, traces = Net(), []
    run = amp_jit(lambda model, x: (traces.append(1), model(x))[1])
    assert (run(model, X) != run(model, X)).any()
    model.eval()
    kernel = model.hidden.kernel.get_raw_value()
    assert (run(model, X) == run(model, x=X)).all()
    assert model.hidden.kernel.get_raw_value() is kernel
    assert len(jax.tree.leaves(run.lower(model, X).out_info)) == 1
    assert len(traces) == 3
    assert jax.grad(lambda x: run(model, x).sum())(X).shape == X.shape


def test_donating_one_model_spares_the_other():
    student, teacher = Net(0), Net(1)
    kernel = student.hidden.kernel.get_raw_value()
    amp_jit(lambda a, b, x: a(x) - b(x), donate_argnums=0)(student, teacher, X)
    assert kernel.is_deleted()
    assert jnp.isfinite(student(X) + teacher(X)).all()


def test_new_attributes_and_returned_modules():
    @amp_jit
    def run(model, x):
        model.seen = nnx.Intermediate(model(x))
        model.calls = 1
        return model

    model = Net()
    assert run(model, X) is model
    assert (model.seen.shape, model.calls) == (X.shape, 1)
    assert isinstance(amp_jit(lambda key: Net(key))(jax.random.key(0)), Net)


def test_stages_take_modules():
    model = Net()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    step = amp_jit(train_step)
    assert step.eval_shape(model, optimizer, X).shape == ()
    compiled = step.trace(model, optimizer, X).lower().compile()
    assert optimizer.step[...] == 0
    assert compiled(model, optimizer, X) > compiled(model, optimizer, X)
    assert optimizer.step[...] == 2


def test_shardings_apply_to_modules():
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))
    rows, whole = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
    run = amp_jit(lambda model, x: model(x), in_shardings=(whole, rows), out_shardings=rows)
    assert run(Net(), X).sharding == rows


def test_a_decorated_module_or_method_sees_later_weights():
    class Layer(nnx.Linear):
        @amp_jit
        def twice(self, x):
            return 2 * self(x)

    layer = Layer(32, 32, rngs=nnx.Rngs(0))
    runs = amp_jit(layer), amp(layer.__call__), layer.twice
    assert all(run(X).any() for run in runs)
    layer.kernel[...] *= 0
    assert not any(run(X).any() for run in runs)


@pytest.mark.parametrize("glob", ["*/router", "router", "model/r*/kernel"])
def test_keep_f32_finds_nnx_weights_and_their_gradients(glob):
    graphdef, state = nnx.split(Net())
    grad = amp(lambda model, x: nnx.grad(lambda m: m(x).sum())(model), keep_f32=glob)
    assert operand_dtypes(lambda s: grad(nnx.merge(graphdef, s, copy=True), X), state).count("float32") == 3


def test_equinox_training_with_static_leaves():
    model = eqx.nn.Sequential(
        [eqx.nn.MLP(32, 32, 64, 2, jax.nn.gelu, key=jax.random.key(0)), eqx.nn.Dropout(0.2)]
    )
    optimizer = optax.sgd(0.1, 0.9)

    def step(model, state, key, weight):
        def loss(model):
            return weight * (jax.vmap(lambda x: model(x, key=key))(X) ** 2).mean()

        updates, state = optimizer.update(eqx.filter_grad(loss)(model), state)
        return eqx.apply_updates(model, updates), state

    args = model, optimizer.init(eqx.filter(model, eqx.is_array)), jax.random.key(1), 2.0
    got, want = amp_jit(step, level="O2")(*args), eqx.filter_jit(step)(*args)
    assert got[0].layers[0].activation is jax.nn.gelu
    assert got[0].layers[1].p == 0.2
    assert 0 < rel_error(*(eqx.filter(x, eqx.is_array) for x in (got, want))) < 2e-2


def test_python_scalars_are_static_only_inside_a_module():
    traces = []
    run = amp_jit(lambda dropout, k: (traces.append(1), k * dropout(X, key=jax.random.key(0)))[1])
    dropout = eqx.nn.Dropout(0.5)
    assert (run(dropout, 1.0) == 0).any() and (run(dropout, 2.0) == 0).any()
    assert (run(eqx.nn.inference_mode(dropout), 1.0) == X).all()
    assert len(traces) == 2


def test_a_state_is_plain_data():
    graphdef, state = nnx.split(Net())

    def step(state, x):
        model = nnx.merge(graphdef, state)
        model(x)
        return nnx.state(model)

    shardings = jax.tree.map(lambda _: jax.sharding.SingleDeviceSharding(jax.devices()[0]), state)
    new = amp_jit(step, in_shardings=(shardings, None), out_shardings=shardings)(state, X)
    assert new["norm"]["mean"][...].any() and not state["norm"]["mean"][...].any()


def test_a_decorated_module_takes_in_shardings():
    linear, device = nnx.Linear(32, 32, rngs=nnx.Rngs(0)), jax.sharding.SingleDeviceSharding(jax.devices()[0])
    assert rel_error(amp_jit(linear, in_shardings=device)(X), linear(X)) < 1e-2


def test_an_equinox_module_without_arrays_can_be_static():
    run = amp_jit(lambda dropout, x: dropout(x, key=jax.random.key(0)), static_argnums=0)
    assert (run(eqx.nn.Dropout(0.5), X) == 0).any()
