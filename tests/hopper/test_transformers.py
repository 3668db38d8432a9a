"""Models beyond the main benchmarks, beside what people make of them by hand."""

from dataclasses import replace

from benchmarks.launches import launches
from benchmarks.traffic import compile_step
from benchmarks.workloads import WORKLOADS
from tests.hopper.compiled import traffic


def compiled(name, variant, **sizes):
    workload = WORKLOADS[name]["full"]
    return compile_step(variant, replace(workload, model=workload.model.clone(**sizes)))


def test_decoding_moves_less_than_flax_and_never_waits_for_the_host():
    ours, flax = (compiled("decode", variant, layers=1).as_text() for variant in ("O2", "flax"))
    assert " conditional(" not in ours and '"mask_type":"PADDING"' in ours
    assert "bf16[8,16,1,128]" in ours  # One query for each head: the shape that cuDNN decodes with.
    ours, flax = launches(ours), launches(flax)
    assert len(ours) <= len(flax) and sum(k.bytes for k in ours) < sum(k.bytes for k in flax)
    assert not [k for k in ours if k.name.startswith("copy") and k.bytes > 2**20]


def test_a_scan_over_layers_moves_no_more_than_hand_tuned_code():
    ours, tuned = (
        [
            k
            for k in launches(compiled("scanned", variant, layers=3, vocabulary=256).as_text())
            if k.count == 3
        ]
        for variant in ("O2", "tuned")
    )
    assert 0 < traffic(ours) < traffic(tuned)


def test_a_patch_embedding_leaves_the_stream_in_its_own_layout():
    tuned, ours = (launches(compiled("vit", variant, layers=2).as_text()) for variant in ("tuned", "O2"))
    assert traffic(ours) < 0.85 * traffic(tuned)
    assert not any(kernel.kind == "conv" for kernel in ours)
