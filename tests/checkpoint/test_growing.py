"""A larger vocabulary against transformers' resize_token_embeddings, and under LoRA against PEFT's trainable tokens."""

import peft
import pytest
import tokenizers
import torch

from megatron_lite import read_weights
from megatron_lite.checkpoint.loading import open_model
from tests.cli.test_finetune import mean_loss
from tests.commands import SMALL, assert_same_state, column, pretrain, refusal, run, stored_state
from tests.reference import load_model
from tests.tuning import SPECIAL, WORDS, finetune, records, with_tokenizer, write

OLD_TOKENS, OLD_ROWS = len(SPECIAL) + len(WORDS) + 1, 101  # so the model has four rows of padding
LR, DECAY, EPS, STEPS = 1e-2, 0.5, 1e-4, 3
RECIPE = f"--lr {LR} --weight-decay {DECAY} --adam-eps {EPS} --clip-grad 1 --lr-decay-style constant"
RECIPE += " --adam-beta1 0.9 --adam-beta2 0.999 --global-batch-size 6"


def extended(model, folder, count):
    """The model with its tokenizer, and a folder that has that tokenizer with more words."""
    base, larger = with_tokenizer(model, folder / "model"), with_tokenizer(model, folder / "tokenizer")
    tokenizer = tokenizers.Tokenizer.from_file(str(larger / "tokenizer.json"))
    tokenizer.add_tokens([tokenizers.AddedToken(f"n{number}", single_word=True) for number in range(count)])
    tokenizer.save(str(larger / "tokenizer.json"))
    return base, larger


def with_new_words(rows, count):
    return [
        {
            key: f"n{(7 * number + len(key) + len(text)) % count} {text} n{count - 1 - number % count}"
            for key, text in row.items()
        }
        for number, row in enumerate(rows)
    ]


@pytest.fixture(autouse=True)
def _ids_of_new_words(monkeypatch):
    old = [*SPECIAL, *WORDS, "Answer:"]

    def ids(text):
        return [OLD_TOKENS + int(word[1:]) if word[0] == "n" else old.index(word) for word in text.split()]

    monkeypatch.setattr("tests.cli.test_finetune.ids", ids)


def resized(folder, rows):
    model = load_model(folder)
    head = model.lm_head.weight.detach().clone()
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    model.resize_token_embeddings(rows, mean_resizing=False)
    if not is_tied:  # transformers 5 ties a T5 again as it resizes it
        model.lm_head.weight = torch.nn.Parameter(torch.cat([head, head.new_zeros(rows - len(head), head.shape[1])]))
    for table in (model.get_input_embeddings().weight, model.lm_head.weight):
        table.data[OLD_ROWS:] = table.data[:OLD_ROWS].mean(0)
    return model


def train(model, rows):
    """Returns the losses of full-batch steps."""
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [{"params": [p for p in trained if (p.ndim > 1) == d], "weight_decay": DECAY * d} for d in (True, False)]
    optimizer, losses = torch.optim.AdamW(groups, lr=LR, eps=EPS), []
    for _ in range(STEPS):
        (loss := mean_loss(model, rows)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def tables(model):
    return {"embedding": model.get_input_embeddings().weight, "head": model.get_output_embeddings().weight}


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("untied", "--tp 2 --dp 2 --zero-stage 3"),  # a rank has only new rows, and shards end within a row
        ("tied", "--pp 2"),
        ("flan", "--tp 3"),
    ],
)
def test_training_equals_transformers(references, tmp_path, model, layout):
    (base, tokenizer), rows = extended(references.folder(model), tmp_path, 20), with_new_words(records(6), 20)
    flags = f"--load {base} --tokenizer {tokenizer} --vocab-size 230 --train-data {write(tmp_path / 't.jsonl', rows)}"
    flags += f" {RECIPE} --train-iters {STEPS} --max-target-length 12 --micro-batch-size 3 {layout}"
    ours, _ = finetune(f"{flags} --save {tmp_path}/run", tmp_path / "m")
    theirs = resized(base, 230)
    assert column(ours, "loss") == pytest.approx(train(theirs, rows), rel=1e-5)
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/hf --to hf")
    torch.testing.assert_close(tables(load_model(tmp_path / "hf")), tables(theirs), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("model", "count", "layout"),
    [
        ("untied", 120, "--tp 3"),  # the new rows lie on two ranks, and the third has none
        ("tied", 9, "--pp 2 --dp 2 --zero-stage 3 --pipeline-schedule zero-bubble --micro-batch-size 1"),
        ("t5", 9, "--tp 2 --no-sequence-parallel --checkpoint-activations"),
        ("untied", 3, "--dp 2 --deepspeed --zero-stage 3"),  # they fit into the padding
        pytest.param("tied", 9, "--tp 2 --device cuda --fp32 --share-gpus", marks=pytest.mark.gpu),
    ],
)
def test_lora_trains_the_new_rows_alone_as_peft_does(references, tmp_path, model, count, layout):
    (base, tokenizer), rows = extended(references.folder(model), tmp_path, count), with_new_words(records(6), count)
    size, target = max(OLD_ROWS, OLD_TOKENS + count), "v" if model == "t5" else "v_proj"
    flags = f"--load {base} --tokenizer {tokenizer} --train-data {write(tmp_path / 't.jsonl', rows)} {RECIPE}"
    flags += f" --lora-rank 2 --lora-targets {target} --max-target-length 12 --micro-batch-size 3"
    finetune(f"{flags} --lr 0 --train-iters 1 --save {tmp_path}/start", tmp_path / "unused")
    flags += f" --train-iters {STEPS} --save {tmp_path}/run"
    finetune(f"{flags} --exit-interval 2 {layout}", tmp_path / "m")
    ours, _ = finetune(flags, tmp_path / "m")

    names = {"t5": ["shared"], "tied": ["embed_tokens"], "untied": ["embed_tokens", "lm_head"]}[model]
    tokens = {name: list(range(OLD_TOKENS, size)) for name in names}
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=[target], trainable_token_indices=tokens)
    theirs, start = peft.get_peft_model(resized(base, size), config).eval(), stored_state(tmp_path / "start")
    for name, parameter in theirs.named_parameters():
        if ".lora_A" in name:
            parameter.data.copy_(start["weight", name.removeprefix("base_model.model.").replace(".default", "")])
    assert column(ours, "loss") == pytest.approx(train(theirs, rows), rel=1e-5)
    assert {name.rpartition(".")[2] for _, name in start if ".lora_" not in name} == {"trained_rows"}

    run("convert", f"--load {tmp_path}/run --save {tmp_path}/hf --to hf")
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/peft --to peft --verify")
    merged, blank = load_model(tmp_path / "hf"), load_model(base)
    blank.resize_token_embeddings(size, mean_resizing=False)
    for exported in (merged, peft.PeftModel.from_pretrained(blank, tmp_path / "peft")):
        assert mean_loss(exported, rows).item() == pytest.approx(mean_loss(theirs, rows).item(), rel=1e-5)
    for name, table in tables(merged).items():
        assert torch.equal(table[:OLD_TOKENS], tables(load_model(base))[name][:OLD_TOKENS])
        assert not torch.equal(table[OLD_TOKENS:], tables(resized(base, size))[name][OLD_TOKENS:])
    torch.testing.assert_close(read_weights(tmp_path / "peft"), read_weights(tmp_path / "hf"))


@pytest.mark.quick
def test_a_grown_run_is_a_new_one_that_resumes(corpus, tmp_path, capsys):
    flags = f"{SMALL} {corpus} --lr-decay-style constant"
    pretrain(f"{flags} --train-iters 2 --save {tmp_path}/old")
    size = open_model(f"{tmp_path}/old").record.config["vocab_size"] + 10
    assert "new --save" in refusal("pretrain-llama", f"{flags} --vocab-size {size} --save {tmp_path}/old")
    assert "the weights in" in refusal("pretrain-llama", f"{flags} --vocab-size 9 --load {tmp_path}/old")
    flags += f" --load {tmp_path}/old --train-iters 2"
    before = pretrain(f"{flags} --finetune", tmp_path / "before")
    after = pretrain(f"{flags} --vocab-size {size} --save {tmp_path}/whole", tmp_path / "after")
    assert "starts a new run" in "".join(capsys.readouterr()) and column(after, "step") == [1, 2]
    assert 0 < after[0]["loss"] - before[0]["loss"] < 10 / (size - 10)  # by Jensen's inequality
    run("convert", f"--load {tmp_path}/old --vocab-size {size} --save {tmp_path}/grown --to native")
    for _ in range(2):
        pretrain(f"{flags} --load {tmp_path}/grown --vocab-size {size} --save {tmp_path}/parts --exit-interval 1")
    assert_same_state(tmp_path / "parts", tmp_path / "whole")


def test_only_an_extension_of_the_models_tokenizer_grows_it_unasked(references, tmp_path):
    base, tokenizer = extended(references.folder("tied"), tmp_path, 9)
    flags = f"--load {base} --tokenizer {tokenizer}"
    run("convert", f"{flags} --save {tmp_path}/hf --to hf --verify")
    torch.testing.assert_close(tables(load_model(tmp_path / "hf")), tables(resized(base, OLD_TOKENS + 9)))
    assert "own tokenizer." in refusal("generate", f"{flags} --prompt w1")
    assert "cannot grow" in refusal("convert", f"{flags} --save {tmp_path}/peft --to peft")
    file = tokenizer / "tokenizer.json"
    file.write_text(file.read_text().replace('"w1"', '"other"'))
    assert f"--vocab-size {OLD_TOKENS + 9}" in refusal("convert", f"{flags} --save {tmp_path}/other --to hf")
