from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import agreement, convergence, device_time, memory, tuned
from benchmarks.__main__ import main
from benchmarks.runners import Outcome
from benchmarks.timing import Timing, time_interleaved
from benchmarks.workloads import WORKLOADS, cross_entropy


def run(workload, *variants):
    return main(["--size", "tiny", "--rounds", "1", "--workloads", workload, "--variants", *variants])


@pytest.mark.parametrize(
    ("workload", "variants"),
    [
        ("gpt2", ["tuned", "O2"]),
        ("llama", ["O2:dtype=float16"]),
        ("vit", ["flax", "O1"]),
        ("encoder", ["tuned"]),
        ("experts", ["O2"]),
        ("decode", ["flax", "O2"]),
        ("resnet-nchw", ["O2"]),
        ("resnet-nchw-infer", ["tuned", "O2"]),
    ],
)
def test_variants_agree_with_float32(workload, variants, capsys):
    assert run(workload, *variants) == 0
    assert capsys.readouterr().out.count("| ok ") == len(variants)


def test_a_wrong_or_broken_variant_fails_the_run_and_spares_the_others(monkeypatch, capsys):
    doubled = lambda logits, labels: 2 * cross_entropy(logits, labels)  # noqa: E731
    monkeypatch.setattr(tuned, "flax_half", lambda workload: replace(workload, loss=doubled))
    monkeypatch.setattr(tuned, "hand_tuned", lambda workload: 1 / 0)
    assert run("vit", "flax", "tuned") == 1
    out = capsys.readouterr().out
    assert "WRONG" in out
    assert "ZeroDivisionError" in out
    assert "Failed: hand-tuned JAX on vit, Flax bf16 on vit" in out


@pytest.mark.parametrize("variant", ["O7", "O2:float16", "O2:dtype=int8"])
def test_a_bad_variant_is_named_before_anything_compiles(variant, capsys):
    with pytest.raises(SystemExit):
        run("vit", variant)
    captured = capsys.readouterr()
    assert variant in captured.err
    assert not captured.out


@pytest.mark.parametrize("small", [0.0, np.nan])
def test_one_small_wrong_gradient_is_not_acceptable(small):
    reference = Outcome(1.0, {"large": np.ones(100), "small": np.full(2, 1e-3)})
    outcome = Outcome(1.0, {"large": np.ones(100), "small": np.full(2, small)})
    workload = WORKLOADS["vit"]["tiny"]
    assert agreement.errors(reference, reference).acceptable(workload)
    assert not agreement.errors(outcome, reference).acceptable(workload)


def test_gradients_read_from_the_optimizer_are_the_true_ones():
    workload = WORKLOADS["llama"]["tiny"]
    state, (tokens, labels) = jax.jit(workload.init)(), workload.batch()
    loss = lambda params: cross_entropy(workload.model.apply({"params": params}, tokens), labels)  # noqa: E731
    expected = Outcome(None, jax.jit(jax.grad(loss))(state.params))
    stepped, _ = jax.jit(workload.train_step)(state, (tokens, labels))
    assert agreement.errors(Outcome(None, workload.first_gradients(stepped)), expected).worst_array < 1e-2


@pytest.mark.parametrize(
    ("name", "millions"),
    [("gpt2", 124.4), ("llama", 476.6), ("vit", 86.6), ("resnet", 25.6), ("resnet-nchw", 25.6)],
)
def test_full_models_have_their_known_sizes(name, millions):
    params = jax.eval_shape(WORKLOADS[name]["full"].init).params
    assert sum(weight.size for weight in jax.tree.leaves(params)) / 1e6 == pytest.approx(millions, abs=0.06)


def test_rounds_take_the_runs_in_turn():
    calls = []
    runs = {name: lambda name=name: calls.append(name) for name in "ab"}
    timings = time_interleaved(runs, rounds=3, sample_seconds=0)
    assert "".join(calls) == "aabb" + "ab" + "ba" + "ab"
    assert len(timings["a"].wall) == 3


def test_a_slow_spell_cancels_in_the_speedup():
    assert Timing((1, 10, 9), ()).speedup_over(Timing((2, 20, 2), ())) == 2


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_NNT", "matmul"),
        ("gemm_fusion_dot", "matmul"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "attention"),
        ("sm90_xmma_wgrad_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc", "conv"),
        ("loop_convert_fusion", "other"),
        ("triton_poi_fused_convolution_relu", "other"),
    ],
)
def test_gpu_kernels_are_classed_by_name(name, kind):
    assert device_time.gpu_kernel_class(name) == kind


def test_cpu_kernels_are_classed_by_what_they_contain():
    def fn(x, image):
        x, _ = jax.lax.scan(lambda carry, _: (jnp.sin(carry @ carry), None), x, length=3)
        return x, jax.lax.conv(image, image[:, :, :3, :3], (1, 1), "SAME")

    with jax.default_device(jax.devices("cpu")[0]):
        args = jnp.ones((128, 128)), jnp.ones((16, 16, 16, 16))
        compiled = jax.jit(fn).lower(*args).compile()
        kernels = device_time.cpu_kernels(lambda: compiled(*args), compiled)
    assert {kernel.kind for kernel in kernels} == {"matmul", "conv", "other"}
    assert not any(kernel.name.startswith("while") for kernel in kernels)


def test_memory_of_float32_grows_with_the_square_of_the_length():
    short, long = (
        memory.step_bytes("float32", replace(WORKLOADS["gpt2"]["tiny"], input_shape=(1, length)))
        for length in (2048, 4096)
    )
    assert long > 3 * short


def test_the_language_model_learns_alike_in_float16():
    task = convergence.tasks(20)["lm"]
    reference, half = (
        convergence.loss_curves(task, variant, 1, 20) for variant in ("float32", "O2:dtype=float16")
    )
    assert reference[0, -1] < 0.8 * reference[0, 0]
    np.testing.assert_allclose(half, reference, rtol=0.01)
