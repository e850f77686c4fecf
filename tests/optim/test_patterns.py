"""Rates, weight decay and freezing by patterns of tensor names."""

import pytest
import torch

from megatron_lite.config.commands import VERIFY
from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.optim.adamw_8bit import AdamW8Bit
from megatron_lite.optim.group_options import group_options
from megatron_lite.optim.optimizer import ParamGroup
from megatron_lite.training.model_source import named_model
from tests.commands import SMALL, pretrain, refusal, stored_state
from tests.optim.references import Recipe
from tests.ranks import train_on_ranks

RUN = f"{SMALL} --mock-data --vocab-size 50 --eval-iters 0"


@pytest.mark.parametrize(
    ("model", "layout"),
    [("biases", "--tp 2 --dp 2 --zero-stage 2 --deepspeed"), ("qwen3 moe", "--dp 3 --ep 3 --zero-stage 3")],
)
def test_rates_and_decay_follow_the_last_matching_pattern(references, model, layout):
    flags = "--lr-mult '*.layers.1.*=0.5' '*.k_proj.*=0' '*embed*=2' --weight-decay-mult '*norm*=3' '*embed*=0'"
    mults = (("*.layers.1.*.bias", 0.5, 0), ("*.layers.1.*.weight", 0.5, 1), ("*norm*", 1, 3), ("*.1.*norm*", 0.5, 3))
    recipe = Recipe(muon=False, mults=(*mults, ("*.k_proj.*", 0, 0), ("*embed*", 2, 0)))
    outcome = train_on_ranks(f"--load {references.folder(model)} --micro-batch-size 2 {flags} {layout}")
    outcome.assert_close(references.train(model, recipe=recipe))


def test_frozen_tensors_stay_and_the_run_resumes(tmp_path, capfd):
    pretrain(f"{RUN} --train-iters 0 --save {tmp_path}/start")
    flags = f"{RUN} --train-iters 2 --exit-interval 1 --lr-mult '*norm*=2' --save {tmp_path}/run"
    pretrain(f"{flags} --freeze 'model.layers.0.*' '*embed*'")
    assert "as if it was frozen" in refusal("pretrain-llama", flags)
    pretrain(f"{flags} --freeze 'model.layers.0.*' '*embed*'")
    assert "from here on" not in capfd.readouterr().out
    start, end = stored_state(tmp_path / "start"), stored_state(tmp_path / "run")
    for name in (name for state, name in end if state == "weight"):
        is_frozen = "embed" in name or ".0." in name
        assert torch.equal(start["weight", name], end["weight", name]) == is_frozen
        assert (("exp_avg", name) in end) != is_frozen


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lr-mult '*.mlp.*'", "takes PATTERN=FACTOR"),
        ("--weight-decay-mult '*=-1'", "takes PATTERN=FACTOR"),
        ("--lr-mult 'mlp=2'", "--lr-mult has 'mlp', which matches no trained tensor"),
        ("--lr-mult '*embed*=2' --freeze '*embed*'", "matches no trained tensor"),
        ("--freeze 'layers.0.*'", "--freeze has 'layers.0.*', which matches no tensor"),
        ("--optimizer muon --muon-exclude router", "--muon-exclude has 'router'"),
        ("--optimizer muon --muon-tp-mode blockwise", "--muon-tp-mode"),
    ],
)
def test_a_mistake_is_named(flags, message):
    assert message in refusal("pretrain-llama", f"{RUN} {flags}")


@pytest.mark.parametrize("flags", ["--freeze 'nope*'", "--lr-mult 'nope*=2'"])
def test_verify_refuses_a_pattern_that_matches_nothing(flags):
    assert "'nope*', which matches no" in refusal("verify", f"--model tiny --device cpu {flags}")


def test_8_bit_adam_keeps_fp32_moments_for_learned_positions():
    model = named_model(VERIFY.resolve(["--model", "gpt2-124m", "--num-layers", "1"]))
    options = group_options(model.unsplit(), OptimizerConfig(), AdamW8Bit)
    groups = [ParamGroup(torch.zeros(256), names=(name,), **each._asdict()) for name, each in options.items()]
    AdamW8Bit(groups, OptimizerConfig())
    quantised = [group.names[0] for group in groups if group.state["exp_avg"].dtype == torch.uint8]
    assert quantised == [name for name in options if ".layers." in name and name.endswith("_proj.weight")]
