"""--zero-shard-size shards over some of the data-parallel ranks, and replicates across the rest."""

import pytest

from tests.commands import SMALL, assert_same_state, pretrain, refusal
from tests.ranks import build_engine, on_layout
from tests.rehearsal.nccl_rules import train_under_nccl_rules


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        pytest.param("tied", "--dp 4 --zero-shard-size 2 --zero-stage 3", marks=pytest.mark.quick),
        ("tied", "--dp 3 --cp 2 --zero-shard-size 3 --zero-stage 2 --pipeline-schedule zbv"),
        ("tied", "--dp 4 --pp 2 --zero-shard-size 2 --zero-stage 1 --pipeline-schedule zero-bubble"),
        ("one kv head", "--dp 2 --tp 2 --zero-shard-size 1 --zero-stage 3 --micro-batch-size 3"),
        ("untied", "--dp 4 --zero-shard-size 2 --zero-stage 2 --offload"),
        ("untied", "--dp 4 --zero-shard-size 2 --zero-stage 3 --deepspeed"),
    ],
)
def test_hybrid_sharding_equals_transformers(references, model, flags):
    train_under_nccl_rules(f"--load {references.folder(model)} {flags}").assert_close(references.train(model))


def _shard_sizes(flags, world):
    return [len(shard.main) / shard.plan.size for shard in build_engine(flags, world)[0].zero.shards]


def test_a_rank_holds_the_shard_of_its_group():
    for sizes in on_layout("--model tiny --dp 4 --zero-shard-size 2 --zero-stage 3", _shard_sizes):
        assert set(sizes) == {1 / 2}


def test_a_hybrid_run_resumes_under_plain_zero(corpus, tmp_path):
    flags = f"{SMALL} {corpus} --train-iters 4"
    pretrain(f"{flags} --save {tmp_path}/alone")
    pretrain(f"{flags} --save {tmp_path}/run --exit-interval 2 --dp 4 --zero-shard-size 2 --zero-stage 3")
    pretrain(f"{flags} --save {tmp_path}/run --dp 2")
    assert_same_state(tmp_path / "run", tmp_path / "alone", 1e-4)


def test_the_size_must_divide_the_replicas():
    assert "does not divide the 4 ranks" in refusal("pretrain-llama", "--device cpu --dp 4 --zero-shard-size 3")
