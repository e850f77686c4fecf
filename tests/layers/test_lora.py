"""LoRA against PEFT, the 8-bit optimizer against bitsandbytes' own, and all of fine-tuning's features at once."""

import shutil

import peft
import pytest
import torch

from megatron_lite.checkpoint.loading import open_model
from tests.cli.test_finetune import mean_loss
from tests.commands import column, refusal, run, stored_state
from tests.ranks import build_engine, on_layout, step_batches, train_on_ranks
from tests.reference import load_model
from tests.tuning import finetune, read, records, with_tokenizer, write


@pytest.mark.parametrize(
    ("model", "targets", "layout"),
    [
        pytest.param("biases", (), "--tp 3 --micro-batch-size 4", marks=pytest.mark.quick),  # with copies of a KV head
        (
            "tied",
            ("q_proj", "down_proj"),
            "--tp 2 --no-sequence-parallel --dp 2 --checkpoint-activations --micro-batch-size 3",
        ),
        (
            "tied",
            (),
            "--pp 2 --pipeline-layers 0 5 --dp 2 --zero-stage 3 --micro-batch-size 3",
        ),  # one stage trains nothing
        ("tied", ("v_proj",), "--pp 2 --pipeline-layers 0 5 --dp 2 --zero-stage 3 --deepspeed --micro-batch-size 3"),
        ("flan", (), "--tp 2 --pp 2 --pipeline-schedule zbv --micro-batch-size 3 --recompute-granularity selective"),
        ("tied", ("v_proj", "down_proj"), "--compile --micro-batch-size 12"),
        ("t5", ("q", "v"), "--dp 2 --zero-stage 3 --offload --micro-batch-size 3"),
    ],
)
def test_adapters_equal_pefts(references, model, targets, layout):
    flags = f"--load {references.folder(model)} --lora-rank 3 {'--lora-targets' * bool(targets)} {' '.join(targets)}"
    train_on_ranks(f"{flags} {layout}").assert_close(references.train(model, lora=targets))


def _state_sizes(flags, world):
    engine, settings = build_engine(flags, world)
    engine.compute_gradients(step_batches(engine, settings, 0))
    engine = engine.zero
    frozen = [(bucket._grads, bucket.shard.grad.numel(), bucket.shard.main.dtype) for bucket in engine.frozen]
    return (
        set(frozen),
        {part.tensor.name for _, part, _ in engine.checkpoint_pieces(True, False)},
        len(engine.optimizer.groups),
    )


def test_frozen_weights_have_no_gradient_master_or_moments(references):
    ((frozen, names, moments),) = on_layout(f"--load {references.folder('tied')} --lora-rank 2 --bf16", _state_sizes)
    assert frozen == {(None, 0, torch.bfloat16)} and all(".lora_" in name for name in names) and moments == 5


@pytest.mark.parametrize("layout", ["--tp 2 --pp 2", "--dp 2 --deepspeed --zero-stage 2"])
def test_8_bit_moments_resume_under_another_layout(references, tmp_path, layout):
    folder = with_tokenizer(references.folder("flan"), tmp_path / "model")
    flags = f"--train-data {write(tmp_path / 't.jsonl', records(16))} --train-iters 4 --lr 3e-3 --optimizer adam8bit"
    finetune(f"--load {folder} {flags} --micro-batch-size 4 --save {tmp_path}/whole --save-interval 3", tmp_path / "m")
    finetune(f"--load {tmp_path}/whole/step-00000003 {flags} {layout} --save {tmp_path}/rest", tmp_path / "m")
    ours, whole = stored_state(tmp_path / "rest"), stored_state(tmp_path / "whole")
    for key, tensor in whole.items():
        assert (ours[key] - tensor).norm() <= (2e-3 if key[0] == "weight" else 5e-2) * tensor.norm(), key


@pytest.mark.parametrize("model", ["flan", "tied"])
def test_lora_recomputation_zero_3_8_bits_generation_and_resume_work_together(references, tmp_path, model):
    folder, valid = with_tokenizer(references.folder(model), tmp_path / "model"), records(5, 1)
    data = f"--train-data {write(tmp_path / 't.jsonl', records(16))} --valid-data {write(tmp_path / 'v.jsonl', valid)}"
    flags = f"--load {folder} {data} --lora-rank 4 --lora-dropout 0.1 --checkpoint-activations --dp 2 --zero-stage 3"
    flags += " --optimizer adam8bit --metrics rouge --num-beams 2 --train-iters 6 --lr 1e-2 --micro-batch-size 4"
    whole, (before, after) = finetune(
        f"{flags} --zero-shot-evaluation --save {tmp_path}/whole", tmp_path / "whole.jsonl"
    )
    for _ in range(2):
        parts, scores = finetune(f"{flags} --save {tmp_path}/run --exit-interval 3", tmp_path / "parts.jsonl")
    assert column(parts, "loss") == pytest.approx(column(whole, "loss"), rel=1e-4)
    assert before["valid_loss"] == pytest.approx(mean_loss(load_model(folder), valid).item(), rel=1e-5)
    assert before["valid_loss"] != pytest.approx(after["valid_loss"], rel=1e-2) and "rouge1" in after
    assert all(".lora_" in name for _, name in stored_state(tmp_path / "run"))

    run("convert", f"--load {tmp_path}/run --save {tmp_path}/merged --to hf")
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/peft --to peft")
    for exported in (
        load_model(tmp_path / "merged"),
        peft.PeftModel.from_pretrained(load_model(folder), tmp_path / "peft"),
    ):
        assert mean_loss(exported, valid).item() == pytest.approx(scores[-1]["valid_loss"], rel=1e-5)
    decoding = f"--device cpu --num-beams 2 --max-target-length 8 --input {tmp_path}/v.jsonl --output {tmp_path}/out"
    run("generate", f"--load {tmp_path}/run {decoding}")
    during = read(tmp_path / "run/evaluation/predictions-valid-step-6.jsonl")
    assert column(read(tmp_path / "out"), "prediction") == column(during, "prediction")


def test_adapters_know_their_model(references, tmp_path):
    folder = with_tokenizer(references.folder("untied"), tmp_path / "model")
    flags = f"--train-data {write(tmp_path / 't.jsonl', records(8))} --lr-decay-style constant --save {tmp_path}/run"
    finetune(f"--load {folder} {flags} --lora-rank 2", tmp_path / "m")
    assert "the run in" in refusal("finetune", f"{flags} --train-iters 2 --lora-rank 3")
    assert "with LoRA" in refusal("pretrain-llama", f"--load {tmp_path}/run --mock-data")
    shutil.move(folder, tmp_path / "moved")
    assert "--base-model" in refusal("finetune", f"{flags} --train-iters 2")
    assert "other weights" in refusal("finetune", f"{flags} --train-iters 2 --base-model {references.folder('biases')}")
    finetune(f"{flags} --train-iters 2 --base-model {tmp_path}/moved", tmp_path / "m")
    assert open_model(f"{tmp_path}/run").base.folder == tmp_path / "moved"


def _first_dropout_mask(flags, world):
    engine, settings = build_engine(flags, world)
    engine.model.has_dropout, masks = True, []
    dropout = next(module for module in engine._modules.modules() if isinstance(module, torch.nn.Dropout))
    dropout.register_forward_hook(lambda module, inputs, output: masks.append(output == 0))
    engine.compute_gradients(step_batches(engine, settings, 0))
    engine.zero.wait()
    return masks[0]


def test_ranks_of_a_ring_draw_other_dropout_masks(references):
    first, second = on_layout(
        f"--load {references.folder('tied')} --lora-rank 2 --lora-dropout 0.5 --cp 2", _first_dropout_mask
    )
    assert 0.3 < (first == second).float().mean() < 0.7
