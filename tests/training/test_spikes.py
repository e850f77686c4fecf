"""A spike shows in the next progress line, and --skip-outlier-sigmas passes over its update."""

import json
import math
import shlex
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import megatron_lite as ml
from megatron_lite.config.checkpoint import ControlConfig
from megatron_lite.training.outliers import OutlierRule
from tests.commands import SMALL, assert_same_state, column, read_metrics, refusal

SPIKE, STEPS, BATCH = 13, 16, 4
RUN = (
    f"{SMALL} --num-layers 2 --vocab-size 32 --lr 2e-2 --weight-decay 0.1 --micro-batch-size 2 --eval-iters 0 "
    f"--train-iters {STEPS}"
)
RULE = "--skip-outlier-sigmas 6 --skip-outlier-window 6"
EXPERTS = "--num-experts 4 --moe-router-enable-expert-bias --moe-router-score-function sigmoid"


@dataclass(frozen=True)
class CountingWithJunk:
    """Samples that count modulo 8, except in the step `SPIKE`, which has random tokens that no other has."""

    per_epoch: None = None

    def batch(self, positions):
        rows = np.stack([self._row(position) for position in positions])
        return {"tokens": rows[:, :-1].copy(), "labels": rows[:, 1:].copy()}

    def _row(self, position):
        if position // BATCH + 1 == SPIKE:
            return np.random.default_rng(position).integers(8, 32, size=17)
        return (position + np.arange(17)) % 8


def train(flags):
    return ml.train("tiny", CountingWithJunk(), argv=shlex.split(f"{RUN} {flags}"))


def test_a_row_sums_up_the_steps_since_the_last_also_across_a_resume(tmp_path, capsys):
    every = train("").history
    capsys.readouterr()
    flags = f"--log-interval 8 --exit-interval {SPIKE + 1} --save {tmp_path}"
    rows = train(flags).history + train(flags).history
    assert column(rows, "step") == [8, 16] and rows[1]["loss_max_step"] == SPIKE
    for row, steps in zip(rows, (every[:8], every[8:]), strict=True):
        for name in ("loss", "grad_norm"):
            values = column(steps, name)
            assert (row[name], row[f"{name}_max"]) == (values[-1], max(values))
            assert row[f"{name}_mean"] == pytest.approx(np.mean(values))
            assert row[f"{name}_max_step"] == steps[np.argmax(values)]["step"]
    shown = f"loss {row['loss']:.4f} (mean {row['loss_mean']:.4f}, max {row['loss_max']:.4f} at {SPIKE})"
    assert shown in capsys.readouterr().out


def test_overflows_stay_out_of_the_summary_and_the_window(tmp_path):
    flags = f"--fp16 --initial-loss-scale {2**21} --hysteresis 1 {RULE}"
    every = train(flags).history
    finite = [row["grad_norm"] for row in every if math.isfinite(row["grad_norm"])]
    assert 6 <= len(finite) < STEPS and not math.isfinite(every[0]["grad_norm"])
    result = train(f"{flags} --log-interval {STEPS} --skip-outlier-window {2 * STEPS} --save {tmp_path}")
    state = json.loads((result.checkpoint / "index.json").read_text())["state"]
    recorded = state["recent_steps"]["grad_norms"]
    assert len(recorded) == result.state.updates < STEPS and recorded[:3] == finite[:3]
    assert result.history[-1]["grad_norm_mean"] == pytest.approx(np.mean(recorded))


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("", marks=pytest.mark.quick),
        f"{EXPERTS} --pp 2 --ep 2 --zero-stage 2",
        "--dp 2 --deepspeed --zero-stage 2",
        "--dp 2 --deepspeed --zero-stage 3",
        pytest.param("--device cuda --fp32 --no-compile --zero-stage 2 --offload", marks=pytest.mark.gpu),
    ],
)
def test_skipping_an_outlier_equals_never_computing_it(flags, tmp_path):
    """The state has the weights, the moments, and the experts' bias and load. Later steps show the step count."""
    ours = train(f"{flags} {RULE} --save {tmp_path}/rule")
    named = train(f"{flags} --skip-train-iteration-range {SPIKE} --save {tmp_path}/named")
    assert [row["step"] for row in ours.history if "skipped" in row] == [SPIKE]
    assert ours.state == named.state and ours.state.updates == STEPS - 1
    assert column(ours.history, "lr") == column(named.history, "lr")
    assert_same_state(tmp_path / "rule", tmp_path / "named", tolerance=1e-4 if "cuda" in flags else 0.0)


def test_an_outlier_is_logged_at_once_and_a_resume_finds_it_too(tmp_path, capsys):
    flags = f"{RULE} --log-interval 8 --log-layer-grad-norms"
    train(f"{flags} --save {tmp_path}/unbroken --metrics-file {tmp_path}/metrics")
    assert f"step {SPIKE} (samples 48 to 51) is skipped as an outlier: its loss is" in capsys.readouterr().out
    before, outlier, after = read_metrics(tmp_path / "metrics")
    assert (outlier["step"], outlier["skipped"]) == (SPIKE, 1) and "skipped" not in before | after
    assert outlier["loss"] == after["loss_max"] and outlier["grad_norm/head"] > 0
    for name, first_launch in (("resumed", flags), ("turned-on", "")):
        train(f"{first_launch} --save {tmp_path}/{name} --exit-interval {SPIKE - 1}")
        train(f"{flags} --save {tmp_path}/{name}")
        assert_same_state(tmp_path / name, tmp_path / "unbroken")


def skipped_among(losses, grad_norms):
    rule, skipped = OutlierRule(ControlConfig(skip_outlier_sigmas=6), None), []
    for step, figures in enumerate(zip(losses, grad_norms, strict=True)):
        skipped += [step] if rule.reason_to_skip(*figures) else []
        rule.record(*figures)
    return skipped


@pytest.mark.quick
def test_the_rule_equals_its_definition():
    figures = torch.from_numpy(np.random.default_rng(0).lognormal(sigma=1.5, size=(2, 1000)))
    figures[0, 63] = 1e3  # one step too early
    expected = []
    for step in range(64, 1000):
        deviations, means = torch.std_mean(figures[:, max(0, step - 128) : step], dim=1)
        expected += [step] if (figures[:, step] > means + 6 * deviations).any() else []
    assert skipped_among(*figures.tolist()) == expected and len(expected) > 5


@pytest.mark.quick
@pytest.mark.parametrize("rise", [0.5, 1e3, 1e30])
def test_a_lasting_rise_is_accepted_after_four_steps(rise):
    losses = np.random.default_rng(0).normal(3, 0.01, size=600) + rise * (np.arange(600) >= 200)
    assert skipped_among(losses.tolist(), [1.0] * 600) == [200, 201, 202, 203]


@pytest.mark.quick
def test_steps_that_overflow_or_have_no_labels_do_not_blind_the_rule():
    steps = [(3.0, 1.0), (3.1, 1.1)] * 40 + [(3.0, math.inf), (math.nan, math.nan), (0.0, 0.0), (3.0, 1.5)]
    assert skipped_among(*zip(*steps, strict=True)) == [83]


@pytest.mark.quick
def test_a_window_without_the_rule_is_refused():
    assert "needs --skip-outlier-sigmas" in refusal("pretrain-llama", f"{SMALL} --mock-data --skip-outlier-window 9")
