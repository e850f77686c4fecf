"""Nothing optional costs a checkpoint, a signal is always answered, and a relaunch finishes what was left."""

import os
import shutil
import signal
import time

import pytest

from megatron_lite.checkpoint.run_folder import saved_steps
from megatron_lite.training.callbacks.evaluator import Evaluator
from megatron_lite.training.engine import TrainEngine
from megatron_lite.utils.errors import JobFailed
from tests.commands import SMALL, assert_same_state, column, finish, pretrain, read_metrics, refusal, start, wait_until
from tests.ranks import on_ranks, run_pretraining
from tests.tuning import finetune, pairs, records, with_tokenizer, write

FLAGS = f"{SMALL} --mock-data --vocab-size 64 --lr-decay-style constant"


def has_logged(metrics, step):
    return lambda: metrics.exists() and f'"step": {step},' in metrics.read_text()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_is_answered_inside_an_endless_evaluation(tmp_path, number):
    flags = f"{FLAGS} --pp 2 --train-iters 4 --eval-interval 2 --save {tmp_path}/run --metrics-file {tmp_path}/metrics"
    process = start(f"{flags} --eval-iters 100000000", preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    wait_until(has_logged(tmp_path / "metrics", 2), process)
    process.send_signal(number)
    output = finish(process)
    assert process.returncode == 0 and saved_steps(tmp_path / "run") == [2], output
    pretrain(flags)
    assert column(read_metrics(tmp_path / "metrics", "valid_loss"), "step") == [2, 4]
    pretrain(f"{FLAGS} --pp 2 --train-iters 4 --save {tmp_path}/undisturbed")
    assert_same_state(tmp_path / "run", tmp_path / "undisturbed")


def _hang_in_step_three(flags, world):
    compute = TrainEngine.compute_gradients

    def hanging(engine, *arguments, **keywords):
        if world.rank == 1 and engine.zero.optimizer.updates == 2:
            os.kill(os.getpid(), signal.SIGTERM)  # this rank alone gets it, while the other waits in a collective
            time.sleep(600)
        return compute(engine, *arguments, **keywords)

    TrainEngine.compute_gradients = hanging  # this process ends with the job
    run_pretraining(flags, world)


def test_a_signal_to_one_rank_of_a_hung_job_saves_the_last_whole_step(tmp_path):

    flags = f"{FLAGS} --dp 2 --zero-stage 3 --eval-iters 0"
    on_ranks(2, _hang_in_step_three, f"{flags} --train-iters 9 --save {tmp_path}/run")
    pretrain(f"{flags} --train-iters 2 --save {tmp_path}/undisturbed")
    assert saved_steps(tmp_path / "run") == [2]
    assert_same_state(tmp_path / "run", tmp_path / "undisturbed")


def test_a_run_whose_reader_has_gone_still_saves(tmp_path):
    process = start(f"{FLAGS} --train-iters 1000000 --save {tmp_path}/run --metrics-file {tmp_path}/metrics")
    wait_until(has_logged(tmp_path / "metrics", 1), process)
    process.stdout.close()
    (tmp_path / "run" / ".lock").unlink()
    last = column(read_metrics(tmp_path / "metrics"), "step")[-1]
    wait_until(has_logged(tmp_path / "metrics", last + 2), process)
    process.terminate()
    assert process.wait(300) == 0 and saved_steps(tmp_path / "run")[0] >= last + 2


def test_a_full_disk_under_the_metrics_file_is_a_warning(tmp_path, capfd):
    pretrain(f"{FLAGS} --train-iters 3 --save {tmp_path}/run --metrics-file /dev/full")
    assert saved_steps(tmp_path / "run") == [3] and capfd.readouterr().err.count("Cannot write to --metrics-file") == 1


def test_a_failed_evaluation_is_saved_before_and_made_up_after(tmp_path, monkeypatch):
    flags = f"{FLAGS} --train-iters 3 --eval-interval 2 --save {tmp_path}/run"
    evaluate = Evaluator._scores
    for step in (2, 3):
        with monkeypatch.context() as patch:
            patch.setattr(
                Evaluator, "_scores", lambda *given, at=step: 1 / 0 if given[1].state.step == at else evaluate(*given)
            )
            with pytest.raises((ZeroDivisionError, JobFailed, SystemExit)):
                pretrain(flags, tmp_path / "metrics")
        assert saved_steps(tmp_path / "run")[-1] == step
    for _ in range(2):
        rows = pretrain(flags, tmp_path / "metrics")
    assert column(rows, "step") == [1, 2, 3]
    assert column(read_metrics(tmp_path / "metrics", "valid_loss"), "step") == [2, 3]


def test_a_run_that_learns_nothing_fails_and_prunes_nothing(tmp_path):
    flags = f"{FLAGS} --fp16 --eval-iters 0 --save-interval 1 --save-total-limit 1"
    message = refusal("pretrain-llama", f"{flags} --loss-scale 1e9 --train-iters 2 --save {tmp_path}/never")
    assert "learnt nothing" in message
    assert "without learning" in refusal(
        "pretrain-llama", f"{flags} --loss-scale 1e9 --train-iters 2 --save {tmp_path}/never"
    )
    pretrain(f"{flags} --loss-scale 8 --train-iters 1 --save {tmp_path}/run")
    assert "in a row" in refusal("pretrain-llama", f"{flags} --loss-scale 1e9 --train-iters 99 --save {tmp_path}/run")
    assert saved_steps(tmp_path / "run")[0] == 1


def test_a_skipped_step_has_a_row_and_the_decay_still_ends(tmp_path):
    flags = f"{FLAGS} --lr-decay-style linear --min-lr 1e-3 --train-iters 5"
    whole = pretrain(flags, tmp_path / "whole")
    pretrain(f"{flags} --skip-train-iteration-range 2-3", tmp_path / "skipping")
    assert column(read_metrics(tmp_path / "skipping", "lr"), "lr") == column(whole, "lr")
    assert column(read_metrics(tmp_path / "skipping"), "step") == [1, 4, 5]


def test_token_files_that_shrink_under_a_run_are_named(corpus, tmp_path):
    for suffix in (".bin", ".idx"):
        shutil.copy(corpus.split()[1] + suffix, tmp_path / f"own{suffix}")
    flags = f"{SMALL} --data-path {tmp_path}/own --vocab-size 1024 --train-iters 1000000 --save {tmp_path}/run"
    process = start(f"{flags} --metrics-file {tmp_path}/metrics")
    wait_until(has_logged(tmp_path / "metrics", 2), process)
    os.truncate(tmp_path / "own.bin", (tmp_path / "own.bin").stat().st_size - 2)
    output = finish(process)
    assert process.returncode == 1 and "own.bin was truncated" in output and saved_steps(tmp_path / "run"), output


def test_load_says_what_it_does_not_read(tmp_path, capfd):
    flags = f"{FLAGS} --train-iters 2 --save-interval 1 --save {tmp_path}/run"
    pretrain(flags)
    pretrain(f"{flags} --load {tmp_path}/run/step-00000001")
    assert "step-00000001 is not read" in capfd.readouterr().out
    assert "step-00000001, step-00000002" in refusal("pretrain-llama", f"{FLAGS} --load {tmp_path}/run/step-1")


@pytest.mark.parametrize("name", ["iter_0001000", "checkpoint-500", "latest_checkpointed_iteration.txt"])
def test_another_tools_checkpoints_are_not_taken_for_an_empty_folder(tmp_path, name):
    (tmp_path / name).mkdir()
    assert name in refusal("pretrain-llama", f"{FLAGS} --train-iters 1 --load {tmp_path} --save {tmp_path}")


def test_finetuning_takes_only_the_weights_of_a_pretraining_run(references, tmp_path, capfd):
    model, data = with_tokenizer(references.folder("tied"), tmp_path / "m"), write(tmp_path / "in.jsonl", records(4))
    pretrain(f"--device cpu --load {model} --mock-data --seq-length 8 --train-iters 3 --save {tmp_path}/run")
    rows, _ = finetune(f"--load {tmp_path}/run --train-data {data} --train-iters 2", tmp_path / "metrics")
    assert column(rows, "step") == [1, 2] and "only its weights" in capfd.readouterr().out


def test_pretraining_takes_only_the_weights_of_a_dpo_run(references, tmp_path, capfd):
    model, data = with_tokenizer(references.folder("tied"), tmp_path / "m"), write(tmp_path / "in.jsonl", pairs(4))
    finetune(f"--load {model} --train-data {data} --objective dpo --save {tmp_path}/run", tmp_path / "tuned")
    capfd.readouterr()
    flags = "--device cpu --mock-data --seq-length 8 --train-iters 3 --log-interval 1 --override-lr-scheduler"
    loaded = pretrain(f"{flags} --load {tmp_path}/run", tmp_path / "loaded")
    said = capfd.readouterr().out
    assert "only its weights" in said and "--objective" not in said
    anew = pretrain(f"{flags} --load {tmp_path}/run --finetune", tmp_path / "anew")
    assert column(loaded, "loss") == column(anew, "loss")
    assert "with a new --save" in refusal("pretrain-llama", f"{flags} --save {tmp_path}/run")
