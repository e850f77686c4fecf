"""Real bf16 steps with Gated DeltaNet take the GPU's branches soundly, on tensors without storage."""

import pytest

from megatron_lite.models.linear_attention_costs import linear_attention_sizes
from megatron_lite.training.model_source import named_model
from tests.ranks import RaggedSamples, read_flags
from tests.rehearsal.rehearsing import rehearse
from tests.rehearsal.test_steps import varying_pairs

ONE_LAYER = "--model qwen3.5-9b --num-layers 1 --linear-attention-layers 0 --vocab-size 1024 --seq-length 4096"


@pytest.mark.parametrize(
    ("flags", "samples", "count"),
    [
        ("--tp 2 --dp 2 --zero-stage 3", None, 2),
        ("--cp 4 --recompute-granularity selective", RaggedSamples(1000, 4096, packed=True), 2),
        ("--cp 2 --micro-batch-size 3 --lora-rank 16", varying_pairs(False), 5),
    ],
)
def test_a_step_is_sound(flags, samples, count):
    steps = rehearse(f"{ONE_LAYER} {flags}", samples, steps=count, micro_batches=1)
    assert [step.new_graphs for step in steps] == [1] + [0] * (count - 1), "it compiles too often"
    for step in steps:
        assert step.counts.waits == {"a copy to the host": 1}, "the host waits more than once"
        assert step.counts.matmul_flops["float32"] <= 0.1 * step.counts.flops, "more than the rule runs in fp32"
        assert not step.counts.misaligned_flops
        assert step.counts.launches["baddbmm"] <= 5 * 4096 // 64, "a chunk takes more than one launch in a pass"


@pytest.mark.parametrize("fused", [True, False])
def test_the_planner_knows_what_a_layer_keeps(fused):
    def peak(layers):
        flags = f"--num-layers {layers} --linear-attention-layers {' '.join(map(str, range(layers)))}"
        small = "--hidden-size 64 --ffn-hidden-size 64"  # so that all else is as nothing
        steps = rehearse(f"{ONE_LAYER} {flags} {small} {'' if fused else '--no-compile'}", steps=1, micro_batches=1)
        return steps[0].counts.peak_memory

    planned = 2 * 4096 * linear_attention_sizes(named_model(read_flags(ONE_LAYER)).config, 4096, fused).kept
    assert peak(3) - peak(2) == pytest.approx(planned, rel=0.05)
