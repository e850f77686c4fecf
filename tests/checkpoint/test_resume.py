"""A run that stops and starts again, under any layout, is the run that never stopped."""

import shutil
from pathlib import Path

import pytest

from megatron_lite.checkpoint.run_folder import saved_steps, steps_to_keep
from megatron_lite.config.checkpoint import CheckpointConfig
from tests.commands import SMALL, assert_same_state, column, pretrain, read_metrics, refusal, stored_state
from tests.tuning import finetune

STORED_FORMATS = Path(__file__).parent / "formats"


@pytest.mark.quick
def test_resume_with_dropout_is_bit_exact(corpus, tmp_path, capfd):
    flags = f"{SMALL} {corpus} --train-iters 6 --tp 2 --dp 2 --hidden-dropout 0.1 --attention-dropout 0.1"
    unbroken = pretrain(f"{flags} --save {tmp_path}/a", tmp_path / "a.jsonl")
    for _ in range(2):
        broken = pretrain(f"{flags} --save {tmp_path}/b --exit-interval 3 --eval-interval 2", tmp_path / "b.jsonl")
    for key in ("step", "loss", "grad_norm", "lr", "consumed_samples"):
        assert column(broken, key) == column(unbroken, key)
    assert_same_state(tmp_path / "b", tmp_path / "a")
    assert len(pretrain(f"{flags} --save {tmp_path}/b", tmp_path / "b.jsonl")) == 6
    assert "already finished" in capfd.readouterr().out


def test_one_run_through_four_layouts(corpus, tmp_path):
    flags = f"{SMALL} {corpus} --train-iters 8 --tie-embeddings --qkv-bias --head-size 8"
    unbroken = pretrain(f"{flags} --save {tmp_path}/a", tmp_path / "a.jsonl")
    for layout in ("--tp 2 --dp 2", "--pp 2 --tp 3 --no-async-save", "--dp 4 --zero-stage 0", ""):
        broken = pretrain(f"{flags} {layout} --save {tmp_path}/b --exit-interval 2", tmp_path / "b.jsonl")
    for key in ("loss", "grad_norm"):
        assert column(broken, key) == pytest.approx(column(unbroken, key), rel=1e-4)
    assert_same_state(tmp_path / "b", tmp_path / "a", tolerance=1e-3)


def test_bf16_resumes_from_its_fp32_masters(corpus, tmp_path):
    flags = f"{SMALL} {corpus} --train-iters 4 --bf16"
    pretrain(f"{flags} --save {tmp_path}/a")
    for _ in range(2):
        pretrain(f"{flags} --save {tmp_path}/b --exit-interval 2")
    assert_same_state(tmp_path / "b", tmp_path / "a")


def test_a_longer_run_goes_on_with_the_same_samples(corpus, tmp_path):
    flags = f"{SMALL} {corpus} --split 1,199 --seq-length 64 --lr-decay-style constant"  # an epoch is a few steps
    unbroken = pretrain(f"{flags} --train-iters 12", tmp_path / "a.jsonl")
    for steps in (3, 12):
        longer = pretrain(f"{flags} --train-iters {steps} --save {tmp_path}/b", tmp_path / "b.jsonl")
    assert column(longer, "loss") == column(unbroken, "loss")


def test_a_changed_schedule_needs_a_decision(corpus, tmp_path):
    flags = f"{SMALL} {corpus} --train-iters 9 --lr-decay-style constant --save {tmp_path}/run --exit-interval 1"
    pretrain(flags)
    assert "peak 0.01 -> 0.0" in refusal("pretrain-llama", f"{flags} --lr 0")
    before = stored_state(tmp_path / "run")
    assert column(pretrain(f"{flags} --lr 0 --override-lr-scheduler", tmp_path / "m"), "lr") == [0]
    assert all(
        tensor.equal(before[key]) for key, tensor in stored_state(tmp_path / "run").items() if key[0] == "weight"
    )
    assert column(pretrain(f"{flags} --lr 5 --use-checkpoint-lr-scheduler", tmp_path / "m"), "lr") == [0, 0]


def test_loading_rules(corpus, tmp_path, capfd):
    flags = f"{SMALL} {corpus} --train-iters 3"
    pretrain(f"{flags} --load {tmp_path}/first --save {tmp_path}/first --exit-interval 2")
    assert column(pretrain(f"{flags} --load {tmp_path}/first", tmp_path / "all"), "step") == [3]
    assert "weights, optimizer, schedule and data position (step 2" in capfd.readouterr().out
    tuning = f"{flags} --load {tmp_path}/first --finetune --save {tmp_path}/second --exit-interval 2"
    for _ in range(2):
        rows = pretrain(tuning, tmp_path / "weights")
    assert column(rows, "step") == [1, 2, 3]
    (tmp_path / "empty").mkdir()
    assert "holds no model" in refusal("pretrain-llama", f"{flags} --load {tmp_path}/empty")
    assert "--hidden-size is 48" in refusal("pretrain-llama", f"{flags} --load {tmp_path}/first --hidden-size 48")


def test_a_new_batch_size_is_noted_and_the_decay_still_ends_with_the_run(corpus, tmp_path, capfd):
    flags = f"{SMALL} {corpus} --train-iters 4 --save {tmp_path}/run --exit-interval 2"
    pretrain(flags)
    assert "holds a run of yours" in refusal("pretrain-llama", f"--save {tmp_path}/run")  # no data: not the demo's
    rows = pretrain(f"{flags} --global-batch-size 2 --override-lr-scheduler", tmp_path / "metrics")
    assert column(rows, "lr") == pytest.approx([1e-2 * 4 / 12, 1e-2 * 2 / 12])
    assert "--global-batch-size was 4 in the checkpoint, and is 2" in capfd.readouterr().out


def test_skipped_steps_pass_over_their_batches_across_a_resume(corpus, tmp_path):
    flags = f"{SMALL} {corpus} --train-iters 6 --lr 0"
    every = column(pretrain(flags, tmp_path / "a.jsonl"), "loss")
    for _ in range(2):
        skipping = f"{flags} --skip-train-iteration-range 2-4 --save {tmp_path}/b --exit-interval 3"
        rows = pretrain(skipping, tmp_path / "b.jsonl")
    assert column(rows, "step") == [1, 5, 6]
    assert column(rows, "loss") == [every[0], *every[4:]]


def test_the_newest_and_the_best_are_kept(corpus, tmp_path):
    flags = f"{SMALL} {corpus} --train-iters 6 --lr 9 --lr-warmup-iters 6 --eval-interval 1 --save-interval 1"
    flags += f" --save {tmp_path}/run"
    pretrain(f"{flags} --save-total-limit 2 --metric-for-best-model 'lm loss'", tmp_path / "metrics")
    best = min(read_metrics(tmp_path / "metrics", "valid_loss")[:-1], key=lambda row: row["valid_loss"])["step"]
    assert best < 5 and saved_steps(tmp_path / "run") == [best, 6]


@pytest.mark.parametrize(
    ("limit", "metric", "kept"), [(2, None, {4, 5}), (1, None, {5}), (1, "loss", {3, 5}), (4, "loss", {1, 2, 3, 5})]
)
def test_which_steps_are_kept(limit, metric, kept):
    scores = {1: {"train_loss": 2.0}, 2: {"train_loss": 1.0}, 3: {"train_loss": 1.0}, 4: {}, 5: {"train_loss": 3.0}}
    assert (
        steps_to_keep(scores, CheckpointConfig(save="x", save_total_limit=limit, metric_for_best_model=metric)) == kept
    )


@pytest.mark.parametrize("version", ["version-1", "version-1/fp16", "version-1/sgd", "version-1/adam8bit", "version-2"])
@pytest.mark.quick
def test_every_format_version_still_resumes(version, tmp_path):
    """Each folder has the flags that made it, and the losses with which that release went on."""
    stored = STORED_FORMATS / version
    shutil.copytree(stored / "run", tmp_path / "run")
    rows = pretrain(f"--config {stored}/flags.yaml --save {tmp_path}/run", tmp_path / "metrics")
    expected = read_metrics(stored / "metrics.jsonl")
    # Half precision and 8 bits round otherwise on another processor.
    tolerance = 2e-3 if version.endswith(("fp16", "8bit")) else 1e-5
    assert column(rows, "loss") == pytest.approx(column(expected, "loss"), rel=tolerance)
    assert [row.get("loss_scale") for row in rows[:4]] == [row.get("loss_scale") for row in expected[:4]]


def test_stored_adapters_resume_on_their_stored_t5(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_FORMATS / "version-1/t5-lora", tmp_path / "copy"))
    flags = "--train-data pairs.jsonl --global-batch-size 2 --train-iters 4 --lr 0.1 --save run"
    resumed, _ = finetune(flags, tmp_path / "metrics")
    assert column(resumed, "loss") == pytest.approx(column(read_metrics(Path("metrics.jsonl")), "loss")[2:], rel=1e-5)
