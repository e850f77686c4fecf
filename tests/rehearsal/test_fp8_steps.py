"""Full-sized FP8 steps take the GPU's branches soundly, and Inductor fuses their casts."""

import pytest

from tests.commands import run
from tests.rehearsal.rehearsing import rehearse
from tests.rehearsal.test_dry_run import planned_gib, rows_of
from tests.rehearsal.test_steps import varying_pairs

LAYER = "--model llama3-8b --seq-length 8192 --num-layers 1 --vocab-size 1024"
HYBRID, TENSORWISE = "--fp8-format hybrid", "--fp8-format hybrid --fp8-recipe tensorwise"
TOKENS, HIDDEN, QKV, MLP = 8192, 4096, 6144, 14336
WEIGHTS = HIDDEN * (QKV + HIDDEN + 3 * MLP)


def assert_sound(steps):
    """`scaled_matmul` has held each product to the GPU's rules by now."""
    assert [step.new_graphs for step in steps] == [1] + [0] * (len(steps) - 1)
    for step in steps:
        assert step.counts.waits == {"a copy to the host": 1}
        assert step.counts.fp8_flops > 0


def test_the_casts_fuse_with_their_neighbours():
    plain, fp8 = (rehearse(f"{LAYER} {flags}", steps=1, micro_batches=1)[0].counts for flags in ("", HYBRID))
    product = 2 * TOKENS * WEIGHTS
    rest = plain.matmul_flops["bfloat16"] - 2 * product  # the wgrads and the head
    assert fp8.matmul_flops == {"float8_e4m3fn": product, "float8_e5m2": product, "bfloat16": rest}
    for neighbour in ("rsqrt", "silu_split", "silu_backward"):  # the norms, and SwiGLU in each direction
        kernels = [name for name in fp8.launches if neighbour in name and name.startswith("fused")]
        assert kernels and all("amax" in name and "div" in name for name in kernels)
    # The inputs and the output gradients of four matmuls, and each weight twice. A cast of its own reads 2 bytes for
    # the maximum, and then reads 2 and writes 1. A fused one only writes 1, but weights have nothing to fuse with.
    activations = TOKENS * (3 * HIDDEN + MLP + QKV + 2 * HIDDEN + 2 * MLP)
    assert fp8.moved.total() - plain.moved.total() < 2 * activations + 2 * 4 * WEIGHTS


@pytest.mark.parametrize("recipe", [HYBRID, TENSORWISE])
def test_one_graph_serves_all_lengths_with_odd_shards_and_replicated_heads(recipe):
    flags = f"--model qwen2.5-1.5b --num-layers 2 --ffn-hidden-size 1001 --tp 3 --micro-batch-size 3 {recipe}"
    flags += " --recompute-granularity selective" if recipe == HYBRID else " --pipeline-schedule zero-bubble"
    assert_sound(rehearse(flags, varying_pairs(False), steps=4, rank=1))


def test_a_dry_run_agrees_with_the_planner_on_memory(capsys):
    job = f"{LAYER} --num-layers 4 --dry-run --mock-data --train-iters 1 --global-batch-size 2 --tp 2 --no-compile"
    run("pretrain-llama", f"{job} {HYBRID}")
    report = capsys.readouterr().out
    assert rows_of(report)[0][0] <= planned_gib(report) <= 1.2 * rows_of(report)[0][0]
    assert "The planner times FP8 matmuls as bf16 ones" in report
