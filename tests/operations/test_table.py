import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

from ampjax.operations import OperationTable, activation, activations, arithmetic
from ampjax.ops import Operation, operations

# Plain JAX for each entry, and the parameters under which they should agree.
ORACLES = {
    **{
        name: (getattr(lax, name), {})
        for name in """add sub mul div min max neg sign square rsqrt exp expm1 log log1p sin cos erf erfc
        abs sqrt tanh stop_gradient""".split()  # noqa: SIM905
    },
    **{
        name: (getattr(nn, name), {})
        for name in ("relu", "leaky_relu", "relu6", "elu", "sigmoid", "silu", "softplus", "mish")
    },
    "add_any": (lax.add, {}),
    "sum": (lambda x, y, w: x + y + w, {}),
    "scale": (lambda x: 3 * x - 1, {"scale": 3, "bias": -1}),
    "one_minus_square": (lambda x: 1 - x * x, {}),
    "integer_pow": (lambda x: x**-3, {"y": -3}),
    "cast": (lambda x: x.astype("float16"), {"dtype": "float16"}),
    "fill_constant": (lambda x: jnp.full_like(x, 2), {"value": 2}),
    "identity": (lambda x: x, {}),
    "clip": (lambda x: jnp.clip(x, -1, 3), {"alpha": -1, "beta": 3}),
    "clipped_relu": (nn.relu6, {"alpha": 6}),
    "swish": (lambda x: x * nn.sigmoid(1.7 * x), {"alpha": 1.7}),
    "hard_sigmoid": (nn.hard_sigmoid, {}),
    "hard_swish": (nn.hard_swish, {}),
    "gelu": (lambda x: nn.gelu(x, approximate=False), {}),
    "gelu_erf": (lambda x: nn.gelu(x, approximate=False), {}),
    "gelu_tanh": (nn.gelu, {}),
}
PREDICATES = {
    **{name: getattr(lax, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "is_finite")},
    **{name: getattr(np, f"logical_{name}") for name in ("and", "or", "not")},
}
POINTS = np.float32([-20, -6, -3, -1, -0.3, -1e-4, 0, 1e-4, 0.7, 1, 3, 6, 20])


def grid(count, points=POINTS):
    return [x.ravel() for x in np.meshgrid(*[points] * count)]


def test_every_entry_has_an_oracle():
    assert {op.name for op in arithmetic.ENTRIES + activations.ENTRIES} == {*ORACLES, *PREDICATES, "select"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ORACLES)
def test_values_and_gradients_are_those_of_jax(name):
    (oracle, params), op = ORACLES[name], operations.get(name)
    count = 3 if op.variadic else op.num_operands
    xs, special = grid(count), grid(count, np.float32([np.nan, np.inf, -np.inf, 0, 1]))

    def results(fn):
        z, pullback = jax.vjp(fn, *xs)
        tangents = [np.full_like(x, 0.5 + i) for i, x in enumerate(xs)]
        return z, *pullback(jnp.full_like(z, 1.5)), jax.jvp(fn, xs, tangents)[1], fn(*special)

    ours, theirs = jax.jit(lambda: (results(lambda *xs: op(*xs, **params)), results(oracle)))()
    for got, want in zip(ours, theirs, strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_array_equal(np.isfinite(got), finite := np.isfinite(want))
        np.testing.assert_allclose(got[finite], want[finite], rtol=1e-5, atol=2e-5)
    np.testing.assert_allclose(ours[-1], theirs[-1], rtol=1e-5)  # NaN and inf are told apart in values.


@pytest.mark.parametrize("name", PREDICATES)
def test_predicates(name):
    op = operations.get(name)
    xs = grid(op.num_operands, np.float32([np.nan, np.inf, 0, 1]))
    np.testing.assert_array_equal(jax.jvp(op, xs, xs)[0], PREDICATES[name](*xs))


def test_select_sends_the_gradient_to_the_chosen_operand():
    select = operations.get("select")
    dx, dy = jax.grad(lambda x, y: select(POINTS > 0, x, y).sum(), (0, 1))(POINTS, 1.0)
    np.testing.assert_array_equal(dx, POINTS > 0)
    assert dy == (POINTS <= 0).sum()


@pytest.mark.parametrize("name", ["elu", "gelu", "gelu_tanh", "mish", "silu", "tanh"])
def test_second_derivatives(name):
    ours, theirs = (jax.jit(jax.vmap(jax.hessian(f)))(POINTS) for f in (activation(name), ORACLES[name][0]))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_call_uses_the_gradient_expression():
    straight_through = Operation("straight_through", 1, jnp.sign, [lambda g, z, x: g])
    assert jax.grad(straight_through)(0.3) == 1


def test_find_has_get_and_insert():
    table = OperationTable([operations.get("relu"), operations.get("add")])
    twice = table.insert(Operation("twice", 1, lambda x: 2 * x, lambda g, z, x: 2 * g))
    assert table.get("twice") is twice and table.has("twice") and not operations.has("twice")
    assert table.find("elementwise") == {"relu", "add", "twice"}
    assert table.find("elementwise", 2) == {"add"}
    assert table.find("reduction") == set()
    with pytest.raises(ValueError, match=r"'rleu' is not in .* Did you mean 'relu'\?.* add, relu, twice"):
        table.get("rleu")
    with pytest.raises(ValueError, match="already has 'twice'"):
        table.insert(Operation("twice", 1, abs, [None]))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"gradients": [None]}, "needs 2 of gradients, but got 1"),
        ({"gradients": ["g", "g"]}, "must be a function"),
        ({"input_names": ["x"]}, "needs 2 of input_names, but got 1"),
        ({"output_names": ["a", "b"]}, "needs 1 of output_names, but got 2"),
        ({"forward": [min, max]}, "needs one function as its forward"),
        ({"num_operands": 0}, "num_operands=0"),
        ({"type": "reduction"}, "the only type is 'elementwise'"),
        ({"name": ""}, "non-empty string"),
    ],
)
def test_invalid_entries(fields, message):
    valid = {"name": "f", "num_operands": 2, "forward": min, "gradients": [None, None]}
    with pytest.raises((ValueError, TypeError), match=message):
        Operation(**valid | fields)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: activation("clip", 0), "'clip' needs a value for beta"),
        (lambda: activation("tanh", 2), "'tanh' takes no parameters, but got alpha"),
        (lambda: activation("add"), "one operand, but 'add' has 2"),
        (lambda: operations.get("add")(1.0), r"takes 2 operand\(s\), but got 1"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
