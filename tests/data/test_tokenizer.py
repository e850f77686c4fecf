"""Token ids, with the tokenizers and sentencepiece libraries as the references."""

import json

import pytest
import sentencepiece
import tokenizers

from megatron_lite.config.data import TokenizerConfig
from megatron_lite.data.tokenizer import load_configured_tokenizer, load_tokenizer
from megatron_lite.errors import UserError
from megatron_lite.hub import resolve_folder
from tests.data.corpora import TEXTS, WORDS, write_word_tokenizer


@pytest.fixture
def pieces(tmp_path):
    """A SentencePiece model in `tmp_path`, with BOS 1 and EOS 2."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        vocab_size=60,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))


@pytest.fixture
def bpe():
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    trained.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=80, special_tokens=["<s>", "</s>"], show_progress=False)
    trained.train_from_iterator(TEXTS, trainer)
    return trained


@pytest.mark.parametrize(
    ("settings", "before", "after"),
    [({}, [], []), ({"add_bos_token": True}, [1], []), ({"add_bos_token": False, "add_eos_token": True}, [], [2])],
)
def test_sentencepiece_adds_what_its_settings_ask_for(tmp_path, pieces, settings, before, after):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    for name in (tmp_path, tmp_path / "tokenizer.model"):
        tokenizer = load_tokenizer(name)
        ids = tokenizer.encode_batch(TEXTS)
        assert ids == [before + pieces.encode(text) + after for text in TEXTS]
        assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id) == (60, 1, 2)
        assert tokenizer.decode(ids[0]) == TEXTS[0]
        assert [file.name for file in tokenizer.files] == ["tokenizer.model", "tokenizer_config.json"]


def test_tokens_added_to_a_sentencepiece_model_count(tmp_path, pieces):
    settings = {"eos_token": {"content": "<end>"}, "added_tokens_decoder": {"60": {"content": "<end>"}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (61, 60)
    assert tokenizer.decode([*pieces.encode("fox"), 60]) == "fox"


def test_tokenizer_json_keeps_special_tokens_and_drops_truncation_and_padding(tmp_path, bpe):
    bpe.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    bpe.add_special_tokens(["<extra>"])
    expected = [bpe.encode(text).ids for text in TEXTS]
    bpe.enable_truncation(3)
    bpe.enable_padding(length=99)
    bpe.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode_batch(TEXTS) == expected
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id) == (81, 0, 1)
    assert [tokenizer.decode(ids) for ids in expected] == TEXTS


def test_gpt2_vocabulary_and_merges(tmp_path, bpe):
    vocabulary, merges = bpe.model.save(str(tmp_path))
    config = TokenizerConfig(tokenizer=vocabulary, merge_file=merges, tokenizer_type="GPT2BPETokenizer")
    for tokenizer in (load_configured_tokenizer(config), load_tokenizer(tmp_path)):
        assert tokenizer.encode_batch(TEXTS) == [bpe.encode(text).ids for text in TEXTS]


def test_tokenizer_json_wins_in_a_folder_unless_the_type_says_otherwise(tmp_path, pieces):
    write_word_tokenizer(tmp_path)
    assert load_tokenizer(tmp_path).encode_batch(["a b"]) == [[2, 3]]
    config = TokenizerConfig(tokenizer=str(tmp_path), tokenizer_type="Llama2Tokenizer")
    assert load_configured_tokenizer(config).encode_batch(TEXTS) == pieces.encode(TEXTS)


def test_an_ambiguous_eos_is_not_guessed(tmp_path):
    write_word_tokenizer(tmp_path, WORDS | {"<eos>": 6})
    assert load_tokenizer(tmp_path).eos_id is None
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<eos>"}')
    assert load_tokenizer(tmp_path).eos_id == 6


def test_a_hub_name():
    name = "HuggingFaceTB/SmolLM2-135M"
    tokenizer = load_tokenizer(name)
    reference = tokenizers.Tokenizer.from_file(str(resolve_folder(name, ["tokenizer.json"], "") / "tokenizer.json"))
    assert tokenizer.encode_batch(TEXTS) == [reference.encode(text).ids for text in TEXTS]
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (49_152, 0)


@pytest.mark.parametrize(
    ("files", "name", "message"),
    [
        ([], "", "holds no tokenizer"),
        ([], "absent", "neither such a folder nor such a hub model"),
        ([], "absent.model", "no such file"),
        (["tokenizer.json"], "", "as a tokenizer.json"),
        (["tokenizer.model"], "", "as a SentencePiece model"),
        (["a.model", "b.model"], "", "holds a.model, b.model"),
        (["vocab.json"], "", "merges.txt is missing"),
    ],
)
def test_unusable_tokenizers(tmp_path, files, name, message):
    for file in files:
        (tmp_path / file).write_text("rubbish")
    with pytest.raises(UserError, match=message):
        load_tokenizer(tmp_path / name)
