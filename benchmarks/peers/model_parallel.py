"""The peers that split the model: DTensor's tensor parallelism, and torch's pipelining."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.peers.optimizers import CLIP, clip_grads, new_optimizer
from benchmarks.peers.setup import Setup, Step


def token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


class _Parts(nn.Module):
    """Some of the model's own layers. The embedding comes with the first part, and the head with the last."""

    def __init__(self, setup: Setup, layers: range, is_first: bool, is_last: bool) -> None:
        super().__init__()
        body = setup.model.model
        positions = torch.arange(setup.seq_length, device=setup.device)[None]
        self.rotary = body.rotary_emb(torch.zeros(1, device=setup.device), positions)
        self.embedding = body.embed_tokens if is_first else None
        self.layers = nn.ModuleList(body.layers[index] for index in layers)
        self.norm: Any = body.norm if is_last else None
        self.head: Any = setup.model.lm_head if is_last else None
        self.autocast = setup.autocast

    def forward(self, hidden: Tensor) -> Tensor:
        with self.autocast():
            hidden = hidden if self.embedding is None else self.embedding(hidden)
            for layer in self.layers:
                hidden = layer(hidden, position_embeddings=self.rotary)
            return hidden if self.norm is None else self.head(self.norm(hidden))


def dtensor(setup: Setup) -> Step:
    """Tensor parallelism with sequence and loss parallelism."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor import parallel as styles

    model = _Parts(setup, range(len(setup.model.model.layers)), True, True)
    mesh, tokens_split = dist.init_device_mesh(setup.device.type, (dist.get_world_size(),)), Shard(1)
    outer = {
        "embedding": styles.RowwiseParallel(input_layouts=Replicate(), output_layouts=tokens_split),
        "norm": styles.SequenceParallel(),
        "head": styles.ColwiseParallel(input_layouts=tokens_split, output_layouts=Shard(2), use_local_output=False),
    }
    inner = {
        "*_layernorm": styles.SequenceParallel(),
        "self_attn": styles.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": tokens_split},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
        ),
        "mlp": styles.PrepareModuleInput(input_layouts=tokens_split, desired_input_layouts=Replicate()),
        **dict.fromkeys(("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"), styles.ColwiseParallel()),
        **dict.fromkeys(("self_attn.o_proj", "mlp.down_proj"), styles.RowwiseParallel(output_layouts=tokens_split)),
    }
    styles.parallelize_module(model, mesh, outer | {f"layers.*.{name}": style for name, style in inner.items()})
    optimizer = new_optimizer(model)

    def step(tokens: Tensor, labels: Tensor) -> Tensor:
        pending = setup.own_micro_batches(tokens, labels, 1, 0)
        losses: list[Any] = []
        for inputs, targets in pending:
            with styles.loss_parallel():
                losses.append(token_loss(model(inputs), targets) / len(pending))
                losses[-1].backward()
        parameter: Any
        for parameter in model.parameters():
            parameter.grad = parameter.grad.redistribute(mesh, parameter.placements)
        clip_grads(model)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack([loss.detach().full_tensor() for loss in losses]).sum() / mesh.size()

    return step


def pipelining(setup: Setup) -> Step:
    """The option is a schedule's class and the layers of each stage, as in 1F1B:6+2."""
    from torch.distributed import pipelining as pipe
    from torch.distributed.pipelining.schedules import get_schedule_class

    name, _, split = setup.option.partition(":")
    counts, ranks = [int(count) for count in split.split("+")], dist.get_world_size()
    order = [*range(ranks), *reversed(range(ranks))] if name.startswith("ZBV") else [*range(ranks)] * len(counts)
    own = [stage for stage in range(len(counts)) if order[stage] == dist.get_rank()]
    last = len(counts) - 1
    parts = nn.ModuleList(_Parts(setup, range(sum(counts[:s]), sum(counts[: s + 1])), s == 0, s == last) for s in own)
    stages = [pipe.PipelineStage(part, s, len(counts), setup.device) for s, part in zip(own, parts, strict=True)]
    build: Any = partial(get_schedule_class(name), stages if len(stages) > 1 else stages[0])
    schedule, optimizer = build(setup.global_batch // setup.micro_batch, loss_fn=token_loss), new_optimizer(parts)

    def step(tokens: Tensor, labels: Tensor) -> Tensor:
        losses: list[Tensor] = []
        ends = {"target": labels, "losses": losses} if last in own else {}
        schedule.step(*([tokens] if 0 in own else []), return_outputs=False, **ends)
        squared = nn.utils.get_total_norm([p.grad for p in parts.parameters() if p.grad is not None]) ** 2
        dist.all_reduce(squared)
        nn.utils.clip_grads_with_norm_(parts.parameters(), CLIP, squared.sqrt(), foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).detach().mean() if losses else torch.zeros(())

    return step
