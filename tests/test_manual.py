"""Runs the manual's `bash` blocks and the examples, in a folder with the files that they name.

Published models are replaced by tiny ones with their tokenizers, and layouts and lengths are capped, to save time.
Blocks marked `sh` need a cluster or an old checkpoint, or are the tests and benchmarks themselves.
"""

import itertools
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from megatron_lite.checkpoint.run_folder import saved_steps
from megatron_lite.cli.commands import run_command
from megatron_lite.config.megatron.review import review
from megatron_lite.utils.hub import resolve_folder
from tests.commands import ROOT, read_metrics, run
from tests.reference import load_model
from tests.tuning import write

PAGES = {path.stem: path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
SIZES = "--num-layers 2 --hidden-size 16 --num-attention-heads 2 --ffn-hidden-size 32"
MODELS = {
    "HuggingFaceTB/SmolLM2-135M": f"pretrain-llama {SIZES} --tie-embeddings",
    "HuggingFaceTB/SmolLM2-135M-Instruct": f"pretrain-llama {SIZES} --tie-embeddings",
    "google-t5/t5-small": f"pretrain-t5 --model t5-tiny {SIZES}",
}
CAPS = {"--pp": 2, "--train-iters": 2, "--seq-length": 32, "--max-target-length": 4, "--eval-iters": 1}
FOREIGN_FLAGS = {
    *("--help", "--data", "--micro-batch", "--global-batch", "--kill-on-bad-exit", "--hostfile", "--module"),
    *("--nnodes", "--nproc-per-node", "--max-restarts", "--shutdown-timeout"),
}
TEXT = " ".join(topics[name] for name in sorted(topics)).split()


def commands_in(page):
    blocks = "".join(re.findall(r"```bash\n(.*?)```", PAGES[page], re.DOTALL)).replace("\\\n", " ")
    return [shlex.split(line, comments=True) for line in blocks.splitlines()]


def words(start, count):
    return " ".join(TEXT[start * count :][:count])


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory):
    """A folder in which each hub name is a path."""
    root = tmp_path_factory.mktemp("models")
    for number, (name, how) in enumerate(MODELS.items()):
        command, _, sizes = how.partition(" ")
        run(command, f"{sizes} --tokenizer {name} --mock-data --train-iters 0 --eval-iters 0 --save {root}/{number}")
        run("convert", f"--load {root}/{number} --save {root}/{name} --to hf")
    shutil.copy(
        resolve_folder("google-t5/t5-small", ["spiece.model"], "") / "spiece.model", root / "google-t5/t5-small"
    )
    return root


@pytest.fixture
def folder(tiny_models, tmp_path, monkeypatch):
    for owner in {name.partition("/")[0] for name in MODELS}:
        (tmp_path / owner).symlink_to(tiny_models / owner)
    for entry in ("tools", "examples", "pretrain_llama.py", "pretrain_gpt.py", "pretrain_t5.py", "finetune.py"):
        (tmp_path / entry).symlink_to(ROOT / entry)
    for name in ("my", "corpus"):
        write(tmp_path / f"{name}.jsonl", [{"text": words(number, 60)} for number in range(40)])
    for name in ("train", "valid"):
        write(tmp_path / f"{name}.jsonl", [{"dialogue": words(n, 9), "summary": words(n, 3)} for n in range(8)])
    write(tmp_path / "qa.jsonl", [dict.fromkeys(("question", "context", "answer"), words(n, 30)) for n in range(30)])
    turns = [{"role": "user", "content": "Hello!"}, {"role": "assistant", "content": "Hello."}]
    write(tmp_path / "chats.jsonl", [{"messages": turns}] * 8)
    write(tmp_path / "pairs.jsonl", [{"prompt": turns[:1], "chosen": "Hello.", "rejected": "Go away."}] * 8)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return tmp_path


def execute(command, monkeypatch):
    launcher, script, *flags = command
    assert launcher in ("python", "torchrun", "megatron-lite")
    for place, (flag, value) in enumerate(itertools.pairwise(flags), 1):
        if flag in CAPS and "plan" not in script:
            flags[place] = str(min(int(value), CAPS[flag]))
    if script.startswith(("pretrain", "examples/own_")):  # whose defaults are 100 steps or more, and long evaluations
        has_length = any(flag in ("--train-iters", "--train-epochs", "--train-tokens") for flag in flags)
        flags = ["--eval-iters", "1", *([] if has_length else ["--train-iters", "2"]), *flags]
    if script.startswith("examples/own_"):  # whose ranks import it as their main module
        subprocess.run([sys.executable, script, *flags], check=True)
        return
    if launcher == "megatron-lite":
        run_command(script, flags)
        return
    monkeypatch.setattr(sys, "argv", [script, *flags])
    exec(compile(Path(script).read_text(), script, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", [page for page in PAGES if commands_in(page)])
def test_a_pages_commands_run(page, folder, monkeypatch):
    for command in commands_in("README")[:2] if page == "checkpoints" else ():  # it starts from that run
        execute(command, monkeypatch)
    for command in commands_in(page):
        execute(command, monkeypatch)
        made = [value for flag, value in itertools.pairwise(command) if flag in ("--save", "--output")]
        assert all(map(os.path.exists, made))


@pytest.mark.quick
def test_every_link_and_flag_in_the_manual_exists():
    known = set(re.findall(r"--[\w-]+", PAGES["flags"]))
    for page, text in PAGES.items():
        for target in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (ROOT / ("" if page in ("README", "CHANGELOG") else "docs") / target).exists(), (page, target)
        ours = "\n".join(part for part in text.split("\n\n") if "benchmarks." not in part and "make fuzz" not in part)
        named = {flag.replace("_", "-") for flag in re.findall(r"(?<![\w-])--[a-z][\w-]*\w(?![\w*-])", ours)}
        unknown = review(dict.fromkeys(named - known - FOREIGN_FLAGS, ())).unknown  # Megatron's are listed by pattern
        assert {flag for flag in unknown if not flag.startswith("--rdzv")} == set(), page


def example(script, flags, **variables):
    environment = os.environ | {"SMALL": "1", "OUT": "out", "MODEL": "google-t5/t5-small"} | variables
    subprocess.run(["bash", f"examples/{script}", *flags.split()], env=environment, check=True)
    assert saved_steps(Path("out/checkpoints")) == [2]
    return read_metrics(Path("out/metrics.jsonl"), "valid_loss")


def test_the_t5_pretraining_example(folder):
    before, after = example("pretrain_t5.slurm", "--train-iters 2 --seq-length 16", TEXT="my.jsonl")
    assert after["valid_loss"] < before["valid_loss"]
    kept = json.loads(Path("out/vocabulary/keep_tokens.json").read_text())
    assert load_model("out/hf-step-00000002").config.vocab_size == len(kept) < 2000


def test_the_summarization_example(folder):
    rows = example("summarize.sh", "--train-iters 2 --max-target-length 4", TRAIN="train.jsonl", VALID="valid.jsonl")
    assert len(rows) == 2 and "rougeLsum" in rows[0] and load_model("out/hf-step-00000002")


def test_the_instruction_example(folder, monkeypatch):
    Path("a.conll").write_text("New\tB-place\nYork\tI-place\nwins\tO\n\t\nTern\tB-ship\nGull\tB-ship\n")
    execute(["python", "examples/conll_to_tasks.py", "ports", "a.conll", "a.conll", "tasks"], monkeypatch)
    inputs = {"DATA": "tasks", "TASKS": "tasks", "INSTRUCTIONS": "tasks/instructions.json"}
    assert "f1/NER/ports" in example("instruction_tuning.sh", "--train-iters 2 --max-target-length 4", **inputs)[1]
    predictions = map(json.loads, Path("out/predictions-valid-step-2.jsonl").read_text().splitlines())
    assert [row["reference"] for row in predictions] == [" place: New York", " ship: Tern; ship: Gull"]


def test_the_long_context_example(folder):
    flags = "--train-iters 2 --seq-length 32 --hidden-size 16 --dp 1"
    example("long_context.sh", flags, DATA="my.jsonl", TOKENIZER="google-t5/t5-small")


def test_the_pretraining_recipe_example(folder):
    write(Path("held out.jsonl"), [{"text": words(50, 60)}])
    variables = {
        "WEB": "my.jsonl",
        "CURATED": "corpus.jsonl",
        "HELD_OUT": "held out.jsonl",
        "OUT": "out",
        "STEPS": "15",
    }
    variables |= {"TOKENIZER": "HuggingFaceTB/SmolLM2-135M", "HF_DATASETS_CACHE": str(folder / "datasets")}
    flags = f"{SIZES} --seq-length 16 --global-batch-size 4 --log-interval 1".split()
    subprocess.run(["bash", "examples/pretrain_recipe.sh", *flags], env=os.environ | variables, check=True)
    rows = read_metrics(Path("out/metrics.jsonl"), "loss")
    assert rows[11]["lr"] == 1e-2 > rows[-1]["lr"] and saved_steps(Path("out/checkpoints")) == [13, 14, 15]
    stable, whole = (rows[step - 1]["consumed_tokens/curated"] / 16 for step in (12, 15))
    assert (stable, whole - stable) == pytest.approx((0.1 * 48, 0.7 * 12), abs=1)
    scores = json.loads(Path("out/scores.json").read_text())["results"]["held_out"]
    assert 0 < scores["bits_per_byte,none"] < 8


def test_the_post_training_example(folder):
    flags = ["--device", "cpu", "--max-train-examples", "8", "--max-eval-examples", "2", "--lr", "1e-2"]
    subprocess.run(["bash", "examples/post_training.sh", *flags], env=os.environ | {"OUT": "out"}, check=True)
    before, after = read_metrics(Path("out/dpo.jsonl"), "valid_loss")
    assert before["valid_preference_loss"] == pytest.approx(math.log(2)) and after["valid_loss"] < before["valid_loss"]
    export = Path("out/hf-step-00000001")
    assert load_model(export) and "<call>" in (export / "chat_template.jinja").read_text()


def test_the_smollm2_example(folder):
    Path("my.txt").write_text("\n\n".join(words(number, 60) for number in range(40)))
    flags = ["--train-iters", "2", "--seq-length", "16", "--device", "cpu"]
    subprocess.run(["bash", "examples/tune_smollm2.sh", "my.txt", "out", *flags], check=True)
    assert load_model("out/hf-step-00000002").config.model_type == "llama"


@pytest.mark.parametrize("page", ["library", "extending"])
def test_a_pages_python_runs(page, tmp_path):
    program = tmp_path / "program.py"
    program.write_text("\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)))
    subprocess.run([sys.executable, program], check=True)
