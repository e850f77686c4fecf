"""Ways in which parallel training goes silently wrong, beyond those that the layout matrix rules out."""

import math

import pytest
import torch

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.context_parallel.ring import RingAttention
from megatron_lite.distributed.mesh import Group, Mesh
from megatron_lite.kernels.attention import causal_attention
from megatron_lite.layers.dropout import hidden_dropout
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.layers.rope import rotary_tables, rotate
from megatron_lite.layers.varlen import VarlenBatch
from megatron_lite.sharding.main_grad import MainGrad
from megatron_lite.sharding.parameters import LogicalTensor
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.head import VocabParallelHead
from tests.commands import SMALL, column, pretrain
from tests.ranks import (
    assemble,
    build_engine,
    on_layout,
    on_ranks,
    own_pieces,
    read_flags,
    step_batches,
    train_on_ranks,
)

SHAPE = "--num-layers 3 --hidden-size 24 --num-attention-heads 6 --num-key-value-heads 2 --vocab-size 101"
MODEL = f"{SHAPE} --init-method-std 0.2 --tie-embeddings"


def _norm_of_ones(flags, world):
    engine = build_engine(flags, world)[0].zero
    for bucket in engine.buckets:  # as after a backward pass that gave zeros
        bucket.shard.grad.zero_()
        bucket.has_reduced = True
    for _, gradient in engine.pieces("gradient"):
        gradient.fill_(1.0)  # on one holder: the sum over copies hands it to the others
    return engine.finish_gradients().item(), sum(values.numel() for _, values in engine.pieces("gradient"))


def test_gradient_norm_counts_each_parameter_once(references):
    squares, _ = zip(*on_layout(f"--load {references.folder('tied')} --tp 3 --pp 2", _norm_of_ones), strict=True)
    assert sum(squares) == pytest.approx(sum(p.numel() for p in references.train("tied").weights.values()), abs=0.01)


@pytest.mark.parametrize("layout", ["--micro-batch-size 2", "", "--dp 2", "--pp 2"])
def test_loss_is_a_mean_over_tokens_not_over_micro_batches(references, layout):
    flags = f"--load {references.folder('untied')} --seq-length 14 --global-batch-size 2 {layout}"
    expected = references.train("untied", batch=2, length=14, labelled=(2, 14))
    train_on_ranks(flags, labelled=(2, 14)).assert_close(expected)


def test_a_batch_without_labels_is_finite():
    outcome = train_on_ranks(f"{MODEL} --tp 2 --dp 2 --micro-batch-size 6", steps=1, labelled=(0,))
    assert outcome.losses == outcome.norms == [0.0]


def _dropout_masks(world):
    keys = torch.tensor([5, 6])
    batch = MicroBatch({}, dropout_keys=keys, sequences={"tokens": VarlenBatch.of([8, 8], keys.device)})
    groups = (TensorParallelGroup.of(Mesh(world, tp=world.group), split) for split in (False, True))
    return [hidden_dropout(torch.ones(group.local_tokens(16), 512), 0.25, 0, batch, group) for group in groups]


def test_dropout_masks_match_where_replicated_and_differ_where_split():
    (whole, first_half), (whole_again, second_half) = on_ranks(2, _dropout_masks)
    assert torch.equal(whole, whole_again)
    assert torch.equal(torch.cat([first_half, second_half]), whole)
    assert len({tuple(row.tolist()) for row in whole}) == 16
    assert (whole == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert whole.max().item() == pytest.approx(4 / 3)


def _attention_draws(flags, world):
    engine, settings = build_engine(flags, world)
    engine.compute_gradients(step_batches(engine, settings, 0))
    return torch.initial_seed()


def test_ranks_draw_other_attention_masks_for_their_heads():
    assert len(set(on_layout(f"{MODEL} --tp 2 --attention-dropout 0.1 --micro-batch-size 12", _attention_draws))) == 2


def test_hidden_dropout_does_not_depend_on_the_layout():
    plain, dropped = (train_on_ranks(f"{MODEL} --hidden-dropout {rate} --micro-batch-size 12") for rate in (0, 0.1))
    assert dropped.losses[0] != plain.losses[0]
    for layout in ("--tp 2 --pp 2", "--cp 2 --tp 2"):
        train_on_ranks(f"{MODEL} --hidden-dropout 0.1 {layout} --micro-batch-size 3").assert_close(dropped)


@pytest.mark.quick
def test_recomputation_draws_the_same_dropout_masks():
    flags = f"{MODEL} --hidden-dropout 0.1 --attention-dropout 0.1 --tp 2 --micro-batch-size 6"
    train_on_ranks(f"{flags} --checkpoint-activations").assert_close(train_on_ranks(flags), tolerance=1e-6)


def test_rotary_positions_are_exact_in_bf16():
    config = DecoderConfig.from_values({"num_layers": 1, "hidden_size": 64, "num_attention_heads": 1, "vocab_size": 8})
    rotated = rotate(
        torch.ones(1, 4096, 1, 64, dtype=torch.bfloat16), *rotary_tables(config, 4096, torch.device("cpu"))
    )
    angles = torch.arange(4096.0).double()[:, None] / 10000 ** (torch.arange(32.0).double() / 32)
    expected = torch.cat([angles.cos() - angles.sin(), angles.cos() + angles.sin()], dim=1)
    assert (rotated[0, :, 0] - expected).abs().max() < 1e-2


def _accumulated(flags, world):
    engine, settings = build_engine(flags, world)
    batch, gradients = step_batches(engine, settings, 0)[0], []
    for repeats in (1, 512):
        result = engine.compute_gradients([batch] * repeats)
        gradients.append(assemble([own_pieces(engine, "gradient", result.grad_scale)]))
        engine.zero.clear_gradients()
    return gradients


@pytest.mark.quick
def test_bf16_gradients_accumulate_in_fp32():
    ((once, repeated),) = on_layout(f"{MODEL} --num-layers 1 --bf16", _accumulated)
    for name, gradient in once.items():
        assert (repeated[name] - gradient).abs().max() <= 1e-3 * gradient.abs().max(), name


def _initial_weights(flags, world):
    return own_pieces(build_engine(flags, world)[0], "weight")


def test_a_seed_gives_the_same_weights_under_every_layout():
    model = f"{SHAPE} --ffn-hidden-size 600"
    alone = assemble(on_layout(model, _initial_weights))
    for layout in ("--tp 3 --pp 2", "--tp 2 --dp 3"):
        torch.testing.assert_close(assemble(on_layout(f"{model} {layout}", _initial_weights)), alone, rtol=0, atol=0)
    rows = [tuple(row[:8].tolist()) for tensor in alone.values() if tensor.ndim == 2 for row in tensor]
    assert len(set(rows)) == len(rows)
    assert alone["model.layers.0.mlp.up_proj.weight"].std().item() == pytest.approx(0.02, rel=0.05)
    assert alone["model.layers.0.mlp.down_proj.weight"].std().item() == pytest.approx(0.02 / math.sqrt(6), rel=0.05)
    other = assemble(on_layout(f"{model} --seed 1", _initial_weights))
    assert not torch.equal(other["lm_head.weight"], alone["lm_head.weight"])


def _sharded_loss(table, hidden, labels, world):
    group = TensorParallelGroup.of(Mesh.create(world, read_flags("--tp 2").layout), False)
    head = VocabParallelHead(LogicalTensor("table", tuple(table.shape)), group, logits_per_chunk=3 * 51)
    head.bind("weight", torch.nn.Parameter(table[head.ids.start : head.ids.stop].clone()), MainGrad())
    loss, _ = head(hidden.requires_grad_(), labels, 1.0)
    loss.backward()
    return loss.detach(), hidden.grad, head.weight.grad


@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.quick
def test_sharded_loss_in_chunks_equals_the_dense_one(scale):
    torch.manual_seed(0)
    table, hidden = torch.randn(101, 8) * scale, torch.randn(8, 8)
    labels = torch.tensor([[0, 50, 51, 100], [-100, 7, 99, 50]])
    losses, hidden_grads, table_grads = zip(*on_ranks(2, _sharded_loss, table, hidden, labels), strict=True)
    logits = hidden.requires_grad_() @ table.requires_grad_().t()
    expected = torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum")
    expected.backward()
    torch.testing.assert_close(losses, (expected.detach(),) * 2)
    torch.testing.assert_close(hidden_grads, (hidden.grad,) * 2, rtol=1e-4, atol=1e-5 * scale)
    torch.testing.assert_close(torch.cat(table_grads), table.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("length", "window"), [(300, None), (300, 1), (300, 130), (1100, 70), (1100, None), (9, 4)])
def test_attention_in_tiles_equals_dense_attention(length, window):
    torch.manual_seed(0)
    query, key, value = (torch.randn(2, length, heads, 8, requires_grad=True) for heads in (4, 2, 2))
    distance = torch.arange(length)[:, None] - torch.arange(length)
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key.repeat_interleave(2, dim=2)) / math.sqrt(8)
    scores = scores.masked_fill((distance < 0) | (distance >= (window or length)), -torch.inf)
    dense = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), value.repeat_interleave(2, dim=2))
    in_tiles = RingAttention(Group(), window)
    ours = in_tiles(query, key, value, None) if window else causal_attention(query, key, value, 0.0)
    grad = torch.randn_like(dense)
    results = [(out, *torch.autograd.grad(out, (query, key, value), grad)) for out in (ours, dense)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_the_rows_that_fill_up_a_batch_do_not_decide_which_steps_overflow(tmp_path):
    flags = f"{SMALL} --mock-data --vocab-size 64 --train-iters 3 --fp16 --initial-loss-scale 524288 --hysteresis 1"
    alone, filled = (
        column(pretrain(f"{flags} {layout}", tmp_path / name), "loss_scale")
        for name, layout in (("alone", ""), ("filled", "--dp 2 --micro-batch-size 4"))
    )
    assert filled == alone and alone[-1] < alone[0]
