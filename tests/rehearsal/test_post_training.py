"""Packed rows, preference pairs and a teacher take the GPU's branches soundly, at full size."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from megatron_lite.config.distillation import DistillationConfig
from megatron_lite.config.preferences import PreferenceConfig
from megatron_lite.data.sft.packing import Packing
from megatron_lite.distributed.mesh import Group
from megatron_lite.layers.preferences import Dpo, Orpo
from megatron_lite.rehearsal.steps import rehearse_steps
from megatron_lite.rehearsal.world import rehearsed_rank
from megatron_lite.training.batches import make_micro_batches
from megatron_lite.training.engine import TrainEngine
from megatron_lite.training.model_source import named_model
from megatron_lite.training.reference import Reference
from megatron_lite.training.teacher import set_teacher
from tests.commands import run
from tests.ranks import ANY_TRAINING
from tests.rehearsal.test_steps import assert_sound, varying_pairs
from tests.tuning import pairs, with_tokenizer, write

QWEN = "--dry-run --model qwen2.5-1.5b --num-layers 1 --seq-length 1024"
PACKED = replace(varying_pairs(False), packing=Packing(crossover_length=12 * 1536))
PAIRS = replace(
    PACKED, examples=[replace(a, rejected=b) for a, b in zip(PACKED.examples[::2], PACKED.examples[1::2], strict=True)]
)


def engine_factory(flags, change):
    settings = ANY_TRAINING.resolve(flags.split())
    model = named_model(settings)
    change(model)
    return settings.layout, lambda world: TrainEngine(
        model, world, settings.layout, settings.compute, settings.optimizer
    )


def rehearse(flags, samples, change=id, rank=0):
    torch._dynamo.reset()
    layout, new_engine = engine_factory(flags, change)
    sizes = np.cumsum([0, 5, 1, 7])  # one step has a single example, a number that a graph would be specialised for
    steps = [make_micro_batches(samples, range(*sizes[step : step + 2]), 4, Group()) for step in range(3)]
    return rehearse_steps(new_engine, steps, rank, layout.world_size), steps


def test_packed_rows_of_any_length_take_one_graph_and_one_call_of_flash_attention():
    flags = f"{QWEN} --model qwen1.5-moe-a2.7b --num-experts 64 --moe-router-load-balancing-type seq_aux_loss"
    steps, batches = rehearse(f"{flags} --hidden-dropout 0.1 --tp 2", PACKED)
    assert_sound(steps)
    assert [step.counts.launches["_flash_attention_forward"] for step in steps] == list(map(len, batches))


def test_the_head_computes_logits_only_for_labels():
    (*_, step), (*_, batches) = rehearse(f"{QWEN} --no-compile", PACKED)
    labels, tokens = sum(batch.counts[0] for batch in batches), sum(batch.arrays["tokens"].size for batch in batches)
    head, layer = 6 * 1536 * 151_936, 6 * 46.8e6  # for each token
    assert labels < 0.7 * tokens
    assert step.counts.matmul_flops["bfloat16"] == pytest.approx(labels * head + tokens * layer, rel=0.02)


@pytest.mark.parametrize(
    ("objective", "flags", "packs"),
    [
        (Dpo, "--tp 2 --cp 2 --zero-stage 3", True),
        (Orpo, "--dp 2 --pp 2 --pipeline-schedule zbv --num-layers 2", False),
    ],
)
def test_preferences_add_no_wait(objective, flags, packs):
    def change(model):
        model.objective = objective(PreferenceConfig(objective="dpo", dpo_loss_type=("sigmoid", "discopop", "sft")))

    samples = replace(PAIRS, reference_log_probs={}, packing=PAIRS.packing if packs else None)
    assert_sound(rehearse(f"{QWEN} --no-compile {flags}", samples, change)[0], graphs=0)


def test_the_reference_waits_once_for_a_round_of_micro_batches():
    _, new_engine = engine_factory(
        f"{QWEN} --no-compile --tp 2", lambda m: setattr(m, "objective", Dpo(PreferenceConfig()))
    )
    with rehearsed_rank(0, 2) as (world, device):
        engine = new_engine(world)
        counts = device.start_counting()
        Reference({}, {}, PAIRS, None).complete(engine, 2, print)
    assert counts.waits == {"a copy to the host": 1}


def test_a_teacher_adds_no_wait_and_only_its_forward_pass():
    def teach(student):
        teacher = named_model(ANY_TRAINING.resolve(f"{QWEN} --model llama3-8b --vocab-size 151936".split()))
        set_teacher(
            student,
            teacher,
            DistillationConfig(teacher="8b", distillation_loss="jsd", distillation_weight=0.5),
            151_665,
        )

    flags = f"{QWEN} --tp 2 --dp 2 --zero-stage 3"
    taught, _ = rehearse(flags, PACKED, teach, rank=1)
    assert_sound(taught, graphs=2 + 3)  # each model's layer, and the divergence's three passes
    alone, _ = rehearse(f"{flags} --no-compile", PACKED, rank=1)
    ratio = taught[-1].counts.matmul_flops["bfloat16"] / alone[-1].counts.matmul_flops["bfloat16"]
    assert 1 + 4096 / 1536 / 3 < ratio < 1 + 218 / 46.8 / 3  # between the heads' ratio and the layers'


def test_a_dry_run_counts_pairs_and_a_teacher(references, tmp_path, capsys):
    def output_of(flags):
        run("finetune", f"--dry-run --no-compile --load {folder} --train-data {data} --tp 2 {flags}")
        output = capsys.readouterr().out
        assert "The job would start and fit." in output
        return output

    folder = with_tokenizer(references.folder("tied"), tmp_path / "model")
    data = write(tmp_path / "pairs.jsonl", pairs(8))
    assert "has 8 pairs to score" in output_of("--objective dpo --layout auto --global-batch-size 8 --gpus 4")
    assert "forward_kl" in output_of(f"--source-field prompt --target-field chosen --teacher {folder} --pp 2")
