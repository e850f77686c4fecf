"""Packed fine-tuning against transformers on each example alone, and mixes of files."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.config.commands import FINETUNE
from megatron_lite.data.sft.dataset import SftDataset
from megatron_lite.data.sft.example import SftExample
from megatron_lite.data.sft.packing import Packing, row_length
from megatron_lite.distributed.mesh import Group
from megatron_lite.planning import dry_run
from megatron_lite.training.batches import make_micro_batches
from megatron_lite.training.finetuning import plan_finetuning
from tests.cli.test_finetune import mean_loss
from tests.commands import column, refusal, run
from tests.ranks import assert_same_gradients, steps_of_job
from tests.reference import gradients_of, load_model
from tests.tuning import finetune, records, with_tokenizer, write

ONE_STEP = "--global-batch-size 11 --train-iters 1 --max-target-length 8"


@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        pytest.param("tied", 4, "--tp 2 --micro-batch-size 3", marks=pytest.mark.quick),
        ("mistral", 4, "--cp 2 --pp 2 --pipeline-schedule zbv --micro-batch-size 2"),
        ("mixtral", 3, "--ep 3 --zero-stage 3 --micro-batch-size 11 --checkpoint-activations"),
        ("qwen3 next", 2, "--cp 2 --micro-batch-size 4"),
        ("gpt2", 2, "--tp 2 --no-sequence-parallel --micro-batch-size 11"),  # a row has more than its positions
        ("phi3", 1, "--micro-batch-size 11"),  # LongRoPE must not take a row for a long sample
    ],
)
def test_a_packed_step_equals_transformers(references, tmp_path, model, ranks, layout):
    folder, rows = with_tokenizer(references.folder(model), tmp_path / "model"), records(11)
    rows = [row | {"source": " ".join(row["source"].split()[:7])} for row in rows]
    flags = f"--load {folder} --train-data {write(tmp_path / 't.jsonl', rows)} --packing {ONE_STEP} {layout}"
    ((metrics, gradients),), _ = steps_of_job("finetune", flags, ranks)
    reference = load_model(folder)
    loss = mean_loss(reference, rows)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(gradients, gradients_of(reference, loss, model))


def test_packing_changes_neither_dropout_nor_the_balancing_of_experts(references, tmp_path):
    folder = with_tokenizer(references.folder("qwen3 moe"), tmp_path / "model")
    flags = f"--load {folder} --train-data {write(tmp_path / 't.jsonl', records(11))} {ONE_STEP} --hidden-dropout 0.2"
    flags += " --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.5 --z-loss-coeff 0.1"
    (padded,), _ = steps_of_job("finetune", f"{flags} --no-packing --micro-batch-size 4")
    (packed,), _ = steps_of_job("finetune", f"{flags} --tp 2 --cp 2 --micro-batch-size 3", ranks=4)
    assert packed[0] == pytest.approx(padded[0], rel=1e-5) and padded[0]["aux_loss"] > 1
    assert_same_gradients(packed[1], padded[1])


def _dataset(lengths):
    examples = [SftExample(np.ones(length, int), np.ones(1, int), 0, 0, "") for length in lengths]
    return SftDataset(examples, has_encoder=False, seed=0, packing=Packing(crossover_length=12 * 4096))


def _step(samples, positions, size, ranks, pp=1):
    return [make_micro_batches(samples, positions, size, Group(tuple(range(ranks)), r), pp) for r in range(ranks)]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=60), st.integers(1, 5), st.integers(1, 7), st.integers(1, 3))
def test_every_example_is_packed_once_in_no_more_room_than_padding_takes(lengths, size, ranks, pp):
    by_rank = _step(_dataset(lengths), range(len(lengths)), size, ranks, pp)
    batches = [batch for own in by_rank for batch in own]
    assert sorted(index for batch in batches for index in batch.sample_indices[:-1]) == list(range(len(lengths)))
    unpacked = -(-len(lengths) // (size * ranks))
    assert {len(own) for own in by_rank} == {len(by_rank[0])} and len(by_rank[0]) <= unpacked
    assert pp == 1 or len(by_rank[0]) >= min(unpacked, 4 * pp)
    assert max(batch.arrays["tokens"].size for batch in batches) <= row_length(size * max(lengths))


def test_rows_are_balanced_and_have_few_shapes():
    lengths = np.random.default_rng(0).lognormal(6, 0.8, 4096).astype(int).clip(1, 4096)
    samples, shapes = _dataset(lengths), set()
    for start in range(0, 4096, 256):
        rows = np.array(
            [[b.arrays["tokens"].size for b in own] for own in _step(samples, range(start, start + 256), 2, 4)]
        )
        shapes |= set(rows.ravel())
        # A round takes as long as its longest row.
        assert 4 * rows.max(0).sum() < 1.06 * sum(samples.sizes(range(start, start + 256)))
    assert len(shapes) <= 8


@pytest.mark.parametrize("dropout", ["--attention-dropout 0.1", "--lora-rank 2 --lora-dropout 0.1"])
def test_packing_is_the_default_only_where_it_changes_nothing(references, tmp_path, dropout):
    folder = with_tokenizer(references.folder("tied"), tmp_path / "model")
    flags = f"--device cpu --load {folder} --train-data {write(tmp_path / 't.jsonl', records(8))}"
    assert plan_finetuning(FINETUNE.resolve(flags.split())).open_data().train.packing
    job = plan_finetuning(FINETUNE.resolve(f"{flags} {dropout}".split()))
    assert job.open_data().train.packing is None and any("not packed" in notice for notice in job.notices)
    assert "--attention-dropout 0" in refusal("finetune", f"{flags} --attention-dropout 0.1 --packing")


def test_files_are_mixed_by_weight_and_validated_apart(references, tmp_path, monkeypatch):
    folder = with_tokenizer(references.folder("tied"), tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    files = {"a.jsonl": records(20, 1), "b.jsonl": records(3, 2), "va.jsonl": records(5, 3), "vb.jsonl": records(2, 4)}
    for name, rows in files.items():
        write(tmp_path / name, rows)
    flags = f"--load {folder} --train-data 1 a.jsonl 3 b.jsonl --valid-data va.jsonl vb.jsonl --train-iters 4 --lr 1e-2"
    train = plan_finetuning(FINETUNE.resolve(flags.split())).open_data().train
    visits = np.bincount([train.number_at(position) for position in range(80)])
    assert visits.tolist() == [1] * 20 + [20] * 3

    whole, (before, _) = finetune(f"{flags} --zero-shot-evaluation", tmp_path / "whole")
    reference = load_model(folder)
    for key, names in {"": ["va", "vb"], "/va.jsonl": ["va"], "/vb.jsonl": ["vb"]}.items():
        expected = mean_loss(reference, [row for name in names for row in files[f"{name}.jsonl"]]).item()
        assert before[f"valid_loss{key}"] == pytest.approx(expected, rel=1e-5)
    for layout in ("", "--dp 2 --micro-batch-size 2"):
        parts, _ = finetune(f"{flags} --save run --exit-interval 2 {layout}", tmp_path / "parts")
    assert column(parts, "loss") == pytest.approx(column(whole, "loss"), rel=1e-4)

    changed = f"{flags} --save run --train-iters 9 --override-lr-scheduler --train-data 1 b.jsonl 3 a.jsonl"
    later = plan_finetuning(FINETUNE.resolve(changed.split())).open_data().train
    read = [(train if position < 32 else later).at(position).digest for position in range(48)]  # 8 + 12 are of a
    assert sorted(Counter(read).values()) == [1] * 20 + [9, 9, 10]

    assert "Put a weight before" in refusal("finetune", f"{flags} --train-data 1 a.jsonl b.jsonl")
    assert "takes no weights" in refusal("finetune", f"{flags} --valid-data 1 va.jsonl 2 vb.jsonl")
    for year in ("2023", "2024"):
        (tmp_path / year).mkdir()
        write(tmp_path / year / "t.jsonl", records(4))
    assert plan_finetuning(FINETUNE.resolve(f"{flags} --train-data 2023 2024".split())).open_data().train.per_epoch == 8


def test_a_dry_run_counts_the_rows_that_packing_leaves(references, tmp_path, monkeypatch):
    folder = with_tokenizer(references.folder("tied"), tmp_path / "model")
    # The inputs have 30 tokens, and fifteen times 2: two rows, where padding takes sixteen.
    rows = [{"source": "w1 " * 29, "target": "w2"}, *[{"source": "w1", "target": "w2"}] * 15]
    flags = f"--dry-run --no-compile --load {folder} --train-data {write(tmp_path / 't.jsonl', rows)}"
    costs, rehearse = [], dry_run._rehearse_rank
    monkeypatch.setattr(dry_run, "_rehearse_rank", lambda *given: costs.append(rehearse(*given)) or costs[-1])
    run("finetune", f"{flags} --global-batch-size 16 --train-iters 1")
    run("finetune", f"{flags} --global-batch-size 2 --train-iters 1 --max-train-examples 1")
    packed, two_longest = costs
    assert packed.flops == pytest.approx(two_longest.flops)
