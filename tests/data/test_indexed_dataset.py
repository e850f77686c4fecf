"""The .bin and .idx format, with megatron-core as the reference."""

import struct
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.data import _native
from megatron_lite.data.indexed.dataset import IndexedDataset, find_prefix
from megatron_lite.data.indexed.merge import merge
from megatron_lite.data.pretrain.packed_samples import PackedSamples
from megatron_lite.data.pretrain.sample_index import SampleIndex, Shuffle
from megatron_lite.utils.errors import UserError
from tests.data.corpora import corpus_bytes, read_corpus, write_corpus, write_dataset

DOCUMENTS = [[1, 2, 3], [4], [5, 6]]


@pytest.fixture(scope="module")
def megatron():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the GPU libraries that it lacks
        from megatron.core.datasets import indexed_dataset
    return indexed_dataset


def write_with_megatron(megatron, prefix, documents, dtype, multimodal=False):
    """Each document is a list of sequences."""
    builder = megatron.IndexedDatasetBuilder(f"{prefix}.bin", dtype, multimodal)
    for sequences in documents:
        tokens = [token for sequence in sequences for token in sequence]
        builder.add_document(tokens, [len(sequence) for sequence in sequences], [0] * len(sequences))
    builder.finalize(f"{prefix}.idx")


@pytest.mark.parametrize("vocab_size", [100, 65_499, 65_500, 128_256])
@settings(derandomize=True, deadline=None, max_examples=15)
@given(data=st.data())
def test_files_equal_megatrons_and_each_side_reads_the_other(megatron, tmp_path_factory, vocab_size, data):
    document = st.lists(st.integers(0, vocab_size - 1), min_size=1, max_size=9)
    documents = [*data.draw(st.lists(document, max_size=9)), [vocab_size - 1]]
    folder = tmp_path_factory.mktemp("pair")
    ours, theirs = write_corpus(folder / "ours", documents, vocab_size), folder / "theirs"
    write_with_megatron(megatron, theirs, [[ids] for ids in documents], megatron.DType.optimal_dtype(vocab_size))

    assert corpus_bytes(ours) == corpus_bytes(theirs)
    assert read_corpus(theirs) == documents
    read_by_megatron = megatron.IndexedDataset(ours)
    assert [read_by_megatron[number].tolist() for number in range(len(read_by_megatron))] == documents


@pytest.mark.parametrize("multimodal", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
def test_reads_every_integer_type_and_documents_of_several_sequences(megatron, tmp_path, dtype, multimodal):
    write_with_megatron(megatron, tmp_path / "c", [DOCUMENTS[:2], [], DOCUMENTS[2:]], dtype, multimodal)
    assert read_corpus(tmp_path / "c") == DOCUMENTS
    samples = PackedSamples(IndexedDataset(tmp_path / "c"), range(3), seq_length=5, vocab_size=7, seed=None)
    assert samples.batch([0])["labels"].tolist() == [[2, 3, 4, 5, 6]]


def test_files_larger_than_the_write_buffer(tmp_path):
    documents = np.random.default_rng(0).integers(0, 60_000, (70_000, 9)).tolist()
    assert read_corpus(write_corpus(tmp_path / "c", documents)) == documents


def test_offsets_beyond_32_bits(tmp_path):
    length = 1 << 30
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, 3, 4)
    (tmp_path / "c.idx").write_bytes(header + struct.pack("<3i7q", *[length] * 3, 0, 2 * length, 4 * length, *range(4)))
    with (tmp_path / "c.bin").open("wb") as sparse:
        sparse.seek(6 * length - 2)
        sparse.write(struct.pack("<H", 77))
    corpus = IndexedDataset(tmp_path / "c")

    assert corpus[2][-1] == 77
    assert corpus.count_tokens(range(3)) == 3 * length
    index = SampleIndex(corpus, range(3), Shuffle("split_mix", 0, (3,)))
    end_of_last = (_native.shuffled_range(0, 3, 0).tolist().index(2) + 1) * length
    assert index.read(corpus, [end_of_last - 2], 1).tolist() == [[0, 77]]
    assert PackedSamples(corpus, range(3), 1, 100, seed=0).batch([3 * length - 2])["tokens"].tolist() == [[0]]
    with pytest.raises(UserError, match="token id 77"):
        corpus.scan_ids(77)


@pytest.mark.parametrize("extension", ["bin", "idx"])
def test_a_missing_file_or_one_cut_at_any_byte_is_named(tmp_path, extension):
    prefix = write_corpus(tmp_path / "c", DOCUMENTS)
    path = Path(f"{prefix}.{extension}")
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(UserError, match=rf"c\.{extension} .*truncated"):
            IndexedDataset(prefix)
    path.unlink()
    with pytest.raises(UserError, match=rf"c\.{extension}: No such file"):
        IndexedDataset(find_prefix(prefix))


@pytest.mark.parametrize(
    ("offset", "patch", "message"),
    [
        (0, b"TNTIDX\0\0", "not an index in Megatron's mmap format"),
        (9, b"\2", "version 2"),
        (17, b"\6", "type code 6"),
        (17, b"\4", "document 1, of 1 tokens at byte 6"),
        (18, b"\xff" * 8, "truncated or corrupt"),
        (34, b"\xff" * 4, "document 0, of -1 tokens"),
        (42, b"\1", "has 12 bytes, but c.idx describes 10"),
        (54, b"\7", "document 1, of 1 tokens at byte 7"),
        (94, b"\4", "boundaries do not run from 0 to 3"),
    ],
)
def test_a_corrupt_index_is_refused(tmp_path, offset, patch, message):
    prefix = write_corpus(tmp_path / "c", DOCUMENTS)
    with open(f"{prefix}.idx", "r+b") as index:
        index.seek(offset)
        index.write(patch)
    with pytest.raises(UserError, match=message):
        IndexedDataset(prefix)


@pytest.mark.parametrize("spelling", ["c", "c_text_document", "c_text_document.bin", "c_text_document.idx"])
def test_spellings_of_a_prefix(tmp_path, spelling):
    prefix = write_corpus(tmp_path / "c_text_document", DOCUMENTS)
    assert find_prefix(str(tmp_path / spelling)) == prefix


def test_a_wrong_prefix_gets_a_hint(tmp_path):
    prefix = write_corpus(tmp_path / "c", DOCUMENTS)
    (tmp_path / "raw.jsonl").touch()
    with pytest.raises(UserError, match=f"do not exist. That folder has {prefix}"):
        find_prefix(str(tmp_path / "d"))
    with pytest.raises(UserError, match="is not a token file"):
        find_prefix(str(tmp_path / "raw.jsonl"))


@pytest.mark.parametrize("token", [-1, 10])
def test_a_failed_write_keeps_the_older_files_and_leaves_nothing_else(tmp_path, token):
    prefix = write_corpus(tmp_path / "c", DOCUMENTS)
    with pytest.raises(ValueError, match="outside the vocabulary"), write_dataset(prefix, 10) as builder:
        builder.add([[1], [token]])
    assert read_corpus(prefix) == DOCUMENTS
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c.bin", "c.idx"]


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_a_merge_equals_megatrons_also_for_documents_of_several_sequences(megatron, tmp_path, dtype):
    prefixes = [str(tmp_path / name) for name in "ab"]
    write_with_megatron(megatron, prefixes[0], [DOCUMENTS[:2], [], [[65_535]]], dtype)
    write_with_megatron(megatron, prefixes[1], [DOCUMENTS, DOCUMENTS[:1]], dtype)
    theirs = megatron.IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype)
    for prefix in prefixes:
        theirs.add_index(prefix)
    theirs.finalize(str(tmp_path / "theirs.idx"))
    merge(prefixes, str(tmp_path / "ours"))
    assert corpus_bytes(tmp_path / "ours") == corpus_bytes(tmp_path / "theirs")
