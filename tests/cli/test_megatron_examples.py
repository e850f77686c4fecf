"""Megatron's example scripts run with only their sizes and paths changed, and their flags take effect."""

import json
import math

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer

from megatron_lite.checkpoint.loading import open_model
from megatron_lite.cli.commands import run_command
from megatron_lite.config.commands import PLAN
from megatron_lite.training.model_source import named_model
from tests.cli.megatron_examples import GPT_3, LLAMA_2, LLAMA_3, LLAMA_3_FP8, LLAMA_3_MOCK, MIXTRAL
from tests.commands import SMALL, assert_same_state, column, pretrain, read_metrics, refusal, run, stored_state
from tests.data.corpora import write_texts
from tests.reference import load_model

TINY = (
    "--device cpu --num-layers 2 --hidden-size 16 --num-attention-heads 4 --seq-length 8 --max-position-embeddings 8 "
    "--global-batch-size 4 --log-interval 1 --eval-iters 1"
)


def example(flags, folder, sizes):
    """Runs it and returns its rows. The words are split as the scripts do, which leaves their quotes in."""
    paths = f"--save {folder}/run --load {folder}/run --tensorboard-dir {folder}/run/tensorboard"
    run_command("pretrain-gpt", f"{flags} {TINY} {sizes} {paths} --metrics-file {folder}/metrics".split())
    return read_metrics(folder / "metrics")


def exported(folder):
    run("convert", f"--load {folder}/run --save {folder}/hf --to hf")
    return load_model(folder / "hf").config


def test_llama_3(tmp_path):
    sizes = "--ffn-hidden-size 24 --num-query-groups 2 --kv-channels 4 --vocab-size 64 --dp 2"
    sizes += " --train-samples 24 --lr-decay-samples 20 --lr-warmup-samples 4"
    rows = example(f"{LLAMA_3} {LLAMA_3_FP8} {LLAMA_3_MOCK} --data-cache-path {tmp_path}/cache", tmp_path, sizes)
    assert column(rows, "lr")[::2] == pytest.approx([0, 1e-5 + 7e-5 * (1 + 0.5**0.5), 1e-5 + 7e-5 * (1 - 0.5**0.5)])
    stored = open_model(f"{tmp_path}/run")
    assert stored.state["schedule"]["embedding_peak"] == 5e-4 and stored.record.dtype == "bf16"
    assert stored.record.config["norm_zero_centered"] and stored.record.config["rope_theta"] == 1e6
    assert not [name for name in stored.weights.tensors if "bias" in name or "positions" in name]


def test_gpt_3(tmp_path):
    texts = [f"The {number}th document has {number % 7} more words than the last." for number in range(400)]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, vocab_size=300, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save_model(str(tmp_path))
    files = f"--vocab-file {tmp_path}/vocab.json --merge-file {tmp_path}/merges.txt"
    run("preprocess", f"--input {write_texts(tmp_path / 't.jsonl', texts)} --output-prefix {tmp_path}/t {files}")
    sizes = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --train-iters 6 --lr-decay-iters 5"
    sizes += " --step-batch-size-schedule 0:1 16:3 0.05K:4"
    rows = example(f"{GPT_3} {files} --data-path {tmp_path}/t_text_document", tmp_path, sizes)
    assert column(rows, "batch_size") == [1, 1, 3, 3, 4, 4] and "loss_scale" in rows[0]
    config = exported(tmp_path)
    assert (config.model_type, config.activation_function, config.tie_word_embeddings) == ("gpt2", "gelu_new", True)
    assert config.embd_pdrop == config.resid_pdrop == config.attn_pdrop == 0.1 and config.n_positions == 8


def test_mixtral_and_its_relaunch_without_the_optimizer(corpus, tmp_path):
    flags = f"{MIXTRAL} {corpus.replace('--tokenizer', '--tokenizer-model')}"
    sizes = "--ffn-hidden-size 24 --num-query-groups 2 --num-experts 4 --split 98,1,1 --exit-interval 3"
    sizes += " --pipeline-model-parallel-size 2 --expert-model-parallel-size 2"
    sizes += " --train-iters 5 --lr-decay-iters 5 --lr-warmup-iters 2"
    example(flags, tmp_path, sizes)
    rows = example(flags, tmp_path, sizes)
    assert column(rows, "lr") == pytest.approx([0, 5e-5, 1e-4, 0, 5e-5])
    assert column(rows, "consumed_samples") == [4, 8, 12, 16, 20]
    config = exported(tmp_path)
    assert (config.model_type, config.num_local_experts, config.num_key_value_heads) == ("mixtral", 4, 2)


def test_megatron_deepspeeds_llama_2(corpus, tmp_path):
    _, prefix, _, tokenizer = corpus.split()
    settings = {"train_batch_size": 4, "train_micro_batch_size_per_gpu": 2, "steps_per_print": 1}
    settings |= {"zero_optimization": {"stage": 0}, "bf16": {"enabled": True}}
    (tmp_path / "ds.json").write_text(json.dumps(settings))
    flags = f"{LLAMA_2} --data-path 1 {prefix} --tokenizer-model {tokenizer} --deepspeed_config={tmp_path}/ds.json"
    sizes = "--ffn-hidden-size 24 --num-key-value-heads 2 --micro-batch-size 2 --train-iters 3 --lr-warmup-iters 1"
    rows = example(flags, tmp_path, f"{sizes} --distributed-backend gloo")  # for want of a GPU
    assert column(rows, "lr") == pytest.approx([0, 3e-4, 1.65e-4])
    config = exported(tmp_path)
    assert (config.model_type, config.tie_word_embeddings, config.attention_bias) == ("llama", False, False)


@pytest.mark.parametrize(
    ("flags", "parameters"),
    [
        (f"{LLAMA_3} {LLAMA_3_FP8} {LLAMA_3_MOCK}", 8_030_261_248),
        (f"{GPT_3} --vocab-size 50257", 96 * (12 * 12288**2 + 13 * 12288) + (50257 + 2048 + 2) * 12288),
        (MIXTRAL.replace("Llama2Tokenizer", "NullTokenizer --vocab-size 32000"), 46_702_792_704),
    ],
    ids=["llama-3", "gpt-3", "mixtral"],
)
def test_the_full_sizes_give_the_published_models(flags, parameters, tmp_path):
    model = named_model(PLAN.resolve(f"{flags} --megatron-defaults --gpus 128 --save {tmp_path}".split()))
    assert sum(math.prod(tensor.shape) for tensor in model.logical_tensors().values()) == parameters


def test_the_planner_passes_megatrons_flags_on(capsys):
    flags = "--num-layers 2 --hidden-size 96 --num-attention-heads 4 --vocab-size 64 --global-batch-size 4"
    run("plan", f"{flags} --swiglu --use-mcore-models --megatron-defaults --gpus 1")
    said = capsys.readouterr().out
    assert "--use-mcore-models has no effect" in said and "MLP 256" in said
    assert f"pretrain_gpt.py {flags} --swiglu " in said and "--megatron-defaults" not in said


def test_a_run_notes_the_flags_without_effect(capsys):
    pretrain(f"{SMALL} --mock-data --vocab-size 50 --train-iters 1 --overlap-grad-reduce --ddp-bucket-size 9")
    assert "--overlap-grad-reduce, --ddp-bucket-size have no effect. Transfers" in capsys.readouterr().out


def test_a_preset_or_a_stored_model_keeps_its_architecture(tmp_path):
    flags = "--device cpu --mock-data --seq-length 8 --train-iters 0 --eval-iters 0"
    run("pretrain-llama", f"{flags} --model tiny --save {tmp_path}/llama")
    for name, source in (("preset", "--model tiny"), ("stored", f"--load {tmp_path}/llama")):
        run("pretrain-gpt", f"{flags} {source} --group-query-attention --save {tmp_path}/{name}")
        assert open_model(f"{tmp_path}/{name}").record.config == open_model(f"{tmp_path}/llama").record.config


@pytest.mark.parametrize(
    "layout",
    ["--position-embedding-type learned_absolute", "--pp 2 --tie-embeddings", "--dp 2 --deepspeed --zero-stage 2"],
)
def test_a_decoupled_rate_moves_only_the_embedding_and_the_output_layer(tmp_path, layout):
    flags = f"{SMALL} {layout} --mock-data --vocab-size 50 --eval-iters 0 --optimizer sgd --lr 0.1"
    pretrain(f"{flags} --pp 1 --dp 1 --no-deepspeed --train-iters 0 --save {tmp_path}/start")
    pretrain(f"{flags} --pp 1 --dp 1 --no-deepspeed --train-iters 1 --save {tmp_path}/plain")
    pretrain(f"{flags} --train-iters 1 --decoupled-lr 0.5 --save {tmp_path}/decoupled")
    start, plain, decoupled = (stored_state(tmp_path / name) for name in ("start", "plain", "decoupled"))
    for key in (key for key in start if key[0] != "momentum"):
        factor = 5 if "embed_tokens" in key[1] or "lm_head" in key[1] else 1
        torch.testing.assert_close(decoupled[key] - start[key], factor * (plain[key] - start[key]), rtol=0, atol=1e-6)


def test_a_run_without_its_optimizer_goes_on_as_if_none_was_saved(tmp_path):
    flags = f"{SMALL} --mock-data --vocab-size 50 --eval-iters 0 --train-iters 4 --exit-interval 2"
    for _ in range(2):
        pretrain(f"{flags} --no-save-optim --save {tmp_path}/unsaved")
    pretrain(f"{flags} --save {tmp_path}/unread")
    pretrain(f"{flags} --no-load-optim --override-opt-param-scheduler --no-save-optim --save {tmp_path}/unread")
    assert_same_state(tmp_path / "unread", tmp_path / "unsaved")


def test_what_a_run_says_before_it_starts(tmp_path, capsys):
    flags = "--model tiny --device cpu --mock-data --seq-length 8 --train-iters 1 --eval-iters 0"
    missing = f"{flags} --load {tmp_path}/typo --save {tmp_path}/typo --exit-on-missing-checkpoint"
    assert "forbids random weights" in refusal("pretrain-gpt", missing)
    run("pretrain-gpt", f"{flags} --attention-dropout 0.1 --normalization LayerNorm --no-load-optim")
    notes = capsys.readouterr().out
    assert "follow the layout" in notes and "cannot be exported" in notes and "--no-load-optim has no effect" in notes
