"""Every template that trl ships gives transformers' ids, and loss on the assistant's turns alone."""

import re
from pathlib import Path

import jinja2
import pytest
import tokenizers
import transformers

from megatron_lite.config.sft import SftDataConfig
from megatron_lite.data.readers.record import BadRecord
from megatron_lite.data.sft.chat.conversation import read_conversation
from megatron_lite.data.sft.encoder import SftEncoder
from megatron_lite.data.sft.examples import ExampleReader
from megatron_lite.data.tokenizers.tokenizer import load_tokenizer

trl = pytest.importorskip("trl")  # a GPU machine may lack it

TEMPLATES = sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))
ALWAYS_OPENS_A_TURN = "llama3_1_v2"  # even after the last answer, where we leave that out
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "tides", "description": "GIVEN tool", "parameters": PARAMETERS}}]
CALL = {"id": "abc123xyz", "type": "function", "function": {"name": "tides", "arguments": {"port": "SAID port"}}}


def message(role, content, **more):
    return {"role": role, "content": content, **more}


# The model is GIVEN some texts, and has SAID the others.
FIRST, SECOND = message("user", "GIVEN one"), message("user", "GIVEN two")
ANSWER, LAST = message("assistant", "SAID one"), message("assistant", "SAID two")
CHATS = {
    "plain": [FIRST, ANSWER, SECOND, LAST],
    "system": [message("system", "GIVEN rules"), FIRST, ANSWER, SECOND, LAST],
    "reasoning": [FIRST, ANSWER | {"reasoning_content": "SAID why"}, SECOND, LAST | {"reasoning": "SAID how"}],
    "think": [FIRST, message("assistant", "<think>SAID why</think>SAID one"), SECOND, LAST],
    "tools": [
        FIRST,
        message("assistant", "", tool_calls=[CALL]),
        message("tool", "GIVEN result", name="tides", tool_call_id=CALL["id"]),
        ANSWER,
        SECOND,
        message("assistant", "", tool_calls=[CALL]),
    ],
}


@pytest.fixture(scope="module")
def both_tokenizers(tmp_path_factory):
    """A byte-level BPE that knows the templates' tags, and has merges that can lie across the edge of a turn."""
    folder, sources = tmp_path_factory.mktemp("tokenizer"), [path.read_text() for path in TEMPLATES]
    tags = sorted({tag for source in sources for tag in re.findall(r"<[|\uff5c][\w\u2581]+[|\uff5c]>", source)})
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1500, special_tokens=["<bos>", "<eos>", *tags], initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator([*sources, *["SAID GIVEN SAID\n\n"] * 500], trainer)
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<bos>", eos_token="<eos>")
    theirs.save_pretrained(folder)
    return load_tokenizer(folder), theirs


def their_encoding(tokenizer, source, messages, tools):
    """A template for images takes only lists of parts. The result is None if it takes neither form."""
    as_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    options = {"chat_template": source, "tools": tools}
    for form in (messages, as_parts):
        try:
            encoding = tokenizer.apply_chat_template(form, return_assistant_tokens_mask=True, **options)
        except (jinja2.TemplateError, TypeError):
            continue
        if "GIVEN one" in tokenizer.decode(encoding["input_ids"]):
            return encoding
    return None


def test_the_table_is_whole():
    assert len(TEMPLATES) > 200


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_ids_and_trained_tokens_are_those_of_transformers(path, both_tokenizers):
    ours, theirs = both_tokenizers
    source = re.sub(r"strftime_now\([^)]*\)", "'today'", path.read_text())
    config = SftDataConfig(max_source_length=10_000)
    template = ExampleReader(config, ours, has_encoder=False, chat_template=source).template
    for name, messages in CHATS.items():
        tools = TOOLS if name == "tools" else None
        wanted = their_encoding(theirs, source, messages, tools)
        try:
            chat = template.with_answers(read_conversation({"tools": tools}, [], messages))
        except BadRecord:
            assert wanted is None and name != "plain", name
            continue
        (pair,) = SftEncoder(ours, config, 10_000, has_encoder=False).encode([chat])
        if wanted:  # else the template takes arguments only as JSON text, which we make of them
            length = len(wanted["input_ids"])
            if path.stem.startswith(ALWAYS_OPENS_A_TURN):
                length -= len(ours.encode_batch(["<|start_header_id|>assistant<|end_header_id|>\n\n"])[0])
            assert pair.tokens[:length].tolist() == wanted["input_ids"][:length], name
            has_eos = ours.eos_id in wanted["input_ids"][len(pair.source) :]
            assert pair.tokens[length:].tolist() == ([] if has_eos else [ours.eos_id]), name
            if any(wanted["assistant_masks"]):
                assert pair.loss_mask[:length].tolist() == wanted["assistant_masks"][:length], name
        trained = ours.decode(pair.tokens[pair.loss_mask], keep_special=True)
        assert "GIVEN" not in trained and "SAID one" in trained, name
        reports_unmarked = any("generation blocks" in omission for omission in chat.omissions)
        assert (trained.count("SAID") < chat.text.count("SAID")) == reports_unmarked, name
        assert "SAID two" not in ours.decode(pair.source), name
