"""From JSON Lines to token files."""

import gzip
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_lite.config.preprocess import PreprocessConfig
from megatron_lite.data.builtin_sample import SAMPLE_VOCAB_SIZE, build_sample
from megatron_lite.data.preprocess import preprocess
from megatron_lite.data.readers import read_records
from megatron_lite.data.tokenizer import load_tokenizer
from megatron_lite.errors import UserError
from tests.data.corpora import WORDS, corpus_bytes, read_corpus, write_texts, write_word_tokenizer

TOOL = Path(__file__).parents[2] / "tools" / "preprocess_data.py"


@pytest.fixture
def run(tmp_path):
    defaults = {"tokenizer": str(write_word_tokenizer(tmp_path / "words")), "output_prefix": str(tmp_path / "out/c")}
    return lambda *inputs, **flags: preprocess(PreprocessConfig(input=tuple(map(str, inputs)), **defaults | flags))


@pytest.mark.parametrize(
    ("append_eod", "add_bos", "expected"),
    [
        (False, False, [[2, 3, 4], [2], [3, 4]]),
        (True, False, [[2, 3, 4, 1], [2, 1], [3, 4, 1]]),
        (True, True, [[5, 2, 3, 4, 1], [5, 2, 1], [5, 3, 4, 1]]),
    ],
)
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
    monkeypatch.setattr("megatron_lite.data.preprocess._BATCH_RECORDS", 7)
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


def test_files_folders_and_globs_keep_their_order(run, tmp_path):
    for name, text in {"2/x.jsonl": "b", "1.json": "a", ".hidden.jsonl": "c", "notes.md": "c"}.items():
        write_texts(tmp_path / "in" / name, [text])
    (output,) = run(write_texts(tmp_path / "z[1].txt", ["c c"]), tmp_path / "in", tmp_path / "in/**/*.json*")
    assert read_corpus(output.prefix) == [[4, 4], [2], [3], [2], [3]]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n \n", "\n\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_read_exactly_however_it_was_saved(tmp_path, encoding, newline):
    lines = ['{"text": " caf\u00e9\u2028\u00a0e\u0301 "}', '{"score": NaN, "text": "\\ud83d\\ude00\\r\\n"}']
    (tmp_path / "in.jsonl").write_bytes(newline.join(lines).encode(encoding))
    texts = [record.text("text", "--json-keys") for record in read_records(tmp_path / "in.jsonl")]
    assert texts == [" caf\u00e9\u2028\u00a0e\u0301 ", "\U0001f600\r\n"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.jsonl", b'{"text": "a"}\n{"text": "b', "line 2 is not valid JSON"),
        ("in.jsonl", b'{"text": "a"}\n\n{"body": "b"}', "line 3 has no key 'text'. Keys found: 'body'"),
        ("in.jsonl", b'{"text": null}', "line 1: 'text' holds null"),
        ("in.jsonl", b'{"text": "caf\xe9"}', "line 1 is not valid UTF-8"),
        ("in.jsonl", b'{"text": "\\ud83d"}', "half of a surrogate pair"),
        ("in.jsonl", b'{"text": ""}', "no text under the key 'text'"),
        ("in.jsonl", b"", "no text under the key 'text'"),
        ("in.json", b'[{"text": "a"}]', "line 1 is not a JSON object"),
        ("in.csv", b"id,text\n1,a\n", "must be JSON Lines"),
        ("in.parquet", b"PAR1", "is a .parquet file"),
        ("in.jsonl.gz", gzip.compress(b'{"text": "a"}', mtime=0), "is a .gz file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_leaves_no_output(run, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        run(tmp_path / name)
    assert not list(tmp_path.glob("out/*"))


def test_an_unreadable_format_is_refused_before_the_first_file_is_read(run, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/1.jsonl").write_text("never reached")
    (tmp_path / "in/2.jsonl.gz").touch()
    with pytest.raises(UserError, match=r"2\.jsonl\.gz is a \.gz file"):
        run(tmp_path / "in")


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
        "/dev/stdin",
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
    assert message.startswith("error: /dev/stdin, line 1 is not valid JSON")


def test_the_builtin_sample_is_the_same_every_time(tmp_path):
    (prefix, tokenizer_path), (again, _) = build_sample(tmp_path / "1"), build_sample(tmp_path / "2")
    tokenizer, documents = load_tokenizer(tokenizer_path), read_corpus(prefix)
    assert corpus_bytes(prefix) == corpus_bytes(again)
    assert tokenizer.vocab_size == SAMPLE_VOCAB_SIZE
    assert {document[-1] for document in documents} == {tokenizer.eos_id}
    assert sum(map(len, documents)) > 50_000
