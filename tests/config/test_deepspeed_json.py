"""A DeepSpeed JSON means what it means to DeepSpeed, whose own classes are the reference."""

import json
import random

import pytest
import torch

from megatron_lite.config.commands import VERIFY
from megatron_lite.config.flags import as_flags
from megatron_lite.config.optimizer import LossScaleConfig
from megatron_lite.config.run import BatchSizes
from megatron_lite.optim.loss_scale import LossScale
from megatron_lite.utils.errors import UserError
from tests.commands import SMALL, assert_same_state, column, pretrain, refusal

lr_schedules = pytest.importorskip("deepspeed.runtime.lr_schedules")
loss_scaler = pytest.importorskip("deepspeed.runtime.fp16.loss_scaler")

FLAGS = f"{SMALL} --mock-data --vocab-size 64"


def resolved(values):
    return VERIFY.resolve(as_flags(values, VERIFY.groups))


def settings_for(tmp_path, content, **flags):
    (tmp_path / "ds.json").write_text(json.dumps(content))
    return resolved({"deepspeed_config": f"{tmp_path}/ds.json", "device": "cpu", **flags})


@pytest.mark.parametrize(
    ("content", "flags", "sizes"),
    [
        ({"train_batch_size": 16}, {}, (8, 16)),
        ({"train_batch_size": 15}, {}, (8, 15)),
        ({"train_micro_batch_size_per_gpu": 3}, {}, (3, 6)),
        ({"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}, {}, (2, 12)),
        ({"train_batch_size": 16, "gradient_accumulation_steps": 4}, {}, (2, 16)),
        ({"train_micro_batch_size_per_gpu": 2}, {"global_batch_size": 12}, (2, 12)),
        ({"train_batch_size": "auto", "gradient_accumulation_steps": "auto"}, {"global_batch_size": 12}, (1, 12)),
    ],
)
def test_batch_sizes(tmp_path, content, flags, sizes):
    run = settings_for(tmp_path, content, dp=2, **flags).run
    assert (run.micro_batch_size, run.global_batch_size) == sizes


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [
        ({"gradient_clipping": 2}, {"clip_grad": 1.0}, "gradient_clipping in .* gives 2.0, .* --clip-grad 1.0"),
        ({"zero_optimization": {"stage": 2}}, {"zero_stage": 1}, "zero_optimization.stage .* --zero-stage 1"),
        ({"fp16": {"enabled": True}}, {"precision": "bf16"}, "fp16.enabled .* --bf16"),
        ({"bf16": {"enabled": False}}, {"precision": "bf16"}, "bf16.enabled .* --bf16"),
        ({"gradient_accumulation_steps": 3}, {"global_batch_size": 8}, "gradient_accumulation_steps .* --global-batch"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, {}, "zero_optimization.zero_quantized_weights"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, {}, "offload_param.device to nvme"),
        ({"optimizer": {"type": "Lamb"}}, {}, "optimizer.type to Lamb"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}}, {}, "adam_w_mode"),
        ({"scheduler": {"type": "OneCycle"}}, {}, "scheduler.type to OneCycle"),
        ({"communication_data_type": "fp32"}, {"grad_reduce_in_bf16": True}, "contradicts --grad-reduce-in-bf16"),
        ({"communication_data_type": "fp16"}, {}, "communication_data_type to fp16"),
        ({"train_batch_size": "many"}, {}, "train_batch_size to 'many'"),
    ],
)
def test_contradictions_and_unsupported_keys_are_named(tmp_path, content, flags, expected):
    with pytest.raises(UserError, match=expected):
        settings_for(tmp_path, content, **flags)


def test_gradients_travel_in_the_type_that_the_json_names(tmp_path):
    for kind, is_bf16 in (("bf16", True), ("fp32", False)):
        assert settings_for(tmp_path, {"communication_data_type": kind}).compute.grad_reduce_in_bf16 is is_bf16


def test_what_has_no_effect_is_named(tmp_path):
    content = {"fp16": {"enabled": "auto", "loss_scale": 0}, "zero_optimization": {"overlap_comm": True}}
    settings = settings_for(tmp_path, content, precision="fp16", loss_scale=12.0, pad_vocab_size_to=128)
    assert settings.loss_scale.loss_scale is None
    for name in ("--loss-scale", "zero_optimization.overlap_comm", "--pad-vocab-size-to"):
        assert sum(name in notice for notice in settings.training_notices()) == 1
    assert (
        "--loss-scale has no effect without --fp16." in settings_for(tmp_path, {}, loss_scale=12.0).training_notices()
    )


@pytest.mark.parametrize(
    ("kind", "extra"), [("WarmupLR", {"warmup_type": "linear"}), ("WarmupDecayLR", {"total_num_steps": 9})]
)
def test_learning_rates_equal_deepspeeds(tmp_path, kind, extra):
    params = {"warmup_min_lr": 1e-3, "warmup_max_lr": 1e-2, "warmup_num_steps": 4, **extra}
    (tmp_path / "ds.json").write_text(json.dumps({"scheduler": {"type": kind, "params": params}}))
    rows = pretrain(f"{FLAGS} --train-iters 12 --deepspeed_config {tmp_path}/ds.json", tmp_path / "metrics")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = getattr(lr_schedules, kind)(optimizer, **params)
    for row in rows:
        assert row["lr"] == pytest.approx(optimizer.param_groups[0]["lr"]), row["step"]
        scheduler.step()


@pytest.mark.parametrize("kind", ["WarmupLR", "WarmupDecayLR"])
def test_a_scheduler_without_a_peak_reaches_deepspeeds(tmp_path, kind):
    params = {"warmup_num_steps": 2} | ({"total_num_steps": 9} if "Decay" in kind else {})
    content = {"optimizer": {"type": "AdamW", "params": {"lr": 2e-5}}, "scheduler": {"type": kind, "params": params}}
    theirs = getattr(lr_schedules, kind)(torch.optim.SGD([torch.zeros(1)], lr=2e-5), **params)
    assert [settings_for(tmp_path, content).learning_rate.lr] == theirs.max_lrs


def test_the_file_is_read_as_hjson(tmp_path):
    flags = {"deepspeed_config": f"{tmp_path}/ds.json", "device": "cpu"}
    (tmp_path / "ds.json").write_text('{\n  // why\n  "gradient_clipping": 0.5, # more\n}')
    assert resolved(flags).optimizer.clip_grad == 0.5
    (tmp_path / "ds.json").write_text('{"gradient_clipping": 0.5, "gradient_clipping": 1}')
    with pytest.raises(UserError, match="gradient_clipping twice"):
        resolved(flags)


def deepspeeds_scaler(config, monkeypatch):
    monkeypatch.setattr("deepspeed.comm.get_rank", lambda: 1)  # it asks only to decide who logs
    return loss_scaler.DynamicLossScaler(
        init_scale=config.initial_loss_scale,
        scale_window=config.loss_scale_window,
        min_scale=config.min_loss_scale,
        delayed_shift=config.hysteresis,
        consecutive_hysteresis=config.consecutive_hysteresis,
    )


@pytest.mark.parametrize("seed", range(12))
def test_loss_scales_equal_deepspeeds(seed, monkeypatch):
    config = LossScaleConfig(
        initial_loss_scale=2.0**60,
        loss_scale_window=1 + seed % 4,
        hysteresis=1 + seed % 3,
        consecutive_hysteresis=seed > 5,
    )
    ours, theirs, draws = LossScale.initial(config), deepspeeds_scaler(config, monkeypatch), random.Random(seed)
    for _ in range(150):
        overflowed = draws.random() < 0.3
        ours = ours.after_step(overflowed, config)
        theirs.update_scale(overflowed)
        assert ours.scale == theirs.cur_scale


def test_an_overflow_skips_the_step_on_all_ranks_and_the_scale_survives_a_resume(tmp_path, monkeypatch):
    scaling = "--fp16 --initial-loss-scale 4194304 --loss-scale-window 2 --lr-warmup-iters 10"
    flags = f"{FLAGS} {scaling} --train-iters 14 --tp 2 --dp 2 --zero-stage 2"
    rows = pretrain(f"{flags} --save {tmp_path}/a", tmp_path / "a.jsonl")
    theirs, updates = (
        deepspeeds_scaler(LossScaleConfig(initial_loss_scale=2.0**22, loss_scale_window=2), monkeypatch),
        0,
    )
    for row in rows:
        assert (row["loss_scale"], row["lr"]) == (theirs.cur_scale, pytest.approx(1e-2 * min(updates, 10) / 10))
        theirs.update_scale(row["grad_norm"] is None)
        updates += row["grad_norm"] is not None
    assert 2 < updates < 12
    for _ in range(2):
        pretrain(f"{flags} --save {tmp_path}/b --exit-interval 7")
    assert_same_state(tmp_path / "b", tmp_path / "a")
    assert "least loss scale" in refusal("pretrain-llama", f"{FLAGS} {scaling} --min-loss-scale 4194304")


def test_a_run_changes_engine_on_resume(tmp_path):
    flags = f"{FLAGS} --train-iters 8"
    unbroken = pretrain(f"{flags} --save {tmp_path}/a", tmp_path / "a.jsonl")
    for engine in ("--deepspeed --zero-stage 3", "--zero-stage 3 --offload", "--deepspeed --pp 2", "--zero-stage 2"):
        broken = pretrain(f"{flags} --dp 2 {engine} --save {tmp_path}/b --exit-interval 2", tmp_path / "b.jsonl")
    assert column(broken, "loss") == pytest.approx(column(unbroken, "loss"), rel=1e-5)
    assert_same_state(tmp_path / "b", tmp_path / "a", tolerance=1e-3)


def test_the_batch_ramps_up(tmp_path):
    flags = f"{FLAGS} --global-batch-size 8 --rampup-batch-size 2 2 12 --train-samples 40 --save {tmp_path}/run"
    for layout in ("--dp 2 --exit-interval 2", ""):
        rows = pretrain(f"{flags} {layout}", tmp_path / "metrics")
    assert column(rows, "batch_size") == [2, 2, 4, 6, 8, 8, 8]
    assert BatchSizes(8, ((4, 2), (8, 4), (12, 6))).samples_in(7) == rows[-1]["consumed_samples"] == 38
    assert "whole increments" in refusal("pretrain-llama", f"{flags} --rampup-batch-size 2 4 12")
