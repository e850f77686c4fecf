"""What each release has stored still opens, and goes on as it did under that release. See store_release.py."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest

from megatron_lite.checkpoint.native import read_index
from megatron_lite.checkpoint.run_folder import step_folder
from tests.checkpoint.store_release import CORPORA, FORMATS, STORED_STEP
from tests.commands import ROOT, column, read_metrics, run

RELEASES = {folder.name.removeprefix("release-"): folder for folder in sorted(FORMATS.glob("release-*"))}
COMMANDS = {
    (version, name): command
    for version, folder in RELEASES.items()
    for name, command in json.loads((folder / "commands.json").read_text()).items()
}
CURRENT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
MEASUREMENTS = ("_s", "_mib", "goodput")  # the ends of the keys that differ from one machine to the next


def enter_copy(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASES[version], tmp_path / "copy"))


def run_line(line):
    run(*line.split(" ", 1))


@pytest.mark.parametrize(("version", "name"), COMMANDS)
def test_a_stored_run_goes_on_with_the_same_metrics(version, name, tmp_path, monkeypatch, capfd):
    enter_copy(version, tmp_path, monkeypatch)
    command = COMMANDS[version, name]
    moved = "--base-model base" if "--lora-rank" in command else ""
    run_line(f"{command} {moved} --save runs/{name} --metrics-file ours.jsonl")
    ours, theirs = read_metrics(Path("ours.jsonl")), read_metrics(Path(f"runs/{name}.jsonl"))
    assert column(ours, "step") == [3, 4, 5] and set(theirs[0]) <= set(ours[0])
    tolerance = 2e-3 if "adam8bit" in command else 1e-4  # 8 bits round otherwise on another processor
    for key in (key for key in theirs[0] if not key.endswith(MEASUREMENTS)):
        assert column(ours, key) == pytest.approx(column(theirs, key), rel=tolerance, abs=1e-5), key
    assert "other samples" not in capfd.readouterr().out


@pytest.mark.quick
@pytest.mark.parametrize("version", RELEASES)
def test_a_stored_corpus_has_the_bytes_that_preprocessing_writes_today(version, tmp_path, monkeypatch, capsys):
    enter_copy(version, tmp_path, monkeypatch)
    stored = {path: path.read_bytes() for ending in ("bin", "idx") for path in Path().glob(f"corpus*.{ending}")}
    run("inspect-data", "--data-path corpus_source_document --tokenizer larger --document 0")
    assert "Their vocabularies differ, with 97 and 98 tokens" in capsys.readouterr().out  # which the sidecar tells
    for path in stored:
        path.unlink()
    for command in CORPORA:
        run_line(command)
    assert len(stored) == 6 and {path: path.read_bytes() for path in stored} == stored


@pytest.mark.quick
def test_the_current_release_has_stored_every_key_that_it_writes(tmp_path, monkeypatch):
    enter_copy(CURRENT, tmp_path, monkeypatch)
    run_line(f"{COMMANDS[CURRENT, 'dpo']} --save again --exit-interval {STORED_STEP}")
    ours, stored = (read_index(step_folder(Path(folder), STORED_STEP)) for folder in ("again", "runs/dpo"))
    for section in ("model", "state", "tensors", "files"):
        assert ours[section].keys() == stored[section].keys(), "raise the version, and store the new release"
