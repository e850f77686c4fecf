"""Every form of a record gives the same chat."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.data.sft.chats import ANSWER, CALL, QUESTION, RESULT, TOOLS, batch_of, chat, samples_of
from tests.tuning import ids, with_tokenizer, write


def test_roles_may_have_capitals(references, tmp_path):
    messages = [message | {"role": message["role"].title()} for message in chat("w1", "w2")]
    assert batch_of(with_tokenizer(references.folder("tied"), tmp_path / "m"), messages, tmp_path)[1] == ids("w2 </s>")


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


AS_TEXT = {"name": "w5", "arguments": json.dumps(CALL["arguments"])}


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


def test_without_a_template_alpaca_and_trl_are_plain_text(references, tmp_path):
    folder = with_tokenizer(references.folder("tied"), tmp_path / "m", None)
    for record in ({"instruction": "w1", "input": "w2", "output": "w3"}, {"prompt": "w1 w2", "completion": "w3"}):
        assert batch_of(folder, record, tmp_path) == (ids("w1 w2 w3"), ids("w3 </s>"))
