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


@pytest.mark.parametrize("specs", [(P(), P("d"), P("d")), (P("d"), P(), P())], ids=["batch", "vocabulary"])
def test_nothing_is_gathered_and_the_weight_gradient_is_summed_at_most_once(specs):
    mesh = Mesh(np.array(hopper.cards(8)), ("d",))
    args = [
        x.update(sharding=NamedSharding(mesh, s)) for x, s in zip(arguments(128, 32768), specs, strict=True)
    ]
    with hopper.as_target():
        found = launches(hopper.compile_lowered(step().lower(*args)).as_text())
    assert max(kernel.count for kernel in found) == 4
    assert not [k for k in found if k.name.startswith(("all-gather", "all-to-all")) and k.bytes > 2**23]
    summed = [k for k in found if k.name.startswith("all-reduce") and f"[32768,{DEPTH}]" in k.signature]
    assert sum(kernel.count for kernel in summed) == (specs[0] == P())
