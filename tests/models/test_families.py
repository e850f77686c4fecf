"""Every family against transformers: loss and gradients under parallel layouts, LoRA, generation and the export."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_lite.checkpoint.conversion import export_huggingface
from megatron_lite.checkpoint.huggingface_reader import read_tensors
from megatron_lite.checkpoint.loading import open_model
from megatron_lite.checkpoint.stored_tensors import StoredTensors
from megatron_lite.layers.lora import DOWN, UP
from megatron_lite.models.registry import FAMILIES
from megatron_lite.sharding.parameters import LogicalTensor
from tests.commands import pretrain, run
from tests.generation.test_generation import SEARCHES, expected, generate
from tests.models.tiny_families import TINY_FAMILIES
from tests.ranks import BATCH, AdapterWeights, ragged, train_on_ranks
from tests.reference import ALL_MODELS, MODELS, load_model, mean_loss, through_files

# The first tiny model of each older family, and all of the table.
_OLDER = {family: name for name, (family, _) in reversed(MODELS.items())}
NAMES = [*reversed(_OLDER.values()), *TINY_FAMILIES]
UNBALANCED = "--moe-aux-loss-coeff 0 --moe-router-bias-update-rate 0"  # as transformers trains

# Each model takes one layout of each list, in turn. The second list's samples are packed documents.
WHOLE_SAMPLES = [
    "--tp 2 --pp 2 --micro-batch-size 6",
    "--tp 3 --micro-batch-size 4 --recompute-granularity selective",
    "--tp 2 --no-sequence-parallel --pp 2 --pipeline-schedule zbv --micro-batch-size 6",
]
PACKED = [
    "--cp 2 --dp 2 --zero-stage 3 --micro-batch-size 6",
    "--cp 2 --tp 2 --micro-batch-size 12 --checkpoint-activations",
]


def flags_for(folder, layouts, name):
    has_experts = open_model(str(folder)).record.config["num_experts"]
    layout = layouts[NAMES.index(name) % len(layouts)]
    experts = f"--ep {3 if '--tp 3' in layout else 2}" if has_experts else ""
    return f"--load {folder} {layout} {experts} {UNBALANCED}"


def test_the_table_has_every_family():
    decoders = {name for name, family in FAMILIES.items() if not family.model.is_encoder_decoder}
    assert {name for name in decoders if type(FAMILIES[name]).__module__.startswith("megatron_lite.")} == {
        ALL_MODELS[name][0] for name in NAMES
    }


@pytest.mark.parametrize("name", NAMES)
def test_loss_and_gradients(references, name):
    folder = references.folder(name)
    train_on_ranks(flags_for(folder, WHOLE_SAMPLES, name), steps=2).assert_close(references.train(name, steps=2))
    packed = train_on_ranks(flags_for(folder, PACKED, name), steps=1, packed=True)
    packed.assert_close(references.train(name, steps=1, packed=True))


@pytest.mark.parametrize("name", NAMES)
def test_export(references, name, tmp_path):
    source = references.folder(name)
    pretrain(
        f"--device cpu --mock-data --seq-length 8 --eval-iters 0 --train-iters 0 --load {source} --save {tmp_path}/run"
    )
    run("convert", f"--load {tmp_path}/run --save {tmp_path}/hf --to hf")
    before, after = load_model(source), load_model(tmp_path / "hf")
    assert type(after) is type(before)
    tokens = torch.randint(101, (2, 40), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(after(tokens).logits, before(tokens).logits, rtol=0, atol=0)
    torch.testing.assert_close(
        *(load_file(each / "model.safetensors") for each in (tmp_path / "hf", source)), rtol=0, atol=0
    )


@pytest.mark.parametrize("name", NAMES)
def test_generation(references, name):
    folder = references.folder(name)
    greedy_and_beams = SEARCHES[:2]  # no family has a part in the length penalty
    assert generate(f"--load {folder} --tp 2 --micro-batch-size 7", greedy_and_beams) == expected(folder, 2)


@pytest.mark.parametrize("name", NAMES)
def test_lora(references, name, tmp_path):
    """The adapters' gradients follow by the chain rule from transformers' for the merged weights."""
    folder = references.folder(name)
    flags = f"--load {folder} --tp 2 --micro-batch-size 6 --lora-rank 3 --lora-alpha 6 --clip-grad 0 {UNBALANCED}"
    ours = train_on_ranks(flags, steps=1)
    adapters = {key: torch.empty_like(gradient) for key, gradient in ours.gradients[0].items()}
    for key, values in adapters.items():
        AdapterWeights(0).read_into(values, LogicalTensor(key, tuple(values.shape)).whole())
    halves = {key.replace(DOWN, ""): (key, key.replace(DOWN, UP)) for key in adapters if DOWN in key}
    stored = open_model(str(folder))
    merged = {key: stored.weights.read(key) for key in stored.weights.tensors}
    for key, (down, up) in halves.items():
        merged[key] += 2 * adapters[up] @ adapters[down]
    save_file(merged, tmp_path / "merged.safetensors")
    weights = StoredTensors(tmp_path, read_tensors([tmp_path / "merged.safetensors"])[0])
    export_huggingface(replace(stored, merged=weights), tmp_path / "hf", "fp32", 1 << 30)
    model = load_model(tmp_path / "hf")
    loss = mean_loss(model, ragged(False, 101, 13).batch(range(BATCH)))
    loss.backward()
    assert ours.losses[0] == pytest.approx(loss.item(), rel=1e-5)
    gradients = through_files(model, {key: parameter.grad for key, parameter in model.named_parameters()})
    for key, (down, up) in halves.items():
        for half, gradient in (
            (down, 2 * adapters[up].T @ gradients[key]),
            (up, 2 * gradients[key] @ adapters[down].T),
        ):
            assert (ours.gradients[0][half] - gradient).abs().max() <= 1e-4 * gradient.abs().max() + 1e-7, half


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu(references, name):
    flags, reference = f"--load {references.folder(name)} --device cuda {UNBALANCED}", references.train(name, steps=2)
    train_on_ranks(f"{flags} --fp32 --no-compile", steps=2).assert_close(reference, tolerance=1e-3)
    assert train_on_ranks(f"{flags} --bf16 --no-compile", steps=2).losses == pytest.approx(reference.losses, rel=2e-2)
