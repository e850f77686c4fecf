"""AutoTokenizer must give the ids of training, from the files that we read and from those that we write."""

import json
import shutil

import pytest
import tokenizers
import transformers

from megatron_lite.config.data import TokenizerConfig
from megatron_lite.data.tokenizers import tokenizer_json
from megatron_lite.data.tokenizers.tokenizer import load_configured_tokenizer, load_tokenizer
from megatron_lite.utils.errors import UserError
from tests.commands import refusal, run
from tests.data.corpora import TEXTS, write_pieces

PROBES = [*TEXTS, " = Title = \n\n a <unk>  b   \t\u6771\u4eac ", "", " ", "<|turn|>a <|turn|> b<|turn|>", "a<sep> b"]
LLAMA = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
LLAMA |= {"byte_fallback": True, "vocab_size": 330, "user_defined_symbols": ["<sep>"]}
T5 = {"vocab_size": 40, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
TURN = {"additional_special_tokens": ["<|turn|>"]}


def write_bpe(folder, as_pair=False):
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(TEXTS, 300, 1, show_progress=False, special_tokens=["<|endoftext|>", "<go>"])
    if as_pair:
        bpe.save_model(str(folder))
    else:
        bpe.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("write", "options", "settings"),
    [
        pytest.param(write_pieces, LLAMA, None, marks=pytest.mark.quick),
        (
            write_pieces,
            LLAMA,
            TURN | {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "unk_token": "<unk>"},
        ),
        (write_pieces, LLAMA, TURN | {"legacy": False}),
        (write_pieces, LLAMA, TURN | {"add_prefix_space": False}),
        (write_pieces, T5, None),
        (write_pieces, T5, TURN | {"legacy": False}),
        (write_bpe, {}, None),
        (write_bpe, {}, {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<|turn|>"]}),
        (write_bpe, {}, {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<go>", "add_bos_token": True}),
        (write_bpe, {"as_pair": True}, None),
        (write_bpe, {"as_pair": True}, TURN | {"add_prefix_space": True}),
    ],
)
def test_an_export_gives_the_ids_of_training(references, tmp_path, write, options, settings):
    (folder := tmp_path / "tokenizer").mkdir()
    write(folder, **options)
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    run("convert", f"--load {references.folder('wide')} --tokenizer {folder} --save {tmp_path}/hf --to hf")
    ours, theirs = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert dict(theirs(PROBES)).keys() == {"input_ids", "attention_mask"}
    assert theirs(PROBES).input_ids == ours.encode_batch(PROBES) == load_tokenizer(tmp_path / "hf").encode_batch(PROBES)
    assert (theirs.bos_token_id, theirs.eos_token_id) == (ours.bos_id, ours.eos_id)
    chat = [f"<|turn|>user: a{theirs.eos_token} b"]
    assert theirs(chat, add_special_tokens=False).input_ids == ours.encode_chat(chat)


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"added_tokens_decoder": {"300": {"content": "<|turn|>", "lstrip": True}}}},
        {"tokenizer_config.json": {"added_tokens_decoder": {"305": {"content": "<|turn|>", "rstrip": True}}}},
        {"tokenizer_config.json": {"pad_token": "<sep>"} | TURN},
        {"tokenizer_config.json": {"split_special_tokens": True} | TURN},
        {"added_tokens.json": {"<sep>": 301, "<|turn|>": 300}},
        {"tokenizer_config.json": {"eos_token": "<|endoftext|>"}, "special_tokens_map.json": {"eos_token": "<go>"}},
    ],
)
def test_settings_beside_a_tokenizer_json_are_read_as_transformers_does(references, tmp_path, files):
    write_bpe(tmp_path)
    shutil.copy(references.folder("wide") / "config.json", tmp_path)
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    for name, content in (files | {"tokenizer_config.json": usual | files.get("tokenizer_config.json", {})}).items():
        (tmp_path / name).write_text(json.dumps(content))
    ours, theirs = load_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ours.encode_batch(PROBES) == theirs(PROBES).input_ids
    assert (ours.vocabulary, ours.eos_id) == (theirs.get_vocab(), theirs.eos_token_id)


QWEN_PROBES = [*PROBES, "In 1,024 days.\n\nIT'S (here) cafe\u0301<|endoftext|>"]


def with_qwen_vocabulary(model, folder, settings):
    """Its merges join digits, which Qwen2Tokenizer keeps apart."""
    shutil.copytree(model, folder)
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "02", "024", "(h", "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n0 2\n02 4\n( h\n")
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture
def qwen(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(vocab_size=300, num_hidden_layers=1, head_dim=4, **sizes)
    transformers.Qwen3ForCausalLM(config).save_pretrained(tmp_path / "qwen")
    return tmp_path / "qwen"


@pytest.mark.parametrize(
    "settings",
    [None, {"tokenizer_class": "Qwen2Tokenizer"}, {"tokenizer_class": "Qwen2TokenizerFast", "add_prefix_space": True}],
)
def test_a_qwen_vocabulary_gives_the_ids_of_its_class(qwen, tmp_path, capsys, settings):
    source = with_qwen_vocabulary(qwen, tmp_path / "source", settings)
    wanted = transformers.AutoTokenizer.from_pretrained(source)(QWEN_PROBES).input_ids
    assert load_tokenizer(source).encode_batch(QWEN_PROBES) == wanted
    run("convert", f"--load {source} --save {tmp_path}/native --to native --verify")
    assert "ids of a few texts are AutoTokenizer's for the source" in capsys.readouterr().out
    run("convert", f"--load {tmp_path}/native --save {tmp_path}/hf --to hf --verify")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(QWEN_PROBES).input_ids == wanted


def test_a_vocabulary_of_another_class_is_refused(qwen, tmp_path):
    with pytest.raises(UserError, match="tokenizer_class CLIPTokenizer"):
        load_tokenizer(with_qwen_vocabulary(qwen, tmp_path / "clip", {"tokenizer_class": "CLIPTokenizer"}))
    source = with_qwen_vocabulary(qwen, tmp_path / "source", None)
    with pytest.raises(UserError, match="Drop --tokenizer-type"):
        load_configured_tokenizer(TokenizerConfig(tokenizer=str(source), tokenizer_type="GPT2BPETokenizer"))


def test_verify_sees_a_vocabulary_that_was_misread(qwen, tmp_path, monkeypatch):
    source = with_qwen_vocabulary(qwen, tmp_path / "source", {"tokenizer_class": "Qwen2Tokenizer"})
    monkeypatch.setattr(tokenizer_json, "_split_as_qwen", lambda *_: None)
    assert f"other ids or another EOS for {source}" in refusal(
        "convert", f"--load {source} --save {tmp_path}/hf --to hf --verify"
    )


def test_the_differences_between_sentencepiece_and_transformers_are_noted(references, tmp_path, capsys):
    source = shutil.copytree(references.folder("wide"), tmp_path / "source")
    write_pieces(source, **LLAMA)
    (source / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    run("convert", f"--load {source} --save {tmp_path}/hf --to hf --verify")
    output, text = capsys.readouterr().out, ["a </s> b"]
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert exported(text).input_ids != load_tokenizer(source).encode_batch(text)
    assert "Outside chats, training took '<s>', '</s>' for plain text" in output
    assert f"note: AutoTokenizer gives other ids or another EOS for {source}" in output
