"""Real bf16 steps of full-sized models take the GPU's branches soundly, on tensors without storage."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks import counts
from megatron_lite.data.sft.dataset import SftDataset
from megatron_lite.data.sft.example import SftExample
from megatron_lite.distributed.mesh import Group, World
from megatron_lite.kernels.cross_entropy import TritonSoftmax
from megatron_lite.kernels.grouped_gemm import grouped_matmul
from megatron_lite.kernels.permutation import Permutation
from megatron_lite.layers.mlp import MLP
from megatron_lite.layers.transformer import TransformerLayer
from megatron_lite.rehearsal.device import RehearsalError
from megatron_lite.rehearsal.world import rehearsed_rank
from megatron_lite.training import block_options
from megatron_lite.training.batches import make_micro_batches
from megatron_lite.training.engine import TrainEngine
from megatron_lite.training.model_source import named_model
from megatron_lite.utils.errors import UserError
from megatron_lite.zero.replicas import compare_replicas
from tests.commands import ROOT
from tests.ranks import RaggedSamples, build_engine, read_flags
from tests.rehearsal.rehearsing import rehearse

EIGHT_B, QWEN = "--model llama3-8b --seq-length 8192", "--model qwen2.5-1.5b --seq-length 1024 --micro-batch-size 8"
ONE_LAYER = f"{EIGHT_B} --num-layers 1"


def assert_sound(steps, graphs=1, dtype="bfloat16", waits=1):
    """A tensor on the wrong device, a matmul of mixed dtypes and a graph break have raised by now."""
    assert [step.new_graphs for step in steps] == [graphs] + [0] * (len(steps) - 1), "it compiles too often"
    for step in steps:
        assert step.counts.waits == {"a copy to the host": waits}, "the host waits more than once"
        assert set(step.counts.matmul_flops) == {dtype}, "a matmul has the wrong dtype"
        assert step.counts.misaligned_flops <= 1e-3 * step.counts.flops, "a large matmul is misaligned"


def varying_pairs(has_encoder):
    lengths = np.random.default_rng(0).integers(2, 500, size=(64, 2))
    return SftDataset([SftExample(np.ones(s, int), np.ones(t, int), False, False, "") for s, t in lengths], has_encoder)


@pytest.mark.parametrize(
    ("flags", "rank"),
    [
        (f"{QWEN} --dp 8 --zero-stage 0", 0),
        (f"{EIGHT_B} --tp 2 --dp 4 --vocab-size 32001 --z-loss-coeff 1e-4", 7),
        (f"{EIGHT_B} --tp 2 --no-sequence-parallel --dp 4 --zero-stage 2 --grad-reduce-in-bf16", 3),
        (f"{EIGHT_B} --dp 8 --zero-stage 3 --recompute-granularity selective --hidden-dropout 0.1", 0),
        (f"{QWEN} --dp 8 --zero-stage 3 --zero-shard-size 4", 5),
        (f"{QWEN} --tp 4 --pp 2 --dp 2 --pipeline-schedule zbv --zero-stage 3 --offload", 1),
        (f"{QWEN} --pp 4 --virtual-stages 2 --dp 2 --offload --checkpoint-activations --attention-dropout 0.1", 7),
        (f"{EIGHT_B} --cp 4 --pp 4 --pipeline-schedule zero-bubble --zero-stage 2 --offload", 5),
        (f"{QWEN} --cp 2 --sliding-window 300 --mlp-chunk-size 2048 --optimizer sgd --num-layers 4", 1),
    ],
)
def test_a_full_sized_step_is_sound(flags, rank):
    assert_sound(rehearse(flags, rank=rank))


@pytest.mark.parametrize(
    ("flags", "waits"),
    [
        ("--model olmoe-1b-7b --tp 2 --dp 2 --zero-stage 3 --moe-router-load-balancing-type seq_aux_loss", 1),
        ("--model qwen3-30b-a3b --ep 8 --pipeline-schedule zbv --moe-router-enable-expert-bias", 1 + 2 * 2),
        ("--model mixtral-8x7b --ep 4 --tp 2 --cp 2 --dp 2 --recompute-granularity selective", 1 + 2 * 2),
        ("--model mixtral-8x7b --ep 8 --checkpoint-activations --moe-z-loss-coeff 1e-3", 1 + 2 * 2 * 2),
    ],
)
def test_experts_wait_only_under_ep_and_once_in_a_layers_forward_pass(flags, waits):
    steps = rehearse(f"{flags} --num-layers 2 --seq-length 4096")
    assert_sound(steps, waits=waits)
    assert steps[-1].counts.launches["grouped_wgrad"] <= 2 * 2 * 2 * 2, "it loops over the experts"


@pytest.mark.parametrize("flags", ["--zero-stage 0", "--zero-stage 2 --offload --zero-shard-size 2"])
def test_replicas_are_compared_on_the_device_with_one_wait_for_each_group(flags):
    with rehearsed_rank(0, 8) as (world, device):
        settings = read_flags(f"--dry-run {ONE_LAYER} --tp 2 --dp 4 {flags}")
        engine = TrainEngine(named_model(settings), world, settings.layout, settings.compute, settings.optimizer)
        counts = device.start_counting()
        compare_replicas(engine.zero)
    assert counts.waits["a copy to the host"] == counts.launches["allreduce_"] > 1


@pytest.mark.parametrize("flags", ["--tp 2 --dp 4", "--dp 8 --zero-stage 2 --offload"])
def test_z_loss_and_layer_grad_norms_add_no_wait_and_no_collective(flags):
    def count(is_on):
        with rehearsed_rank(0, 8) as (world, device):
            settings = read_flags(f"--dry-run {ONE_LAYER} --no-compile {flags} --z-loss-coeff {1e-4 * is_on}")
            engine = TrainEngine(named_model(settings), world, settings.layout, settings.compute, settings.optimizer)
            batches = make_micro_batches(engine.model.mock_samples(0), range(1), 1, Group())
            counts = device.start_counting()
            result = engine.compute_gradients(batches, with_layer_grad_norms=is_on)
        assert len(result.layer_grad_norms) == 3 * is_on and ("z_loss" in result.metrics) == is_on
        return counts

    on, off = count(True), count(False)
    assert on.waits == {"a copy to the host": 1} and on.launches["allreduce_"] == off.launches["allreduce_"]
    assert on.matmul_flops == off.matmul_flops


def test_our_grouped_matmul_takes_more_experts_than_pytorchs():
    rows, matrices = (torch.empty(*shape, 8, dtype=torch.bfloat16, device="meta") for shape in ((4,), (1024, 8)))
    with rehearsed_rank(0, 1) as (_, device):
        grouped_matmul(rows, matrices, Permutation.of(torch.empty(4, 1, device="meta"), 1024), uses_triton=True)
    assert device.counts.launches["grouped_matmul"] == 1


def test_experts_compile_once_for_all_lengths():
    flags = "--model qwen1.5-moe-a2.7b --num-layers 1 --num-experts 64 --micro-batch-size 3"
    assert_sound(rehearse(f"{flags} --moe-router-load-balancing-type seq_aux_loss", varying_pairs(False), steps=4))


def test_deepspeed_takes_the_gpus_branches():
    subprocess.run([sys.executable, "-m", "tests.rehearsal.deepspeed_on_meta"], cwd=ROOT, check=True)


def test_t5_is_sound():
    assert_sound(rehearse("--model flan-t5-xl --tp 2 --pp 4 --micro-batch-size 8 --checkpoint-activations"))


@pytest.mark.quick
def test_fp16_without_compilation_is_sound():
    assert_sound(rehearse(f"{QWEN} --tp 2 --fp16 --no-compile", micro_batches=1), graphs=0, dtype="float16")


@pytest.mark.parametrize("flags", ["--tp 2 --lora-rank 16 --lora-targets q_proj --hidden-dropout 0.1", "--cp 2"])
def test_one_graph_and_no_cudnn_plan_serve_all_lengths(flags):
    steps = rehearse(f"{QWEN} --num-layers 2 --micro-batch-size 3 {flags}", varying_pairs(False), steps=6)
    assert_sound(steps)
    assert not [kernel for step in steps for kernel in step.counts.launches if "cudnn" in kernel]


def test_t5_compiles_once_for_all_lengths():
    flags = "--model flan-t5-xl --num-layers 1 --decoder-num-layers 1 --micro-batch-size 3 --hidden-dropout 0"
    assert_sound(rehearse(flags, varying_pairs(True), steps=6), graphs=2)


def attention_calls(flags, samples=None):
    (step,) = rehearse(f"{ONE_LAYER} --no-compile {flags}", samples, steps=1, micro_batches=1)
    assert step.counts.waits.total() == 1
    return {kernel: count for kernel, count in step.counts.launches.items() if "attention" in kernel}


@pytest.mark.quick
def test_attention_takes_the_kernel_for_its_case():
    one_call = {"_flash_attention_forward": 1, "_flash_attention_backward": 1}
    documents = RaggedSamples(1000, 8192, packed=True)  # some two thousand in a sample
    assert attention_calls("--micro-batch-size 2", documents) == attention_calls("--sliding-window 1024") == one_call
    assert sum(attention_calls("--cp 4", documents).values()) <= 2 * (1 + 2)  # and tiles for the edges of two chunks
    for layout in ("", "--cp 2"):
        assert all("cudnn" in kernel for kernel in attention_calls(layout))
        assert all("flash" in kernel for kernel in attention_calls(f"{layout} --attention-backend flash"))


@pytest.mark.parametrize("flags", ["--attention-dropout 0.1", "--attention-backend cudnn --kv-channels 256"])
def test_flash_attention_takes_what_cudnn_cannot(flags):
    """cuDNN would round that rate to sixteenths. Without FlashAttention, grouped heads would keep all their scores."""
    kernels = attention_calls(flags)
    assert kernels and all("flash" in kernel for kernel in kernels)


def test_bf16_training_is_refused_before_ampere(monkeypatch):
    monkeypatch.setattr("megatron_lite.zero.build.compute_capability", lambda device: 7)
    with pytest.raises(UserError, match="--fp16"):
        rehearse(f"{ONE_LAYER} --no-compile")
    assert_sound(rehearse(f"{ONE_LAYER} --no-compile --fp16", steps=1, micro_batches=1), graphs=0, dtype="float16")


def test_uncompiled_norms_are_one_kernel_as_on_a_gpu():
    (step,) = rehearse(f"{ONE_LAYER} --no-compile", steps=1, micro_batches=1)
    assert step.counts.launches["_fused_rms_norm"] == step.counts.launches["_fused_rms_norm_backward"] == 3


@pytest.mark.gpu
def test_one_graph_serves_all_lengths_on_a_gpu():
    """Inductor has guards for CUDA that the meta device does not meet. These lengths cross their thresholds."""
    torch._dynamo.reset()
    flags = f"{QWEN} --num-layers 1 --vocab-size 1024 --device cuda --micro-batch-size 8"
    engine, _ = build_engine(flags, World(torch.device("cuda", 0)))
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for length in (20, 460, 700):
        pairs = SftDataset([SftExample(np.ones(length, int), np.ones(9, int), False, False, "")], has_encoder=False)
        assert engine.compute_gradients(make_micro_batches(pairs, range(8), 8, Group())).is_finite
        engine.zero.clear_gradients()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 1


def test_a_step_is_near_the_least_that_it_needs():
    step = counts.Step("qwen2.5-1.5b", seq_length=1024, micro_batch=8, micro_batches=2)
    found = counts.count_ours(step)
    assert found.matmul_flops == {"bfloat16": counts.least_matmul_flops(step)}
    assert counts.least_bytes(step) <= found.moved.total() <= 1.3 * counts.least_bytes(step)
    logits = 2 * step.tokens * step.model.config.vocab_size
    assert found.moved["log_sum_exp"] + found.moved["softmax_gradient"] == pytest.approx(3 * logits, rel=1e-3)


FAULTS = [
    ("both the GPU and the host", lambda hidden: hidden * torch.ones(hidden.shape[1], dtype=hidden.dtype)),
    ("multiplies torch.bfloat16 by", lambda hidden: torch.mm(hidden, hidden.new_empty(4096, 4096).float())),
    ("wrong dtype", lambda hidden: (hidden.float() @ hidden.new_empty(4096, 4096).float()).bfloat16()),
    ("misaligned", lambda hidden: F.pad(hidden @ hidden.new_empty(4096, 4095), (0, 1))),
    ("waits more than once", lambda hidden: hidden * hidden.max().item()),
    ("waits more than once", lambda hidden: hidden[torch.arange(len(hidden))]),
    ("depends on values", lambda hidden: hidden * len(hidden.nonzero())),
    ("depends on values", lambda hidden: hidden[hidden[:, 0] > 0]),
]


@pytest.mark.parametrize(("message", "fault"), FAULTS)
def test_a_planted_fault_is_caught(monkeypatch, message, fault):
    forward = MLP.forward
    monkeypatch.setattr(MLP, "forward", lambda mlp, hidden: fault(forward(mlp, hidden)))
    with pytest.raises((RehearsalError, AssertionError), match=message):
        assert_sound(rehearse(f"{ONE_LAYER} --no-compile"), graphs=0)


def test_a_strided_argument_of_a_triton_kernel_is_caught():
    with rehearsed_rank(0, 1), pytest.raises(RehearsalError, match="logits of log_sum_exp"):
        column = torch.zeros(8, 1, dtype=torch.int64, device="meta")
        TritonSoftmax().log_sum_exp(torch.empty(8, 128, device="meta")[:, :100], column, column.bool())


def test_offload_through_unpinned_memory_is_caught(monkeypatch):
    monkeypatch.setattr(
        "megatron_lite.zero.native_engine.host_zeros", lambda count, dtype, device: torch.zeros(count, dtype=dtype)
    )
    with pytest.raises(AssertionError, match="waits more than once"):
        assert_sound(rehearse(f"{ONE_LAYER} --no-compile --dp 8 --offload"), graphs=0)


def test_a_graph_break_is_caught(monkeypatch):
    monkeypatch.setattr(MLP, "forward", lambda mlp, hidden: print("hello") or hidden)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        rehearse(ONE_LAYER)


def test_a_recompilation_is_caught(monkeypatch):
    monkeypatch.setattr(block_options, "_mark_lengths_dynamic", lambda *arguments: None)
    monkeypatch.setattr(TransformerLayer, "forward", lambda layer, batch, hidden: (2 * hidden,))  # quick to compile
    with pytest.raises(AssertionError, match="compiles too often"):
        assert_sound(rehearse(ONE_LAYER, varying_pairs(False), micro_batches=1))
