"""Whole training steps with kernels, and the benchmark that decides which of them "auto" uses."""

from dataclasses import replace

import jax
import pytest

from ampjax import amp_jit
from ampjax.kernels.group import Kind
from benchmarks import kernels
from benchmarks.kernel_cases import CASES
from benchmarks.models import Decoder, ResNet
from benchmarks.workloads import WORKLOADS
from tests.support import rel_error

STEPS = {
    "gpt2": (Decoder(1000, 768, 1, 12, 3072), (4, 512)),
    "llama": (Decoder(1000, 1024, 1, 8, 2816, llama=True), (4, 512)),
    "resnet": (ResNet(stages=(2,)), (16, 64, 64, 3)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_as_close_to_float32_with_kernels_as_without(name):
    model, shape = STEPS[name]
    workload = replace(WORKLOADS[name]["tiny"], model=model, input_shape=shape)
    args = jax.jit(workload.init)(), workload.batch()
    steps = [jax.jit(workload.train_step)] + [
        amp_jit(workload.train_step, level="O2", fuse=fuse) for fuse in (True, "auto")
    ]
    assert kernels.kinds_in(steps[1], *args)
    exact, fused, plain = (workload.first_gradients(step(*args)[0]) for step in steps)
    assert rel_error(fused, exact) < 1.5 * rel_error(plain, exact) + 0.01


def test_the_benchmark_has_a_case_for_every_kind(with_cudnn):
    found = set()
    for name in "residual + RMSNorm", "bias + gelu", "norm + 1x1 conv + moments", "MLP", "attention":
        case = CASES[name]
        fn, args = kernels.passes(case, True), case.types(128, 512)
        found |= kernels.kinds_in(fn, args, jax.eval_shape(fn, args, []) if case.backward else [])
    assert found == set(Kind)


def test_a_kind_is_earned_from_where_it_wins_and_never_loses():
    speedups = {
        Kind.ROWS: [(100, 1.3), (25, 1.1), (24, 1.0), (2, 0.9), (1, 1.2)],
        Kind.COLUMNS: [(100, 1.3), (24, 1.2), (23, 0.9)],
        Kind.ELEMENTWISE: [(100, 1.0)],
        Kind.PROJECTION: [(100, 1.5), (2, 0)],
    }
    results = [kernels.Result({kind}, *pair) for kind, pairs in speedups.items() for pair in pairs]
    assert kernels.earned(results) == {Kind.ROWS: 25, Kind.COLUMNS: 100}
