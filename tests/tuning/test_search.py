import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

from ampjax.tuning import cache, compile_run, fastest, progress, sample_like, search, time_runs, timer
from tests.support import in_two_processes


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only when a run says so."""

    class Clock:
        now = 0.0

        def perf_counter(self):
            return self.now

        process_time = perf_counter

        def taking(self, seconds):
            def run():
                self.now += seconds

            return run

    clock = Clock()
    monkeypatch.setattr(timer, "time", clock)
    monkeypatch.setattr(progress, "time", clock)
    return clock


def never():
    raise AssertionError("A candidate was built.")


def test_samples_are_seconds_per_call(clock):
    samples = time_runs({"short": clock.taking(1e-4), "long": clock.taking(3.0)})
    assert samples == {"short": pytest.approx([1e-4] * 5), "long": pytest.approx([3.0] * 5)}


def test_the_fastest_wins_and_is_remembered(clock):
    choice = fastest("p", {"slow": lambda: clock.taking(0.02), "quick": lambda: clock.taking(0.01)})
    assert (choice.winner, str(choice)) == ("quick", "slow 20 ms, quick 10 ms")
    cache._remembered.clear()
    assert fastest("p", {"slow": never, "quick": never}) == choice
    assert fastest("p", {"slow": never, "quick": never}, may_measure=False) == choice
    assert fastest("p", {"slow": never, "quick": never, "new": never}, may_measure=False) is None


def test_a_candidate_can_withdraw(clock):
    assert fastest("p", {"a": lambda: None, "b": lambda: clock.taking(1)}).winner == "b"
    assert fastest("q", {"a": lambda: None}) is None


def test_only_a_long_search_shows_progress(clock, capsys):
    def slow_to_compile():
        clock.now += 30
        return clock.taking(0.01)

    fastest("short", {"a": lambda: clock.taking(0.01)})
    assert not capsys.readouterr().err
    fastest("long", {"a": slow_to_compile, "b": slow_to_compile})
    assert "tuning long: compiling b, 2 of 2 [30 s]" in capsys.readouterr().err


def test_a_search_runs_on_real_arrays_inside_any_trace(monkeypatch):
    results = []
    monkeypatch.setattr(search, "time_runs", lambda runs: results.append(runs["a"]()) or {"a": [1.0] * 5})

    def body(x):
        fastest("p", {"a": lambda: compile_run(jnp.sin, jax.ShapeDtypeStruct((3,), jnp.float64))})
        return x

    mesh = jax.make_mesh((1,), ("x",))
    with jax.enable_x64(), jax.set_mesh(mesh):
        jax.jit(jax.vmap(jax.shard_map(body, in_specs=P(), out_specs=P())))(jnp.ones((2, 2)))
    assert len(results[0].tolist()) == 3 and results[0].dtype == jnp.float64


def test_a_memory_limit_withdraws_a_candidate():
    x = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    assert compile_run(lambda x: x @ x @ x, x, max_temporary_bytes=1000) is None
    assert compile_run(lambda x: x @ x @ x, x, max_temporary_bytes=10**8)().shape == x.shape


@pytest.mark.parametrize("dtype", ["bfloat16", "complex64", "int8", "bool", "key"])
def test_samples_of_every_kind_of_dtype(dtype):
    aval = jax.ShapeDtypeStruct((2, 3), jax.random.key(0).dtype if dtype == "key" else dtype)
    sample = sample_like(aval)
    assert (sample.shape, sample.dtype) == (aval.shape, aval.dtype)


def test_all_processes_follow_the_first(tmp_path):
    script = """
from ampjax.tuning import cache, fastest, search
mine = {"a": 1.0 + me, "b": 2.0 - me}
search.time_runs = lambda runs: {name: [t] * 5 for name, t in mine.items()}
cache.store(f"known to {me} | a, b", mine)
def choose():
    problems = "new", "known to 0", "known to 1"
    print("winners:", *(fastest(p, dict.fromkeys("ab", lambda: print)).winner for p in problems))
jax.jit(choose)()
"""
    assert all("winners: a a a" in output for output in in_two_processes(script, tmp_path))
