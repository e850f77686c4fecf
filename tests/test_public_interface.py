"""What users' programs and scripts rely on. A name may be added to public_interface.txt, and never removed."""

import dataclasses
import inspect
import re
import subprocess
import sys

import pytest

import megatron_lite
from examples.own_model import Counting, OwnModel
from megatron_lite.config.commands import COMMANDS, TRAINING_GROUPS
from megatron_lite.config.flags import _Parser
from tests.commands import ROOT, column, read_metrics, refusal
from tools.write_flag_reference import PAGE, flag_reference

PINNED = ROOT / "tests/public_interface.txt"


def offered():
    """The words that go with each command, function and class: flags and choices, or arguments and members."""
    groups = {name: command.groups for name, command in COMMANDS.items()} | {"train": TRAINING_GROUPS}
    words = {}
    for command, its_groups in groups.items():
        words[f"command {command}"] = set(_Parser(its_groups, "", "")._option_string_actions)
        for name, declared in (item for group in its_groups for item in group.options().items()):
            words.setdefault(f"choices {name}", set()).update(map(str, declared.choices))
        for group in its_groups:
            fields = (each for each in dataclasses.fields(group) if each.default not in (None, dataclasses.MISSING))
            words[f"defaults {group.__name__}"] = {f"{each.name}={each.default!r}".replace(" ", "_") for each in fields}
    for name in megatron_lite.__all__:
        value = getattr(megatron_lite, name)
        ours = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("megatron_lite")]
        members = {key: each for base in reversed(ours) for key, each in vars(base).items() if key in DOCUMENTED}
        words[f"name {name}"] = set(members) - {"__init__"} | {name}
        for key, function in ({"__call__": value} if inspect.isfunction(value) else members).items():
            if inspect.isfunction(function):
                arguments = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
                words[f"arguments {name}.{key}"] = {
                    each.name if each.kind is each.KEYWORD_ONLY else f"{place}:{each.name}"
                    for place, each in enumerate(arguments)
                    if re.search(rf"\b{each.name}\b", _MANUAL) and (name, key) not in MADE_BY_US
                }
    return {key: found for key, found in words.items() if found}


MADE_BY_US = {(name, "__init__") for name in ("TensorParallelGroup", "Samples")}
_MANUAL = (ROOT / "docs/library.md").read_text()
DOCUMENTED = {"__init__", "__getitem__", "forward", *re.findall(r"[`.](\w+)[`(]", _MANUAL)}


@pytest.mark.quick
def test_nothing_released_has_gone():
    now = offered()
    pinned = {key: set(words.split()) for key, words in (line.split(" = ") for line in PINNED.read_text().splitlines())}
    assert {key: gone for key, words in pinned.items() if (gone := words - now.get(key, set()))} == {}
    assert {key: new for key, words in now.items() if (new := words - pinned.get(key, set()))} == {}, "pin these too"


@pytest.mark.quick
def test_the_manual_describes_every_name_and_flag():
    assert set(megatron_lite.__all__) <= DOCUMENTED
    assert PAGE.read_text() == flag_reference(), "run python tools/write_flag_reference.py"


@pytest.mark.quick
def test_imports_point_one_way():
    order = [
        line.split("`")[1].strip("/")
        for line in (ROOT / "docs/architecture.md").read_text().splitlines()
        if "/` |" in line
    ]
    assert set(order) == {path.parent.name for path in ROOT.glob("megatron_lite/*/__init__.py")}
    for level, package in enumerate(order):
        for file in (ROOT / "megatron_lite" / package).rglob("*.py"):
            assert not [above for above in order[:level] if f"megatron_lite.{above}" in file.read_text()], file


def test_a_users_own_model_trains_and_resumes_under_another_layout(tmp_path):
    flags = "--device cpu --train-iters 30 --lr 1e-2 --adam-eps 1e-4 --log-interval 1 --micro-batch-size 2"
    megatron_lite.train(
        OwnModel(), Counting(), argv=f"{flags} --metrics-file {tmp_path}/alone --save {tmp_path}/one".split()
    )
    flags += f" --metrics-file {tmp_path}/split --save {tmp_path}/run"
    layout = "--tp 2 --pp 2 --dp 2 --zero-stage 3 --exit-interval 4"
    subprocess.run(
        [sys.executable, ROOT / "examples/own_model.py", *f"{flags} {layout}".split()], cwd=tmp_path, check=True
    )
    megatron_lite.train(OwnModel(), Counting(), argv=f"{flags} --tp 3 --no-sequence-parallel".split())
    alone, split = (column(read_metrics(tmp_path / name), "loss") for name in ("alone", "split"))
    assert split == pytest.approx(alone, rel=1e-4) and alone[-1] < alone[0] / 2
    ours, theirs = (megatron_lite.read_weights(f"{tmp_path}/{name}") for name in ("run", "one"))
    assert ours.keys() == theirs.keys() and (ours["layers.0.gain"] - theirs["layers.0.gain"]).abs().max() < 1e-4
    assert "Only the program that defines it" in refusal(
        "convert", f"--load {tmp_path}/run --save {tmp_path}/hf --to hf"
    )


class _Wrong(OwnModel):
    def __init__(self, fault):
        self.fault = fault

    def build_block(self, index, group):
        block = super().build_block(index, group)
        if self.fault == "partial" and index == 1:
            block.declare("gain", dataclasses.replace(block.shardings["gain"], partial=True))
        return block

    def activation_shapes(self, index, batch, group):
        return [(3, 3)] if self.fault == "shape" else super().activation_shapes(index, batch, group)

    def check_layout(self, layout):
        pass


class _WrongLabels(Counting):
    def batch(self, positions):
        return {name: rows - (name == "labels") for name, rows in super().batch(positions).items()}


def test_mistakes_in_a_users_model_are_caught():
    replicated = ["--device", "cpu", "--tp", "3", "--no-sequence-parallel", "--micro-batch-size", "8"]
    megatron_lite.verify(OwnModel(), Counting(), argv=replicated)
    with pytest.raises(SystemExit, match="this layout is off by"):
        megatron_lite.verify(_Wrong("partial"), Counting(), argv=replicated)
    with pytest.raises(SystemExit, match="activation_shapes promise"):
        megatron_lite.train(_Wrong("shape"), Counting(), argv=["--device", "cpu", "--virtual-stages", "2"])
    with pytest.raises(SystemExit, match="does not support context parallelism"):
        megatron_lite.train(_Wrong(None), Counting(), argv=["--device", "cpu", "--cp", "2"])
    with pytest.raises(SystemExit, match=r"labels hold \[-1"):
        megatron_lite.train(OwnModel(), _WrongLabels(), argv=["--device", "cpu"])


@pytest.mark.parametrize(
    ("module", "flags", "extra"),
    [
        ("deepspeed", "--deepspeed", "deepspeed"),
        ("bitsandbytes", "--optimizer adam8bit", "8bit"),
        ("rouge_score", "--metrics rouge", "rouge"),
        ("wandb", "--wandb-project p", "wandb"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, module, flags, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install 'megatron_lite[{extra}]'" in refusal("finetune", flags)


if __name__ == "__main__":
    PINNED.write_text("".join(f"{key} = {' '.join(sorted(words))}\n" for key, words in sorted(offered().items())))
