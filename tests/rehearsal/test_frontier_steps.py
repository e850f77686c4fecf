"""Latent attention and experts with biases take the GPU's branches soundly, at full width."""

import pytest

from tests.rehearsal.rehearsing import rehearse
from tests.rehearsal.test_steps import assert_sound, varying_pairs

ONE_LAYER = "--num-layers 1 --moe-layer-freq 1"
GPT_OSS = "--model gpt-oss-20b --num-layers 1 --full-attention-layers 0"


@pytest.mark.parametrize(
    ("flags", "waits"),
    [
        (f"--model deepseek-v3 {ONE_LAYER} --tp 2 --dp 4 --ep 8 --recompute-granularity selective", 1 + 2),
        (f"--model deepseek-v2-lite {ONE_LAYER} --tp 2 --no-sequence-parallel --cp 2", 1),
        (f"{GPT_OSS} --pipeline-schedule zero-bubble --dp 2 --zero-stage 3", 1),
    ],
)
def test_a_step_waits_only_for_the_counts_of_ep(flags, waits):
    steps = rehearse(f"{flags} --seq-length 4096")
    assert_sound(steps, waits=waits)
    assert steps[-1].counts.launches["grouped_wgrad"] <= 2 * 4, "it loops over the experts"


def test_latent_attention_with_adapters_compiles_once_for_all_lengths():
    flags = f"--model deepseek-v2 {ONE_LAYER} --tp 2 --lora-rank 16 --micro-batch-size 3"
    assert_sound(rehearse(flags, varying_pairs(False), steps=3))
