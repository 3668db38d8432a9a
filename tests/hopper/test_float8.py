import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

from ampjax import amp
from benchmarks import hopper
from benchmarks.launches import launches
from tests.hopper.compiled import shaped, traffic

TOKENS, WIDTH, WORDS = 8192, 2048, 8192


def layer(x, w):
    return x + jax.nn.relu(x @ w[0]) @ w[1], None


STACKS = {
    "plain": lambda x, ws: layer(x, ws[0])[0],
    "scan": lambda x, ws: lax.scan(layer, x, ws)[0],
    "remat": lambda x, ws: lax.scan(jax.checkpoint(layer), x, ws)[0],
}


def compiled(stack, outside, matmul="float8"):
    def loss(ws, table, x, labels):
        logits = jnp.tanh(STACKS[stack](x, ws)) @ table.T
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    mixed = amp(level="O2", matmul=matmul)
    step = jax.grad(mixed(loss), (0, 1, 2)) if outside else mixed(jax.grad(loss, (0, 1, 2)))
    args = shaped(2, 2, WIDTH, WIDTH), shaped(WORDS, WIDTH), shaped(4, TOKENS // 4, WIDTH)
    return hopper.compile_for_card(jax.jit(step), *args, shaped(4, TOKENS // 4, dtype="int32")).as_text()


@pytest.mark.parametrize("stack, outside", [("plain", True), ("scan", True), ("remat", False)])
def test_every_matmul_but_the_logits_reads_float8_along_its_sum(stack, outside):
    hlo = compiled(stack, outside)
    sizes = [k.operand_itemsize for k in launches(hlo) if k.kind == "matmul"]
    assert sorted(sizes) == [1] * (9 if stack == "remat" else 8) + [2]
    minor = dict(re.findall(r"%(\S+) = f8\w+\[[\d,]+\]\{(\d)", hlo))
    dots = re.findall(
        r" dot\(%(\S+), %(\S+)\),.* lhs_contracting_dims=\{(\d)\},.* rhs_contracting_dims=\{(\d)\}", hlo
    )
    orders = [(minor[lhs], minor[rhs]) == tuple(summed) for lhs, rhs, *summed in dots if lhs in minor]
    assert len(orders) == len(sizes) - 1 and all(orders)


def test_cublas_takes_each_with_its_scale_and_each_operand_is_cast_once(monkeypatch):
    """On a card, XLA times cuBLAS against its own matmul. This is the program in which cuBLAS always wins."""
    monkeypatch.setitem(hopper._OPTIONS, "xla_gpu_enable_triton_gemm", False)
    hlo = compiled("plain", outside=False)
    calls = re.findall(r'= \((\w+).* custom-call\((.*)\), custom_call_target="__cublas\$lt\$matmul\$f8"', hlo)
    assert len(calls) == 8
    assert all(operands.count("%constant") < 2 for result, operands in calls if result == "bf16")
    others = [k for k in launches(hlo) if k.kind == "other"]
    assert not [k for k in others if "f8" in k.signature.split("->")[0]]
    half = launches(compiled("plain", outside=False, matmul=None))
    # Two activations, their cotangents, three weights and the logits.
    elements = 4 * TOKENS * WIDTH + (2 * WIDTH + WORDS) * WIDTH + TOKENS * WORDS
    assert traffic(others) - traffic(half) < 4 * elements
