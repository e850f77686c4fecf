"""How saves are written: beside the next step, by the clock, into shared files, and by the newest launch alone."""

import os
import time
from unittest import mock

import pytest

from megatron_lite import Callback
from megatron_lite.checkpoint import piece_table, saver, writers
from megatron_lite.checkpoint.native import read_index
from megatron_lite.checkpoint.run_folder import RunLock, saved_steps, step_folder
from megatron_lite.checkpoint.saver import Saver
from megatron_lite.checkpoint.snapshot import Snapshot
from megatron_lite.utils.errors import UserError
from tests.commands import SMALL, assert_same_state, column, pretrain, refusal, stored_state
from tests.ranks import on_ranks, run_pretraining

FLAGS = f"{SMALL} --mock-data --vocab-size 64 --lr-decay-style constant --eval-iters 0"


def _train_into_two_files(flags, world):
    writers.MOST_FILES, writers._PIECES_AT_A_TIME = 2, 7  # this process ends with the job
    run_pretraining(flags, world)


@pytest.mark.parametrize("layout", ["--dp 5", "--tp 2 --dp 3 --zero-shard-size 1"])  # in which four ranks save nothing
def test_ranks_of_a_large_world_share_files(tmp_path, monkeypatch, layout):
    flags = f"{FLAGS} {layout} --train-iters 2 --save-interval 1"
    on_ranks(5 + ("--tp" in layout), _train_into_two_files, f"{flags} --save {tmp_path}/shared")
    pretrain(f"{flags} --save {tmp_path}/apart")
    folder = step_folder(tmp_path / "shared", 2)
    assert (
        {"shard-00000.bin"} <= {path.name for path in folder.glob("shard*")} <= {"shard-00000.bin", "shard-00001.bin"}
    )
    expected = stored_state(tmp_path / "apart")
    monkeypatch.setattr(piece_table, "_ELEMENTS_AT_A_TIME", 50)
    assert all(tensor.equal(expected[key]) for key, tensor in stored_state(folder).items())
    with (folder / "shard-00000.bin").open("r+b") as file:  # the last of its extents
        file.seek(-4, os.SEEK_END)
        file.write(b"oops")
    assert "does not match its checksum" in refusal("pretrain-llama", f"{FLAGS} --train-iters 3 --load {folder}")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_update_waits_for_a_copy_that_is_late(tmp_path, monkeypatch, device):
    flags = f"{FLAGS} --device {device} --fp32 --train-iters 2 --save-interval 1"
    pretrain(f"{flags} --no-async-save --save {tmp_path}/blocking")
    copy = Snapshot._copy
    monkeypatch.setattr(Snapshot, "_copy", lambda *given: time.sleep(1) or copy(*given))
    pretrain(f"{flags} --save {tmp_path}/background")
    tolerance = 1e-3 if device == "cuda" else 0  # a GPU's backward pass may add in any order
    assert_same_state(step_folder(tmp_path / "background", 1), step_folder(tmp_path / "blocking", 1), tolerance)


def _train_while_the_folder_is_purged(flags, world):
    write_index = saver.write_index

    def purge_first(folder, *rest):
        if folder.name.endswith("-2"):
            (folder / "shard-00001.bin").unlink()
        write_index(folder, *rest)

    saver.write_index = purge_first  # this process ends with the job
    settle = Saver.settle

    def settle_without_waiting(self):
        with mock.patch.object(saver, "poll_seconds", side_effect=AssertionError("waits for a save that has failed")):
            return settle(self)

    if world.rank == 0:  # which commits, and so knows of the failure
        Saver.settle = settle_without_waiting
    run_pretraining(flags, world)


def test_a_save_that_has_lost_a_file_is_not_published(tmp_path):
    flags = f"{FLAGS} --train-iters 2 --save-interval 1 --save-total-limit 1 --save {tmp_path}"
    with pytest.raises(UserError, match=r"Nothing is saved, as .*shard-00001.bin is missing") as failure:
        on_ranks(2, _train_while_the_folder_is_purged, flags)
    assert saved_steps(tmp_path) == [1] and "Traceback" not in str(failure.value)


class _LeapAnHour(Callback):
    def on_step_start(self, trainer):
        if trainer.rank == 1 and trainer.state.step + 1 == 3:
            trainer.checkpointer._saved_at -= 3600


def _train_with_one_fast_clock(flags, world):
    run_pretraining(flags, world, [_LeapAnHour()])


def test_one_ranks_clock_makes_all_save(tmp_path):
    on_ranks(2, _train_with_one_fast_clock, f"{FLAGS} --train-iters 6 --save {tmp_path} --save-interval-minutes 30")
    assert saved_steps(tmp_path) == [3, 6]
    assert "needs a folder" in refusal("pretrain-llama", f"{FLAGS} --save-interval-minutes 30")


def test_the_clock_starts_no_save_while_one_is_in_flight(tmp_path, monkeypatch):
    monkeypatch.setattr(Saver, "is_saving", True)
    pretrain(f"{FLAGS} --train-iters 3 --save {tmp_path} --save-interval-minutes 1e-9")
    assert saved_steps(tmp_path) == [3]


def test_goodput_counts_kept_steps_across_launches(tmp_path, capfd):
    flags = f"{FLAGS} --train-iters 6 --save {tmp_path}/run --exit-interval 3"
    for _ in range(2):
        rows = pretrain(flags, tmp_path / "metrics")
    assert "in 2 launches" in capfd.readouterr().out and 0 < rows[-1]["goodput"] < 1
    first, last = (read_index(step_folder(tmp_path / "run", step))["state"]["goodput"] for step in (3, 6))
    kept = sum(column([row for row in rows if row["step"] not in (1, 4)], "step_time_s"))
    assert last["step_seconds"] == pytest.approx(kept) and last["started_at"] == first["started_at"]


def test_a_restart_takes_the_folder_from_its_own_frozen_rank(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_lite.checkpoint.run_folder._LOCK_PATIENCE_SECONDS", 1)
    monkeypatch.setattr("megatron_lite.utils.lease._RENEWAL_SECONDS", 0.05)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "ours")
    frozen = RunLock(tmp_path)
    with pytest.raises(UserError, match="is saving to"):  # it is still alive
        RunLock(tmp_path)
    frozen._lease.release()
    restarted = RunLock(tmp_path)
    restarted._lease.release()
    with pytest.raises(UserError, match="so this one stops"):
        frozen.require_held()
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "theirs")
    with pytest.raises(UserError, match="of --rdzv-id ours"):
        RunLock(tmp_path)
    restarted.require_held()
    for lock in (frozen, restarted):
        lock.release()
