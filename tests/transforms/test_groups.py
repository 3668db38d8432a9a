import functools
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.experimental import io_callback
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from ampjax import amp, amp_jit, amp_scope, ops
from ampjax.core import devices, tracing, walker
from ampjax.core.graph import Macro
from ampjax.kernels import dispatch, grouping
from ampjax.kernels.group import Kind
from ampjax.ops.fused import FusedOp
from ampjax.ops.kernel_call import kernel_p
from ampjax.policy import Level, Policy
from ampjax.transforms import groups, maxima
from ampjax.transforms.context import Context
from tests.kernels.harness import (
    arrays,
    assert_close,
    count_kernels,
    cuda_text,
    exactly,
    interpreted,
    with_gradients,
)


def grouped(fn, decisions=None, **options):
    """`fn` after this pass alone."""

    def run(*args):
        graph, tree = tracing.trace(fn, *args)
        context = Context(
            Policy(**{"fuse": True} | options), decisions=[] if decisions is None else decisions
        )
        groups.apply(graph, context)
        return tree.unflatten(walker.evaluate(graph, jax.tree.leaves(args)))

    return run


def calls(fn, *args):
    return [node for node, _ in tracing.trace(fn, *args)[0].walk() if node.primitive is kernel_p]


def decisions_of(fn, *args, **options):
    jax.eval_shape(grouped(fn, found := [], **options), *args)
    return found


def block(x, w, b, scale):
    h = x + nn.gelu(x @ w + b)
    return (nn.standardize(h) * (1 + scale)) @ w


def gate(x, b):
    return nn.sigmoid(x + b) * x


BLOCK = arrays("f32[2,8,128]", "f32[128,128]", "f32[128]", "f32[128]")
GATE = arrays("f32[16,128]", "f32[128]")


def test_one_kernel_takes_all_that_lies_between_two_matmuls():
    (decision,) = decisions_of(block, *BLOCK)
    assert (decision.stage, decision.choice) == ("kernel", "kernel (row reductions)")
    assert "test_groups.py" in decision.origin.source
    assert count_kernels(grouped(block), *BLOCK) == 1
    assert count_kernels(amp(gate, level="O0", fuse=True), *GATE) == 1


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        with_gradients,
        lambda f: lambda *args: jax.jvp(f, args, args),
        lambda f: jax.vmap(f, (1, None, None, None)),
        lambda f: with_gradients(jax.checkpoint(f)),
        lambda f: jax.grad(lambda *args: jnp.sum(jax.grad(lambda *args: f(*args).var())(*args) ** 2)),
    ],
    ids=["jit", "grad", "jvp", "vmap", "remat", "second derivative"],
)
def test_values_are_those_of_plain_jax_on_either_side_of_a_transformation(transform):
    want = jax.jit(transform(block))(*BLOCK)
    for fn in transform(grouped(block)), grouped(transform(block)):
        assert_close(jax.jit(fn)(*BLOCK), want, 1e-4)
        assert count_kernels(fn, *BLOCK)


def test_a_differentiated_function_stores_no_residual_that_it_can_recompute():
    def step(x, w, b):
        return jax.value_and_grad(lambda w, b: (nn.gelu(x @ w + b) @ w)[0, 0, 0] ** 2, (0, 1))(w, b)

    forward, backward = calls(grouped(step), *BLOCK[:3])
    assert [v.shape for v in forward.outputs] == [(2, 8, 128)]
    assert sorted(v.shape for v in backward.outputs) == [(2, 8, 128), (128,)]
    assert_close(interpreted(grouped(step), *BLOCK[:3]), step(*BLOCK[:3]))


@pytest.mark.parametrize(("level", "dtype"), [("O1", "float16"), ("O2", "bfloat16"), ("O3", "bfloat16")])
def test_kernels_follow_the_precision_plan(level, dtype):
    fused, plain = (with_gradients(amp(block, level=level, dtype=dtype, fuse=fuse)) for fuse in (True, False))
    assert count_kernels(fused, *BLOCK) == 2
    assert_close(interpreted(fused, *BLOCK), exactly(plain, *BLOCK), 0.05)


def test_a_cotangent_on_its_way_to_a_half_matmul_is_stored_in_half():
    def loss(w, b, x):
        return jnp.square(nn.gelu(x @ w + b) @ w).sum()

    args = arrays("f32[256,256]", "f32[256]", "f32[512,256]")
    stored = [
        v for node in calls(amp(jax.grad(loss, (0, 1)), level="O2", fuse=True), *args) for v in node.outputs
    ]
    assert {v.dtype.name for v in stored if v.shape == (512, 256)} == {"bfloat16"}


def test_a_macro_of_table_operations_joins_its_neighbours_and_keeps_its_pullback():
    doubling = FusedOp(jnp.exp, lambda x: (jnp.exp(x), ()), lambda args, out, _, g, wanted: [2 * g * out])

    def fn(x):
        graph, _ = tracing.trace(lambda x: jnp.exp(x + 1) * 3, x)
        graph.nodes[1].primitive, graph.nodes[1].params = Macro("exp", lambda x: [doubling(x)]), {}
        groups.apply(graph, Context(Policy(fuse=True)))
        return walker.evaluate(graph, [x])[0].sum()

    assert count_kernels(jax.value_and_grad(fn), GATE[0]) == 2
    assert_close(jax.grad(fn)(GATE[0]), 6 * jnp.exp(GATE[0] + 1))


def test_one_backward_kernel_serves_all_of_a_groups_results():
    def fn(x, y, scale):
        return nn.standardize(x + y) * scale, x + y

    assert count_kernels(with_gradients(grouped(fn)), GATE[0], *GATE) == 2


def test_a_mask_passes_between_kernels_as_bytes():
    def fn(x, y):
        mask, later = x * y > 0, jnp.cumsum(jnp.tanh(x + y), 0)
        return jnp.where(mask, later, 0) * 2, jnp.cumsum(mask, 0)

    args = arrays("f32[4,256]", "f32[4,256]")
    first, second = calls(grouped(fn), *args)
    assert sorted(v.dtype.name for v in first.outputs) == ["float32", "int8"]
    assert sorted(v.dtype.name for v in second.inputs if v.shape) == ["float32", "int8"]
    assert_close(interpreted(grouped(fn), *args), fn(*args))


def test_code_that_is_left_to_xla_recomputes_what_a_kernel_would_have_to_store():
    def fn(x):
        wide = jnp.tanh(x.astype("float32"))
        later = jnp.cumsum((wide * 2).astype(x.dtype), 0)
        return (later * wide + 1)[1:]

    (x,) = arrays("bf16[4,256]")
    (call,) = calls(grouped(fn), x)
    assert [v.dtype for v in call.outputs] == [x.dtype]
    assert_close(interpreted(grouped(fn), x), exactly(fn, x))


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, w: nn.relu6(x[1:] + w[0]), "with the slice before it"),
        (lambda x, w: jnp.concatenate([gate(x, 1), x]), "with the concatenate after it"),
        (lambda x, w: lax.map(lambda x: gate(x, 1), x), "with the slice before it"),
        (lambda x, w: nn.relu(x @ w + w[0]), "part of the product"),
        (lambda x, w: jnp.exp(x).sum(0), "it only reduces"),
        (lambda x, w: jnp.exp(x).sum(1), "it only reduces"),
        (lambda x, w: gate(lax.optimization_barrier(x.reshape(-1, 16)), w[0, :16]), "its rows are narrow"),
    ],
)
def test_xla_keeps_what_it_does_in_no_more_passes(fn, reason):
    args = GATE[0], BLOCK[1]
    (decision,) = decisions_of(fn, *args)
    assert reason in decision.reason
    assert not calls(grouped(fn), *args)


def test_a_kernel_reads_a_dropout_mask_and_not_its_random_numbers():
    def fn(x):
        return nn.standardize(jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, x.shape), x, 0))

    (call,) = calls(grouped(fn), GATE[0])
    assert sorted(v.dtype.name for v in call.inputs if v.size > 128) == ["bool", "float32"]


def test_xla_keeps_the_optimizer():
    def step(w, momentum, x):
        momentum = 0.9 * momentum + jax.grad(lambda w: (x @ w).ravel()[0])(w)
        return w - 0.1 * jnp.tanh(momentum), momentum

    assert not calls(grouped(step), BLOCK[1], BLOCK[1], GATE[0])


def test_float8_has_the_same_numbers_and_derivatives_with_maxima_from_kernels():
    def loss(w, x):
        return jnp.square(nn.gelu(nn.gelu(x @ w / 16) @ w / 16) @ w[:, :8]).mean()

    args = arrays("f32[256,256]", "f32[256,256]")
    fused, plain = (amp(jax.grad(loss), level="O2", matmul="float8", fuse=True) for _ in range(2))
    assert any(not v.shape for node in calls(fused, *args) for v in node.outputs)
    got = interpreted(fused, *args), exactly(with_gradients(fused), *args)
    with mock.patch.object(maxima, "add_to_kernels"):
        assert_close(got, (exactly(plain, *args), exactly(with_gradients(plain), *args)), 0.05)


def test_a_path_out_of_a_group_and_back_splits_it():
    def fn(x):
        y = jnp.tanh(x) * 2
        return jnp.exp(y * jnp.cumsum(y, 0))

    assert len(calls(grouped(fn), GATE[0])) == 2
    assert_close(grouped(fn)(GATE[0]), fn(GATE[0]))


def test_a_square_array_keeps_its_rows_and_columns_apart():
    def fn(x, v):
        y = x * v + v[:, None]
        return y * y.sum(1) + y.sum(1)[:, None]

    args = arrays("f32[128,128]", "f32[128]")
    assert len(decisions_of(fn, *args)) == 2 and calls(grouped(fn), *args)
    assert_close(jax.jit(grouped(fn))(*args), fn(*args))


def test_effects_keep_their_order():
    seen = []

    def fn(x):
        y = jnp.tanh(x) * 2
        io_callback(lambda _: seen.append("first"), None, y, ordered=True)
        z = io_callback(lambda: seen.append("second") or np.float32(3), jax.typeof(1.0), ordered=True)
        return y * z + 1

    assert_close(jax.jit(grouped(fn))(GATE[0]), 6 * jnp.tanh(GATE[0]) + 1)
    assert seen == ["first", "second"]


def test_custom_rules_and_stop_gradient_survive():
    @jax.custom_jvp
    def straight_through(x):
        return jnp.sign(x)

    straight_through.defjvps(lambda t, z, x: t)

    def fn(x):
        return straight_through(x) * 3 + lax.stop_gradient(x) * x + nn.relu(0 * x)

    assert len(calls(grouped(fn), GATE[0])) == 1
    assert_close(jax.grad(lambda x: grouped(fn)(x).sum())(GATE[0]), 3 + GATE[0])


def test_an_output_that_the_loss_ignores_adds_no_nan():
    def fn(x):
        y = x * 2
        return (y * y).sum(), jnp.sqrt(y)

    assert len(calls(grouped(fn), x := jnp.zeros((16, 128)))) == 1
    assert not jax.grad(grouped(fn), has_aux=True)(x)[0].any()


def test_an_output_with_no_derivative_can_go_where_derivatives_cannot():
    def fn(x, data):
        y = jnp.exp(data)
        return (x * y * jax.pure_callback(np.negative, jax.typeof(y), y + lax.stop_gradient(x))).sum()

    x = GATE[0]
    assert_close(jax.grad(grouped(fn))(x, x), jax.grad(fn)(x, x))


def test_a_linear_function_can_be_transposed():
    fn, x = grouped(lambda x: x * GATE[1] + 2 * x), GATE[0]
    assert_close(jax.linear_transpose(fn, x)(x)[0], x * (GATE[1] + 2))


def test_bodies_are_grouped():
    def fn(x, b):
        x = lax.fori_loop(0, 2, lambda _, x: gate(x, b), x)
        return lax.cond(x[0, 0] > 0, jax.checkpoint(gate), lambda x, b: x, x, b)

    assert len(calls(grouped(fn), *GATE)) == 2
    assert_close(with_gradients(grouped(fn))(*GATE), with_gradients(fn)(*GATE))


@pytest.mark.parametrize(
    ("fn", "shape", "reason"),
    [
        (nn.softmax, (4, 100), "rows of 100"),
        (nn.softmax, (4, 2**14), "rows of 16384"),
        (lambda x: jnp.exp(x).sum(0), (7, 5), "does not divide into rows"),
        (lambda x: jnp.exp(x) + 1, (2**16, 2**15), "too large to index"),
    ],
)
def test_a_decline_says_why_and_leaves_the_code(fn, shape, reason):
    x = jax.ShapeDtypeStruct(shape, "float32")
    assert any(d.choice == "XLA" and reason in d.reason for d in decisions_of(fn, x))
    assert not calls(grouped(fn), x)


def test_other_dtypes_and_empty_or_symbolic_shapes_are_left_alone():
    assert not calls(grouped(gate), GATE[0][:0], GATE[1])
    assert not calls(grouped(lambda x: x * x + x), jnp.ones((4, 128), int))
    assert not calls(grouped(gate), *(x.astype(complex) for x in GATE))
    assert not calls(
        grouped(gate), jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 128"), "float32"), GATE[1]
    )
    with jax.enable_x64():
        assert not calls(grouped(gate), *(x.astype("float64") for x in GATE))
        assert count_kernels(with_gradients(grouped(gate)), *GATE) == 2


def test_another_gpu_gets_no_kernel(monkeypatch):
    class A100:
        platform, compute_capability, device_kind = "gpu", "8.0", "NVIDIA A100"

    monkeypatch.setattr(devices, "target", lambda: A100)
    (decision,) = decisions_of(gate, *GATE)
    assert decision.choice == "XLA" and "NVIDIA A100" in decision.reason


@pytest.mark.parametrize("fuse", ["auto", False])
def test_no_search_runs_when_no_kernel_may_be_used(fuse, monkeypatch):
    monkeypatch.setattr(dispatch, "EARNED", {})
    monkeypatch.setattr(grouping, "find", None)
    assert not calls(grouped(block, fuse=fuse), *BLOCK)


def test_auto_uses_what_has_earned_it(monkeypatch):
    monkeypatch.setattr(dispatch, "EARNED", {Kind.ELEMENTWISE: GATE[0].nbytes})
    auto = functools.partial(grouped, fuse="auto")
    assert count_kernels(auto(gate), *GATE) == 1
    assert not calls(auto(gate), GATE[0][1:], GATE[1])
    assert not calls(auto(block), *BLOCK)
    assert not calls(auto(gate, level=Level.O0), *GATE)
    assert not calls(auto(lambda *args: amp_scope("O0")(gate)(*args)), *GATE)


def test_fuse_false_has_the_last_word():
    assert not calls(grouped(amp(gate, fuse=False)), *GATE)
    assert not count_kernels(with_gradients(amp_jit(ops.fuse(gate), fuse=False)), *GATE)
    assert count_kernels(amp_jit(ops.fuse(gate)), *GATE) == 1


def test_pallas_is_imported_only_to_lower_a_kernel():
    code = """if True:
        import sys, ampjax, jax
        ampjax.amp_jit(lambda x: x * x + 1, fuse=True)(jax.numpy.ones(256))
        assert "jax.experimental.pallas" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True, env={"JAX_PLATFORMS": "cpu"})


def mesh_of(axis_type):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    return jax.make_mesh((2,), ("data",), (axis_type,))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_program_is_left_to_the_partitioner(axis_type):
    mesh = mesh_of(axis_type)
    x = jax.device_put(GATE[0], NamedSharding(mesh, P("data")))
    for fused in grouped(gate), ops.fuse(gate):
        with jax.set_mesh(mesh):
            fn = jax.jit(jax.grad(lambda x, b, fused=fused: fused(x, b).sum(), (0, 1)))
            assert "mosaic" not in cuda_text(fn, x, GATE[1])
            assert "all-gather" not in fn.lower(x, GATE[1]).compile().as_text()
            got = fn(x, GATE[1])
        assert_close(got, jax.grad(lambda x, b: gate(x, b).sum(), (0, 1))(*GATE))
    assert "shard_map" in decisions_of(gate, x, GATE[1])[0].reason


def test_sharding_that_the_types_do_not_show_gets_no_kernel_either():
    sharding = NamedSharding(mesh_of(AxisType.Auto), P("data"))
    fn = jax.jit(grouped(gate), out_shardings=sharding)
    assert calls(fn, *GATE) and "mosaic" not in cuda_text(fn, *GATE)


@pytest.mark.parametrize("position", ["outside", "inside", "fuse"])
def test_kernels_run_inside_shard_map(position):
    def fn(x, b):
        return nn.standardize(jnp.where(x > 0, nn.relu(x + b), 0))

    sharded = functools.partial(
        jax.shard_map, mesh=mesh_of(AxisType.Auto), in_specs=(P("data"), P()), out_specs=P("data")
    )
    fused = {"outside": grouped(sharded(fn)), "inside": sharded(grouped(fn)), "fuse": sharded(ops.fuse(fn))}
    assert count_kernels(with_gradients(fused[position]), *GATE) == 2
    assert_close(jax.jit(with_gradients(fused[position]))(*GATE), with_gradients(fn)(*GATE))


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    def fn(x):
        return functools.reduce(lambda x, _: lax.sin(x), range(1000), x)

    sizes = [len(node.bodies[0].nodes) for node in calls(grouped(fn), GATE[0])]
    assert sum(sizes) == 1000 and max(sizes) <= 200


def random_program(seed, length=14):
    """Elementwise steps, reductions, broadcasts and opaque steps that read any earlier values."""
    steps = [
        jnp.add,
        lambda x, y: x * jnp.tanh(y),
        jnp.maximum,
        lambda x, y: jnp.where(x > 0.1, y, 1),
        lambda x, y: nn.relu(x),
        lambda x, y: nn.softplus(x),
        lambda x, y: x.mean(-1, keepdims=True),
        lambda x, y: x - x.max(-1, keepdims=True),
        lambda x, y: x.mean((0, 1), keepdims=True),
        lambda x, y: x.mean(1)[:, None],
        lambda x, y: x.min(keepdims=True),
        lambda x, y: jnp.broadcast_arrays(x, y)[0],
        lambda x, y: jnp.flip(x, 1),
    ]

    def fn(*args):
        rng, values = np.random.default_rng(seed), list(args)
        for _ in range(length):
            recent = (values[max(-int(rng.geometric(0.3)), -len(values))] for _ in range(2))
            values.append(steps[rng.integers(len(steps))](*recent))
        return values[-1], values[-2], values[length // 2]

    return fn


@pytest.mark.parametrize("seed", range(8))
def test_random_programs(seed):
    fn, args = random_program(seed), arrays("f32[1,1,128]", "f32[3,1,1]", "f32[3,4,128]", "f32[3,4,128]")
    want = jax.jit(with_gradients(fn))(*args)
    for fused in with_gradients(grouped(fn)), grouped(with_gradients(fn)):
        assert_close(jax.jit(fused)(*args), want, 1e-4)
    assert count_kernels(fused, *args) >= len(calls(fused, *args))
