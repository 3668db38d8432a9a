"""The backward kernel of attention: interpreted, lowered for cuda, and on a GPU."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from ampjax import amp, amp_jit
from ampjax.kernels.attention import AttentionGradients
from tests.kernels.harness import InterpretGPUParams, arrays, assert_close, cuda_text, with_gradients
from tests.support import rel_error

KERNEL = "ampjax_attention"


def operands(shape, count=3):
    return arrays(*[f"f32[{shape}]"] * count)


def attend(**options):
    return with_gradients(functools.partial(jax.nn.dot_product_attention, **options))


@pytest.mark.parametrize(("shape", "causal"), [("2,70,2,64", False), ("1,270,1,64", True)])
def test_interpreted(shape, causal):
    q, k, v, g = (x.astype(jnp.bfloat16).astype(jnp.float32) for x in operands(shape, 4))
    out, pull, log_sum = jax.vjp(
        functools.partial(jax.nn.dot_product_attention, scale=0.2, is_causal=causal, return_residual=True),
        *(q, k, v),
        has_aux=True,
    )
    halves = [x.astype(jnp.bfloat16) for x in (q, k, v, out, g)]
    got = AttentionGradients(0.2, causal, InterpretGPUParams())(*halves, log_sum.swapaxes(1, 2))
    assert_close(got, [x.astype(jnp.bfloat16) for x in pull(g)])


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", ["3,40,2,64", "5,197,3,64", "2,1024,12,64"])
def test_is_as_close_to_float32_as_cudnn(shape, causal):
    fn, (q, k, v) = attend(is_causal=causal), operands(shape)
    args = q * 3, k, v
    with jax.default_matmul_precision("highest"):
        _, exact = jax.jit(fn)(*args)
    assert KERNEL in cuda_text(amp(fn, level="O2", fuse=True), *args)
    own, cudnn = (amp_jit(fn, level="O2", fuse=fuse)(*args)[1] for fuse in (True, False))
    for x, y, want in zip(own, cudnn, exact, strict=True):
        assert rel_error(x, want) < 1.2 * rel_error(y, want)


@pytest.mark.parametrize(
    ("shape", "options", "settings", "used"),
    [
        ("2,197,2,64", {}, {}, True),
        ("2,128,2,64", {"is_causal": True}, {}, True),
        ("2,128,2,64", {}, {"dtype": "float16"}, False),
        ("2,128,2,32", {}, {}, False),
        ("2,128,2,64", {"is_causal": True, "local_window_size": (8, 0)}, {}, False),
        ("2,128,2,64", {"bias": jnp.tri(128)[None, None]}, {}, False),
    ],
)
def test_where_it_replaces_cudnn(with_cudnn, shape, options, settings, used):
    text = cuda_text(amp(attend(**options), **{"level": "O2", "fuse": True} | settings), *operands(shape))
    assert (KERNEL in text, "SoftmaxBackward" in text) == (used, not used)


def test_gradients_for_each_example(with_cudnn):
    fn = amp(attend(), level="O2", fuse=True)
    for batched in jax.vmap(fn), amp(jax.vmap(attend()), level="O2", fuse=True):
        assert KERNEL in cuda_text(batched, *operands("3,2,128,2,64"))


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_a_partitioned_program_keeps_cudnn(with_cudnn):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices()[:2])
    args = jax.device_put(operands("2,128,2,64"), NamedSharding(mesh, P("data")))
    assert KERNEL not in cuda_text(amp(attend(), level="O2", fuse=True), *args)


@pytest.mark.parametrize("setting", [jax.enable_x64, jax.check_tracer_leaks])
def test_under_a_flag(with_cudnn, setting):
    with setting(True):
        assert KERNEL in cuda_text(
            amp(attend(is_causal=True), level="O2", fuse=True), *operands("2,128,2,64")
        )


def test_no_examples(with_cudnn):
    assert KERNEL not in cuda_text(jax.vmap(amp(attend(), level="O2", fuse=True)), *operands("0,2,128,2,64"))
