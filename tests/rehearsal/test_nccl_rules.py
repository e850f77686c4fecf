"""Real ranks keep NCCL's rules, and their bf16 gradients are as near to the truth as those of transformers."""

import functools

import pytest
import torch

from megatron_lite.utils.errors import UserError
from tests.ranks import joined, on_ranks, ragged, read_flags, train_on_ranks
from tests.reference import T5_MODELS, load_model, mean_loss
from tests.rehearsal import faults
from tests.rehearsal.nccl_rules import train_pipelining_everything, train_under_nccl_rules

BF16_BATCH = 60  # in a small batch, the rounding of a few tokens decides a gradient's error
BF16 = f"--bf16 --micro-batch-size 15 --global-batch-size {BF16_BATCH}"


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        pytest.param("tied", "--tp 2 --pp 2 --pipeline-schedule zbv", marks=pytest.mark.quick),
        pytest.param("tied", "--dp 2 --zero-stage 3 --offload", marks=pytest.mark.quick),
        ("untied", "--tp 3 --dp 2 --zero-stage 3 --checkpoint-activations"),
        ("biases", "--tp 2 --no-sequence-parallel --dp 2 --zero-stage 0"),
        ("wide", "--tp 2 --no-tp-comm-overlap --dp 2 --zero-stage 1 --offload"),
        ("tied", "--pp 3 --pipeline-schedule interleaved --dp 2 --zero-stage 3"),
        ("mistral", "--cp 3 --pp 2 --pipeline-schedule zero-bubble --zero-stage 2"),
        ("t5", "--tp 2 --pp 2 --dp 2 --zero-stage 2"),
    ],
)
def test_a_layout_keeps_the_rules(references, model, layout):
    flags = f"--load {references.folder(model)} --micro-batch-size 2 {layout}"
    train_under_nccl_rules(flags).assert_close(references.train(model))


@pytest.mark.parametrize(
    ("fault", "layout", "message"),
    [
        (faults.read_before_wait, "--tp 2", "read before its wait"),
        (faults.reuse_in_flight, "--pp 2", "written during a message"),
        (faults.free_in_flight, "--dp 2 --zero-stage 3", "freed during"),
        (faults.never_wait, "--dp 2", "never waited for"),
        (faults.swap_order, "--dp 2", "could deadlock"),
    ],
)
def test_a_broken_rule_is_caught(references, fault, layout, message):
    with pytest.raises((UserError, AssertionError), match=message):
        train_under_nccl_rules(f"--load {references.folder('tied')} --micro-batch-size 6 {layout}", 1, fault)


@functools.cache
def _gradients_in_transformers(folder, is_t5, dtype):
    model = load_model(folder)
    for parameter in model.parameters():  # not the buffers, which hold the rotary frequencies
        parameter.data = parameter.data.bfloat16().to(dtype)
    mean_loss(model, ragged(is_t5, model.config.vocab_size, 13).batch(range(BF16_BATCH))).backward()
    return {name: parameter.grad.float() for name, parameter in model.named_parameters()}


def assert_as_exact_as_transformers(outcome, references, model):
    """The truth is fp32 arithmetic on the same bf16 weights. A gradient may be twice as far off as transformers'."""
    truth, theirs = (
        _gradients_in_transformers(references.folder(model), model in T5_MODELS, dtype)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert outcome.gradients[0].keys() == truth.keys()
    for name, ours in outcome.gradients[0].items():
        error, allowed = (ours - truth[name]).norm(), 2 * (theirs[name] - truth[name]).norm()
        assert error <= allowed, f"{name} is off by {error:.3g}, and {allowed:.3g} is allowed"


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("untied", ""),
        pytest.param("wide", "--tp 2 --dp 2 --grad-reduce-in-bf16", marks=pytest.mark.quick),
        ("qwen3", "--tp 3 --no-sequence-parallel"),
        ("tied", "--pp 2 --pipeline-schedule zbv --dp 2 --zero-stage 0 --grad-reduce-in-bf16"),
        ("mistral", "--cp 2 --zero-stage 2 --offload --recompute-granularity selective"),
        ("tied", "--dp 2 --zero-stage 3 --pp 2 --virtual-stages 2 --grad-reduce-in-bf16 --offload"),
        ("untied", "--tp 2 --compile"),
        ("tied", "--dp 2 --deepspeed --zero-stage 1 --grad-reduce-in-bf16"),
        ("untied", "--dp 2 --tp 2 --deepspeed --zero-stage 3"),
        ("flan", "--tp 2 --pp 2"),
    ],
)
def test_bf16_gradients_are_as_exact_as_in_transformers(references, model, layout):
    outcome = train_under_nccl_rules(f"--load {references.folder(model)} {BF16} {layout}", steps=1)
    assert_as_exact_as_transformers(outcome, references, model)


def test_a_fault_that_only_bf16_shows_is_caught(references):
    flags = f"--load {references.folder('untied')} --dp 2 --micro-batch-size 6"
    train_under_nccl_rules(flags, 3, faults.round_angles_to_bf16).assert_close(references.train("untied"))
    outcome = train_under_nccl_rules(f"{flags} {BF16}", 1, faults.round_angles_to_bf16)
    with pytest.raises(AssertionError, match="is off by"):
        assert_as_exact_as_transformers(outcome, references, "untied")


@pytest.mark.parametrize("engine", ["--zero-stage 0", "--zero-stage 2", "--zero-stage 2 --deepspeed"])
def test_reducing_in_bf16_only_rounds(references, engine):
    """The fp32 model is otherwise exact, so this shows that the flag takes effect, and how little it changes."""
    flags = f"--load {references.folder('untied')} --dp 2 --micro-batch-size 6 --grad-reduce-in-bf16 {engine}"
    ours, exact = train_on_ranks(flags, steps=1).gradients[0], references.train("untied").gradients[0]
    for name, gradient in exact.items():
        assert 1e-4 < (ours[name] - gradient).norm() / gradient.norm() < 2**-7, name


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("wide", ""),
        ("mistral", "--cp 2 --no-compile"),
        ("tied", "--dp 2 --zero-stage 3 --offload --grad-reduce-in-bf16 --no-compile"),
    ],
)
def test_bf16_gradients_on_gpus(references, model, layout):
    flags = f"--load {references.folder(model)} --device cuda {BF16} {layout}"
    assert_as_exact_as_transformers(train_on_ranks(flags, steps=1), references, model)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["--tp 2", "--tp 3", "--tp 2 --no-sequence-parallel"])
def test_pipelined_tp_on_gpus(references, layout):
    flags = f"--load {references.folder('wide')} --device cuda --fp32 --no-compile --micro-batch-size 6 {layout}"
    ranks = on_ranks(read_flags(flags).layout.world_size, train_pipelining_everything, flags, device="cuda")
    joined(ranks).assert_close(references.train("wide"), tolerance=1e-3)


@pytest.mark.gpu
def test_the_seed_reaches_recomputed_attention_dropout_on_a_gpu(references):
    flags = f"--load {references.folder('untied')} --device cuda --attention-dropout 0.5 --checkpoint-activations"
    first, again, other = (train_on_ranks(f"{flags} --seed {seed}", steps=1).losses for seed in (1, 1, 2))
    assert first == again != other
