import cProfile
import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from ampjax.core import tracing
from ampjax.policy import Level, Policy, amp_scope
from ampjax.transforms import patterns
from ampjax.transforms.context import Context
from ampjax.transforms.patterns import proof, swap
from ampjax.transforms.patterns.match import Match, Pattern
from tests.transforms.patterns.swapping import Swapped, T, assert_close, normal, quickly, with_gradients

W, X = normal((3, 4, 4), (2, T, 4))
POLICIES = jax.checkpoint_policies


def attend(q, k, v, inside=lambda weights: weights):
    scores = jnp.einsum("...td,...sd->...ts", q / jnp.sqrt(q.shape[-1]), k)
    scores = jnp.where(jnp.tril(jnp.ones((T, T), bool)), scores, -1e9)
    return inside(jax.nn.softmax(scores)) @ v


def layer(w, x):
    return checkpoint_name(attend(x @ w, x, jnp.sin(x)), "out")


def first(f):
    return lambda w, x: f(w[0], x)


def stacked(f):
    return lambda w, x: lax.scan(lambda x, w: (x + f(w, x), None), x, w)[0]


def mesh():
    return jax.make_mesh((2,), ("d",), axis_types=(AxisType.Auto,))


def sharded(f, **options):
    return lambda *args: jax.shard_map(f, mesh=mesh(), in_specs=(P(), P("d")), out_specs=P("d"), **options)(
        *args
    )


def placed(f):
    return lambda *args: jax.jit(f, out_shardings=jax.NamedSharding(mesh(), P("d")))(*args)


def branch(f):
    return lambda w, x: lax.cond(x[0, 0, 0] < 99, f, lambda w, x: x * 2, w, x)


# Each with how many forward nodes its gradient should hold.
PLACES = {
    "plain": (first(layer), 1),
    "twice": (lambda w, x: layer(w[1], layer(w[0], x)), 2),
    "one value three times": (lambda w, x: x + attend(x, x, x) @ w[0], 1),
    "jit": (first(jax.jit(layer)), 1),
    "jit with shardings": (first(placed(layer)), 1),
    "remat": (first(jax.checkpoint(layer)), 2),
    "remat in remat": (first(jax.checkpoint(lambda w, x: jax.checkpoint(layer)(w, x) @ w)), 3),
    "remat saving dots": (first(jax.checkpoint(layer, policy=POLICIES.dots_saveable)), 1),
    "remat saving weights' dots": (
        first(jax.checkpoint(layer, policy=POLICIES.dots_with_no_batch_dims_saveable)),
        2,
    ),
    "remat saving a name": (first(jax.checkpoint(layer, policy=POLICIES.save_only_these_names("out"))), 2),
    "vmap": (first(jax.vmap(layer, (None, 0))), 1),
    "cond": (first(branch(layer)), 1),
    "shard_map": (first(sharded(layer)), 1),
    "unchecked shard_map": (first(sharded(layer, check_vma=False)), 1),
    "scan": (stacked(layer), 1),
    "scan of remat": (stacked(jax.checkpoint(layer)), 2),
    "scan of remat saving dots": (stacked(jax.checkpoint(layer, policy=POLICIES.dots_saveable)), 1),
    "scan of cond": (stacked(branch(layer)), 1),
    "scan of scan": (lambda w, x: stacked(stacked(layer))(jnp.stack([w, -w]) / 4, x), 1),
    "shard_map of scan": (sharded(stacked(layer)), 1),
}


@pytest.mark.parametrize("name", PLACES)
def test_forward_and_backward_are_swapped_in_a_differentiated_program(name):
    fn, forwards = PLACES[name]
    swapped = Swapped(with_gradients(fn))
    assert_close(quickly(swapped)(W, X), quickly(with_gradients(fn))(W, X))
    assert {d.choice for d in swapped.decisions} == {"fused"}
    assert not swapped.matrices()
    assert swapped.count("attention") == forwards
    assert swapped.count("attention_pullback") == (2 if name == "twice" else 1)
    fused = [
        (n.name, origin.backward) for n, origin in swapped.graph.walk() if n.name.startswith("attention")
    ]
    assert set(fused) == {("attention", False), ("attention_pullback", True)}


@pytest.mark.parametrize("name", ["plain", "remat", "cond", "shard_map", "scan of remat"])
def test_a_swapped_function_can_be_differentiated(name):
    fn, _ = PLACES[name]
    swapped = Swapped(fn)
    assert_close(quickly(with_gradients(swapped))(W, X), quickly(with_gradients(fn))(W, X))
    assert swapped.count("attention") == 1 and not swapped.matrices()


def loss(w, x):
    return (layer(w, x) ** 2).sum()


def accumulated(w, x):
    return lax.scan(lambda total, x: (total + jax.grad(loss)(w, x), None), 0 * w, jnp.stack([x, -x]))[0]


def two_pullbacks(w, x):
    out, pull = jax.vjp(layer, w, x)
    return pull(out), pull(x)


STEPS = {
    "microbatches": accumulated,
    "per-example gradients": jax.vmap(jax.grad(loss), (None, 0)),
    "an ensemble": lambda w, x: jax.vmap(jax.grad(loss), (0, None))(jnp.stack([w, -w]), x),
    "a constant cotangent": jax.grad(lambda w, x: layer(w, x).sum(), (0, 1)),
    "only the values move": jax.grad(lambda w, x: (attend(x, x, x @ w) ** 2).sum()),
    "the same scores twice": jax.grad(
        lambda w, x: (attend(x @ w, x, x) * attend(x @ w, x, jnp.sin(x))).sum()
    ),
    "two pullbacks": two_pullbacks,
    "data parallel": sharded(jax.grad(loss, 1)),
    "while": lambda w, x: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] - 0.01 * jax.grad(loss)(c[1], x)), (0, w)
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps(name):
    swapped = Swapped(STEPS[name])
    assert_close(quickly(swapped)(W[0], X), quickly(STEPS[name])(W[0], X))
    assert swapped.count("attention_pullback") and not swapped.matrices(), swapped.decisions


@pytest.mark.parametrize("step", [loss, jax.grad(loss)], ids=["loss", "gradient"])
def test_a_swapped_program_has_higher_derivatives(step):
    def derivatives(f):
        return lambda w, x: (jax.jvp(f, (w, x), (w, x)), jax.grad(lambda w: (f(w, x) ** 2).sum())(w))

    assert_close(quickly(derivatives(Swapped(step)))(W[0], X), quickly(derivatives(step))(W[0], X))


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


def weights_too(w, x):
    seen = []
    out = attend(x @ w, x, x, lambda weights: seen.append(weights) or weights)
    return out, seen[0]


def with_entropy(w, x):
    out, weights = weights_too(w, x)
    return out.sum() + (weights**2).sum()


def partly_scoped(w, x):
    with amp_scope("O3"):
        weights = jax.nn.softmax(x @ w @ x.mT)
    return weights @ x


def hiding(inside):
    return lambda w, x: (attend(x @ w, x, x, inside) ** 2).sum()


DECLINED = {
    "weights returned": (weights_too, "also returned"),
    "weights in the loss": (jax.grad(with_entropy), "also used by|could not be proved"),
    "stop_gradient": (hiding(lax.stop_gradient), "stop_gradient at .*test_engine.py"),
    "stop_gradient, differentiated": (jax.grad(hiding(lax.stop_gradient), 1), "stop_gradient at"),
    "custom rule, differentiated": (jax.grad(hiding(reversed_gradient)), "could not be proved"),
    "forward mode": (lambda w, x: jax.jvp(loss, (w, x), (w, x)), "also used by"),
    "gradient penalty": (
        jax.grad(lambda w, x: (jax.grad(loss, 1)(w, x) ** 2).sum()),
        "also used|not be proved",
    ),
    "scopes": (partly_scoped, "different amp_scopes"),
}


@pytest.mark.parametrize("name", DECLINED)
def test_declined_regions_stay_as_written(name):
    fn, reason = DECLINED[name]
    swapped = Swapped(fn)
    assert_close(quickly(swapped)(W[0], X), quickly(fn)(W[0], X), 0)
    assert {d.choice for d in swapped.decisions} == {"as written"}
    assert re.search(reason, swapped.decisions[0].reason)
    assert "test_engine.py" in swapped.decisions[0].origin.source


def test_custom_rules_round_a_region_survive():
    def scaled_gradient(x, factor):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda primals, tangents: (primals[0], factor * tangents[0]))
        return identity(x)

    def fn(w, x):
        return attend(scaled_gradient(x, 3.0), scaled_gradient(x, -1.0), lax.stop_gradient(x)) @ w

    swapped = Swapped(fn)
    assert_close(quickly(with_gradients(swapped))(W[0], X), quickly(with_gradients(fn))(W[0], X))
    assert swapped.count("attention") == 1


def test_stop_gradient_is_seen_when_the_operands_are_closed_over():
    def fn(wrap, x):
        return wrap(lambda: attend(x, x, x, lax.stop_gradient))().sum()

    assert_close(*(quickly(jax.grad(functools.partial(fn, wrap)))(X) for wrap in (Swapped, lambda f: f)))


def test_a_custom_rule_inside_a_region_is_not_looked_through():
    swapped = Swapped(hiding(reversed_gradient))
    jax.eval_shape(swapped, W[0], X)
    assert not swapped.count("attention")


def test_nothing_is_swapped_where_the_policy_does_not_fuse():
    for swapped in Swapped(layer, fuse=False, level=Level.O2), Swapped(layer, fuse="auto"):
        jax.eval_shape(swapped, W[0], X)
        assert not swapped.decisions and swapped.matrices()


def test_a_pattern_may_splice_plain_jax():
    def match(program, node, policy):
        (x,) = node.inputs
        if x.op == "exp":
            return Match(
                inputs=x.node.inputs, output=node.output, hidden=[x], reason="", rewrite=lambda x: x + 0
            )

    swapped = Swapped(lambda x: jnp.log(jnp.exp(x)), [Pattern("log of exp", frozenset({"log"}), match)])
    assert swapped(jnp.float32(1000)) == 1000


def test_equal_layers_share_a_proof_and_a_trace_and_others_do_not(monkeypatch):
    def net(w, x):
        for scale in 2.0, 2.0, 2.0, 3.0:
            x += jax.nn.softmax(x @ w @ x.mT * scale) @ jnp.sin(x)
        return x

    spies = [mock.Mock(wraps=fn, spec=[]) for fn in (proof._vjp, swap._run_pullback)]
    monkeypatch.setattr(proof, "_vjp", lambda *args: spies[0](*args))
    monkeypatch.setattr(swap, "_run_pullback", lambda *args: spies[1](*args))
    swapped = Swapped(with_gradients(net))
    assert_close(quickly(swapped)(W[0] / 8, X), quickly(with_gradients(net))(W[0] / 8, X), 1e-4)
    assert swapped.count("attention_pullback") == 4 and [spy.call_count for spy in spies] == [2, 2]


def test_work_grows_linearly_with_depth():
    def calls(depth):
        step = jax.grad(lambda w, x: functools.reduce(lambda x, _: x + layer(w, x), range(depth), x).sum())
        graph, _ = tracing.trace(step, W[0], X)
        profile = cProfile.Profile()
        profile.runcall(patterns.apply, graph, Context(Policy(fuse=True)))
        assert sum(node.name == "attention_pullback" for node in graph.nodes) == depth
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)
    assert calls(24) < 4.4 * calls(6)
