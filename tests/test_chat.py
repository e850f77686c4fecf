"""Chats get the template's tokens, and loss on the assistant's turns alone."""

import json

import pytest
import transformers

from megatron_lite.config.pairs import InstructionConfig, PairsConfig
from megatron_lite.data.pair_encoder import PairEncoder
from megatron_lite.data.tokenizer import load_tokenizer
from megatron_lite.data.tuning_data import open_pairs
from megatron_lite.errors import UserError
from tests.tuning import TEMPLATE, finetune, ids, with_tokenizer, write


def chat(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def batch_of(tokenizer, messages, tmp_path, **options):
    config = PairsConfig(train_data=(str(write(tmp_path / "chat.jsonl", [{"messages": messages}])),), **options)
    encoder = PairEncoder(load_tokenizer(tokenizer), config, 50, has_encoder=False)
    batch = open_pairs(config, InstructionConfig(), encoder, 0, [])["train"].batch([0])
    return batch["tokens"][0].tolist(), [label for label in batch["labels"][0].tolist() if label >= 0]


def test_a_published_template_gives_transformers_tokens(tmp_path):
    name, messages = "HuggingFaceTB/SmolLM2-135M-Instruct", chat("Hi {there}", "Hello!", "2 + 2?", "It is 4.")
    tokens, labels = batch_of(name, messages, tmp_path)
    reference = transformers.AutoTokenizer.from_pretrained(name)
    assert [*tokens, labels[-1]] == reference.apply_chat_template(messages)["input_ids"]
    assert reference.decode(labels) == "Hello!<|im_end|>\nIt is 4.<|im_end|>\n"


def test_a_template_that_adds_to_the_last_turn(references, tmp_path):
    thinks = "{% if loop.last and message.role == 'assistant' %}w9 {% endif %}{{ message.content }}"
    folder = with_tokenizer(
        references.folder("tied"), tmp_path / "m", TEMPLATE.replace("{{ message.content }}", thinks)
    )
    assert batch_of(folder, chat("w1", "w2", "w3", "w4", "w5"), tmp_path)[1] == ids("w2 </s> w9 w4 </s>")


def test_roles_may_have_capitals(references, tmp_path):
    messages = [message | {"role": message["role"].title()} for message in chat("w1", "w2")]
    assert batch_of(with_tokenizer(references.folder("tied"), tmp_path / "m"), messages, tmp_path)[1] == ids("w2 </s>")


def test_a_long_chat_loses_its_start(references, tmp_path):
    folder = with_tokenizer(references.folder("tied"), tmp_path / "m")
    tokens, labels = batch_of(folder, chat("w1 w1 w1", "w2 w6", "w3", "w4"), tmp_path, max_source_length=7)
    assert tokens == ids("<s> w6 </s> <user> w3 </s> <assistant> w4") and labels == ids("w6 </s> w4 </s>")


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        ("{{ messages.__class__.__mro__ }}", chat("w1", "w2"), "unsafe"),
        ("{{ messages.append(1) }}", chat("w1", "w2"), "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", chat("w1", "w2"), "line 1: .* roles must alternate"),
        ("{% for %}", chat("w1", "w2"), "not valid Jinja"),
        (None, chat("w1", "w2"), "no chat template"),
        (TEMPLATE, chat("w1"), "no answer"),
        (TEMPLATE, [*chat("w1", "w2"), {"role": "gpt", "content": "w3"}], "the role 'gpt'"),
        (TEMPLATE, [{"from": "human", "value": "w1"}], "'role' and 'content'"),
    ],
)
def test_faults_are_named(references, tmp_path, template, messages, expected):
    with pytest.raises(UserError, match=expected):
        batch_of(with_tokenizer(references.folder("tied"), tmp_path / "m", template), messages, tmp_path)


def test_a_model_learns_to_answer(references, tmp_path):
    folder = with_tokenizer(references.folder("untied"), tmp_path / "m")
    (data := tmp_path / "chats.json").write_text(
        json.dumps([{"turns": chat(f"w{n}", f"w{n + 9} w1")} for n in range(4)])
    )
    flags = f"--load {folder} --train-data {data} --valid-data {data} --messages-field turns --metrics exact_match"
    sizes = "--global-batch-size 4 --micro-batch-size 4 --train-iters 40 --lr 2e-2"
    assert finetune(f"{flags} {sizes}", tmp_path / "metrics")[1][0]["exact_match"] == 100
