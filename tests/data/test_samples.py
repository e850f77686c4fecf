"""Samples, splits and blends, against plain Python."""

import math
import os
import weakref
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.config.data import DataConfig
from megatron_lite.data import _native
from megatron_lite.data.indexed.dataset import IndexedDataset
from megatron_lite.data.pretrain.blend import blend_order
from megatron_lite.data.pretrain.packed_samples import PackedSamples
from megatron_lite.data.pretrain.sources import split_documents
from megatron_lite.data.pretrain.splits import open_datasets
from megatron_lite.data.tokenizers.tokenizer import load_tokenizer
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.seeds import derive_seed
from tests.data.corpora import numbered_documents, seeded, write_corpus, write_word_tokenizer


def open_data(*data_path, split="8,1,1", seq_length=4, vocab_size=60_000, seed=0, **flags):
    return open_datasets(DataConfig(data_path=data_path, split=split, **flags), seq_length, vocab_size, seed)


def rows(samples, positions):
    """Whole samples: the inputs and the last label."""
    batch = samples.batch(list(positions))
    assert batch["tokens"].dtype == batch["labels"].dtype == np.int64
    assert batch["tokens"][:, 1:].tolist() == batch["labels"][:, :-1].tolist()
    return np.hstack([batch["tokens"], batch["labels"][:, -1:]]).tolist()


def reference_samples(documents, seq_length):
    stream = [token for document in documents for token in document]
    return [stream[start : start + seq_length + 1] for start in range(0, len(stream) - seq_length, seq_length)]


@pytest.fixture
def corpus(tmp_path):
    """Ids 0 to 999, in 100 documents."""
    return write_corpus(tmp_path / "low", numbered_documents([10] * 100))


@pytest.fixture
def other_corpus(tmp_path):
    """Ids 1000 to 1499, in 50 documents."""
    return write_corpus(tmp_path / "high", numbered_documents([10] * 50, first=1000))


@seeded
@given(st.lists(st.integers(0, 20), max_size=12), st.integers(1, 9), st.integers(0, 1 << 40))
def test_each_epoch_visits_the_samples_of_its_stream_once(tmp_path_factory, lengths, seq_length, seed):
    documents = numbered_documents([3, *lengths, seq_length + 1, 3])
    corpus = IndexedDataset(write_corpus(tmp_path_factory.mktemp("epochs") / "c", documents))
    split = range(1, len(documents) - 1)
    samples = PackedSamples(corpus, split, seq_length, 60_000, seed)
    for epoch in range(3):
        order = _native.shuffled_range(split.start, split.stop, derive_seed("documents", seed, epoch))
        assert sorted(order) == list(split)
        expected = reference_samples([documents[number] for number in order], seq_length)
        assert samples.per_epoch == len(expected)
        assert sorted(rows(samples, range(epoch * len(expected), (epoch + 1) * len(expected)))) == sorted(expected)


@seeded
@given(st.integers(1, 1100), st.integers(0, (1 << 64) - 1))
def test_the_sample_shuffle_is_a_permutation(count, seed):
    assert sorted(_native.permuted(position, count, seed) for position in range(count)) == list(range(count))


def test_both_shuffles_reach_every_order_evenly():
    documents = Counter(tuple(_native.shuffled_range(0, 3, derive_seed(seed))) for seed in range(3000))
    samples = Counter(tuple(_native.permuted(at, 3, derive_seed(seed)) for at in range(3)) for seed in range(3000))
    assert list(documents.values()) == pytest.approx([500] * 6, abs=80)
    assert list(samples.values()) == pytest.approx([500] * 6, abs=80)


def test_seed_and_epoch_change_both_the_cuts_and_their_order(corpus):
    train = open_data(corpus).train
    first, second = rows(train, range(199)), rows(train, range(199, 398))
    assert sorted(first) != sorted(second)
    assert sorted(first) != sorted(rows(open_data(corpus, seed=1).train, range(199)))
    assert sum(row[-1] == following[0] for row, following in pairwise(first)) < 10


@pytest.mark.quick
def test_the_order_is_the_same_in_every_version(corpus):
    """A change here makes saved runs resume on other samples."""
    samples = rows(open_data(corpus, seed=1234).train, [0, 1, 2, 199, 10**9])
    assert [row[0] for row in samples] == [650, 350, 694, 246, 554]


@pytest.mark.parametrize("kind", ["single", "blend", "mock"])
def test_a_sample_depends_on_its_position_alone(corpus, other_corpus, kind):
    data_path = {"single": (corpus,), "blend": ("2", corpus, "1", other_corpus), "mock": ()}[kind]
    in_order = rows(open_data(*data_path, mock_data=kind == "mock").train, range(900))
    positions = np.random.default_rng(0).permutation(900)[:200].reshape(-1, 4)
    fresh = open_data(*data_path, mock_data=kind == "mock").train
    assert [row for batch in positions for row in rows(fresh, batch)] == [in_order[at] for at in positions.flat]


def test_splits_are_ranges_in_file_order_and_evaluation_ignores_the_seed(corpus):
    data = open_data(corpus)
    valid = rows(data.valid, range(data.valid.per_epoch))
    assert sorted(valid) == reference_samples([range(800, 900)], 4)
    assert sorted(rows(data.test, range(data.test.per_epoch))) == reference_samples([range(900, 1000)], 4)
    assert np.max(rows(data.train, range(600))) == 799
    assert valid == rows(open_data(corpus, seed=1).valid, range(len(valid)))


@pytest.mark.parametrize(
    ("split", "count", "ends"),
    [
        ("1,1,1", 10, [3, 7, 10]),
        ("969,30,1", 60, [58, 60, 60]),
        ("969,30,1", 1000, [969, 999, 1000]),
        ("0.9/0.1", 10, [9, 10, 10]),
        ("100", 7, [7, 7, 7]),
        ("1,0,1", 5, [2, 2, 5]),
    ],
)
def test_split_ends_are_rounded_running_sums(split, count, ends):
    expected = [range(start, stop) for start, stop in zip([0, *ends[:2]], ends, strict=True)]
    assert split_documents(count, DataConfig(split=split).split_shares()) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *(({"split": split}, "one to three numbers") for split in ("", "1,1,1,1", "9,-1", "a,b", "nan")),
        ({"split": "0,1"}, "train split empty"),
        ({"data_path": ("1", "a", "b")}, "a weight before every prefix"),
        ({"data_path": ("1", "a", "0", "b")}, "gives b the weight 0"),
        ({"data_path": ("a",), "mock_data": True}, "Give one"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(UserError, match=message):
        DataConfig(**flags)


def test_empty_splits_name_their_sizes(corpus):
    with pytest.raises(UserError, match=r"train split is empty.* 80 of the 100 documents.* 800 tokens.* needs 801"):
        open_data(corpus, seq_length=800)
    too_small, not_wanted = open_data(corpus, seq_length=100), open_data(corpus, split="1")
    assert too_small.valid is not_wanted.valid is not_wanted.why_no_valid is None
    assert "validation split is empty: --split 8,1,1 gives it 10 of the 100" in too_small.why_no_valid


def test_ids_beyond_the_vocabulary(corpus, tmp_path):
    assert open_data(corpus, vocab_size=1000).train.per_epoch == 199
    with pytest.raises(UserError, match=r"low\.bin holds the token id 999, but the model's vocabulary size is 999"):
        open_data(corpus, vocab_size=999)
    # The scan at start-up reads only parts of a large file, so each batch is checked too.
    with pytest.raises(UserError, match="token id 999"):
        PackedSamples(IndexedDataset(corpus), range(100), 999, vocab_size=999, seed=None).batch([0])
    with pytest.raises(UserError, match="has 6 tokens, but the model's vocabulary size is 5"):
        open_datasets(
            DataConfig(data_path=(corpus,)), 4, 5, 0, tokenizer=load_tokenizer(write_word_tokenizer(tmp_path / "words"))
        )


@seeded
@given(st.lists(st.floats(0.001, 100), min_size=1, max_size=9))
def test_a_blend_keeps_its_proportions_and_skips_no_sample(weights):
    order, taken = blend_order(weights), [0] * len(weights)
    for position in range(200):
        source, earlier = order.locate(position)
        assert earlier == taken[source]
        taken[source] += 1
        assert order.counts(position + 1) == taken
        exact = (position + 1) * np.array(weights) / sum(weights)
        assert np.abs(taken - exact).max() <= math.ceil(math.log2(len(weights))) / 2 + 1e-9


@pytest.mark.quick
def test_each_source_of_a_blend_goes_through_its_own_epochs(corpus, other_corpus):
    blended = rows(open_data(f"0.25 {corpus} 0.75 {other_corpus}").train, range(400))
    assert [row for row in blended if row[0] < 1000] == rows(open_data(corpus).train, range(100))
    high = [tuple(row) for row in blended if row[0] >= 1000]
    assert [len(set(high[start : start + 99])) for start in (0, 99, 198, 297)] == [99, 99, 99, 3]


def test_a_blend_without_weights_is_one_epoch_of_each(corpus, other_corpus):
    train = open_data(corpus, other_corpus).train
    distinct = set(map(tuple, rows(train, range(train.per_epoch))))
    assert Counter(row[0] // 1000 for row in distinct) == {0: 199, 1: 99}


def test_blended_validation_ends_before_it_would_repeat(corpus, other_corpus):
    valid = open_data("1", corpus, "1", other_corpus).valid
    distinct = set(map(tuple, rows(valid, range(valid.per_epoch))))
    assert len(distinct) == valid.per_epoch
    assert Counter(row[0] // 1000 for row in distinct) == {0: 13, 1: 12}


def test_mock_data_covers_the_vocabulary_and_follows_the_seed():
    data, reseeded = (open_data(mock_data=True, vocab_size=7, seed=seed) for seed in (0, 1))
    train = rows(data.train, range(50))
    assert set(np.ravel(train)) == set(range(7))
    assert train not in (rows(data.valid, range(50)), rows(reseeded.train, range(50)))


def test_reading_writes_nothing_so_new_data_under_an_old_name_is_seen(corpus, tmp_path):
    old = open_data(corpus)
    before = rows(old.train, range(300))
    assert sorted(os.listdir(tmp_path)) == ["low.bin", "low.idx"]
    write_corpus(tmp_path / "low", numbered_documents([10] * 100, first=1000))
    new = open_data(corpus)
    assert rows(new.train, range(300)) == (np.array(before) + 1000).tolist()
    assert new.fingerprint != old.fingerprint
    assert rows(old.train, range(300)) == before  # a job that is running keeps its data


def test_the_fingerprint_follows_the_split_but_not_the_location(corpus, tmp_path):
    copy = write_corpus(tmp_path / "copy", numbered_documents([10] * 100))
    assert open_data(copy).fingerprint == open_data(corpus).fingerprint != open_data(corpus, split="7,2,1").fingerprint


def test_the_indexes_of_past_epochs_are_dropped(corpus):
    train = open_data(corpus).train
    train.batch([0])
    first = weakref.ref(train.sources[0]._indices[0]._entry)
    train.batch([train.per_epoch])
    assert first() is not None
    train.batch([2 * train.per_epoch])
    assert first() is None


def test_the_fingerprint_and_the_blend_are_the_same_in_every_version(corpus, other_corpus):
    """A change here makes saved runs resume on other samples, or say that they do."""
    data = open_data("0.7", corpus, "0.1", other_corpus, "1e-3", corpus)
    assert data.fingerprint == "ff54802ee985bc2c"
    assert [row[0] for row in rows(data.train, [0, 3, 400, 10**15])] == [740, 1256, 234, 610]
