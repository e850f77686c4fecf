"""Every format, written by its usual library and saved in the ways that people save it, gives the same texts."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.config.reading import ReadingConfig
from megatron_lite.data.readers.reader import RecordReader
from megatron_lite.utils.errors import UserError
from tests.data.corpora import seeded, write_texts

COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}
awkward = st.text(st.sampled_from("ab ,;|\t\"'\\{}[]:\u00e9\u2028\x85\U0001f600"), max_size=12)
line = awkward.map(lambda text: f"{text}x")
paragraph = st.lists(line, min_size=1, max_size=3).map("\n".join)
savings = st.tuples(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "\n", "\n \n\n"]),
    st.sampled_from(list(COMPRESSORS)),
    st.sampled_from([str.lower, str.upper]),
)


def open_reader(*names, keys=("text",), **flags):
    return RecordReader(list(map(str, names)), "--input", keys, "--json-keys", ReadingConfig(**flags))


def read(*names, **flags):
    return [text for (text,) in open_reader(*names, **flags).texts()]


def save(factory, name, content, saving):
    """Compressed in two parts, as parallel compressors and `cat` leave it."""
    encoding, newline, ending, compression, case = saving
    raw = (content.removesuffix("\n") + ending).replace("\n", newline).encode(encoding)
    path = factory.mktemp("saved") / case(name + compression)
    path.write_bytes(b"".join(map(COMPRESSORS[compression], (raw[:3], raw[3:]))))
    return path


@seeded
@given(
    st.lists(awkward | paragraph), st.sampled_from(["lines", "array", "indented", "objects"]), st.booleans(), savings
)
def test_json(tmp_path_factory, texts, layout, escape, saving):
    records = [{"score": [float("-inf"), None, -1.5e-7], "text": text} for text in texts]
    indent = 1 if layout in ("indented", "objects") else None
    values = records if layout in ("lines", "objects") else [records]
    content = "\n\n".join(json.dumps(value, indent=indent, ensure_ascii=escape) for value in values)
    with mock.patch("megatron_lite.data.readers.json_records._CHUNK_CHARACTERS", 5):
        assert read(save(tmp_path_factory, "in.json", f"\n{content}", saving)) == texts


@seeded
@given(
    st.lists(st.tuples(paragraph, awkward)),
    st.sampled_from(",;\t|"),
    st.sampled_from(["", "Export of May\n\n", "sep=;\n", "Author,me\n,,\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    savings,
)
def test_tables(tmp_path_factory, rows, delimiter, title, quoting, saving):
    content = io.StringIO()
    writer = csv.writer(content, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writerows([("Text ", "id", "summary"), *((text, 7, summary) for text, summary in rows)])
    path = save(tmp_path_factory, "in.tsv" if delimiter == "\t" else "in.csv", title + content.getvalue(), saving)
    reader = open_reader(path, keys=("text", "summary"))
    assert list(map(tuple, reader.texts())) == rows
    assert len(reader.notices()) == bool(title)


@seeded
@given(st.lists(paragraph, min_size=1), savings)
def test_plain_text(tmp_path_factory, paragraphs, saving):
    whole = "\n \n\n".join(paragraphs)
    path = save(tmp_path_factory, "in.txt", f"\n{whole}", saving)
    assert read(path) == [whole]
    assert read(path, text_unit="paragraph") == paragraphs
    assert read(path, text_unit="line") == "\n".join(paragraphs).split("\n")


@seeded
@given(st.lists(st.text(), min_size=1))
def test_parquet(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("parquet") / "in.PARQUET"
    pyarrow.parquet.write_table(pyarrow.table({"id": range(len(texts)), "text": texts}), path, row_group_size=3)
    assert read(path) == texts


@seeded
@given(st.sampled_from(["jsonl", "csv", "txt", "json.gz"]), st.data())
def test_any_damage_gives_texts_or_a_message(tmp_path_factory, extension, data):
    sample = {"jsonl": b'{"text": "a"}\n' * 3, "csv": b'id,text\n1,"a"\n2,b\n', "txt": b"a\n\nb\n"}
    content = bytearray(sample.get(extension) or gzip.compress(b'[{"text": "a"}, {"text": "b"}]', mtime=0))
    start = data.draw(st.integers(0, len(content)))
    content[start : start + data.draw(st.integers(0, 30))] = data.draw(st.binary(max_size=4))
    path = tmp_path_factory.mktemp("damaged") / f"in.{extension}"
    path.write_bytes(content)
    try:
        assert all(text.encode().decode() == text for text in read(path))
    except UserError as error:
        assert path.name in str(error)


@pytest.mark.parametrize(
    ("name", "content", "flags", "expected"),
    [
        ("in.jsonl", b'{"text": "a"}\n\xef\xbb\xbf{"text": "\\r\\n"}', {}, ["a", "\r\n"]),
        ("in.jsonl", b'{"text": "a", "tree": ' + b"[" * 900 + b"]" * 900 + b"}", {}, ["a"]),
        ("in.jsonl", gzip.compress(b'{"text": "a"}'), {}, ["a"]),
        ("in.csv", b'id, text\n1, "a, b"\n,\nid, text\n2, c,\n', {}, ["a, b", "c"]),
        ("in.csv", b"text\na;b\ntext\n", {}, ["a;b", "text"]),
        ("in.csv", b"text\na,b\n", {"csv_delimiter": ";"}, ["a,b"]),
        ("in.csv", b"text\ncaf\xe9", {"input_encoding": "cp1252"}, ["caf\u00e9"]),
        ("in.tsv", b'text\tid\n"a" b\t1\n', {"csv_quotes": False}, ['"a" b']),
        ("in.py", b"  a\n", {"input_format": "text"}, ["  a"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.quick
def test_special_cases(tmp_path, name, content, flags, expected):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name, **flags) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.jsonl", b'\n{"text": "a"}\n{"text": "b', "line 3 is not valid JSON"),
        ("in.jsonl", b'{"text": "a"}\n\n{"body": "b"}', "line 3 has no key 'text'. Keys found: 'body'"),
        ("in.jsonl", b'{"text": null}', "line 1: 'text' holds null"),
        ("in.jsonl", b'{"text": "caf\xe9"}', "line 1 is not valid UTF-8"),
        ("in.jsonl", b'{"text": "\\ud83d"}', "half of a surrogate pair"),
        ("in.jsonl", b'{"text": ' + b"[" * 10**6, "line 1 is nested deeper"),
        ("in.json", b"[" * 10**6, "line 1 is nested deeper"),
        ("in.json", b'[{"text": "a"},\n 3]', "line 2, record 2 is not a JSON object"),
        ("in.json", b'[{"text": "a"},\n{\n"text": a}]', "line 3 is not valid JSON"),
        ("in.json", b'[{"text": "a"}', "cut short"),
        ("in.csv", b"Title\nid;body\n1;a\n", "Line 2 has 'id', 'body'"),
        ("in.csv", b'id,text\n1,"a\nb"\n2,c,d\n', "line 4 has 3 cells"),
        ("in.csv", b'id,text\n1,"a\n2,b\n', "line 2 is not a valid row"),
        ("in.csv", b"id,text\n1\n", "line 2 has no key 'text'"),
        ("in.csv", b"text,text\na,b\n", "several columns"),
        ("in.csv", b"Text\nid,text\n1,a\n", "either line 1 or line 2"),
        ("in.txt", b"\ncaf\xe9", "line 2 is not valid UTF-8"),
        ("in.dat", b"plain words", "see --input-format"),
        ("in.dat", b"PAR1\x15\0", "is Parquet"),
        ("in.parquet", b"PAR1", "as Parquet"),
        ("in.tar.gz", b"", "is a .tar file"),
        *((f"in{end}", pack(b'{"text": "a"}')[:-3], "cut short") for end, pack in COMPRESSORS.items() if end),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as raised:
        read(tmp_path / name)
    assert name in str(raised.value)


def test_parquet_faults(tmp_path, monkeypatch):
    path = tmp_path / "in.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"body": ["a"] * 300 + [None]}), path)
    with pytest.raises(UserError, match=r"no column 'text'\. Columns found: 'body'"):
        read(path)
    with pytest.raises(UserError, match="row 301: 'body' holds null"):
        read(path, keys=("body",))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match=r"pip install 'megatron_lite\[parquet\]'"):
        open_reader(path)


@pytest.mark.parametrize(
    ("name", "template", "can_skip"),
    [
        ("in.jsonl", '{"text": "%s"}\n{"text": "b"}', True),
        ("in.txt", "%s\nmore\n\nb", True),
        ("in.json", '[{"text": "%s"}]', False),
        ("in.csv", "text\n%s\n", False),
    ],
)
def test_a_record_beyond_the_limit(tmp_path, monkeypatch, name, template, can_skip):
    for module in ("record", "streams", "json_records", "plain_text", "delimited"):
        monkeypatch.setattr(f"megatron_lite.data.readers.{module}.MAX_RECORD_CHARACTERS", 100)
    monkeypatch.setattr("megatron_lite.data.readers.json_records._CHUNK_CHARACTERS", 20)
    (tmp_path / name).write_text(template % ("a" * 1000))
    with pytest.raises(UserError, match="longer than the limit of 100 characters"):
        read(tmp_path / name)
    if can_skip:
        assert read(tmp_path / name, skip_bad_records=True, text_unit="paragraph") == ["b"]


def test_skipped_records_are_counted_and_a_cursor_passes_over_them(tmp_path):
    (tmp_path / "1.jsonl").write_text('{"text": "a"}\nnonsense\n{"text": "b"}\n')
    (tmp_path / "2.csv").write_text("text\nc\nd,e\nf\n")
    reader = open_reader(tmp_path / "1.jsonl", tmp_path / "2.csv", skip_bad_records=True)
    cursors = {text: reader.cursor for (text,) in reader.texts()}
    total, first, second = reader.notices()
    assert (list(cursors), total) == (list("abcf"), "Skipped 2 bad records.")
    assert "1.jsonl, line 2" in first and "2.csv, line 3" in second
    for done, cursor in enumerate(cursors.values(), 1):
        assert [text for (text,) in reader.texts(cursor)] == list(cursors)[done:]
        assert reader.cursor.bad == 2


def test_files_folders_and_globs_keep_their_order(tmp_path):
    for name, text in {"2/x.jsonl": "b", "1.json": "a", ".hidden.jsonl": "c", "notes.md": "c"}.items():
        write_texts(tmp_path / "in" / name, [text])
    first = write_texts(tmp_path / "z[1].data", ["z"])
    assert read(first, tmp_path / "in", tmp_path / "in/**/*.json*") == list("zabab")
    (tmp_path / "in/LICENSE.txt").write_text("terms")
    with pytest.raises(UserError, match=r"mixes formats.*--input-format json or text"):
        read(tmp_path / "in")
    assert read(tmp_path / "in", input_format="jsonl") == ["a", "b"]
    (tmp_path / "in/3.zip").touch()
    with pytest.raises(UserError, match=r"3\.zip is a \.zip file"):
        open_reader(tmp_path / "in", input_format="jsonl")
