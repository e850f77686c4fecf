"""Chats in the commands: training, exporting and showing the trained tokens."""

import json

import transformers

from tests.commands import refusal, run
from tests.data.sft.chats import chat
from tests.tuning import TEMPLATE, finetune, read, with_tokenizer, write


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


def test_a_model_learns_to_answer(references, tmp_path):
    folder = with_tokenizer(references.folder("untied"), tmp_path / "m")
    (data := tmp_path / "chats.json").write_text(
        json.dumps([{"turns": chat(f"w{n}", f"w{n + 9} w1")} for n in range(4)])
    )
    flags = f"--load {folder} --train-data {data} --valid-data {data} --messages-field turns --metrics exact_match"
    sizes = "--global-batch-size 4 --micro-batch-size 4 --train-iters 40 --lr 2e-2"
    assert finetune(f"{flags} {sizes}", tmp_path / "metrics")[1][0]["exact_match"] == 100
