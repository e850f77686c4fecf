"""The command line, YAML files, and the notes on flags that do nothing."""

import os
import subprocess
import sys

import pytest

from megatron_lite.config.commands import COMMANDS
from megatron_lite.config.layout import ComputeConfig
from megatron_lite.utils.errors import UserError
from tests.commands import ROOT, SMALL, pretrain


def read(tmp_path, text, *words, command="pretrain-llama"):
    (tmp_path / "flags.yaml").write_text(text)
    return COMMANDS[command].parse([*words, "--config", f"{tmp_path}/flags.yaml"]).values


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("lr: 1e-3\nseed: 010", "--lr 2 --lr 3", {"lr": 3.0, "seed": 10}),
        ("train_iters: 3", "--train-samples 8", {"train_samples": 8}),
        ("data-path: [1, a, 2, b]", "--mock-data", {"mock_data": True}),
        ("data-path: a", "--no-mock-data", {"data_path": ("a",), "mock_data": False}),
        ("train-data-path: a", "--valid_data_path b", {"train_data_path": ("a",), "valid_data_path": ("b",)}),
        ("bf16: true\nsequence-parallel: no", "--fp32", {"precision": "fp32", "sequence_parallel": False}),
        ("save: 'null'", "", {"save": "null"}),
    ],
)
@pytest.mark.quick
def test_the_command_line_wins_over_the_file(tmp_path, text, flags, expected):
    assert read(tmp_path, text, *flags.split()) == expected


@pytest.mark.parametrize("text", ["save: null", "save: ~", "save:", "save: {a: b}"])
@pytest.mark.quick
def test_a_missing_value_is_not_taken_for_text(tmp_path, text):
    with pytest.raises(UserError, match=r"flags\.yaml: save needs a value"):
        read(tmp_path, text)


def test_text_may_be_empty_or_look_like_a_flag(tmp_path):
    given = read(tmp_path, 'source-prefix: ""\nsource-field: -x', "--source-suffix", "--- a_b", command="finetune")
    assert given == {"source_prefix": "", "source_field": "-x", "source_suffix": "--- a_b"}


def test_a_negative_switch_can_be_false_in_a_file(tmp_path):
    name = "tokenizer_hf_no_include_special_tokens"
    assert [read(tmp_path, f"{name}: {word}", command="preprocess") for word in ("true", "false")] == [{name: True}, {}]


def test_flags_that_do_nothing_and_a_batch_that_follows_the_layout_are_noted(capsys):
    flags = SMALL.replace("--global-batch-size 4", "--micro-batch-size 3")
    idle = "--rope-fast-turns 8 --hysteresis 3 --sequence-parallel"
    pretrain(f"{flags} --mock-data --vocab-size 50 --train-iters 1 --fp16 --loss-scale 8 {idle}")
    said = "".join(capsys.readouterr())
    assert all(f"{flag} has no effect" in said for flag in idle.split() if flag.startswith("--"))
    assert "A step has 9 samples" in said and "--loss-scale has" not in said


@pytest.mark.quick
def test_unknown_flags_are_named_together_with_hints_only_for_slips(tmp_path):
    with pytest.raises(UserError) as refusal:
        read(tmp_path, "geglu: true", "--no-load-data", "--num-layer=2", "--swigul")
    assert str(refusal.value) == (
        "Unknown flags --geglu, --no-load-data, --num-layer, --swigul. "
        "Did you mean --num-layers? Did you mean --swiglu?"
    )


@pytest.mark.parametrize("flag", ["--help", "--num-layer"])
def test_help_and_slips_do_not_wait_for_torch(tmp_path, flag):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    command = [sys.executable, "-m", "megatron_lite", "finetune", flag]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}, capture_output=True, text=True
    )
    assert "--num-layers" in done.stdout + done.stderr


@pytest.mark.quick
def test_uniform_recomputation_covers_every_layer():
    flags = {"recompute_num_layers": 1}
    assert ComputeConfig.from_values(flags).recomputed_layers == 1
    assert ComputeConfig.from_values(flags | {"recompute_method": "uniform"}).recomputed_layers is None
