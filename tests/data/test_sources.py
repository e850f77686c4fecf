"""Many sources, separate paths, and what the sidecars tell training."""

import resource
from collections import Counter

import numpy as np
import pytest

from megatron_lite.config.data import DataConfig
from megatron_lite.data.pretrain.document_mask import with_eod
from megatron_lite.data.pretrain.sources import short_names
from megatron_lite.data.pretrain.splits import open_datasets
from megatron_lite.data.tokenizers.tokenizer import load_tokenizer
from megatron_lite.utils.errors import UserError
from tests.data.corpora import (
    WORDS,
    corpus_bytes,
    many_words,
    numbered_documents,
    tokenize,
    write_corpus,
    write_word_tokenizer,
)

TEXTS = ["a b c a b c"] * 20


def open_data(loaded=None, **flags):
    return open_datasets(DataConfig(**flags), 4, 60_000, 0, tokenizer=loaded)


def thousands(samples):
    """Which corpora a whole epoch comes from."""
    return set((samples.batch(range(samples.per_epoch))["tokens"] // 1000).flat)


@pytest.fixture
def corpora(tmp_path):
    """Corpus n has the ids 1000 n to 1000 n + 100, which make 25 samples."""
    return [write_corpus(tmp_path / name, numbered_documents([1] * 101, 1000 * n)) for n, name in enumerate("abcd")]


def test_separate_paths_are_used_whole(corpora):
    a, b, c, d = corpora
    data = open_data(train_data_path=(a,), valid_data_path=("1", b, "4", c), test_data_path=(d,))
    assert (thousands(data.train), thousands(data.valid), thousands(data.test)) == ({0}, {1, 2}, {3})
    assert (data.train.per_epoch, data.valid.per_epoch, data.test.per_epoch) == (25, 31, 25)
    assert {name: (thousands(each), each.per_epoch) for name, each in data.valid_sources.items()} == {
        "b": ({1}, 25),
        "c": ({2}, 25),
    }
    alone = open_data(train_data_path=(a,))
    assert (alone.valid, alone.why_no_valid, alone.valid_sources, alone.notices) == (None, None, {}, [])


def test_a_source_too_small_for_validation(corpora, tmp_path):
    tiny = write_corpus(tmp_path / "tiny", [[1] * 5, [1]])
    data = open_data(data_path=(corpora[0], tiny), split="1,1")
    assert data.valid_sources == {} and f"leaves out 1 of the 2 sources, such as {tiny}" in data.notices[0]
    with pytest.raises(UserError, match=r"--valid-data-path .* has 1 tokens"):
        open_data(train_data_path=(corpora[0],), valid_data_path=(write_corpus(tmp_path / "one", [[1]]),))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"data_path": ("a",), "valid_data_path": ("b",)}, "--data-path and --valid-data-path both"),
        ({"valid_data_path": ("b",)}, "Add --train-data-path"),
        ({"train_data_path": ("a",), "split": "9,1"}, "--split cuts --data-path"),
        ({"train_data_path": ("a",), "test_data_path": ("0", "b")}, "--test-data-path gives b the weight 0"),
        ({"mock_data": True, "data_order": "megatron"}, "--mock-data has none"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(UserError, match=message):
        DataConfig(**flags)


def test_the_description_has_tokens_shares_and_epochs(corpora):
    a, b, *_ = corpora
    assert open_data(train_data_path=("3", a, "1", b)).describe(200) == [
        f"{a}: 101 documents and 101 tokens to train on, 75% of the run, 6.00 epochs",
        f"{b}: 101 documents and 101 tokens to train on, 25% of the run, 2.00 epochs",
        "samples: 50 train, 0 validation, 0 test",
    ]


def test_names_are_short_and_distinct():
    prefixes = ["/d/web_text_document", "/d/en/wiki", "/d/de/wiki", "/d/code", "/d/code", "/d/qa_answer_document"]
    assert short_names(prefixes) == ["web", "en/wiki", "de/wiki", "code#4", "code#5", "qa_answer"]


def test_more_sources_than_a_process_may_open_files(tmp_path):
    _, index = corpus_bytes(write_corpus(tmp_path / "model", [[0] * 9]))
    weights, path = [1 + number % 3 for number in range(2001)], []
    for number, weight in enumerate(weights):
        np.full(9, number, np.uint16).tofile(tmp_path / f"{number}.bin")
        (tmp_path / f"{number}.idx").write_bytes(index)
        path += [str(weight), str(tmp_path / str(number))]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(limits[0], 1024), limits[1]))
    try:
        data = open_data(data_path=tuple(path), split="1")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert Counter(data.train.batch(range(sum(weights)))["tokens"][:, 0].tolist()) == dict(enumerate(weights))
    *listed, rest, _ = data.describe(sum(weights))
    assert len(listed) == 12
    assert rest == "and 1,989 more: 1,989 documents and 17,901 tokens to train on, 99.1% of the run, up to 1.50 epochs"


def test_another_tokenizer_is_refused_and_an_edited_one_noticed(tmp_path):
    path = (tokenize(tmp_path, "c", TEXTS, many_words()),)
    vocabularies = {"same": many_words(), "edited": many_words() | {"<chat>": 1000}, "other": many_words("v")}
    same, edited, other = (load_tokenizer(write_word_tokenizer(tmp_path / n, v)) for n, v in vocabularies.items())
    assert open_data(same, data_path=path).notices == []
    assert "differ, with 1,000 and 1,001 tokens" in open_data(edited, data_path=path).notices[0]
    with pytest.raises(UserError, match=r"made with the tokenizer .*c-tokenizer.*, but --tokenizer is .*other"):
        open_data(other, data_path=path)
    with pytest.raises(UserError, match="Use one tokenizer"):
        open_data(data_path=(*path, tokenize(tmp_path, "d", TEXTS, many_words("v"))))
    (tmp_path / "c_text_document.meta").unlink()
    assert open_data(other, data_path=path).notices == []


def test_where_the_eod_token_comes_from(tmp_path, corpora):
    ended, unended = tokenize(tmp_path, "ended", TEXTS), tokenize(tmp_path, "unended", TEXTS, append_eod=False)
    swapped = tokenize(tmp_path, "swapped", TEXTS, WORDS | {"</s>": 5, "<s>": 1})
    tokenizer = load_tokenizer(tmp_path / "swapped-tokenizer")

    def resolve(*path, loaded=None, **flags):
        return with_eod(DataConfig(data_path=path, eod_mask_loss=True, **flags), loaded).eod_id

    assert (resolve(ended), resolve(ended, loaded=tokenizer), resolve(corpora[0], loaded=tokenizer)) == (1, 1, 5)
    assert resolve(ended, swapped, eod_id=0) == 0
    with pytest.raises(UserError, match="needs one EOD token"):
        resolve(ended, swapped)
    with pytest.raises(UserError, match=r"--eod-mask-loss needs to know.*--eod-id"):
        resolve(unended)
    with pytest.raises(UserError, match="EOD token is 60000"):
        open_data(mock_data=True, eod_mask_loss=True, eod_id=60_000)
    assert "will not find their ends" in open_data(data_path=(ended, unended), eod_mask_loss=True).notices[0]
    assert "--eod-id has no effect" in open_data(data_path=(ended,), eod_id=1).notices[0]


def test_documents_are_kept_apart_in_every_split(tmp_path):
    path = (tokenize(tmp_path, "a", TEXTS), tokenize(tmp_path, "b", TEXTS))
    data = open_data(data_path=path, split="2,1,1", reset_attention_mask=True)
    for samples in (data.train, data.valid, data.test, data.valid_sources["a"], data.valid_sources["b"]):
        assert samples.batch(range(8))["documents"].max() == 1
