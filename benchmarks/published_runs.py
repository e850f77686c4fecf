"""Other projects' published bf16 runs on H100s, as flags for the planner. docs/planner.md lists what is assumed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PublishedRun:
    name: str
    flags: str  # what they leave open, the planner chooses
    tokens_per_s: float | None = None  # for each GPU; a source gives either this or the MFU
    mfu: float | None = None


_TITAN = "--seq-length 8192 --gpus 8 --tp 1 --pp 1 --cp 1 --zero-stage 3 --recompute-granularity selective"
_META = "--model llama3.1-405b --tp 8 --pp 16 --virtual-stages 8 --micro-batch-size 1"
_MEGATRON = "--seq-length 4096 --global-batch-size 256 --micro-batch-size 1 --cp 1 --zero-stage 1"
_QWEN2_57B = (
    "--model qwen1.5-moe-a2.7b --num-layers 28 --hidden-size 3584 --num-attention-heads 28 --num-key-value-heads 4 "
    "--num-experts 64 --moe-router-topk 8 --moe-ffn-hidden-size 2560 --moe-shared-expert-intermediate-size 20480"
)

RUNS = (
    PublishedRun(
        "llmq, Qwen2.5-1.5B, 1 GPU",
        "--model qwen2.5-1.5b --seq-length 1024 --gpus 1 --global-batch-size 512",
        tokens_per_s=58_900,
    ),
    PublishedRun(
        "OLMo-core, Llama 8B, 8 GPUs",
        "--model llama3-8b --seq-length 4096 --gpus 8 --tp 1 --pp 1 --zero-stage 3 --global-batch-size 1024",
        tokens_per_s=9_500,
    ),
    PublishedRun(
        "torchtitan, Llama 3 8B, 8 GPUs, batch 8",
        f"--model llama3-8b {_TITAN} --micro-batch-size 1 --global-batch-size 8",
        tokens_per_s=6_150,
    ),
    PublishedRun(
        "torchtitan, Llama 3.1 8B, 8 GPUs, batch 16",
        f"--model llama3.1-8b {_TITAN} --micro-batch-size 2 --global-batch-size 16 --gpu-memory-gib 94",
        tokens_per_s=6_667,
    ),
    PublishedRun(
        "Meta, Llama 3 405B, 8,192 GPUs",
        f"{_META} --gpus 8192 --cp 1 --seq-length 8192 --global-batch-size 2048",
        mfu=0.43,
    ),
    PublishedRun(
        "Meta, Llama 3 405B, 16,384 GPUs",
        f"{_META} --gpus 16384 --cp 1 --seq-length 8192 --global-batch-size 2048",
        mfu=0.41,
    ),
    PublishedRun(
        "Meta, Llama 3 405B, 16,384 GPUs, long context",
        f"{_META} --gpus 16384 --cp 16 --seq-length 131072 --global-batch-size 128",
        mfu=0.38,
    ),
    PublishedRun(
        "Megatron, Mixtral 8x22B, 128 GPUs",
        f"--model mixtral-8x22b {_MEGATRON} --gpus 128 --tp 2 --pp 8 --ep 8 --pipeline-schedule 1f1b",
        mfu=0.493,
    ),
    PublishedRun(
        "Megatron, Qwen2-57B-A14B, 64 GPUs",
        f"{_QWEN2_57B} {_MEGATRON} --gpus 64 --tp 2 --pp 4 --ep 4 --pipeline-schedule 1f1b",
        mfu=0.39,
    ),
)
