"""Experts in the commands: resuming, converting, upcycling, planning, and what is refused."""

import json
import math
import shutil
from typing import ClassVar

import pytest
import torch

import megatron_lite as ml
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.experts import expert_layers
from megatron_lite.models.decoder import Decoder
from megatron_lite.models.registry import huggingface_form, preset_named
from tests.commands import assert_same_state, column, pretrain, refusal, run, stored_state
from tests.reference import load_model
from tests.tuning import records, with_tokenizer, write

RUN = "--device cpu --mock-data --seq-length 16 --global-batch-size 4 --lr 1e-2 --adam-eps 1e-4 --log-interval 1"
TOKENS = torch.arange(40).view(2, 20)


def test_a_run_resumes_under_another_ep_with_its_balancing_state(references, tmp_path):
    flags = (
        f"{RUN} --load {references.folder('qwen2 moe')} --train-iters 5 --eval-iters 1 --moe-aux-loss-coeff 0.5 "
        "--moe-router-load-balancing-type global_aux_loss --moe-router-enable-expert-bias "
        "--moe-router-bias-update-rate 0.02"
    )
    expected = pretrain(f"{flags} --save {tmp_path}/whole", tmp_path / "expected")
    pretrain(f"{flags} --save {tmp_path}/parts --ep 4 --exit-interval 2", tmp_path / "ours")
    ours = pretrain(f"{flags} --save {tmp_path}/parts --ep 2 --tp 2 --pp 2 --zero-stage 3", tmp_path / "ours")
    for key in ("loss", "grad_norm", "aux_loss", "expert_imbalance"):
        assert column(ours, key) == pytest.approx(column(expected, key), rel=1e-4)
    assert_same_state(tmp_path / "parts", tmp_path / "whole", tolerance=1e-3)
    assert stored_state(tmp_path / "parts")["weight", "model.layers.2.mlp.gate.e_score_correction_bias"].any()
    export = refusal("convert", f"--load {tmp_path}/parts --save {tmp_path}/hf --to hf")
    assert "--moe-router-enable-expert-bias" in export


@pytest.mark.parametrize(
    ("dense", "flags", "family"),
    [
        pytest.param("tied", "--num-experts 4", "mixtral", marks=pytest.mark.quick),
        ("wide", "--num-experts 6 --moe-router-topk 4 --moe-upcycling-granularity 2", "mixtral"),
        ("qwen3", "--num-experts 3 --moe-layer-freq 2", "qwen3_moe"),
        ("qwen2", "--num-experts 3 --moe-shared-expert-intermediate-size 8 --moe-shared-expert-gate", "qwen2_moe"),
    ],
)
def test_an_upcycled_model_computes_what_the_dense_one_does(references, dense, flags, family, tmp_path):
    run("convert", f"--load {references.folder(dense)} --save {tmp_path}/moe --to hf --verify {flags}")
    upcycled = load_model(tmp_path / "moe")
    assert upcycled.config.model_type == family
    expected = load_model(references.folder(dense))(TOKENS).logits
    torch.testing.assert_close(upcycled(TOKENS).logits, expected, rtol=1e-4, atol=1e-4)


def test_a_run_can_upcycle_as_it_loads_and_then_resumes(references, tmp_path):
    flags = f"{RUN} --load {references.folder('tied')} --train-iters 3 --eval-iters 0"
    dense = pretrain(flags, tmp_path / "dense")
    flags += f" --num-experts 4 --moe-use-upcycling --save {tmp_path}/run"
    pretrain(f"{flags} --ep 2 --exit-interval 1", tmp_path / "moe")
    rows = pretrain(flags, tmp_path / "moe")
    assert column(rows, "step") == [1, 2, 3] and rows[0]["loss"] == pytest.approx(dense[0]["loss"], rel=1e-5)


def test_an_upcycled_routers_first_gradient_is_not_just_rounding(references, tmp_path):
    """Equal experts give it none, and Adam would turn the noise into a whole update."""
    flags = (
        f"{RUN} --load {references.folder('tied')} --num-experts 4 --moe-use-upcycling --train-iters 1 --eval-iters 0"
    )
    flags += " --adam-eps 1e-8 --moe-router-load-balancing-type global_aux_loss"
    routers = []
    for size in (1, 4):
        pretrain(f"{flags} --micro-batch-size {size} --save {tmp_path}/{size}")
        routers.append(stored_state(tmp_path / str(size))["weight", "model.layers.0.mlp.gate.weight"])
    torch.testing.assert_close(*routers, rtol=0, atol=1e-5)


class HiddenSize(ml.Objective):
    terms: ClassVar = {"loss": ml.Loss(per="sample")}

    def sums(self, outputs, batch):
        return {"loss": outputs.hidden[:, 0].square().sum()}


def test_an_objective_sees_the_experts_on_tokens_without_labels(references):
    samples = [{"input_ids": TOKENS[0], "labels": torch.full((20,), -100)}]
    folder, settings = references.folder("mixtral"), {"seq_length": 19, "global_batch_size": 1, "train_iters": 1}
    result = ml.train(str(folder), samples, objective=HiddenSize(), device="cpu", **settings)
    expected = load_model(folder).model(TOKENS[:1, :-1]).last_hidden_state[..., 0].square().sum()
    assert result.history[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.quick
def test_a_run_is_told_what_it_would_otherwise_find_out_late(capsys):
    pretrain(
        f"--model moe-tiny {RUN} --train-iters 0 --eval-iters 0 --moe-router-topk 1 --moe-router-enable-expert-bias"
    )
    output = capsys.readouterr().out
    assert "only balancing trains the routers" in output and "cannot be exported" in output


@pytest.mark.parametrize("model", ["mixtral", "qwen2 moe", "deepseek v3", "gpt-oss"])
def test_adapters_open_in_peft(references, model, tmp_path):
    base, pairs = (
        with_tokenizer(references.folder(model), tmp_path / "base"),
        write(tmp_path / "pairs.jsonl", records(8)),
    )
    flags = f"--load {base} --train-data {pairs} --device cpu --lora-rank 2 --train-iters 2 --global-batch-size 4"
    run("finetune", f"{flags} --lr 1e-2 --moe-aux-loss-coeff 0.1 --save {tmp_path}/run")
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/peft --to peft --verify")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("preset", "billions"),
    [
        *(("mixtral-8x7b", 46.7), ("mixtral-8x22b", 140.6), ("olmoe-1b-7b", 6.9)),
        *(("qwen1.5-moe-a2.7b", 14.3), ("qwen3-30b-a3b", 30.5), ("qwen3-235b-a22b", 235.1)),
    ],
)
def test_a_preset_has_its_published_size_and_a_hugging_face_form(preset, billions):
    family, options = preset_named(preset)
    config = DecoderConfig.from_values(options)
    sizes = (math.prod(tensor.shape) for tensor in Decoder(config, 1).logical_tensors().values())
    assert round(sum(sizes) / 1e9, 1) == billions and huggingface_form(family, config, None)[0] is family


def test_verify_and_plan_know_experts(capfd):
    run("verify", "--model qwen1.5-moe-a2.7b --device cpu --bf16 --ep 4 --tp 2 --dp 2 --moe-router-enable-expert-bias")
    run("plan", "--model mixtral-8x7b --seq-length 4096 --gpus 64 --global-batch-size 256 --tp 1 --pp 1")
    assert "--ep 8" in capfd.readouterr().out.splitlines()[-1]


@pytest.mark.quick
def test_layer_frequencies_are_read_as_megatron_reads_them():
    assert expert_layers("2", 5) == (0, 2, 4)
    assert expert_layers("([0]*1+[1]*2)*2", 6) == (1, 2, 4, 5)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model tiny --ep 2", "this model has none"),
        ("--ep 16", "more than the model's 8 experts"),
        ("--ep 2 --dp 3", "does not divide a stage's 3 ranks"),
        ("--ep 2 --deepspeed", "Drop that flag"),
        ("--mlp-chunk-size 4", "does not work with experts"),
        ("--moe-router-topk 9", "more than --num-experts 8"),
        ("--moe-layer-freq [0,1]", "lists 2 layers, but the model has 4"),
        ("--moe-layer-freq print(1)", "must be a number above 0, or a list"),
        ("--moe-router-num-groups 3 --moe-router-group-topk 1", "does not divide 8 experts"),
        ("--moe-expert-capacity-factor 1.25", "dropping tokens would follow the layout"),
        ("--moe-router-load-balancing-type sinkhorn", "seq_aux_loss"),
        ("--moe-use-upcycling", "needs a dense model to --load"),
    ],
)
def test_mistakes_are_named(flags, message):
    assert message in refusal("pretrain-llama", f"--model moe-tiny {RUN} --train-iters 1 {flags}")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("model", "keys", "flags", "message"),
    [
        ("mixtral", {"router_jitter_noise": 0.1}, "", "router_jitter_noise is 0.1"),
        ("mixtral", {"num_local_experts": 8}, "", "lacks 9 of the model's tensors"),
        ("olmoe", {"num_experts_per_tok": "two"}, "", "num_experts_per_tok is 'two'"),
        ("olmoe", {}, "--num-experts 8", "--num-experts is 8, but the weights"),
        ("tied", {}, "--num-experts 8", "--moe-use-upcycling"),
    ],
)
def test_settings_that_contradict_the_files_are_named(references, model, keys, flags, message, tmp_path):
    config = shutil.copytree(references.folder(model), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | keys))
    assert message in refusal("pretrain-llama", f"--load {tmp_path}/model {RUN} --train-iters 1 {flags}")
