"""DPO, SimPO and ORPO against TRL's own trainers, in the loss and every gradient."""

import json
import math
import re
import shutil
import sys
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

from megatron_lite.config.commands import FINETUNE
from megatron_lite.config.preferences import DPO_LOSS_TYPES
from megatron_lite.training import reference
from megatron_lite.training.finetuning import plan_finetuning
from megatron_lite.training.reference import LOG_PROBS_FILE
from tests.commands import column, read_metrics, refusal, run
from tests.data.sft.chats import CALL, TOOLS, WITH_TOOLS, chat
from tests.ranks import assert_same_gradients, steps_of_job
from tests.reference import disturbed, gradients_of, load_model
from tests.tuning import finetune, ids, pairs, records, with_tokenizer, write

PAIRS = pairs(7)
ONE_STEP = "--global-batch-size 7 --train-iters 1 --max-target-length 16"
REWARDS = ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")


def trl_dpo(model, frozen, folder, rows, **options):
    """TRL's loss on all rows as one batch, which it tokenizes itself, and its metrics."""
    import datasets  # a machine that runs only the GPU tests may lack these
    import trl

    config = trl.DPOConfig(str(folder / "trl"), use_cpu=True, bf16=False, activation_checkpointing=False, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<pad>")
    trainer = trl.DPOTrainer(
        model, frozen, config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    loss = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset)))
    return loss, {name: trainer._metrics["train"][name][0] for name in REWARDS}


def assert_equals_trl(references, tmp_path, model, flags, ranks=1, rows=PAIRS, **options):
    folder = with_tokenizer(references.folder(model), tmp_path / "model", WITH_TOOLS)
    other = disturbed(folder, tmp_path / "reference")
    flags += f" --objective dpo --load {folder} --reference-model {other} {ONE_STEP}"
    flags += f" --train-data {write(tmp_path / 'pairs.jsonl', rows)}"
    ((metrics, gradients),), _ = steps_of_job("finetune", flags, ranks)
    policy = load_model(folder)
    loss, rewards = trl_dpo(policy, load_model(other), folder, rows, **options)
    assert {name: metrics[name] for name in ("loss", *REWARDS)} == pytest.approx(
        {"loss": loss.item(), **rewards}, rel=1e-4
    )
    assert_same_gradients(gradients, gradients_of(policy, loss, model))


@pytest.mark.parametrize("loss_type", DPO_LOSS_TYPES)
def test_each_loss_type_equals_trls(references, tmp_path, loss_type):
    flags = f"--dpo-loss-type {loss_type} --beta 0.3 --label-smoothing 0.1 --discopop-tau 0.4 --micro-batch-size 3"
    options = {"loss_type": [loss_type], "beta": 0.3, "label_smoothing": 0.1, "discopop_tau": 0.4}
    assert_equals_trl(references, tmp_path, "untied", flags, **options)


@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        pytest.param("tied", 4, "--tp 2 --cp 2 --micro-batch-size 3", marks=pytest.mark.quick),
        ("tied", 4, "--pp 2 --pipeline-schedule zbv --zero-stage 3"),
        ("untied", 4, "--tp 2 --no-sequence-parallel --cp 2 --no-packing --micro-batch-size 4"),
        ("qwen3 moe", 4, "--ep 4 --tp 2 --micro-batch-size 2 --checkpoint-activations"),
        ("gemma2", 2, "--deepspeed --zero-stage 3 --no-packing --micro-batch-size 3"),
    ],
)
def test_a_mix_of_losses_equals_trls_under_any_layout(references, tmp_path, model, ranks, layout):
    flags = f"{layout} --dpo-loss-type sigmoid sigmoid_norm sft --dpo-loss-weights 1 2 0.3"
    options = {"loss_type": ["sigmoid", "sigmoid_norm", "sft"], "loss_weights": [1, 2, 0.3]}
    assert_equals_trl(references, tmp_path, model, flags, ranks, **options)


@pytest.mark.parametrize("form", ["prompt and answers", "whole chats", "whole texts"])
def test_records_are_read_as_trl_reads_them(references, tmp_path, form):
    def record(pair):
        if form == "whole texts":
            return {"chosen": f"{pair['prompt']} w70{pair['chosen']}", "rejected": f"{pair['prompt']} w71 w2"}
        prompt = chat("w3", "w4 w5", pair["prompt"])
        call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
        answers = {"chosen": [call], "rejected": [{"role": "assistant", "content": pair["rejected"]}]}
        if form == "whole chats":
            answers["chosen"] = [{"role": "assistant", "content": "w6"}]
            return {"tools": TOOLS, **{key: prompt + answer for key, answer in answers.items()}}
        return {"tools": TOOLS, "prompt": prompt, **answers}

    rows = list(map(record, PAIRS))
    assert_equals_trl(references, tmp_path, "tied", "--dpo-loss-type ipo", rows=rows, loss_type=["ipo"])


def test_every_spelling_of_a_pair_of_chats_gives_the_same_tokens(references, tmp_path):
    folder = with_tokenizer(references.folder("tied"), tmp_path / "model")
    question, good, bad = chat("w1"), chat("w1", "w2 w3"), chat("w1", "w4")
    spellings = [
        {"prompt": question, "chosen": good[1:], "rejected": bad[1:]},
        {"prompt": question, "chosen": "w2 w3", "rejected": bad[1]},
        {"prompt": "w1", "chosen": good[1:], "rejected": bad[1:]},
        {"prompt": "w1", "chosen": good, "rejected": bad},  # as UltraFeedback has it
        {"prompt": question, "chosen": good, "rejected": bad},
        {
            "conversations": [{"from": "human", "value": "w1"}],
            "chosen": good[1],
            "rejected": {"from": "gpt", "value": "w4"},
        },
        {"chosen": [message | {"tool_calls": None} for message in good], "rejected": json.dumps(bad)},  # from a table
    ]
    flags = f"--load {folder} --objective dpo --train-data {write(tmp_path / 'p.jsonl', spellings)}"
    train = plan_finetuning(FINETUNE.resolve(flags.split())).open_data().train
    expected = [ids(f"<s> <user> w1 </s> <assistant> {answer} </s>") for answer in ("w2 w3", "w4")]
    assert [sequence.tokens.tolist() for sequence in train.sequences()] == expected * len(spellings)
    assert [sequence.loss_mask.sum() for sequence in train.sequences()] == [3, 2] * len(spellings)


def test_a_plain_prompt_keeps_its_end_and_is_never_guessed_beside_a_question(references, tmp_path):
    folder = with_tokenizer(references.folder("tied"), tmp_path / "model")
    record = {"source": "w1 w2 w3 w4 w5", "question": "w6", "chosen": "w7 w8 w1", "rejected": "w7 w8 w2"}
    flags = f"--load {folder} --objective dpo --train-data {write(tmp_path / 'p.jsonl', [record])}"
    assert "give --source-field question" in refusal("finetune", f"{flags} --skip-bad-records")
    flags += " --source-field source --max-source-length 3"
    (pair,) = plan_finetuning(FINETUNE.resolve([*flags.split(), "--source-prefix", "w9 "])).open_data().train.examples
    assert pair.source.tolist() == pair.rejected.source.tolist() == ids("w9 w4 w5")


def test_a_stopped_pass_of_the_reference_goes_on_and_a_grown_one_opens_again(references, tmp_path, monkeypatch, capsys):
    folder = with_tokenizer(references.folder("tied"), tmp_path / "model")
    flags = f"--load {folder} --objective dpo --train-data {write(tmp_path / 'p.jsonl', pairs(16))} --train-iters 1"
    flags += f" --lr 0 --lr-decay-style constant --save {tmp_path}/run"
    monkeypatch.setattr("megatron_lite.training.batches._MICRO_BATCHES_PER_ROUND", 3)
    monkeypatch.setattr(reference, "_SECONDS_BETWEEN_LINES", -1)
    score = reference.Reference._score
    with monkeypatch.context() as patch:
        patch.setattr(
            reference.Reference,
            "_score",
            lambda *given: score(*given) if given[2].start < 6 else sys.exit("error: stop"),
        )
        assert "stop" in refusal("finetune", f"{flags} --vocab-size 120 --fp8-format hybrid")
        assert "stop" in refusal("finetune", f"{flags} --vocab-size 120")  # without FP8, it cannot use those scores
    finetune(f"{flags} --vocab-size 120", tmp_path / "m")
    rows, _ = finetune(f"{flags} --train-iters 2 --override-lr-scheduler", tmp_path / "m")
    assert re.findall(r"has (\d+) pairs to score", capsys.readouterr().out) == ["8", "8", "2", "8"]
    assert column(rows, "loss") == pytest.approx([math.log(2)] * 2, abs=1e-6)


def _answer_log_probs(model, key):
    """Each pair's log-probabilities of one answer's tokens, with the example alone in the batch."""
    for pair in PAIRS:
        prompt, answer = ids(pair["prompt"]), ids(pair[key] + " </s>")
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        yield logits.log_softmax(-1)[range(len(answer)), answer]


@pytest.mark.parametrize(
    ("objective", "model", "layout"),
    [("simpo", "mixtral", "--ep 2 --cp 2 --pp 2"), ("orpo", "tied", "--tp 2 --zero-stage 3 --micro-batch-size 2")],
)
def test_objectives_without_a_reference_equal_trls(references, tmp_path, objective, model, layout):
    from trl.experimental.cpo import CPOTrainer
    from trl.experimental.orpo import ORPOTrainer

    folder = with_tokenizer(references.folder(model), tmp_path / "model")
    flags = f"--load {folder} --train-data {write(tmp_path / 'p.jsonl', PAIRS)} --objective {objective} {ONE_STEP}"
    flags += " --beta 2 --simpo-gamma 0.7 --label-smoothing 0.1"
    ((metrics, gradients),), _ = steps_of_job("finetune", f"{flags} {layout}", ranks=4)
    policy = load_model(folder)
    chosen, rejected = (list(_answer_log_probs(policy, key)) for key in ("chosen", "rejected"))
    means = [torch.stack([each.mean() for each in side]) for side in (chosen, rejected)]
    trainer = SimpleNamespace(beta=2, alpha=0.0, loss_type="simpo", simpo_gamma=0.7, label_smoothing=0.1)
    trainer.accelerator = SimpleNamespace(device="cpu")
    if objective == "simpo":
        losses, *rewards = CPOTrainer.cpo_loss(trainer, *means)
        loss = losses.mean()
    else:
        losses, *rewards, _, _ = ORPOTrainer.odds_ratio_loss(trainer, *means)
        loss = -torch.cat(chosen).mean() - losses.mean()
    expected = [loss.item(), *(each.mean().item() for each in rewards)]
    assert [metrics[name] for name in ("loss", *REWARDS[:2])] == pytest.approx(expected, rel=1e-5)
    assert_same_gradients(gradients, gradients_of(policy, loss, model))


def test_under_lora_the_reference_is_the_base_as_in_trl(references, tmp_path):
    folder = with_tokenizer(references.folder("tied"), tmp_path / "model")
    flags = f"--load {folder} --objective dpo --lora-rank 3 {ONE_STEP} --save {tmp_path}/run --lr 0.05"
    ((first, _),), _ = steps_of_job("finetune", f"{flags} --train-data {write(tmp_path / 'old.jsonl', pairs(7, 5))}")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/peft --to peft")
    # These pairs are new to the run, so their reference must come from the base.
    flags += (
        f" --train-data {write(tmp_path / 'new.jsonl', PAIRS)} --train-iters 2 --override-lr-scheduler --tp 2 --pp 2"
    )
    ((metrics, gradients),), _ = steps_of_job("finetune", flags, ranks=4)
    policy = peft.PeftModel.from_pretrained(load_model(folder), tmp_path / "peft", is_trainable=True)
    loss, _ = trl_dpo(policy, load_model(folder), folder, PAIRS)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5) != math.log(2)
    assert_same_gradients(gradients, gradients_of(policy, loss, "tied"))


def test_the_reference_survives_a_resume_without_its_model(references, tmp_path):
    folder = with_tokenizer(references.folder("qwen3 moe"), tmp_path / "model")
    data = f"--train-data {write(tmp_path / 't.jsonl', pairs(40))} --valid-data {write(tmp_path / 'v.jsonl', PAIRS)}"
    flags = f"--load {folder} {data} --objective dpo --lr 1e-2 --adam-eps 1e-4 --lr-decay-style constant"
    flags += " --global-batch-size 8 --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.1"
    whole, (before, after) = finetune(f"{flags} --train-iters 5 --zero-shot-evaluation", tmp_path / "whole")
    assert [whole[0]["loss"], before["valid_loss"]] == pytest.approx([math.log(2)] * 2, abs=1e-6)
    assert whole[0]["rewards/accuracies"] == 0 < after["valid_rewards/accuracies"]

    flags += f" --save {tmp_path}/run --train-iters 4"
    finetune(f"{flags} --exit-interval 2", tmp_path / "parts")
    shutil.move(folder, tmp_path / "moved")
    finetune(f"{flags} --tp 2 --ep 2 --micro-batch-size 3", tmp_path / "parts")
    flags += " --train-iters 5 --override-lr-scheduler"  # whose last pairs no launch has scored
    assert "as --reference-model" in refusal("finetune", flags)
    assert "other weights" in refusal("finetune", f"{flags} --reference-model {tmp_path}/run")
    parts, scores = finetune(f"{flags} --reference-model {tmp_path}/moved", tmp_path / "parts")
    for key in ("loss", "rewards/margins", "aux_loss"):
        assert column(parts, key) == pytest.approx(column(whole, key), rel=1e-3, abs=1e-6)
    assert scores[-1] == pytest.approx(after, rel=1e-3)
    finetune(f"{flags} --reference-model {tmp_path}/pruned", tmp_path / "unused")  # nothing is left to score
    _, (alone,) = finetune(f"--load {tmp_path}/run {data} --objective dpo --train-iters 0", tmp_path / "alone")
    assert alone["valid_rewards/margins"] == pytest.approx(after["valid_rewards/margins"], rel=1e-3)

    run("convert", f"--load {tmp_path}/run --save {tmp_path}/hf --to hf")
    assert not (tmp_path / "hf" / LOG_PROBS_FILE).exists()
    stored = tmp_path / "run/step-00000005" / LOG_PROBS_FILE
    stored.write_bytes(stored.read_bytes()[:-1] + b"\1")
    assert "checksum" in refusal("finetune", f"{flags} --train-iters 6")


def test_dpo_starts_anew_from_a_tuning_run_and_without_its_dropout(references, tmp_path):
    folder = with_tokenizer(references.folder("tied"), tmp_path / "model")
    sft = f"--load {folder} --train-data {write(tmp_path / 't.jsonl', records(8))} --save {tmp_path}/sft --lr 1e-2"
    finetune(f"{sft} --hidden-dropout 0.3 --attention-dropout 0.3", tmp_path / "m")
    flags = f"--train-data {write(tmp_path / 'p.jsonl', PAIRS)} --objective dpo --train-iters 1"
    finetune(f"{flags} --load {tmp_path}/sft", tmp_path / "dpo")
    (row,) = read_metrics(tmp_path / "dpo")
    assert (row["step"], row["loss"]) == (1, pytest.approx(math.log(2), abs=1e-6))
    assert "holds a run with --objective sft" in refusal("finetune", f"{flags} --save {tmp_path}/sft")


ANSWER = [{"role": "assistant", "content": "w2"}]


@pytest.mark.parametrize(
    ("record", "flags", "message"),
    [
        ({"chosen": ""}, "", "line 2: 'chosen' is empty"),
        ({"rejected": " \n"}, "", "line 2: 'rejected' is empty"),
        ({"rejected": [{"role": "assistant", "content": " "}]}, "", "'rejected' is empty"),
        ({"chosen": "w2", "rejected": "w2"}, "", "line 2: its two answers are identical"),
        ({"chosen": "w2", "rejected": ANSWER}, "", "identical as tokens"),
        ({"chosen": "w1 w2 w3", "rejected": "w1 w2 w4"}, "--max-target-length 3", "identical once --max-target"),
        ({}, "--max-target-length 1", "cuts 'chosen' to nothing"),
        ({"prompt": None, "chosen": "w1", "rejected": "x2"}, "", "line 2: it has no 'prompt'"),
        (
            {"chosen": ANSWER, "prompt": chat("w1"), "rejected": chat("w2")},
            "",
            "line 2: 'rejected' has no answer right after",
        ),
        ({"prompt": "", "chosen": "w31 w4", "rejected": "w32 w5"}, "", "begin with different words"),
        ({"chosen": chat("w1", "w2"), "rejected": chat("w3", "w2")}, "", "have no prompt in common"),
        (
            {"chosen": chat("w1", "w2", "w3", "w4")[1:], "rejected": ANSWER},
            "--max-source-length 6",
            "different prompts",
        ),
        ({"chosen": 3}, "", "line 2: 'chosen' holds 3, not text"),
        ({}, "--chosen-field best", "line 1 has no key 'best'"),
        ({}, "--source-field question", "line 1 has no key 'question'"),
        ({}, "--objective sft", "is a preference pair. Add --objective"),
        ({}, "--objective sft --beta 0.2", "--preference-beta is about preferences"),
        ({}, "--dpo-loss-type aot", "would follow the layout"),
        ({}, "--dpo-loss-type exo_pair", "smoothing above 0"),
        ({}, "--dpo-loss-weights 1 2", "has 2 weights"),
        ({}, "--teacher gpt2", "each decide the loss"),
    ],
)
def test_a_bad_pair_or_flag_is_named(references, tmp_path, record, flags, message):
    folder = with_tokenizer(references.folder("tied"), tmp_path / "model")
    good = {"prompt": "w1", "chosen": "w2", "rejected": "w3"}
    data = write(tmp_path / "p.jsonl", [good, good | record])
    flags = f"--load {folder} --train-data {data} --objective dpo {flags}"
    assert message in refusal("finetune", flags)
    if record:
        (row,), _ = finetune(f"{flags} --skip-bad-records", tmp_path / "m")
        assert row["loss"] == pytest.approx(math.log(2))


@pytest.mark.parametrize("form", ["csv", "parquet", "chats", "alpaca"])
def test_pairs_without_an_objective_are_recognised(references, tmp_path, form):
    folder, pair = with_tokenizer(references.folder("tied"), tmp_path / "model"), PAIRS[0]
    path = tmp_path / f"pairs.{form if form in ('csv', 'parquet') else 'jsonl'}"
    if form == "csv":
        path.write_text(f"{','.join(pair)}\n{','.join(pair.values())}\n")
    elif form == "parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([pair]), path)
    elif form == "chats":
        write(path, [{"prompt": chat("w1"), "chosen": ANSWER, "rejected": "w3"}])
    else:
        write(path, [{"instruction": "w1", "chosen": "w2", "rejected": "w3"}])
    assert "Add --objective dpo" in refusal("finetune", f"--load {folder} --train-data {path}")
