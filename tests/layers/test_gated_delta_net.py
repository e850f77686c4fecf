"""Gated DeltaNet against transformers where the table of families does not reach, and from random weights."""

import pytest
import torch
import torch.nn.functional as F

from megatron_lite.distributed.mesh import World
from tests.commands import refusal
from tests.generation.test_generation import expected, generate
from tests.ranks import assemble, build_engine, own_pieces, train_on_ranks
from tests.rehearsal.nccl_rules import train_under_nccl_rules

SCRATCH = (
    "--model tiny --num-layers 2 --linear-attention-layers 0 --linear-key-head-dim 8 --linear-value-head-dim 8 "
    "--linear-num-key-heads 2 --linear-num-value-heads 6 --micro-batch-size 6"
)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("--cp 2 --recompute-granularity selective", {"length": 281}),  # a rank's chunks hold several of the kernel's
        ("--cp 4", {"packed": True}),  # a rank's chunks are shorter than the convolution, and ranks outnumber heads
        ("--cp 3 --tp 2 --no-sequence-parallel", {}),
    ],
)
def test_context_parallelism_is_exact_under_nccl_rules(references, layout, options):
    packed, length = options.get("packed", False), options.get("length", 13)
    flags = f"--load {references.folder('qwen3.5')} --micro-batch-size 6 --seq-length {length} {layout}"
    ours = train_under_nccl_rules(f"{flags} --max-position-embeddings 512", steps=1, packed=packed)
    ours.assert_close(references.train("qwen3.5", steps=1, length=length, packed=packed))


def test_ranks_of_a_ring_and_stages_generate_apart(references):
    folder = references.folder("qwen3.5")
    assert generate(f"--load {folder} --cp 2 --pp 2 --micro-batch-size 2") == expected(folder)


@pytest.mark.parametrize("taps", [1, 4])
def test_the_layout_changes_nothing_from_random_weights(taps):
    """These heads forget slowly, so that states reach across many ranks' chunks."""
    flags = f"{SCRATCH} --linear-conv-kernel-dim {taps} --norm-epsilon 1e-3"
    layout = "--cp 3 --zero-stage 3" if taps > 1 else "--tp 3 --cp 2"
    train_on_ranks(f"{flags} {layout}", steps=2).assert_close(train_on_ranks(flags, steps=2))


def test_compilation_changes_nothing():
    flags = f"{SCRATCH} --num-layers 1 --norm-epsilon 1e-3"
    compiled = train_on_ranks(f"{flags} --cp 2 --compile", steps=1, packed=True)
    compiled.assert_close(train_on_ranks(flags, steps=1, packed=True))


def test_heads_start_with_memories_of_many_lengths():
    engine, _ = build_engine(f"{SCRATCH} --linear-num-value-heads 128", World(torch.device("cpu")))
    weights = assemble([own_pieces(engine, "weight")])
    name = "model.layers.0.linear_attn"
    tokens = 1 / (weights[f"{name}.A_log"].exp() * F.softplus(weights[f"{name}.dt_bias"]))
    short, usual, long = tokens.quantile(torch.tensor([0.1, 0.5, 0.9]))
    assert 1 < short < 5 < usual < 30 < long < 300


def test_too_many_ranks_are_refused():
    flags = f"{SCRATCH} --linear-num-value-heads 2 --tp 3 --device cpu --mock-data --train-iters 1"
    assert "more than the 2 value heads" in refusal("pretrain-llama", flags)
