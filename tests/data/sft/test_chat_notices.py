"""What a chat loses is counted, and a chat or template that cannot be used is refused."""

import json

import pytest

from megatron_lite.utils.errors import UserError
from tests.data.corpora import write_pieces
from tests.data.sft.chats import ANSWER, CALL, QUESTION, RESULT, TOOLS, WITH_TOOLS, batch_of, chat, samples_of
from tests.tuning import TEMPLATE, with_tokenizer, write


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


def test_a_template_that_uses_another_unnamed_token_of_the_class_is_refused(tmp_path):
    write_pieces(tmp_path, model_type="bpe", vocab_size=60)
    settings = {"chat_template": "{{ unk_token }}" + TEMPLATE, "tokenizer_class": "LlamaTokenizer"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="uses unk_token"):
        batch_of(tmp_path, chat("a", "b"), tmp_path)
