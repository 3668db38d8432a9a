import jax
import jax.numpy as jnp
import pytest

from ampjax.core.tracing import splice, trace
from ampjax.core.walker import evaluate


def test_an_edit_is_sorted_and_pruned():
    graph, _ = trace(lambda x: jnp.exp(jnp.sin(x)), 0.5)
    sin = graph.nodes[0]
    (new,) = splice(jnp.cos, sin.inputs, sin.origin, graph.nodes)
    graph.substitute({sin.output: new})
    graph.sort()
    graph.prune()
    assert [node.name for node in graph.nodes] == ["cos", "exp"]
    assert evaluate(graph, [0.5]) == [jnp.exp(jnp.cos(0.5))]


def test_a_cycle_is_refused():
    graph, _ = trace(lambda x: jnp.exp(jnp.sin(x)), 0.5)
    graph.nodes[0].inputs = graph.outputs
    with pytest.raises(ValueError, match="cycle"):
        graph.sort()


def test_origins_tell_the_passes_apart():
    graph, _ = trace(jax.grad(jax.checkpoint(lambda x: jnp.exp(jnp.sin(x)))), 0.5)
    seen = {(node.name, origin.backward, origin.recomputed) for node, origin in graph.walk()}
    assert {("sin", False, False), ("sin", False, True), ("mul", True, False)} <= seen


def test_a_cached_library_function_gets_each_callers_line():
    def fn(x):
        y = jnp.where(x > 0, x, 0.0)
        return jnp.where(y > 1, y, 0.0)

    graph, _ = trace(fn, jnp.ones(3))
    lines = [int(n.origin.source.split(":")[1]) for n in graph.nodes if n.name == "select_n"]
    assert lines == [fn.__code__.co_firstlineno + i for i in (1, 2)]
