"""Crashes, full disks, damaged files and other jobs: nothing that was saved is lost, and nothing wrong is loaded."""

import errno
import json
import os
import random
import shutil
import signal
import time
from contextlib import suppress

import pytest

from megatron_lite.checkpoint import native, saver
from megatron_lite.checkpoint.loading import open_model, require_intact
from megatron_lite.checkpoint.run_folder import RunLock, saved_steps, step_folder
from megatron_lite.distributed.mesh import Group
from megatron_lite.sharding.boxes import Box
from megatron_lite.utils.errors import UserError
from tests.commands import (
    SMALL,
    assert_same_state,
    column,
    finish,
    pretrain,
    read_metrics,
    refusal,
    start,
    stored_state,
    torchrun,
    wait_until,
)
from tests.ranks import on_ranks, run_pretraining

FLAGS = f"{SMALL} --mock-data --vocab-size 64 --lr-decay-style constant"


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-steps")
    pretrain(f"{FLAGS} --dp 2 --train-iters 2 --save-interval 1 --save {folder}")
    return folder


@pytest.fixture
def run(two_steps, tmp_path):
    return shutil.copytree(two_steps, tmp_path / "run")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["shard-00001.bin", "pieces.bin", "index.json"])
@pytest.mark.parametrize("damage", [flip_a_bit, os.unlink, lambda path: os.truncate(path, 100)])
def test_damage_is_named_with_the_way_out(run, name, damage):
    damage(step_folder(run, 2) / name)
    message = refusal("pretrain-llama", f"{FLAGS} --train-iters 3 --save {run}")
    assert f"step-00000002/{name}" in message and "is step 1" in message
    step_folder(run, 2).rename(run.parent / "aside")
    assert column(pretrain(f"{FLAGS} --train-iters 3 --save {run}", run.parent / "metrics"), "step") == [2, 3]


def rewrite_index(folder, change):
    index = native.read_index(folder)
    change(index)
    (folder / "index.json").write_text(json.dumps(index | {"sha256": native._digest(index)}))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda index: index["files"].update({"../step-00000001/index.json": [[0, 1, 0]]}), "not in its own folder"),
        (lambda index: index["companions"].append("../../secret"), "not among its own files"),
        (
            lambda index: index["tensors"]["weight"]["lm_head.weight"].update(rows=[0, 0, 0]),
            "do not cover it exactly once",
        ),
        (lambda index: index["files"].pop("shard-00001.bin"), "not among its own files"),
        (lambda index: index["tensors"]["exp_avg"].pop("lm_head.weight"), "no optimizer state for lm_head.weight"),
        (lambda index: index.update(version=99), "version 99"),
    ],
)
def test_a_strangers_index_is_not_trusted(run, change, expected):
    rewrite_index(step_folder(run, 2), change)
    assert expected in refusal("pretrain-llama", f"{FLAGS} --train-iters 3 --load {run}")


def test_overlapping_pieces_do_not_pass_for_a_cover():
    whole, top = Box.whole((4, 6)), Box((0, 0), (2, 6))
    assert whole.is_tiled_by([top, Box((2, 0), (2, 1)), Box((2, 1), (2, 5))])
    assert not whole.is_tiled_by([top, top])
    assert not whole.is_tiled_by([top, Box((1, 0), (2, 6))])


def _train_with_a_full_disk_on_rank_one(flags, world):
    def no_room(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if world.rank == 1:
        saver.write_shard = no_room  # this process ends with the job
    run_pretraining(flags, world)


@pytest.mark.parametrize("mode", ["--async-save", "--no-async-save"])
def test_a_full_disk_on_one_rank_leaves_the_last_checkpoint(run, mode):
    flags = f"{FLAGS} --train-iters 3 --save {run} --save-total-limit 1 {mode}"
    with pytest.raises(UserError, match=r"Cannot save step 3 .* No space left on device"):
        on_ranks(2, _train_with_a_full_disk_on_rank_one, flags)
    assert saved_steps(run) == [1, 2]
    assert column(pretrain(flags, run.parent / "metrics"), "step") == [3]
    assert sorted(os.listdir(run)) == [".lock", "step-00000003"]


def test_a_second_job_is_noticed(run, monkeypatch):
    monkeypatch.setattr("megatron_lite.checkpoint.run_folder._LOCK_PATIENCE_SECONDS", 0.1)
    lock = RunLock(run)
    assert f"Another job (process {os.getpid()}" in refusal("pretrain-llama", f"{FLAGS} --train-iters 3 --save {run}")
    (run / ".lock").write_text("token process 1 on a machine that our lock does not reach")
    with pytest.raises(UserError, match="process 1 on a machine"):
        lock.require_held()
    lock.release()


@pytest.mark.parametrize("lr", ["1e30", "1e39"])
def test_what_is_not_finite_is_never_saved(run, lr):
    flags = f"{FLAGS} --train-iters 9 --save {run} --save-interval 1 --lr {lr} --override-lr-scheduler --dp 2"
    message = refusal("pretrain-llama", flags)
    assert "stops without that update" in message or "is no longer finite" in message
    assert all(tensor.isfinite().all() for tensor in stored_state(run).values())


def test_kills_at_random_moments_lose_nothing(tmp_path):
    """KILLS=30 makes this the full version."""
    kills, moments = int(os.environ.get("KILLS", 3)), random.Random(0)
    flags = f"{FLAGS} --tp 2 --hidden-dropout 0.1 --train-iters {10 * kills + 10}"
    pretrain(f"{flags} --save {tmp_path}/unbroken")
    run = tmp_path / "run"
    flags += f" --save {run} --save-interval 1 --save-total-limit 1"
    for _ in range(kills):
        before = saved_steps(run)
        process = start(flags, start_new_session=True)
        wait_until(lambda before=before: saved_steps(run)[-1:] > before[-1:], process)
        time.sleep(moments.uniform(0, 0.2))
        completed = saved_steps(run)[-1]
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        finish(process)
        assert saved_steps(run)[-1] >= completed
        for step in saved_steps(run):
            require_intact(open_model(str(step_folder(run, step))), Group())
    pretrain(flags)
    assert_same_state(run, tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("number", "launch", "to_group"),
    [
        (signal.SIGINT, "--pp 2", True),
        (signal.SIGUSR1, "--pp 2", False),
        (signal.SIGTERM, "", False),
        (signal.SIGTERM, "torchrun", False),
    ],
)
def test_a_signal_saves_and_exits(tmp_path, number, launch, to_group):
    launcher, layout = (torchrun(2), "") if launch == "torchrun" else ("", launch)
    flags = f"{FLAGS} {layout} --train-iters 1000000 --save {tmp_path}/run --metrics-file {tmp_path}/metrics"
    process = start(flags, launcher, start_new_session=True, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL))
    wait_until((tmp_path / "metrics").exists, process)
    (os.killpg if to_group else os.kill)(process.pid, number)
    output = finish(process)
    assert "a signal asked for it" in output and (process.returncode == 0 or launcher), output
    assert saved_steps(tmp_path / "run") == column(read_metrics(tmp_path / "metrics"), "step")[-1:]


def test_duration_and_kill_switch(tmp_path, capfd):
    flags = f"{FLAGS} --dp 2 --train-iters 1000000 --save {tmp_path}/run"
    pretrain(f"{flags} --exit-duration-in-mins 1e-9")
    assert saved_steps(tmp_path / "run") == [1]
    switch = f"--kill-switch-path {tmp_path}/run/step-00000003 --save-interval 3"  # it appears while the job runs
    pretrain(f"{flags} {switch}")
    steps = saved_steps(tmp_path / "run")
    assert 3 < steps[-1] < 1000000
    pretrain(f"{flags} {switch}")
    assert "does not start" in capfd.readouterr().out and saved_steps(tmp_path / "run") == steps
