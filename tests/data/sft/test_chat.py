"""Chats get the template's tokens, and loss on the assistant's turns alone."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest
import sentencepiece
import transformers

from megatron_lite.config.sft import InstructionConfig, SftDataConfig
from megatron_lite.data.sft.encoder import SftEncoder
from megatron_lite.data.sft.examples import ExampleReader
from megatron_lite.data.sft.splits import open_sft_splits
from megatron_lite.data.tokenizers.tokenizer import load_tokenizer
from megatron_lite.utils.errors import UserError
from tests.checkpoint.test_exported_tokenizer import write_bpe
from tests.commands import refusal, run
from tests.data.corpora import write_pieces
from tests.tuning import TEMPLATE, finetune, ids, read, with_tokenizer, write

WITH_TOOLS = "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}" + TEMPLATE.replace(
    "{{ message.content }}",
    "{{ '' + message.content }}{% for call in message.tool_calls %} {{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %} {{ key }} {{ value }}{% endfor %}{% endfor %}",
).replace("message.role", "'assistant' if message.role == 'assistant' else 'user'")


def chat(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def samples_of(tokenizer, data, notices=None, target_length=50, stops=(), **options):
    config, tokenizer = SftDataConfig(train_data=(str(data),), **options), load_tokenizer(tokenizer)
    reader = ExampleReader(config, tokenizer, has_encoder=False)
    encoder = SftEncoder(tokenizer, config, target_length, has_encoder=False, stop_ids=stops)
    return open_sft_splits(config, InstructionConfig(), reader, encoder, 0, [] if notices is None else notices)["train"]


def batch_of(tokenizer, messages, tmp_path, **options):
    """Takes a record in place of the messages too."""
    record = messages if isinstance(messages, dict) else {"messages": messages}
    batch = samples_of(tokenizer, write(tmp_path / "chat.jsonl", [record]), **options).batch([0])
    return batch["tokens"][0].tolist(), [label for label in batch["labels"][0].tolist() if label >= 0]


@pytest.fixture
def model(references, tmp_path):
    return with_tokenizer(references.folder("tied"), tmp_path / "model", WITH_TOOLS)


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


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": chat("w1 w2", "w3"), "source": "w9"},
        {"messages": json.dumps(chat("w1 w2", "w3"))},
        {"messages": chat(parts("w1", " w2"), parts("w3"))},
        {"messages": chat("w1 w2", "w3", "w4")},
        {"conversations": sharegpt(("human", "w1 w2"), ("gpt", "w3"))},
        {"instruction": "w1", "input": "w2", "output": "w3"},
        {"instruction": "w1 w2", "input": "", "output": "w3"},
        {"prompt": chat("w1 w2"), "completion": chat("w1 w2", "w3")[1:]},
    ],
)
def test_every_format_gives_the_same_chat(model, tmp_path, record):
    assert batch_of(model, record, tmp_path) == (ids("<s> <user> w1 w2 </s> <assistant> w3"), ids("w3 </s>"))


CALL = {"name": "w5", "arguments": {"w6": "w7"}}
AS_TEXT = {"name": "w5", "arguments": json.dumps(CALL["arguments"])}
QUESTION, RESULT, ANSWER = chat("w1")[0], {"role": "tool", "content": "w2"}, {"role": "assistant", "content": "w3"}
TOOLS = [{"type": "function", "function": {"name": "w5"}}]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [QUESTION, ANSWER | {"content": None, "tool_calls": [{"function": AS_TEXT}]}, RESULT, ANSWER]},
        {"messages": [QUESTION, {"role": "assistant", "function_call": CALL}, RESULT | {"role": "function"}, ANSWER]},
        {
            "conversations": sharegpt(
                ("human", "w1"), ("function_call", json.dumps(CALL)), ("observation", "w2"), ("gpt", "w3")
            )
        },
    ],
)
@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS)], ids=["list", "text"])
def test_tool_calls_have_loss_and_their_results_none(model, tmp_path, record, tools):
    tokens, labels = batch_of(model, record | {"tools": tools}, tmp_path)
    assert tokens == ids("w5 <s> <user> w1 </s> <assistant> w5 w6 w7 </s> <user> w2 </s> <assistant> w3")
    assert labels == ids("w5 w6 w7 </s> w3 </s>")


def test_tables_give_the_same_chats(model, tmp_path):
    calls = [{"name": "w5", "arguments": {key: "w7"}} for key in ("w6", "w8")]
    rows = [{"messages": [QUESTION, ANSWER | {"tool_calls": [call]}], "tools": TOOLS} for call in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "chats.parquet")
    with (tmp_path / "chats.csv").open("w") as file:
        csv.writer(file).writerows([rows[0], *(map(json.dumps, row.values()) for row in rows)])
    files = (write(tmp_path / "chats.jsonl", rows), tmp_path / "chats.parquet", tmp_path / "chats.csv")
    assert len({samples_of(model, file).fingerprint() for file in files}) == 1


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


def test_whatever_is_not_trained_on_is_counted(references, tmp_path):
    rows = [
        {"messages": [QUESTION, ANSWER | {"reasoning_content": "w8"}], "id": "a"},
        {"messages": [QUESTION | {"name": "w8"}, ANSWER | {"tool_calls": [CALL]}, RESULT], "tools": TOOLS, "id": "b"},
        {"source": "w1", "input": "w2", "target": "w3"},
    ]
    notices = []
    samples_of(with_tokenizer(references.folder("tied"), tmp_path / "m"), write(tmp_path / "in.jsonl", rows), notices)
    assert notices == [
        "--train-data: 2 of 3 records have the key 'id', which is not read.",
        "--train-data: 1 of 3 records have messages after the last trained answer, which are left out.",
        "--train-data: 1 of 3 records have the key 'input', which is not read.",
        *(
            f"--train-data: 1 of 3 records hold {what} that the chat template leaves out."
            for what in ("reasoning", "the key 'name'", "tool calls", "tools")
        ),
    ]


def test_without_a_template_alpaca_and_trl_are_plain_text(references, tmp_path):
    folder = with_tokenizer(references.folder("tied"), tmp_path / "m", None)
    for record in ({"instruction": "w1", "input": "w2", "output": "w3"}, {"prompt": "w1 w2", "completion": "w3"}):
        assert batch_of(folder, record, tmp_path) == (ids("w1 w2 w3"), ids("w3 </s>"))


def test_a_given_template_trains_the_model_and_stays_with_it(model, tmp_path):
    (template := tmp_path / "new.jinja").write_text("w9 " + TEMPLATE, "utf-8-sig")
    data = write(tmp_path / "chats.jsonl", [{"messages": chat("w1", "w2")}])
    flags = f"--load {model} --train-data {data} --train-iters 1 --global-batch-size 1 --save {tmp_path}/run"
    finetune(f"{flags} --chat-template {template} --input-record-file {tmp_path}/seen.jsonl", tmp_path / "metrics")
    (seen,) = read(tmp_path / "seen.jsonl")
    assert seen["source"] == "w9 <s> <user> w1 </s> <assistant>" and seen["loss_mask"] == [0] * 6 + [1] * 2
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/out --to hf")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(chat("w1", "w2"))
    assert exported["input_ids"] == seen["source_ids"] + seen["target_ids"]
    assert "no such file" in refusal("finetune", f"{flags} --chat-template {tmp_path}/gone.jinja")


def test_the_trained_tokens_are_shown_without_reading_weights(model, tmp_path, capsys):
    (model / "model.safetensors").unlink()
    data = write(tmp_path / "chats.jsonl", [{"messages": chat("w1", "w2")}, {"messages": chat("w1", "w2", "w3", "w4")}])
    run("inspect-examples", f"--load {model} --train-data {data} --example 1 --lr 1e-4")
    assert capsys.readouterr().out.splitlines()[1:] == [
        "train example 1: 13 tokens, 4 with loss",
        "           '<s> <user> w1 </s> <assistant>'",
        "  trained  'w2 </s>'",
        "           '<user> w3 </s> <assistant>'",
        "  trained  'w4 </s>'",
    ]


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
        (TEMPLATE, [{"speaker": "human", "text": "w1"}], "message 1 needs text under 'role' and 'content'"),
        (TEMPLATE, [{"role": "user", "text": "w1"}], "message 1 has no 'content'"),
        (TEMPLATE, {"messages": "w1"}, "'messages' must be a list of messages"),
        (TEMPLATE, chat([{"type": "image_url"}], "w2"), "'image_url' without text"),
        (TEMPLATE, [*chat("w1"), {"role": "assistant", "content": "w2", "weight": 0.5}], "weight 0.5"),
        (TEMPLATE, [*chat("w1"), {"role": "assistant", "tool_calls": [{"id": 1}]}], "names no function"),
        (TEMPLATE, {"messages": chat("w1", "w2"), "tools": "w3"}, "'tools' holds 'w3', not a list"),
        (TEMPLATE, chat("w1", "\ud800"), "UTF-8|JSON"),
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


def notices_of(references, tmp_path, template, *rows):
    notices = []
    folder = with_tokenizer(references.folder("tied"), tmp_path / "m", template)
    samples_of(folder, write(tmp_path / "in.jsonl", rows), notices)
    return [notice.partition(" records ")[2] for notice in notices]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (WITH_TOOLS, None),
        ("{{ tools | tojson }}" + TEMPLATE, "tool calls"),
        (WITH_TOOLS.replace("{{ key }} {{ value }}", ""), "tool calls"),
        (WITH_TOOLS.replace("{{ tool.function.name }}", ""), "tools"),
    ],
    ids=["all kept", "calls", "arguments", "tools"],
)
def test_a_name_elsewhere_in_the_text_does_not_hide_what_is_left_out(references, tmp_path, template, expected):
    record = {"messages": [QUESTION, ANSWER | {"content": "w5 w6", "tool_calls": [CALL]}], "tools": TOOLS}
    wanted = [f"hold {expected} that the chat template leaves out."] if expected else []
    assert notices_of(references, tmp_path, template, record) == wanted


@pytest.mark.parametrize("shows_names", [False, True])
def test_the_name_of_a_message_is_shown_or_counted(references, tmp_path, shows_names):
    template = WITH_TOOLS.replace("{{ '' +", "{{ message.name }} {{ '' +") if shows_names else WITH_TOOLS
    notices = notices_of(references, tmp_path, template, {"messages": [QUESTION | {"name": "w1"}, ANSWER]})
    assert notices == ([] if shows_names else ["hold the key 'name' that the chat template leaves out."])


@pytest.mark.parametrize("record", [{"messages": chat("w1", "w2")}, {"prompt": "w1", "completion": "w2"}])
def test_every_unread_key_that_holds_a_value_is_counted(references, tmp_path, record):
    notices = notices_of(references, tmp_path, TEMPLATE, record | {"label": False, "score": 0, "a": None, "b": ""})
    assert notices == [f"have the key {key!r}, which is not read." for key in ("label", "score")]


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
    (example,) = reader.read([str(write(tmp_path / "in.jsonl", [{"messages": messages}]))], "", "target", None, [])
    assert example.text == reference.apply_chat_template(messages, tokenize=False)
    assert batch_of(tmp_path, messages, tmp_path)[0][0] == reference.bos_token_id


def test_a_template_that_uses_another_unnamed_token_of_the_class_is_refused(tmp_path):
    write_pieces(tmp_path, model_type="bpe", vocab_size=60)
    settings = {"chat_template": "{{ unk_token }}" + TEMPLATE, "tokenizer_class": "LlamaTokenizer"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="uses unk_token"):
        batch_of(tmp_path, chat("a", "b"), tmp_path)
