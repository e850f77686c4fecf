"""Training runs whose mix changes."""

import random
import shlex
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_lite.cli.pretrain_llama import plan
from megatron_lite.config.resolve import Environment
from tests.commands import SMALL, assert_same_state, column, pretrain, read_metrics, run
from tests.data.mixes import SEQ_LENGTH, VOCAB_SIZE, assert_whole_epochs, by_source, random_mix, write_sources
from tests.ranks import labels_trained_on, on_layout

LLAMA = f"{SMALL} --num-layers 2 --vocab-size {VOCAB_SIZE} --seq-length {SEQ_LENGTH} --lr-decay-style constant"
T5 = (
    "--device cpu --num-layers 1 --hidden-size 16 --num-attention-heads 2 --ffn-hidden-size 16 --vocab-size 900 "
    "--seq-length 8 --global-batch-size 4 --lr 1e-2 --log-interval 1"
)
RELEASED = Path(__file__).parents[1] / "checkpoint/formats/version-1/blend"


@pytest.mark.parametrize("seed", range(2))
def test_resumed_runs_on_ranks_neither_repeat_nor_skip(tmp_path, seed):
    rng, prefixes, step, rows = random.Random(seed), write_sources(tmp_path), 0, []
    flags = f"{LLAMA} --split 1 --train-iters 99 --save {tmp_path}/run --metrics-file {tmp_path}/metrics"
    for layout in rng.sample(["--dp 3", "--tp 2", "--pp 2", "--dp 2 --zero-stage 3 --micro-batch-size 2", ""], 4):
        step += rng.randint(2, 5)
        mix, batch = " ".join(random_mix(rng, prefixes)), rng.randint(3, 9)
        changes = f"--data-path {mix} --global-batch-size {batch} --phase-transition-iterations {step},98 {layout}"
        ranks = on_layout(f"{flags} {changes} --override-lr-scheduler", labels_trained_on)
        read = {index: row for rank in ranks for index, row in rank.items()}
        assert sorted(read) == list(range(len(rows), len(rows) + len(read)))
        rows += [read[index] for index in sorted(read)]
    assert_whole_epochs(rows)
    logged = read_metrics(tmp_path / "metrics")
    assert column(logged, "step") == list(range(1, step + 1))
    for row in logged:
        for name, own in by_source(rows[: row["consumed_samples"]]).items():
            assert row.get(f"consumed_tokens/{name}", 0) == SEQ_LENGTH * len(own)


@pytest.mark.parametrize(("command", "model"), [("pretrain-llama", LLAMA), ("pretrain-t5", T5)], ids=["llama", "t5"])
def test_a_schedule_equals_the_same_changes_by_resuming(command, model, tmp_path, capfd):
    web, code, math, _ = write_sources(tmp_path).values()
    mixes = [f"3 {web} 1 {code}", f"1 {math} 1 {web}", f"{code} {math}"]
    flags = f"{model} --split 1,1 --train-iters 6 --eval-interval 1 --eval-iters 1"
    schedule = f"--data-path {mixes[0]} --data-schedule 2: {mixes[1]} 4: {mixes[2]} --tensorboard-dir {tmp_path}/board"
    run(command, f"{flags} {schedule} --save {tmp_path}/a --metrics-file {tmp_path}/a.jsonl")
    capfd.readouterr()
    flags += f" --exit-interval 2 --save {tmp_path}/b --metrics-file {tmp_path}/b.jsonl"
    for mix in mixes:
        run(command, f"{flags} --data-path {mix}")
    said = capfd.readouterr().out
    assert "after step 2: web goes from 75% to 50%; code is dropped" in said and "other samples" not in said
    assert_same_state(tmp_path / "b", tmp_path / "a")
    scores = read_metrics(tmp_path / "a.jsonl", "valid_loss")
    assert scores == read_metrics(tmp_path / "b.jsonl", "valid_loss")
    assert ["valid_loss/code" in row for row in scores] == [True, True, False, False, True, True]
    epochs = column(read_metrics(tmp_path / "b.jsonl"), "epochs/code")
    assert epochs[0] < epochs[1] == epochs[3] < epochs[5]
    on_board = EventAccumulator(f"{tmp_path}/board").Reload().Scalars("epochs/code")
    assert [event.value for event in on_board] == pytest.approx(epochs)


def test_a_run_keeps_its_length_and_rehearses_without_a_dropped_source(tmp_path, capfd):
    web, code, _, _ = write_sources(tmp_path).values()
    flags = f"{LLAMA} --lr-decay-style cosine --split 1 --save {tmp_path}/run"
    pretrain(f"{flags} --data-path {web} --exit-interval 2")
    Path(f"{web}.idx").unlink()
    pretrain(f"{flags} --data-path {code} --dry-run --no-compile")
    assert "Peak memory" in capfd.readouterr().out
    assert column(pretrain(f"{flags} --data-path {code}", tmp_path / "metrics"), "step") == [3, 4, 5, 6]


def test_a_stored_run_is_evaluated_on_the_mix_of_its_step(tmp_path):
    web, code, _, _ = write_sources(tmp_path).values()
    flags = f"{LLAMA} --split 1,1 --eval-iters 1 --data-path {web} --data-schedule 1: {code} --save {tmp_path}/run"
    pretrain(f"{flags} --train-iters 2", tmp_path / "first")
    pretrain(f"{flags} --train-iters 0", tmp_path / "again")
    (first,), (again,) = (read_metrics(tmp_path / name, "valid_loss") for name in ("first", "again"))
    assert again["valid_loss"] == first["valid_loss"] == first["valid_loss/code"]


def test_a_resume_says_what_it_loses_or_cannot_compare(tmp_path):
    web, code, math, _ = write_sources(tmp_path).values()
    flags = f"{LLAMA} --train-iters 4 --eval-iters 1 --save {tmp_path}/run"
    pretrain(f"{flags} --train-data-path {web} --valid-data-path {code} --exit-interval 2")

    def said(data):
        return " ".join(plan(shlex.split(f"{flags} {data}"), None, Environment()).notices)

    best = "--metric-for-best-model valid_loss --save-total-limit 1"
    other_mix = said(f"--train-data-path {math} --valid-data-path {code} {best}")
    assert "other validation" not in other_mix and "follows the mix" not in other_mix
    assert "other validation" in said(f"--train-data-path {web} --valid-data-path {math}")
    assert "Validation follows the mix" in said(f"--data-path {math} --split 1,1 {best}")
    assert "resume from step 2" in said("--mock-data")


def test_machines_that_plan_other_mixes_disagree(tmp_path):
    here, there = write_sources(tmp_path / "here"), write_sources(tmp_path / "there")
    flags = [
        f"--data-path {at['web']} --data-schedule {step}: {at['code']}"
        for at, step in ((here, 2), (there, 2), (here, 3))
    ]
    same, moved, other = (
        plan(shlex.split(f"{LLAMA} --split 1 {each}"), None, Environment()).signature() for each in flags
    )
    assert same == moved != other


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Flags that resume a blend of release 0.1.0 after step 3."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    return "--config flags.yaml --save run"


def test_a_released_run_keeps_its_order_and_then_changes_its_mix(released, capfd):
    rows = pretrain(f"{released} --exit-interval 9", Path("ours.jsonl"))
    assert column(rows, "loss") == pytest.approx(column(read_metrics(Path("metrics.jsonl")), "loss")[:6], rel=1e-5)
    assert "other samples" not in capfd.readouterr().out
    assert (rows[-1]["consumed_tokens/web"], rows[-1]["consumed_tokens/code"]) == (25 * 4, 11 * 4)
    last = pretrain(f"{released} --data-path code", Path("ours.jsonl"))[-1]
    assert (last["consumed_tokens/web"], last["consumed_tokens/code"]) == (25 * 4, (11 + 12) * 4)


def test_a_released_run_changes_its_mix_at_once_by_a_schedule(released):
    def planned(flags):
        return plan(shlex.split(f"{released} {flags}"), None, Environment())

    assert any("--data-schedule 3: ..." in notice for notice in planned("--data-path 1 web 4 code").notices)
    before, changed = planned("").open_data(), planned("--data-schedule 3: 4 code 1 web")
    assert not [notice for notice in changed.notices if "repeated" in notice or "other samples" in notice]
    expected = by_source(before.train.batch(range(400))["labels"].tolist())
    found = by_source(changed.open_data().train.batch(range(62))["labels"].tolist())
    assert found == {**expected, "web": expected["web"][: 8 + 10], "code": expected["code"][: 4 + 40]}
