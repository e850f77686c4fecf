"""Token ids, with the tokenizers and sentencepiece libraries as the references."""

import json
import pickle

import pytest
import sentencepiece
import tokenizers

from megatron_lite.config.data import TokenizerConfig
from megatron_lite.data.indexed.meta import TokenizerIdentity
from megatron_lite.data.tokenizers.tokenizer import load_configured_tokenizer, load_tokenizer
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.hub import resolve_folder
from tests.data.corpora import TEXTS, WORDS, write_word_tokenizer

MAIN = "tokenizer.json"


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
    """The content of a byte-level tokenizer.json, as version 1 of the library trains none."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    merges = ["t h", "th e", "q u", "\u0120 qu", "u m"]
    tokens = ["<s>", "</s>", *map(chr, [*printable, *range(256, 324)]), *(pair.replace(" ", "") for pair in merges)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": n, "content": t, "special": True} | plain for n, t in ((0, "<s>"), (1, "</s>"), (263, "<extra>"))]
    model = {"type": "BPE", "vocab": {token: number for number, token in enumerate(tokens)}, "merges": merges}
    return {"version": "1.0", "added_tokens": added, "pre_tokenizer": byte_level, "model": model, "decoder": byte_level}


def library_ids(description):
    reference = tokenizers.Tokenizer.from_str(json.dumps(description))
    reference = reference.compile() if hasattr(reference, "compile") else reference
    return [reference.encode(text).ids for text in TEXTS]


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
        assert tokenizer.encode_bulk(TEXTS, add_special_tokens=False) == pieces.encode(TEXTS)
        assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id) == (60, 1, 2)
        assert tokenizer.decode(ids[0]) == TEXTS[0]
        assert [file.name for file in tokenizer.files] == ["tokenizer.model", "tokenizer_config.json"]


def test_tokens_added_to_a_sentencepiece_model_count(tmp_path, pieces):
    settings = {"eos_token": {"content": "<end>"}, "added_tokens_decoder": {"60": {"content": "<end>"}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (61, 60)
    assert tokenizer.decode([*pieces.encode("fox"), 60]) == "fox"


@pytest.mark.parametrize(("legacy", "after"), [(True, ["▁", "z"]), (False, ["z"])])
def test_sentencepiece_finds_added_tokens_and_in_chats_its_own(tmp_path, pieces, legacy, after):
    settings = {"legacy": legacy, "added_tokens_decoder": {"60": {"content": "<end>"}, "2": {"content": "</s>"}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer, rest = pickle.loads(pickle.dumps(load_tokenizer(tmp_path))), pieces.piece_to_id(after)
    assert tokenizer.encode_batch(["a<end>z", "a</s>z"]) == [[*pieces.encode("a"), 60, *rest], pieces.encode("a</s>z")]
    assert tokenizer.encode_chat(["a</s>z"]) == [[*pieces.encode("a"), 2, *rest]]


@pytest.mark.parametrize(
    ("settings", "text", "expected", "noted"),
    [
        ({"add_bos_token": True}, "", [0], "BOS"),
        ({"add_bos_token": True, "add_eos_token": True}, "<extra>", [0, 263, 1], "EOS"),
        ({"added_tokens_decoder": {"264": {"content": "<new>", "lstrip": True}}}, " <new>", [264], None),
        ({"added_tokens_decoder": {"270": {"content": "<new>"}}}, "<new>", [264], "the id 270"),
        ({"additional_special_tokens": ["<new>"]}, "<new>", [264], None),
        ({"split_special_tokens": True}, "<s>", [29, 84, 31], None),
        ({"pad_token": "<p>"}, "<p>", [29, 81, 31], "pad_token"),
        ({"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}, "", [], "auto_map"),
    ],
)
def test_settings_complete_a_tokenizer_json(tmp_path, bpe, settings, text, expected, noted):
    (tmp_path / MAIN).write_text(json.dumps(bpe | {"post_processor": bpe["decoder"]}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode_batch([text]) == [expected]
    assert noted in tokenizer.notices[-1] if noted else not tokenizer.notices


def test_the_models_settings_name_an_eos_that_no_other_file_does(tmp_path, bpe):
    (tmp_path / MAIN).write_text(json.dumps(bpe).replace("</s>", "<fin>"))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": [263, 1]}))
    assert load_tokenizer(tmp_path).eos_id == 263


@pytest.mark.parametrize("settings", [{"add_bos_token": "false"}, {"added_tokens_decoder": {"<end>": 60}}])
def test_malformed_settings_are_refused_by_name(tmp_path, pieces, settings):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match=next(iter(settings))):
        load_tokenizer(tmp_path)


def test_tokenizer_json_keeps_special_tokens_and_drops_truncation_and_padding(tmp_path, bpe):
    plain, with_bos = library_ids(bpe), json.loads((write_word_tokenizer(tmp_path, add_bos=True) / MAIN).read_text())
    with_bos["post_processor"]["special_tokens"]["<s>"]["ids"] = [0]
    bpe["post_processor"] = with_bos["post_processor"]
    bpe["truncation"] = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    bpe["padding"] = {"strategy": {"Fixed": 99}, "direction": "Right", "pad_id": 1, "pad_type_id": 0, "pad_token": ""}
    (tmp_path / MAIN).write_text(json.dumps(bpe))
    tokenizer, expected = load_tokenizer(tmp_path), [[0, *ids] for ids in plain]
    assert tokenizer.encode_batch(TEXTS) == list(map(list, tokenizer.encode_bulk(TEXTS))) == expected
    assert tokenizer.encode_batch(TEXTS, add_special_tokens=False) == plain
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id) == (264, 0, 1)
    assert [tokenizer.decode(ids) for ids in expected] == TEXTS


def test_gpt2_vocabulary_and_merges(tmp_path, bpe):
    vocabulary, merges = tmp_path / "vocab.json", tmp_path / "merges.txt"
    vocabulary.write_text(json.dumps(bpe["model"]["vocab"]))
    merges.write_text("\n".join(["#version: 0.2", *bpe["model"]["merges"]]), "utf-8")
    config = TokenizerConfig(tokenizer=str(vocabulary), merge_file=str(merges), tokenizer_type="GPT2BPETokenizer")
    for tokenizer in (load_configured_tokenizer(config), load_tokenizer(tmp_path)):
        assert tokenizer.encode_batch(TEXTS) == library_ids(bpe)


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
    assert tokenizer.encode_batch(TEXTS) == library_ids(
        json.loads((resolve_folder(name, [MAIN], "") / MAIN).read_bytes())
    )
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (49_152, 0)
    # Both versions of the library must agree, or files made under one would be refused under the other.
    assert TokenizerIdentity.of(tokenizer).digest == "6dae5ca0dff9573b"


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
