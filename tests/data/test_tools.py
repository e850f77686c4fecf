"""The commands that merge and inspect token files."""

import os
import re
import shlex
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_lite.cli.commands import run_command
from megatron_lite.config.data import DataConfig
from megatron_lite.data.indexed.dataset import IndexedDataset
from megatron_lite.data.indexed.meta import read_meta
from megatron_lite.data.pretrain.splits import open_datasets
from tests.data.corpora import corpus_bytes, many_words, numbered_documents, read_corpus, tokenize, write_corpus

ROOT = Path(__file__).parents[2]
TEXTS = ["a b", "c", "b b b a", "c a", "a"]


@pytest.fixture
def tool(capsys):
    def run(command, flags):
        run_command(command, shlex.split(flags))
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("names", ["{0}/1 {0}/2", "{0}", "{0}/*", "{1}.bin {1}.idx {1}.meta {0}/2_text_document.idx"])
def test_merging_equals_preprocessing_everything(tool, tmp_path, names):
    first, _ = tokenize(tmp_path / "parts", "1", TEXTS[:2]), tokenize(tmp_path / "parts", "2", TEXTS[2:])
    said = tool("merge", f"--input {names.format(tmp_path / 'parts', first)} --output-prefix {tmp_path}/merged")
    assert "2 corpora: 5 documents, 15 tokens" in said
    assert corpus_bytes(tmp_path / "merged") == corpus_bytes(tokenize(tmp_path, "all", TEXTS))
    assert read_meta(tmp_path / "merged") == read_meta(first)


def test_merging_widens_mixed_token_types(tool, tmp_path):
    narrow, wide = write_corpus(tmp_path / "a", [[1, 59_999]]), write_corpus(tmp_path / "b", [[70_000]], 70_001)
    assert "holds int32" in tool("merge", f"--input {narrow} {wide} {narrow} --output-prefix {tmp_path}/c")
    assert read_corpus(tmp_path / "c") == [[1, 59_999], [70_000], [1, 59_999]]


def test_merging_refuses_other_tokenizers_and_its_own_output(tool, tmp_path):
    one, other = tokenize(tmp_path, "1", TEXTS, many_words("v")), tokenize(tmp_path, "2", TEXTS, many_words("w"))
    with pytest.raises(SystemExit, match="'w985' in the first and 'v985' in the second"):
        tool("merge", f"--input {one} {other} --output-prefix {tmp_path}/c")
    with pytest.raises(SystemExit, match="is also an input"):
        tool("merge", f"--input {tmp_path} --output-prefix {one}")


def test_counts_and_histogram(tool, tmp_path):
    said = " ".join(tool("inspect-data", f"--data-path {tokenize(tmp_path, 'c', TEXTS)}").split())
    assert "documents 5 tokens 15 of type uint16, with ids from 1 to 4" in said
    assert "last token 1 in 5 of the documents lengths shortest 2, median 3, mean 3.0, longest 5" in said
    assert said.endswith(f"2 to 3 4 {'#' * 40} 4 to 7 1 {'#' * 10}")


@pytest.mark.parametrize(
    ("extension", "offset", "patch", "message"),
    [("bin", 4, struct.pack("<H", 6), "token id 6"), ("idx", 102, b"\4", "boundaries are out of order")],
)
def test_the_check_finds_damage(tool, tmp_path, extension, offset, patch, message):
    prefix = tokenize(tmp_path, "c", TEXTS)
    with open(f"{prefix}.{extension}", "r+b") as file:
        file.seek(offset)
        file.write(patch)
    assert len(IndexedDataset(prefix)) == 5
    with pytest.raises(SystemExit, match=message):
        tool("inspect-data", f"--data-path {prefix}")


def test_a_document_is_decoded_with_the_recorded_tokenizer(tool, tmp_path):
    flags = f"--data-path {tokenize(tmp_path, 'c', TEXTS)} --document"
    assert tool("inspect-data", f"{flags} 2") == "b b b a<EOS>\n"
    with pytest.raises(SystemExit, match="has 5, counted from 0"):
        tool("inspect-data", f"{flags} 5")
    (tmp_path / "c_text_document.meta").unlink()
    assert tool("inspect-data", f"{flags} 2 --ids") == "3 3 3 2 1\n"
    with pytest.raises(SystemExit, match="Give --tokenizer"):
        tool("inspect-data", f"{flags} 2")


@pytest.mark.parametrize("order", ["native", "megatron"])
def test_a_step_shows_the_samples_that_training_reads(tool, tmp_path, order):
    prefix = write_corpus(tmp_path / "c", numbered_documents([7] * 20))
    run = "--seq-length 4 --global-batch-size 4 --rampup-batch-size 2 2 4 --train-iters 30 --seed 5 --split 1"
    said = tool("inspect-data", f"--data-path {prefix} --data-order {order} {run} --step 3 --ids")
    config = DataConfig(data_path=(prefix,), split="1", data_order=order)
    expected = open_datasets(config, 4, 1000, 5, train_samples=2 + 2 + 28 * 4).train.batch(range(4, 8))["tokens"]
    assert [list(map(int, row.split()[:-1])) for row in re.findall(r"^\d.*", said, re.M)] == expected.tolist()


def test_the_tools_run_without_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    merge = ["merge_datasets.py", "--input", tokenize(tmp_path, "c", TEXTS), "--output-prefix", tmp_path / "m"]
    for script, *flags in (merge, ["inspect_data.py", "--data-path", tmp_path / "m", "--document", "1"]):
        said = subprocess.check_output([sys.executable, ROOT / "tools" / script, *flags], env=environment, text=True)
    assert said == "c<EOS>\n"
