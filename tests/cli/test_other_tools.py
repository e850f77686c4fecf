"""The conventions of Weights & Biases and older token files, and text that could mislead."""

import shutil
import struct

import pytest

from megatron_lite.data.indexed.dataset import HEADER, IndexedDataset
from tests.commands import SMALL, pretrain, read_metrics, run
from tests.data.corpora import numbered_documents, write_corpus, write_word_tokenizer


def test_a_wandb_run_belongs_to_the_checkpoints_and_not_to_their_path(tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    flags = f"{SMALL} --mock-data --vocab-size 50 --train-iters 2 --exit-interval 1 --save {tmp_path}/run"

    def run_id(name):
        (tmp_path / name).mkdir()
        pretrain(f"{flags} --wandb-project test --wandb-offline --wandb-save-dir {tmp_path / name}")
        return next((tmp_path / name).rglob("run-*.wandb")).name

    first, resumed = run_id("first"), run_id("resumed")
    shutil.rmtree(tmp_path / "run")
    assert first == resumed != run_id("unrelated")


def test_an_index_that_never_closed_a_document_opens(tmp_path):
    index = tmp_path / "old.idx"
    write_corpus(tmp_path / "old", numbered_documents([3, 4]))
    content = index.read_bytes()
    index.write_bytes(content[: HEADER.size - 8] + struct.pack("<Q", 1) + content[HEADER.size : -16])
    assert IndexedDataset(tmp_path / "old").boundaries().tolist() == [0, 2]


def test_quotes_that_join_rows_are_noted(tmp_path, capsys):
    (tmp_path / "in.tsv").write_text('text\tn\n"a\t1\nb\t2\nc"\t3\n')
    write_word_tokenizer(tmp_path)
    run("preprocess", f"--input {tmp_path}/in.tsv --tokenizer {tmp_path} --output-prefix {tmp_path}/c --workers 1")
    assert "--no-csv-quotes" in "".join(capsys.readouterr())


def test_a_document_cannot_drive_the_terminal(tmp_path, capsys):
    write_word_tokenizer(tmp_path, {"<unk>": 0, "\x1b[2J": 1})
    run("inspect-data", f"--data-path {write_corpus(tmp_path / 'c', [[1]])} --tokenizer {tmp_path} --document 0")
    assert capsys.readouterr().out.splitlines()[-1] == r"\x1b[2J"


def test_a_step_is_shown_from_the_runs_own_file(tmp_path, capsys):
    prefix = write_corpus(tmp_path / "c", numbered_documents([7] * 20))
    order = f"--data-path {prefix} --seq-length 4 --global-batch-size 4 --seed 5 --split 1"
    run("inspect-data", f"{order} --step 3 --ids")
    expected = capsys.readouterr().out
    words = f"{order} --model tiny --lr 1e-3 --tp 2 --train-iters 9".split()
    (tmp_path / "run.yaml").write_text("".join(f"{k[2:]}: {v}\n" for k, v in zip(words[::2], words[1::2], strict=True)))
    run("inspect-data", f"--config {tmp_path}/run.yaml --step 3 --ids")
    assert capsys.readouterr().out == expected and "sample 8" in expected


def test_a_blends_loss_is_the_mean_of_its_sources(tmp_path):
    first, second = (
        write_corpus(tmp_path / name, numbered_documents([9] * 40, at)) for name, at in (("a", 0), ("b", 400))
    )
    flags = f"{SMALL} --vocab-size 800 --data-path 1 {first} 1 {second} --split 1,1 --train-iters 1"
    pretrain(flags, tmp_path / "metrics")
    (row,) = read_metrics(tmp_path / "metrics", "valid_loss")
    assert row["valid_loss"] == pytest.approx((row["valid_loss/a"] + row["valid_loss/b"]) / 2)
