"""A layer's gradients on eight cards: each runs cuDNN on its own shard, and only sums cross between them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ampjax import amp_jit
from benchmarks import hopper

B, T, H, KEY_HEADS, D, WIDTH = 16, 1024, 8, 4, 64, 384
HEADS, OUT = P(None, "model"), P("model")


def layer(weights, x, real, mask=lambda scores, real: jnp.where(real, scores, -1e9)):
    q, k, v = (jnp.einsum("btw,whd->bthd", x, w) for w in weights[:3])
    scores = jnp.einsum("bthgd,bshd->bhgts", q.reshape(*k.shape[:3], -1, D), k) / 8
    scores = mask(jnp.where(jnp.tri(T, dtype=bool), scores, -1e9), real[:, None])
    out = jnp.einsum("bhgts,bshd->bthgd", jax.nn.softmax(scores), v).reshape(q.shape)
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    return jnp.einsum("bthd,hdw->btw", out, weights[3], out_sharding=P("data") if explicit else None)


def compiled(loss, axis_type, specs=(HEADS, HEADS, HEADS, OUT), outside=True):
    mesh = Mesh(np.reshape(hopper.cards(8), (4, 2)), ("data", "model"), axis_types=(axis_type,) * 2)

    def placed(spec, shape, dtype=jnp.float32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    shapes = (WIDTH, H, D), (WIDTH, KEY_HEADS, D), (WIDTH, KEY_HEADS, D), (H, D, WIDTH)
    weights = tuple(map(placed, specs, shapes))
    args = weights, placed(P("data"), (B, T, WIDTH)), placed(P("data"), (B, 1, 1, T), bool)
    step = amp_jit(jax.grad(loss), level="O2") if outside else jax.grad(amp_jit(loss, level="O2"))
    step = jax.jit(step, out_shardings=tuple(w.sharding for w in weights))
    with hopper.as_target(), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return hopper.compile_lowered(step.trace(*args).lower(lowering_platforms=("cuda",))).as_text()


def collectives(hlo):
    """The kind, dtype and size of each array that crosses between cards."""
    kinds = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
    return {
        (kind, dtype, int(np.prod([int(n) for n in dims.split(",") if n])))
        for results, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", hlo)
        for dtype, dims in re.findall(r"(\w+)\[([\d,]*)\]", results)
    }


def query_shapes(hlo):
    return set(re.findall(r'= \((bf16\[[\d,]+\]).*custom_call_target="__cudnn\$fmha', hlo))


def automatic(*args):
    return jnp.square(jax.lax.with_sharding_constraint(layer(*args), P("data"))).sum()


def explicit(*args):
    return jnp.square(layer(*args)).sum()


def with_added_mask(*args):
    return jnp.square(layer(*args, lambda scores, real: scores + jnp.where(real, 0, -1e9))).sum()


def with_learned_bias(weights, *args):
    bias = abs(jnp.arange(T)[:, None] - jnp.arange(T)) * weights[0].mean()
    return jnp.square(layer(weights, *args, lambda scores, real: scores + bias)).sum()


def by_shard_map(*args):
    def on_each(*args):
        return jax.lax.psum(jnp.square(jax.lax.psum(layer(*args), "model")).sum(), "data")

    specs = (HEADS, HEADS, HEADS, OUT), P("data"), P("data")
    return jax.shard_map(on_each, in_specs=specs, out_specs=P())(*args)


@pytest.mark.parametrize(
    ("loss", "axis_type", "outside"),
    [
        (automatic, AxisType.Auto, True),
        (automatic, AxisType.Auto, False),
        (explicit, AxisType.Explicit, False),
        (by_shard_map, AxisType.Explicit, True),
        (with_added_mask, AxisType.Auto, True),
        (with_learned_bias, AxisType.Explicit, True),
    ],
)
def test_examples_and_heads_stay_on_their_cards(loss, axis_type, outside):
    hlo = compiled(loss, axis_type, outside=outside)
    assert 'custom_call_target="Sharding"' not in hlo
    assert query_shapes(hlo) == {f"bf16[{B // 4},{H // 2},{T},{D}]"}
    assert {found[:2] for found in collectives(hlo)} - {("all-reduce", "pred")} == {("all-reduce", "f32")}


def test_sharded_weights_are_gathered_in_half_and_their_gradients_summed_in_float32():
    hlo = compiled(automatic, AxisType.Auto, (*[P("data", "model")] * 3, P("model", None, "data")))
    assert query_shapes(hlo) == {f"bf16[{B // 4},{H // 2},{T},{D}]"}
    gathered = {(dtype, size) for kind, dtype, size in collectives(hlo) if kind == "all-gather"}
    assert gathered == {("bf16", WIDTH * heads // 2 * D) for heads in (H, KEY_HEADS)}
    assert {dtype for kind, dtype, _ in collectives(hlo) if kind != "all-gather"} <= {"f32", "pred"}


def test_a_shard_map_over_some_axes_compiles_in_blocks():
    def on_each(*args):
        return jax.lax.psum(jnp.square(layer(*args)).sum(), "data")

    loss = jax.shard_map(on_each, in_specs=(P(), P("data"), P("data")), out_specs=P(), axis_names={"data"})
    hlo = compiled(loss, AxisType.Auto)
    assert not query_shapes(hlo) and f"{T},{T}]" not in hlo
    assert {found[:2] for found in collectives(hlo)} <= {("all-reduce", "f32"), ("all-reduce", "pred")}


@pytest.mark.parametrize(("key_heads", "shard"), [(4, "4,4"), (1, "2,8")], ids=["heads", "examples"])
def test_a_sharded_sequence_is_traded_and_not_gathered(key_heads, shard):
    mesh = Mesh(np.reshape(hopper.cards(8), (4, 2)), ("data", "sequence"))
    sharding = NamedSharding(mesh, P("data", "sequence"))
    q, k = (jax.ShapeDtypeStruct((B, T, n, D), "float32", sharding=sharding) for n in (H, key_heads))
    grad = jax.grad(lambda *args: jax.nn.dot_product_attention(*args, is_causal=True).std(), (0, 1, 2))
    with hopper.as_target():
        hlo = hopper.compile_lowered(amp_jit(grad, level="O2").lower(q, k, k)).as_text()
    assert query_shapes(hlo) == {f"bf16[{shard},{T},{D}]"}
    assert "all-gather" not in {kind for kind, _, _ in collectives(hlo)}
