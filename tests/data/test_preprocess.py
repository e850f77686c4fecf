"""From JSON Lines to token files."""

import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_lite.config.preprocess import PreprocessConfig
from megatron_lite.data.indexed.meta import read_meta
from megatron_lite.data.indexed.preprocess import preprocess
from megatron_lite.data.pretrain.builtin_sample import SAMPLE_VOCAB_SIZE, build_sample
from megatron_lite.data.tokenizers.tokenizer import load_tokenizer
from megatron_lite.utils.errors import UserError
from tests.data.corpora import WORDS, corpus_bytes, read_corpus, write_dataset, write_texts, write_word_tokenizer

TOOL = Path(__file__).parents[2] / "tools" / "preprocess_data.py"


@pytest.fixture
def run(tmp_path):
    defaults = {"tokenizer": str(write_word_tokenizer(tmp_path / "words")), "output_prefix": str(tmp_path / "out/c")}

    def run(*inputs, notify=lambda notice: None, **flags):
        return preprocess(PreprocessConfig(input=tuple(map(str, inputs)), **defaults | flags), notify=notify)

    return run


@pytest.mark.parametrize(
    ("append_eod", "add_bos", "expected"),
    [
        (False, False, [[2, 3, 4], [2], [3, 4]]),
        (True, False, [[2, 3, 4, 1], [2, 1], [3, 4, 1]]),
        (True, True, [[5, 2, 3, 4, 1], [5, 2, 1], [5, 3, 4, 1]]),
    ],
)
@pytest.mark.quick
def test_lengths_include_special_tokens_and_empty_texts_are_counted(run, tmp_path, append_eod, add_bos, expected):
    texts = write_texts(tmp_path / "in.jsonl", ["a b c", "", "a", " ", "b c"])
    tokenizer = write_word_tokenizer(tmp_path / "chosen", add_bos=add_bos)
    (output,) = run(texts, append_eod=append_eod, tokenizer=str(tokenizer))
    assert read_corpus(tmp_path / "out/c_text_document") == expected
    assert (output.documents, output.tokens, output.skipped) == (3, sum(map(len, expected)), 2)


def test_a_missing_eos_is_refused_before_anything_is_written(run, tmp_path):
    tokenizer = write_word_tokenizer(tmp_path / "plain", {"<unk>": 0, "a": 1})
    with pytest.raises(UserError, match="--append-eod needs an end-of-sequence"):
        run(write_texts(tmp_path / "in.jsonl", ["a"]), tokenizer=str(tokenizer), append_eod=True)
    assert not (tmp_path / "out").exists()


def test_workers_do_not_change_the_bytes(run, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_lite.data.indexed.preprocess._BATCH_RECORDS", 7)
    rng = random.Random(0)
    documents = [rng.choices("abc", k=rng.randint(1, 200)) for _ in range(300)]
    texts = write_texts(tmp_path / "in.jsonl", map(" ".join, documents))
    one, two, four = (corpus_bytes(run(texts, workers=workers)[0].prefix) for workers in (1, 2, 4))
    assert one == two == four
    assert read_corpus(tmp_path / "out/c_text_document") == [[WORDS[word] for word in words] for words in documents]


def test_each_key_gets_its_own_files(run, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"title": "a", "body": "b c"}\n{"title": "", "body": "c"}\n')
    run(tmp_path / "in.jsonl", json_keys=("title", "body"))
    assert read_corpus(tmp_path / "out/c_title_document") == [[2]]
    assert read_corpus(tmp_path / "out/c_body_document") == [[3, 4], [4]]


def test_bad_paths(run, tmp_path):
    texts = write_texts(tmp_path / "in.jsonl", ["a"])
    with pytest.raises(UserError, match="there is no such file or folder"):
        run(tmp_path / "absent*.jsonl")
    with pytest.raises(UserError, match="Cannot write"):
        run(texts, output_prefix=str(texts / "c"))


def run_tool(folder, lines):
    """With Megatron's spelling of the flags, a pipe as input, and a torch that cannot be imported."""
    (folder / "torch.py").write_text("raise SystemExit('torch was imported')")
    tokenizer = [
        "--tokenizer-type",
        "HuggingFaceTokenizer",
        "--tokenizer_model",
        write_word_tokenizer(folder / "words"),
    ]
    command = [
        sys.executable,
        TOOL,
        "--input",
        "-",
        "--output-prefix",
        folder / "c",
        "--append-eod",
        *tokenizer,
    ]
    path = os.pathsep.join([str(folder), str(TOOL.parents[1])])
    return subprocess.run(command, input=lines, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})


def test_the_tool_runs_without_torch(tmp_path):
    result = run_tool(tmp_path, '{"text": "a b"}\n{"text": ""}\n')
    assert (result.returncode, result.stderr) == (0, "")
    assert "1 documents, 3 tokens, 1 empty texts skipped" in result.stdout
    assert read_corpus(tmp_path / "c_text_document") == [[2, 3, 1]]


def test_the_tool_fails_with_one_message(tmp_path):
    result = run_tool(tmp_path, "plain text\n")
    (message,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert message.startswith("error: standard input, line 1 is not valid JSON")


def test_the_builtin_sample_is_the_same_every_time(tmp_path):
    (prefix, tokenizer_path), (again, _) = build_sample(tmp_path / "1"), build_sample(tmp_path / "2")
    tokenizer, documents = load_tokenizer(tokenizer_path), read_corpus(prefix)
    assert corpus_bytes(prefix) == corpus_bytes(again)
    assert tokenizer.vocab_size == SAMPLE_VOCAB_SIZE
    assert {document[-1] for document in documents} == {tokenizer.eos_id}
    assert sum(map(len, documents)) > 50_000


@pytest.mark.parametrize("flag", [{"add_special_tokens": False}, {"tokenizer_hf_no_include_special_tokens": True}])
def test_special_tokens_can_be_turned_off(run, tmp_path, flag):
    tokenizer = write_word_tokenizer(tmp_path / "chosen", add_bos=True)
    (output,) = run(write_texts(tmp_path / "in.jsonl", ["a b", "", "c"]), tokenizer=str(tokenizer), **flag)
    assert read_corpus(output.prefix) == [[2, 3], [4]]


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "0 empty records"), ('{"text": ""}', "1 empty records"), ('{"body": "a"}', "1 bad ones.*Keys found: 'body'")],
)
def test_a_run_without_text_fails_and_leaves_nothing(run, tmp_path, content, message):
    (tmp_path / "in.jsonl").write_text(content)
    with pytest.raises(UserError, match=f"no text under the key 'text'.*{message}"):
        run(tmp_path / "in.jsonl", skip_bad_records=True)
    assert os.listdir(tmp_path / "out") == []


def test_the_sidecar_describes_only_the_files_that_it_was_written_with(run, tmp_path):
    texts = write_texts(tmp_path / "in.jsonl", ["a"])
    assert read_meta(run(texts)[0].prefix).eod_id is None
    prefix = run(texts, append_eod=True)[0].prefix
    assert (read_meta(prefix).eod_id, read_meta(prefix).tokenizer.vocab_size) == (1, 6)
    Path(f"{prefix}.bin").write_bytes(b"another program's")
    assert read_meta(prefix) is None
    Path(f"{prefix}.meta").write_text("[")
    with pytest.raises(UserError, match="Delete it"):
        read_meta(prefix)


def test_two_runs_cannot_write_the_same_files(run, tmp_path):
    with write_dataset(tmp_path / "out/c_text_document", 10) as builder:
        builder.add([[7]])
        builder.flush()
        with pytest.raises(UserError, match="Another run is writing"):
            run(write_texts(tmp_path / "in.jsonl", ["a"]))
    assert read_corpus(tmp_path / "out/c_text_document") == [[7]]


# It dies with the twelfth batch written, but before its resume point is saved.
_KILLED_RUN = """
import os, sys
from megatron_lite.cli.commands import run_command
from megatron_lite.data.indexed import preprocess
from megatron_lite.data.indexed.resume_point import ResumePoint
preprocess._BATCH_RECORDS, preprocess._RESUME_POINT_SECONDS = 3, 0
save, number = ResumePoint.save, int(sys.argv[1])
ResumePoint.save = lambda *given: os.kill(os.getpid(), number) if given[2][0].documents == 36 else save(*given)
run_command("preprocess", sys.argv[2:])
"""


@pytest.mark.parametrize(
    ("stop", "change", "notice"),
    [
        (signal.SIGKILL, None, "after its first 33 documents"),
        (signal.SIGTERM, "later file", "after its first 33 documents"),
        (signal.SIGKILL, "earlier file", "Starting afresh"),
        (signal.SIGKILL, "flag", "Starting afresh"),
        (signal.SIGKILL, "lost tokens", "Starting afresh"),
    ],
)
def test_a_killed_run_spares_the_older_output_and_resumes(run, tmp_path, stop, change, notice):
    rng, keys = random.Random(0), ("text", "title")
    inputs = [tmp_path / f"{number}.jsonl" for number in range(3)]
    for path in inputs:
        records = ({key: " ".join(rng.choices("abc", k=rng.randint(1, 9))) for key in keys} for _ in range(20))
        path.write_text("\n".join(map(json.dumps, records)))
    older = corpus_bytes(run(inputs[0])[0].prefix)
    flags = ["--input", *inputs, "--json-keys", *keys, "--output-prefix", tmp_path / "out/c"]
    command = [sys.executable, "-c", _KILLED_RUN, str(stop.value), *flags, "--tokenizer", tmp_path / "words"]
    assert subprocess.run(command, cwd=TOOL.parents[1]).returncode in (-9, 130)
    assert corpus_bytes(tmp_path / "out/c_text_document") == older
    assert not list(tmp_path.glob("out/c_title*"))

    if change in ("earlier file", "later file"):
        inputs[2 * (change == "later file")].write_text('{"text": "a", "title": ""}')
    if change == "lost tokens":
        (tmp_path / "out/.c_title_document.partial/draft.bin").write_bytes(b"")
    notices, settings = [], {"json_keys": keys, "append_eod": change == "flag"}
    resumed = run(*inputs, notify=notices.append, workers=3, **settings)
    assert notice in notices[0]
    for ours, fresh in zip(resumed, run(*inputs, output_prefix=str(tmp_path / "fresh"), **settings), strict=True):
        assert corpus_bytes(ours.prefix) == corpus_bytes(fresh.prefix)
        assert (ours.documents, ours.tokens, ours.skipped) == (fresh.documents, fresh.tokens, fresh.skipped)
    assert not list(tmp_path.glob("out/.*"))
