"""pretrain_llama.py as users meet it: starting, reporting, and refusing."""

import math
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_lite.config.data import DataConfig
from megatron_lite.config.optimizer import LearningRateConfig
from megatron_lite.data.pretrain.splits import open_datasets
from megatron_lite.distributed.collectives import all_gather_stack
from megatron_lite.distributed.launch import _name_this_attempt, first_host
from megatron_lite.distributed.rank_info import RankInfo, launcher_rank_info
from megatron_lite.optim.learning_rate import LearningRateSchedule
from megatron_lite.utils.errors import JobFailed, UserError
from tests.commands import SMALL, column, finish, pretrain, read_metrics, refusal, start, torchrun
from tests.ranks import on_ranks


def test_with_nothing_named_it_learns_the_built_in_sample(tmp_path, capfd):
    rows = pretrain(f"--device cpu --train-iters 40 --tensorboard-dir {tmp_path}/board", tmp_path / "metrics")
    assert column(rows, "step") == [10, 20, 30, 40]
    assert rows[-1]["loss"] < math.log(1024) - 0.7
    assert rows[-1]["consumed_tokens"] == 40 * 8 * 128
    assert {"grad_norm", "lr", "consumed_samples", "step_time_s", "tokens_per_s", "peak_memory_mib"} < set(rows[0])
    (evaluation,) = read_metrics(tmp_path / "metrics", "valid_loss")
    assert "loss" not in evaluation and evaluation["valid_ppl"] == pytest.approx(math.exp(evaluation["valid_loss"]))
    events = EventAccumulator(f"{tmp_path}/board").Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(column(rows, "loss"))
    assert "built-in sample" in capfd.readouterr().out


def test_every_way_of_starting_gives_the_same_run(tmp_path, corpus):
    flags = f"{SMALL} {corpus} --train-iters 3"
    alone = pretrain(flags, tmp_path / "alone")
    for name, launcher, layout in (("own", torchrun(1), "--tp 2 --pp 2"), ("torchrun", torchrun(2), "")):
        process = start(f"{flags} {layout} --metrics-file {tmp_path / name}", launcher)
        output = finish(process)
        assert process.returncode == 0 and output.count("layers per stage") == 1, output
        assert column(read_metrics(tmp_path / name), "loss") == pytest.approx(column(alone, "loss"), rel=1e-5)
    assert "DP 2" in output


def test_validation_counts_each_sample_once_whatever_the_batches(references, tmp_path):
    from tests.data.corpora import write_dataset
    from tests.reference import load_model, mean_loss

    with write_dataset(tmp_path / "data", 101) as builder:
        builder.add([[(7 * document + token * token) % 101 for token in range(20)] for document in range(12)])
    valid = open_datasets(DataConfig(data_path=(f"{tmp_path}/data",), split="1,1"), 16, 101, 0).valid
    assert valid.per_epoch == 7
    flags = f"--load {references.folder('untied')} --data-path {tmp_path}/data --split 1,1 --seq-length 16 --device cpu"
    pretrain(f"{flags} --train-iters 0 --dp 2 --pp 2 --eval-micro-batch-size 3 --eval-iters 1000", tmp_path / "metrics")
    expected = mean_loss(load_model(references.folder("untied")), valid.batch(range(7))).item()
    assert column(read_metrics(tmp_path / "metrics", "valid_loss"), "valid_loss") == [pytest.approx(expected, rel=1e-5)]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--tp 7", "--tp 7 is more than the model's 6 attention heads"),
        ("--pp 6", "only 5 parts"),
        ("--pp 2 --pipeline-layers 1 1", "adds up to 2, but the model has 3 layers"),
        ("--data-path /nowhere/corpus", "/nowhere/corpus.bin"),
        ("--split 1,0.0000001", "validation split is empty"),
        ("--seq-length 1000000", "train split is empty"),
        ("--load /nowhere/model", "--load /nowhere/model"),
        ("--num-layer 2", "Did you mean --num-layers?"),
        ("--fp16 --bf16", "--fp16 and --bf16 exclude each other"),
        ("--sliding-window 4 --full-attention-layers 3", "--full-attention-layers has 3"),
        ("--lr -1", "--lr is -1.0"),
        ("--train-iters 1 --train-tokens 1", "Give only one"),
    ],
)
def test_mistakes_are_named(corpus, flags, expected):
    assert expected in refusal("pretrain-llama", f"{SMALL} {corpus} {flags}")


def test_no_steps_only_evaluate_and_leave_a_run_alone(corpus, tmp_path):
    flags = f"{SMALL} {corpus} --save {tmp_path}/run --save-total-limit 1"
    for steps in (0, 2, 0):
        pretrain(f"{flags} --train-iters {steps}", tmp_path / "metrics")
    untrained, trained, again = column(read_metrics(tmp_path / "metrics", "valid_loss"), "valid_loss")
    assert untrained != trained == again and [each.name for each in tmp_path.glob("run/step-*")] == ["step-00000002"]


def test_bad_data_is_named(corpus, tmp_path):
    prefix = corpus.split()[1]
    assert "vocabulary size is 500" in refusal("pretrain-llama", f"{SMALL} --data-path {prefix} --vocab-size 500")
    assert "--mock-data" in refusal("pretrain-llama", "--model tiny")
    for suffix in (".bin", ".idx"):
        shutil.copy(prefix + suffix, tmp_path / f"cut{suffix}")
    os.truncate(tmp_path / "cut.bin", 1000)
    assert "truncated" in refusal("pretrain-llama", f"--model tiny --data-path {tmp_path}/cut")


def test_a_mistake_under_torchrun_is_printed_once(corpus):
    process = start(f"{SMALL} {corpus} --tp 3", torchrun(2))
    output = finish(process)
    assert process.returncode != 0 and output.count("not a multiple of --tp 3") == 1, output


def _fail_on_one_rank(how, world):
    if world.rank == 1:
        if how == "raise":
            raise ValueError("only rank 1 has this problem")
        os.kill(os.getpid(), signal.SIGKILL)
    all_gather_stack(torch.zeros(1), world.group)


@pytest.mark.parametrize(("how", "ending"), [("raise", "only rank 1 has this problem"), ("die", "out of memory.")])
def test_a_failure_on_one_rank_ends_all(how, ending):
    with pytest.raises(JobFailed) as failure:
        on_ranks(3, _fail_on_one_rank, how)
    assert str(failure.value).startswith("Rank 1") and str(failure.value).endswith(ending)


def test_launchers_environments():
    assert launcher_rank_info({}) is None
    assert launcher_rank_info({"RANK": "0", "WORLD_SIZE": "1"}) is None
    assert launcher_rank_info({"SLURM_NTASKS": "16", "SLURM_PROCID": "0"}) is None  # a batch script, not a task
    step = {"STEP_ID": "0", "STEP_NUM_TASKS": "16", "STEP_NUM_NODES": "2", "PROCID": "11", "LOCALID": "3"}
    assert launcher_rank_info({f"SLURM_{name}": value for name, value in step.items()}) == RankInfo(11, 16, 3, 8)
    mpi = {"RANK": "5", "SIZE": "8", "LOCAL_RANK": "1", "LOCAL_SIZE": "4"}
    assert launcher_rank_info({f"OMPI_COMM_WORLD_{name}": value for name, value in mpi.items()}) == RankInfo(5, 8, 1, 4)
    mpich = {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "4"}
    assert launcher_rank_info(mpich | {"SLURM_STEP_ID": "0", "SLURM_NTASKS": "2"}) == RankInfo(5, 8, 1, 4)
    with pytest.raises(UserError, match="whole job alone"):
        launcher_rank_info({"PMIX_RANK": "1"})
    assert first_host("gpu[07-09,12],cpu1") == "gpu07"


def test_each_attempt_gets_a_name_of_its_own_in_a_store_that_outlives_it():
    store, names = torch.distributed.HashStore(), []
    for ranks in (3, 2, 3):
        with ThreadPoolExecutor(ranks) as threads:
            (name,) = set(
                threads.map(partial(_name_this_attempt, store), [RankInfo(rank, ranks) for rank in range(ranks)])
            )
        names.append(name)
    assert len(set(names)) == 3


@pytest.mark.parametrize("style", ["constant", "linear", "cosine", "inverse-square-root", "WSD"])
def test_learning_rates_equal_megatrons(style):
    from types import SimpleNamespace

    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    wsd = 24 if style == "WSD" else None
    given = {"lr_warmup_iters": 3, "lr_decay_iters": 20, "lr_wsd_decay_samples": wsd}
    ours = LearningRateSchedule.create(LearningRateConfig(lr=1.0, min_lr=0.1, lr_decay_style=style, **given), 4, 100)
    theirs = OptimizerParamScheduler(
        SimpleNamespace(param_groups=[]),
        0.0,
        1.0,
        0.1,
        12,
        80,
        style,
        0.0,
        0.0,
        1,
        "constant",
        False,
        False,
        wsd,
        "linear",
    )
    for samples in range(0, 81, 4):
        theirs.num_steps = samples
        assert ours.rate(samples) == pytest.approx(theirs.get_lr({})), samples
