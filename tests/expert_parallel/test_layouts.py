"""With experts too, every layout equals transformers in the loss, the gradient norm, each gradient and the weights."""

import pytest

from tests.expert_parallel.routing_reference import Routing
from tests.ranks import train_on_ranks
from tests.rehearsal.nccl_rules import train_under_nccl_rules

SEQUENCE = Routing("seq_aux_loss", aux=0.3, z=0.05)
GLOBAL = Routing("global_aux_loss", aux=0.5)
DEEPSEEK = Routing("seq_aux_loss", aux=0.2, bias_rate=0.03, score="sigmoid", groups=(4, 2), scale=2.5)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        pytest.param("mixtral", "--micro-batch-size 4", marks=pytest.mark.quick),
        pytest.param("mixtral", "--ep 4 --micro-batch-size 3", marks=pytest.mark.quick),
        ("mixtral", "--ep 2 --pp 2 --dp 2 --pipeline-schedule zbv --zero-stage 3 --micro-batch-size 2"),
        ("mixtral", "--dp 2 --deepspeed --zero-stage 3 --micro-batch-size 3"),
        ("gpt-oss", "--dp 2 --deepspeed --zero-stage 2 --micro-batch-size 3 --moe-aux-loss-coeff 0"),
        ("qwen2 moe", "--ep 4 --tp 2 --cp 2 --micro-batch-size 6 --recompute-granularity selective"),
        ("qwen2 moe", "--ep 2 --tp 2 --dp 2 --no-sequence-parallel --zero-stage 2 --offload --micro-batch-size 3"),
        ("qwen2 moe", "--tp 3 --zero-stage 3 --micro-batch-size 4 --recompute-granularity mlp"),
        ("qwen3 moe", "--ep 3 --pp 2 --virtual-stages 2 --zero-stage 0 --no-ep-comm-overlap --micro-batch-size 2"),
        ("qwen3 moe", "--ep 2 --dp 4 --zero-stage 3 --zero-shard-size 2 --checkpoint-activations"),
        ("olmoe", "--ep 4 --tp 4 --micro-batch-size 6"),  # two ranks hold each KV head
        ("olmoe", "--ep 2 --tp 3 --dp 2 --zero-stage 3 --pipeline-schedule zero-bubble --micro-batch-size 3"),
        ("one busy expert", "--ep 4 --zero-stage 3 --pipeline-schedule zero-bubble"),
    ],
)
def test_layout_equals_transformers(references, model, layout):
    train = train_on_ranks if "--deepspeed" in layout else train_under_nccl_rules
    train(f"--load {references.folder(model)} {layout}").assert_close(references.train(model))


@pytest.mark.parametrize(
    ("model", "routing", "layout"),
    [
        pytest.param("qwen3 moe", DEEPSEEK, "--ep 2 --tp 2 --micro-batch-size 4", marks=pytest.mark.quick),
        ("qwen3 moe", DEEPSEEK, "--ep 2 --cp 2 --pp 2 --pipeline-schedule zbv --micro-batch-size 3"),
        ("qwen3 moe", Routing("global_aux_loss", aux=0.2, groups=(4, 2)), "--micro-batch-size 3"),
        ("qwen2 moe", SEQUENCE, "--ep 4 --tp 2 --cp 2 --micro-batch-size 6 --checkpoint-activations"),
        ("mixtral", SEQUENCE, "--ep 2 --tp 2 --dp 2 --no-sequence-parallel --micro-batch-size 2"),
        ("olmoe", GLOBAL, "--ep 3 --pp 2 --micro-batch-size 2"),
        ("olmoe", GLOBAL, "--dp 5 --micro-batch-size 2"),  # the rows that fill up the batch count for nothing
        ("qwen2 moe", SEQUENCE, "--ep 2 --micro-batch-size 5"),
        ("mixtral", GLOBAL, "--tp 2 --cp 2 --no-sequence-parallel --micro-batch-size 12"),
    ],
)
def test_routing_and_balancing_equal_megatrons_on_the_whole_batch(references, model, routing, layout):
    ours = train_on_ranks(f"--load {references.folder(model)} {routing.flags()} {layout}", padded=True)
    ours.assert_close(references.train(model, routing=routing, padded=True))


def test_compiled_experts_equal_transformers(references):
    layout = "--ep 2 --tp 2 --pipeline-schedule zero-bubble --recompute-granularity mlp"
    flags = f"--load {references.folder('olmoe')} {SEQUENCE.flags()} --micro-batch-size 6 --compile {layout}"
    train_under_nccl_rules(flags, padded=True).assert_close(references.train("olmoe", routing=SEQUENCE, padded=True))


def test_lora_leaves_the_experts_and_equals_peft(references):
    flags = f"--load {references.folder('mixtral')} --ep 2 --tp 2 --dp 2 --zero-stage 3 --lora-rank 3 --lora-alpha 6"
    targets = ("q_proj", "k_proj", "v_proj", "o_proj")
    train_on_ranks(f"{flags} --micro-batch-size 3").assert_close(references.train("mixtral", lora=targets))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["", "--no-compile", "--ep 4 --tp 2 --dp 2 --zero-stage 3"])
def test_experts_on_a_gpu_equal_transformers(references, layout):
    ours = train_on_ranks(f"--load {references.folder('qwen2 moe')} --device cuda --fp32 --micro-batch-size 3 {layout}")
    ours.assert_close(references.train("qwen2 moe"), tolerance=1e-3)


@pytest.mark.gpu
def test_balancing_on_a_gpu_equals_megatrons(references):
    expected = references.train("olmoe", routing=SEQUENCE, padded=True)
    flags = f"--load {references.folder('olmoe')} {SEQUENCE.flags()} --device cuda --fp32 --micro-batch-size 3"
    train_on_ranks(flags, padded=True).assert_close(expected, tolerance=1e-3)
