"""Every engine and ZeRO stage, alone and with TP and PP, equals transformers. DeepSpeed is the real one."""

import pytest
import torch

from tests.ranks import (
    assemble,
    build_engine,
    joined,
    on_layout,
    own_pieces,
    step_batches,
    train_on_ranks,
    train_on_this_rank,
)

ENGINES = [f"--zero-stage {stage}{engine}" for engine in ("", " --deepspeed") for stage in range(4)]
SMALL = "--num-layers 1 --hidden-size 24 --num-attention-heads 6 --num-key-value-heads 1 --vocab-size 101"


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("layout", ["--dp 3", "--dp 2 --tp 2 --pp 2 --micro-batch-size 2 --checkpoint-activations"])
def test_engine_equals_transformers(references, engine, layout):
    train_on_ranks(f"--load {references.folder('tied')} {engine} {layout}").assert_close(references.train("tied"))


@pytest.mark.parametrize("engine", ["", "--deepspeed"])
@pytest.mark.parametrize(
    "layout",
    [
        "--zero-stage 3 --pp 2 --pipeline-schedule zbv",
        "--zero-stage 2 --pp 2 --pipeline-schedule interleaved",
        "--zero-stage 1 --offload",
        "--zero-stage 2 --offload --pp 2 --pipeline-schedule zero-bubble",
        "--zero-stage 3 --offload --tp 2",
        "--zero-stage 3 --pp 2 --dp 1",
    ],
)
def test_schedules_and_offload(references, engine, layout):
    flags = f"--load {references.folder('tied')} --dp 2 --micro-batch-size 2 {engine} {layout}"
    train_on_ranks(flags).assert_close(references.train("tied"))


def _train_with_vector_kernels(flags, world):
    torch._inductor.config.cpp.vec_isa_ok = None  # PyTorch's default, which conftest.py overrides
    return train_on_this_rank(flags, 3, 1.0, {}, world)


@pytest.mark.parametrize("engine", ["", "--deepspeed"])
def test_compiled_layers_under_zero_3(references, engine):
    flags = f"--load {references.folder('tied')} --dp 2 --micro-batch-size 6 --zero-stage 3 --compile {engine}"
    joined(on_layout(flags, _train_with_vector_kernels)).assert_close(references.train("tied"))


def _accumulated(flags, world):
    engine, settings = build_engine(flags, world)
    batch, gradients = step_batches(engine, settings, 0)[0], []
    for repeats in (1, 300):
        result = engine.compute_gradients([batch] * repeats)
        gradients.append(own_pieces(engine, "gradient", result.grad_scale))
        engine.zero.clear_gradients()
    return gradients


@pytest.mark.parametrize("engine", [*ENGINES, "--zero-stage 2 --offload --deepspeed"])
def test_bf16_gradients_accumulate_in_fp32(engine):
    """In bf16, a sum of equal terms is a tenth off by now, and stops growing soon after."""
    once, repeated = map(assemble, zip(*on_layout(f"{SMALL} --bf16 --dp 2 {engine}", _accumulated), strict=True))
    for name, gradient in once.items():
        assert (repeated[name] - gradient).norm() <= 2e-2 * gradient.norm(), name


def _masters_after_training(flags, world):
    engine, settings = build_engine(flags, world)
    for step in range(20):
        engine.update(engine.compute_gradients(step_batches(engine, settings, step)), 1e-2)
    engine.zero.wait()
    shards = engine.zero.shards
    return [(part, values.clone()) for shard in shards for part, values in shard.pieces(shard.main, shard.owned)]


@pytest.mark.parametrize(
    "layout",
    [
        "--tp 2 --no-sequence-parallel",
        "--tp 3",
        "--tp 2 --dp 2 --zero-stage 0",
        "--pp 2 --dp 2",
        "--tp 2 --dp 2 --zero-stage 3",
        "--tp 2 --dp 2 --zero-stage 2 --deepspeed",
    ],
)
def test_copies_stay_bit_equal_in_bf16(layout):
    flags = f"{SMALL} --init-method-std 0.2 --tie-embeddings --bf16 --clip-grad 0.01 --global-batch-size 2 {layout}"
    first_seen, copies = {}, 0
    for part, values in (piece for rank in on_layout(flags, _masters_after_training) for piece in rank):
        copies += part in first_seen
        assert first_seen.setdefault(part, values).equal(values), part.tensor.name
    assert copies


def _whole_matrices(flags, world):
    engine, settings = build_engine(flags, world)
    parameters = [p for bucket in engine.zero.buckets if not bucket.plan.holds_vectors for p in bucket._parameters]
    sizes = [sum(parameter.untyped_storage().nbytes() for parameter in parameters)]
    engine.compute_gradients(step_batches(engine, settings, 0))
    return [*sizes, sum(parameter.untyped_storage().nbytes() for parameter in parameters)]


@pytest.mark.parametrize("engine", ["", "--deepspeed"])
@pytest.mark.quick
def test_zero_3_keeps_no_matrix_whole(engine):
    assert on_layout(f"{SMALL} --dp 2 --zero-stage 3 {engine}", _whole_matrices) == [[0, 0], [0, 0]]


@pytest.mark.gpu
@pytest.mark.parametrize("engine", [*ENGINES, "--zero-stage 3 --offload", "--zero-stage 3 --offload --deepspeed"])
def test_engines_on_all_gpus(references, engine):
    if "--deepspeed" in engine:
        pytest.importorskip("deepspeed")
    flags = f"--load {references.folder('tied')} --device cuda --fp32 --dp {min(torch.cuda.device_count(), 4)} {engine}"
    train_on_ranks(flags).assert_close(references.train("tied"), tolerance=1e-3)
