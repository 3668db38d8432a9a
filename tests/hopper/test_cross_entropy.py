import re

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ampjax import amp_jit
from benchmarks import hopper
from benchmarks.launches import launches
from tests.hopper.compiled import kernels, shaped, traffic

DEPTH = 128


def step():
    def loss(table, x, labels):
        logits = x @ table.T
        accuracy = (logits.argmax(-1) == labels).mean()
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), accuracy

    return amp_jit(jax.value_and_grad(loss, (0, 1), has_aux=True), level="O2")


def arguments(batch, words):
    return shaped(words, DEPTH), shaped(batch, 1024, DEPTH), shaped(batch, 1024, dtype="int32")


def test_each_logit_is_read_once_and_written_once_in_half():
    found = kernels(step(), *arguments(16, 50257))
    assert traffic(found) < 4.6 * 16 * 1024 * 50257


@pytest.mark.parametrize(
    ("weight", "gathers"), [(P(), 0), (P("model"), 0), (P("data"), 1), (P("model", "data"), 1)], ids=str
)
def test_the_weight_is_gathered_and_its_gradient_summed_once(weight, gathers):
    mesh = Mesh(np.reshape(hopper.cards(8), (4, 2)), ("data", "model"))
    specs = weight, P("data"), P("data")
    args = [
        x.update(sharding=NamedSharding(mesh, s)) for x, s in zip(arguments(128, 32768), specs, strict=True)
    ]
    with hopper.as_target():
        found = launches(hopper.compile_lowered(step().lower(*args)).as_text())
    assert max(kernel.count for kernel in found) == 4
    moved = [k for k in found if k.name.startswith(("all-gather", "all-to-all")) and k.bytes > 2**20]
    assert [(k.count, k.signature[:4]) for k in moved] == [(1, "bf16")] * gathers
    summed = [
        k for k in found if k.name.startswith("all-reduce") and re.search(f"\\[\\d+,{DEPTH}]", k.signature)
    ]
    assert sum(kernel.count for kernel in summed) == 1
    matmul = 2 * 128 * 1024 * 32768 * DEPTH / (8 if "model" in weight else 4)
    assert sum(kernel.count * kernel.flops for kernel in found) == 3.5 * matmul  # The logits carry a shift.
