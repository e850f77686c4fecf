"""Chats get the template's tokens, and loss on the assistant's turns alone."""

import json

import pytest
import sentencepiece
import transformers

from megatron_lite.config.sft import SftDataConfig
from megatron_lite.data.sft.examples import ExampleReader
from megatron_lite.data.tokenizers.tokenizer import load_tokenizer
from tests.checkpoint.test_exported_tokenizer import write_bpe
from tests.data.corpora import write_pieces
from tests.data.sft.chats import ANSWER, QUESTION, batch_of, chat
from tests.tuning import TEMPLATE, ids, with_tokenizer, write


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


def test_a_long_chat_loses_its_start(references, tmp_path):
    folder = with_tokenizer(references.folder("tied"), tmp_path / "m")
    tokens, labels = batch_of(folder, chat("w1 w1 w1", "w2 w6", "w3", "w4"), tmp_path, max_source_length=7)
    assert tokens == ids("<s> w6 </s> <user> w3 </s> <assistant> w4") and labels == ids("w6 </s> w4 </s>")


@pytest.mark.parametrize("marks", [False, True])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": [each | {"weight": int(each["content"] != "w2")} for each in chat("w1", "w2", "w3", "w4")]},
        {"prompt": chat("w1", "w2", "w3"), "completion": "w4"},
    ],
)
def test_an_answer_with_weight_0_or_in_the_prompt_has_no_loss(references, tmp_path, record, marks):
    turn = "{{ message.content }}{{ eos_token }}"
    marked = (
        f"{{% if message.role == 'user' %}}{turn}{{% else %}}{{% generation %}}{turn}{{% endgeneration %}}{{% endif %}}"
    )
    folder = with_tokenizer(
        references.folder("tied"), tmp_path / "m", TEMPLATE.replace(turn, marked if marks else turn)
    )
    tokens, labels = batch_of(folder, record, tmp_path)
    assert ids("w2")[0] in tokens and labels == ids("w4 </s>")


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE.replace("add_generation_prompt", "true"),
        TEMPLATE.replace("%}<assistant>", "%}<assistant> w9"),
        TEMPLATE.replace("message in messages %}", "n in range(messages | length) %}{% set message = messages[n] %}"),
        "{% set text %}" + TEMPLATE + "{% endset %}{{ text }}",
        "{% macro chat() %}" + TEMPLATE + "{% endmacro %}{{ chat() }}",
    ],
    ids=["always opens", "prefills", "indices", "variable", "macro"],
)
def test_the_form_of_a_template_does_not_move_the_answers(references, tmp_path, template):
    folder = with_tokenizer(references.folder("tied"), tmp_path / "m", template)
    assert batch_of(folder, chat("w1", "w2", "w3", "w4"), tmp_path)[1] == ids("w2 </s> w4 </s>")


def test_a_cut_answer_does_not_end_its_turn(model, tmp_path):
    notices = []
    assert batch_of(model, chat("w1", "w2 w3 w4 w5"), tmp_path, target_length=3, notices=notices)[1] == ids("w2 w3 w4")
    assert notices == ["1 of the 1 train targets are cut, and lose 2 tokens. --max-target-length 5 would keep all."]


def test_eos_is_added_only_to_an_answer_at_which_the_model_would_not_stop(references, tmp_path):
    folder = with_tokenizer(references.folder("tied"), tmp_path / "m", TEMPLATE.replace("{{ eos_token }}", " w9 "))
    assert batch_of(folder, chat("w1", "w2"), tmp_path)[1] == ids("w2 w9 </s>")
    assert batch_of(folder, chat("w1", "w2"), tmp_path, stops=ids("w9"))[1] == ids("w2 w9")


def test_a_sentencepiece_model_keeps_the_special_tokens_of_a_template(tmp_path):
    write_pieces(tmp_path, model_type="bpe", vocab_size=60)
    model = tmp_path / "tokenizer.model"
    template = "{{ bos_token }}{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
    settings = {"chat_template": template, "bos_token": "<s>", "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(model))
    tokens, labels = batch_of(model, chat("a test", "the end"), tmp_path)
    assert labels == [*pieces.encode("the end"), pieces.eos_id()]
    assert tokens == [pieces.bos_id(), *pieces.encode("a test"), pieces.eos_id(), *labels[:-1]]


@pytest.mark.parametrize(("weights", "expected"), [((0, 1), "w3 </s> w5 </s>"), ((1, 0), "w2 </s> w5 </s>")])
def test_adjacent_answers_in_generation_blocks_keep_their_own_weights(references, tmp_path, weights, expected):
    template = (
        "{% for message in messages %}{% if message.role == 'user' %}<user> {{ message.content }} <assistant>{% else %}"
        "{% generation %} {{ message.content }}{{ eos_token }}{% endgeneration %}{% endif %}{% endfor %}"
    )
    answers = [ANSWER | {"content": text, "weight": weight} for text, weight in zip(("w2", "w3"), weights, strict=True)]
    folder = with_tokenizer(references.folder("tied"), tmp_path / "m", template)
    assert batch_of(folder, [QUESTION, *answers, *chat("w4", "w5")], tmp_path)[1] == ids(expected)


@pytest.mark.parametrize("kind", ["LlamaTokenizer", "GPT2Tokenizer"])
def test_a_template_gets_the_bos_and_eos_that_the_settings_do_not_name(tmp_path, kind):
    if kind == "LlamaTokenizer":
        write_pieces(tmp_path, model_type="bpe", vocab_size=60)
    else:
        write_bpe(tmp_path, as_pair=True)
    template = "{{ bos_token }}{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "tokenizer_class": kind}))
    messages, reference = chat("a test", "the end"), transformers.AutoTokenizer.from_pretrained(tmp_path)
    reader = ExampleReader(SftDataConfig(), load_tokenizer(tmp_path), has_encoder=False)
    (example,) = reader.read([str(write(tmp_path / "in.jsonl", [{"messages": messages}]))], "", "target", None, print)
    assert example.text == reference.apply_chat_template(messages, tokenize=False)
    assert batch_of(tmp_path, messages, tmp_path)[0][0] == reference.bos_token_id
