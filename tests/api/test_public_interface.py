"""What users' programs and scripts rely on. A name may be added to public_interface.txt, and never removed."""

import ast
import dataclasses
import inspect
import re
import sys

import pytest

import megatron_lite
from megatron_lite.config.commands import COMMANDS, TRAINING_GROUPS
from megatron_lite.config.flags import _Parser
from megatron_lite.models.registry import presets
from megatron_lite.optim.registry import OPTIMIZERS
from tests.commands import ROOT, refusal
from tools.write_flag_reference import PAGE, flag_reference

PINNED = ROOT / "tests/api/public_interface.txt"

# Each imports only those before it.
PACKAGES = (
    *("utils", "config", "data", "distributed", "kernels", "sharding", "tensor_parallel", "context_parallel"),
    *("expert_parallel", "layers"),
    *(
        "models",
        "pipeline",
        "optim",
        "zero",
        "checkpoint",
        "generation",
        "training",
        "rehearsal",
        "planning",
        "api",
        "cli",
    ),
)


def offered():
    """The words that go with each command, function and class: flags and choices, or arguments and members."""
    groups = {name: command.groups for name, command in COMMANDS.items()} | {"train": TRAINING_GROUPS}
    words = {}
    for command, its_groups in groups.items():
        words[f"command {command}"] = set(_Parser(its_groups, "", "")._option_string_actions)
        for name, declared in (item for group in its_groups for item in group.options().items()):
            words.setdefault(f"choices {name}", set()).update(map(str, declared.choices))
        fields = (each for group in its_groups for each in dataclasses.fields(group) if each.metadata)
        defaults = (each for each in fields if each.default not in (None, dataclasses.MISSING))
        words[f"defaults {command}"] = {f"{each.name}={each.default!r}".replace(" ", "_") for each in defaults}
    words |= {
        "choices model": set(presets()) - REGISTERED_BY_TESTS,
        "choices optimizer": set(OPTIMIZERS) - REGISTERED_BY_TESTS,
    }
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


MADE_BY_US = {
    (name, "__init__")
    for name in ("TensorParallelGroup", "Samples", "Trainer", "TrainResult", "HeadOutputs", "ParamGroup", "Decoder")
}
REGISTERED_BY_TESTS = {"parallel-tiny", "rmsprop"}
_MANUAL = (ROOT / "docs/library.md").read_text() + (ROOT / "docs/extending.md").read_text()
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
    assert set(PACKAGES) == {path.parent.name for path in ROOT.glob("megatron_lite/*/__init__.py")}
    for level, package in enumerate(PACKAGES):
        assert f"`{package}/`" in (ROOT / "docs/architecture.md").read_text()
        for file in (ROOT / "megatron_lite" / package).rglob("*.py"):
            imports = (
                node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Import | ast.ImportFrom)
            )
            modules = {
                name
                for node in imports
                for name in ([node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names])
            }
            ours = {f"{name}.".split(".")[1] for name in modules if name.split(".")[0] == "megatron_lite"}
            assert ours <= set(PACKAGES[: level + 1]), file
            assert level > PACKAGES.index("data") or not any(name.split(".")[0] == "torch" for name in modules), file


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
