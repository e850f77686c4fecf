"""Counts a bf16 step on one rehearsed H100: ours, compiled transformers', and the least that the step needs."""

import argparse
import math
from dataclasses import dataclass

import torch

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.layout import ComputeConfig, LayoutConfig
from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.data.samples import MockSamples
from megatron_lite.distributed.mesh import Group
from megatron_lite.models.decoder import Decoder
from megatron_lite.models.registry import preset_named
from megatron_lite.rehearsal.counts import Counts
from megatron_lite.rehearsal.steps import rehearse_steps
from megatron_lite.rehearsal.world import rehearsed_rank
from megatron_lite.training.batches import make_micro_batches
from megatron_lite.training.engine import TrainEngine


@dataclass(frozen=True)
class Step:
    preset: str
    seq_length: int
    micro_batch: int
    micro_batches: int

    @property
    def model(self) -> Decoder:
        return Decoder(DecoderConfig.from_values(preset_named(self.preset)[1]), self.seq_length)

    @property
    def tokens(self) -> int:
        return self.seq_length * self.micro_batch * self.micro_batches


STEPS = (Step("qwen2.5-1.5b", 1024, 8, 16), Step("llama3-8b", 8192, 1, 16))


def least_matmul_flops(step: Step) -> int:
    """Forward, dgrad and wgrad each take 2 for a token and a weight."""
    config = step.model.config
    layer = config.hidden_size * (2 * config.attention_width + 2 * config.kv_width + 3 * config.ffn_hidden_size)
    return 6 * step.tokens * (config.num_layers * layer + config.hidden_size * config.vocab_size)


def least_bytes(step: Step) -> int:
    """Matmuls and attention are library calls, and all between two of them is one kernel that reads inputs once."""
    model = step.model
    config, hidden = model.config, model.config.hidden_size
    norm = 4 * hidden + 4 * hidden  # with its residual sum: two reads and two writes, then three reads and a write
    rope = 2 * 2 * (config.attention_width + config.kv_width)  # queries and keys, read and written in each direction
    swiglu = (3 + 5) * config.ffn_hidden_size
    logits = 2 * config.vocab_size  # read, and overwritten with their gradient
    elements = config.num_layers * (2 * norm + rope + swiglu) + norm + logits
    embedding = hidden * (2 + 2 + 2 + 4 + 4)  # a row is copied, and its gradient added to an fp32 row
    # The norm reads the gradient. AdamW reads it, two moments and the master, and writes those three and a bf16 weight.
    update = (4 + 16 + 14) * sum(math.prod(tensor.shape) for tensor in model.logical_tensors().values())
    return step.tokens * (2 * elements + embedding) + update


def count_ours(step: Step, compiled: bool = True) -> Counts:
    torch._dynamo.reset()
    model, compute = step.model, ComputeConfig(compile=compiled).on_machine(has_gpu=True)
    samples = MockSamples(step.seq_length, model.config.vocab_size, seed=0)
    batches = make_micro_batches(samples, range(step.micro_batch * step.micro_batches), step.micro_batch, Group())
    rehearsed = rehearse_steps(
        lambda world: TrainEngine(model, world, LayoutConfig(), compute, OptimizerConfig()),
        [batches[:1], batches],
        0,
        1,
    )
    return rehearsed[-1].counts


def count_transformers(step: Step) -> Counts:
    from benchmarks.counts_peer import transformers_step

    torch._dynamo.reset()
    with rehearsed_rank(0, 1) as (world, device):
        run = transformers_step(step.model.config)
        tokens = torch.zeros(step.micro_batch, step.seq_length, dtype=torch.int64, device=world.device)
        run([tokens])
        counts = device.start_counting()
        run([tokens] * step.micro_batches)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, default=0, help="List this many kernels that move the most bytes.")
    kernels = parser.parse_args().kernels
    for step in STEPS:
        least = least_bytes(step)
        print(f"\n{step.preset}: {step.micro_batches} micro-batches of {step.micro_batch} x {step.seq_length:,} tokens")
        print(f"{'':28}{'matmul TFLOP':>13}{'GB outside':>12}{'x least':>9}{'launches':>10}{'peak GiB':>10}")
        print(f"{'the least':28}{least_matmul_flops(step) / 1e12:13,.1f}{least / 1e9:12,.0f}{1:9.2f}", flush=True)
        for name, count in (
            ("megatron_lite", count_ours),
            ("megatron_lite --no-compile", lambda step: count_ours(step, compiled=False)),
            ("transformers, compiled", count_transformers),
        ):
            counts = count(step)
            moved = counts.moved.total()
            print(
                f"{name:28}{counts.matmul_flops.total() / 1e12:13,.1f}{moved / 1e9:12,.0f}{moved / least:9.2f}"
                f"{counts.launches.total():10,}{counts.peak_memory / 2**30:10.1f}",
                flush=True,
            )
            for kernel, size in counts.moved.most_common(kernels):
                print(f"{'':41}{size / 1e9:12,.0f}{'':9}{counts.launches[kernel]:10,}  {kernel}")


if __name__ == "__main__":
    main()
