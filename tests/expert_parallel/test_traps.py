"""Mistakes that other libraries' experts have shipped with."""

import itertools
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from megatron_lite.distributed.mesh import World
from megatron_lite.layers.router import Router
from megatron_lite.tensor_parallel.linear import Fp32OutputLinear
from tests.commands import stored_state
from tests.expert_parallel.routing_reference import Routing
from tests.ranks import BATCH, build_engine, on_layout, own_pieces, step_batches, train_on_ranks
from tests.reference import load_model
from tests.rehearsal.nccl_rules import train_under_nccl_rules

BALANCED = Routing("seq_aux_loss", aux=0.3, z=0.05, bias_rate=0.03, score="sigmoid")
ROUTER = "model.layers.0.mlp.gate.weight"
train = cache(train_on_ranks)


def alone(references, flags, model="qwen3 moe"):
    flags = f"--load {references.folder(model)} {BALANCED.flags()} --micro-batch-size 6 {flags}"
    engine, settings = build_engine(flags, World(torch.device("cpu")))
    return engine, step_batches(engine, settings, 0)


def routers(engine):
    return [module for module in engine._modules.modules() if isinstance(module, Router)]


def norm(gradients, is_expert):
    return (
        torch.stack([each.norm() for name, each in gradients.items() if (".experts." in name) == is_expert])
        .norm()
        .item()
    )


@pytest.fixture
def with_tp(references):
    """Our outcome under TP and EP, and the reference's."""
    flags = f"--load {references.folder('qwen3 moe')} {BALANCED.flags()} --ep 2 --tp 2 --dp 2 --micro-batch-size 3"
    return train(flags, padded=True), references.train("qwen3 moe", routing=BALANCED, padded=True)


def test_experts_gradients_do_not_grow_with_ep(with_tp):
    ours, expected = (norm(outcome.gradients[0], is_expert=True) for outcome in with_tp)
    assert ours == pytest.approx(expected, rel=1e-5)


def test_the_gradient_norm_counts_each_expert_once(with_tp):
    ours, expected = with_tp
    assert norm(expected.gradients[0], is_expert=False) < 0.999 * expected.norms[0]
    assert ours.norms == pytest.approx(expected.norms, rel=1e-5)


def test_the_balancing_loss_does_not_follow_tp(with_tp):
    ours, expected = with_tp
    assert ours.metrics[0]["aux_loss"] == pytest.approx(expected.metrics[0]["aux_loss"], rel=1e-5)
    torch.testing.assert_close(ours.gradients[0][ROUTER], expected.gradients[0][ROUTER], rtol=1e-4, atol=1e-6)


def _dense_weights_after_clipped_steps(flags, world):
    engine, settings = build_engine(flags, world)
    for step in range(3):
        result = engine.compute_gradients(step_batches(engine, settings, step))
        assert result.grad_norm > 0.01
        engine.update(result, 1e-2)
    engine.zero.wait()
    return {name: each.detach() for name, each in engine._modules.named_parameters() if ".experts." not in name}


def test_dense_replicas_do_not_drift_under_clipping(references):
    flags = f"--load {references.folder('mixtral')} --ep 2 --zero-stage 0 --clip-grad 0.01 --optimizer sgd"
    first, second = on_layout(f"{flags} --micro-batch-size 6", _dense_weights_after_clipped_steps)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_the_balancing_loss_of_an_early_stage_has_a_gradient(references):
    routing = Routing("seq_aux_loss", aux=0.3)
    flags = f"--load {references.folder('mixtral')} {routing.flags()} --pp 2 --micro-batch-size 6"
    ours, expected = (
        train(flags).gradients[0][ROUTER],
        references.train("mixtral", routing=routing).gradients[0][ROUTER],
    )
    assert (expected - references.train("mixtral").gradients[0][ROUTER]).norm() > 0.1 * expected.norm()
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-6)


def test_layers_with_different_busy_experts_do_not_pass_for_balanced(references):
    """Pooled over the three layers, f would be a third for each of three experts, and the loss at most 7 / 3."""
    flags = f"--load {references.folder('one busy expert')} {Routing('seq_aux_loss', aux=0.1).flags()}"
    (metrics,) = train(f"{flags} --micro-batch-size 12", steps=1, labelled=(13,)).metrics
    assert metrics["aux_loss"] > 7 / 3 and metrics["expert_imbalance"] == 7
    assert metrics["idle_experts"] == pytest.approx(6 / 7)


def test_counts_and_the_bias_keep_their_digits_under_bf16(references):
    engine, batches = alone(references, "--bf16")
    engine.compute_gradients(batches)
    assert engine._expert_load._counts.dtype == torch.int64
    router = routers(engine)[0]
    router.bias.fill_(64)
    router.update(2**30 + torch.tensor([1, -1, *[0] * 10]))
    assert router.bias.tolist() == pytest.approx([63.97, 64.03, *[64] * 10], abs=1e-4)


def test_evaluation_does_not_reach_the_bias_or_the_load(references):
    states = []
    for evaluates in (False, True):
        engine, batches = alone(references, "")
        result = engine.compute_gradients(batches[:1])
        if evaluates:
            engine.evaluate([batches[1:]])
        engine.update(result, 0.0)
        states.append([(router.bias, router.last_load) for router in routers(engine)])
    assert states[0][0][0].any()
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["full", "mlp", "selective"])
def test_recomputation_counts_each_token_once(references, mode):
    engine, batches = alone(references, f"--recompute-granularity {mode}")
    engine.compute_gradients(batches)
    real_tokens = sum(batch.is_real.sum() for batch in batches)
    assert engine._expert_load._counts.sum(1).tolist() == [4 * real_tokens] * 3 and real_tokens < 13 * BATCH


@pytest.mark.parametrize("mode", ["full", "mlp"])
def test_recomputation_keeps_the_choices_where_ties_would_flip(references, monkeypatch, mode):
    """All scores are equal but for noise of the size of rounding, which is new in each call."""

    def gradients(flags, seeds):
        def tied_logits(linear, inputs, weights, rows):
            noise = torch.Generator().manual_seed(next(seeds[linear]) if linear in seeds else 0)
            seeds.setdefault(linear, itertools.count(1))
            return [1e-6 * torch.randn(rows, 12, generator=noise)]

        monkeypatch.setattr(Fp32OutputLinear, "forward_impl", tied_logits)
        engine, batches = alone(references, flags)
        engine.compute_gradients(batches[:1])
        return [values for _, values in own_pieces(engine, "gradient")]

    torch.testing.assert_close(
        gradients(f"--recompute-granularity {mode}", {}), gradients("", {}), rtol=1e-3, atol=1e-6
    )


def test_padding_changes_no_loss_and_no_count(references):
    outcomes = []
    for width in (0, 5):
        engine, batches = alone(references, "")
        for batch in batches:
            for name, fill in (("tokens", 7), ("labels", -100)):
                batch.arrays[name] = torch.nn.functional.pad(
                    torch.tensor(batch.arrays[name]), (0, width), value=fill
                ).numpy()
        result = engine.compute_gradients(batches)
        outcomes.append({**result.metrics, "norm": result.grad_norm})
    assert outcomes[1] == pytest.approx(outcomes[0], rel=1e-5)


def test_a_rank_whose_experts_are_idle_takes_part_in_every_transfer(references):
    flags = f"--load {references.folder('one busy expert')} --ep 2 --dp 4 --zero-stage 2 --micro-batch-size 3"
    ours = train_under_nccl_rules(flags)
    assert all(step["idle_experts"] == pytest.approx(6 / 7) for step in ours.metrics)
    ours.assert_close(references.train("one busy expert"))


@pytest.fixture
def _unwritten_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("_unwritten_memory_is_nan")
def test_unwritten_rows_reach_no_gradient(references):
    """tests/kernels holds the GPU's kernels to the same, with spare rows after the last expert's."""
    assert torch.empty(3).isnan().all()
    engine, batches = alone(references, "--pipeline-schedule zero-bubble")
    for _ in range(2):
        engine.update(result := engine.compute_gradients(batches), 1e-2)
        assert result.is_finite


def test_an_expert_that_has_fallen_idle_gets_a_gradient_of_zero(references):
    engine, batches = alone(references, "")
    for bias in (0, -10):
        routers(engine)[0].bias[5] = bias
        result = engine.compute_gradients(batches)
        its_own = [values for part, values in own_pieces(engine, "gradient") if "0.mlp.experts.5." in part.tensor.name]
        assert [bool(values.any()) for values in its_own] == [bias == 0] * 3
        engine.update(result, 0.0)


@pytest.mark.parametrize("model", ["mixtral", "qwen2 moe", "qwen3 moe", "olmoe"])
def test_stacked_experts_are_read_like_separate_ones(references, model, tmp_path):
    load_model(references.folder(model)).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    separate = stored_state(references.folder(model))
    assert ("weight", "model.layers.0.mlp.experts.6.up_proj.weight") in separate
    torch.testing.assert_close(stored_state(tmp_path), separate, rtol=0, atol=0)
