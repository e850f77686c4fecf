"""The transformers model under other libraries' parallelism, each set up for its best speed.

A builder returns `step(tokens, labels)`, which takes the global batch and returns this rank's term of its mean loss.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.architecture import Architecture
from megatron_lite.models.registry import FAMILIES, huggingface_form

Step = Callable[[Tensor, Tensor], Tensor]
LR, WEIGHT_DECAY, CLIP = 3e-4, 0.1, 1.0


@dataclass(frozen=True)
class Setup:
    model: Any  # a transformers language model, in fp32
    device: torch.device
    micro_batch: int
    global_batch: int
    seq_length: int
    option: str  # what follows the colon in the peer's name

    def autocast(self) -> Any:
        """bf16 with fp32 masters on a GPU, as in megatron_lite."""
        return torch.autocast("cuda", torch.bfloat16) if self.device.type == "cuda" else nullcontext()

    def loss(self, model: Any, inputs: Tensor, targets: Tensor) -> Tensor:
        """The mean over a micro-batch's labels. A T5's is padded only to its own longest source and target."""
        if not self.model.config.is_encoder_decoder:
            return model(inputs, labels=targets, shift_labels=targets).loss
        # A source ends with EOS, and only zeros follow that.
        is_real = (inputs != 0).flip(1).cummax(1).values.flip(1)
        width, target_width = int(is_real.sum(1).max()), int((targets >= 0).sum(1).max())
        mask = None if is_real[:, :width].all() else is_real[:, :width]
        return model(inputs[:, :width], attention_mask=mask, labels=targets[:, :target_width].contiguous()).loss

    def own_micro_batches(self, tokens: Tensor, labels: Tensor, replicas: int, replica: int) -> list[Any]:
        pairs = zip(tokens.split(self.micro_batch), labels.split(self.micro_batch), strict=True)
        return list(pairs)[replica::replicas]


def model_class(config: Any) -> Any:
    import transformers

    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def load_model(peer: str, option: str, folder: str, device: torch.device) -> Any:
    """Opens the model in fp32. transformers' own expert parallelism splits it as it loads."""
    import transformers
    from transformers.distributed import DistributedConfig

    config = transformers.AutoConfig.from_pretrained(folder, use_cache=False)
    load = partial(model_class(config).from_pretrained, folder, config=config, dtype=torch.float32)
    if peer == "transformers-ep":
        split = DistributedConfig(fsdp_size=dist.get_world_size(), ep_size=dist.get_world_size())
        return load(distributed_config=split, experts_implementation=option or None).train()
    model = load()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(device, copy=True)  # lets go of the mapped file
    return model.to(device).train()


def huggingface_config(config: Architecture) -> Any:
    import transformers

    family = next(each for each in FAMILIES.values() if each.model.config_class is type(config))
    _, stored = huggingface_form(family, config, None)
    return transformers.AutoConfig.for_model(stored.pop("model_type"), **stored)


def new_optimizer(module: nn.Module, regroup: Callable[[list[Any]], Any] = list) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in parameters if (p.ndim > 1) == decays], "weight_decay": WEIGHT_DECAY * decays}
        for parameters in _by_mesh(module)
        for decays in (True, False)
    ]
    return torch.optim.AdamW(regroup([group for group in groups if group["params"]]), LR, fused=True)


def muon_step(model: Any) -> Callable[[], None]:
    """Returns a step of torch.optim.Muon on the layers' matrices, and of AdamW on the rest."""
    matrices = [each for each in model.model.layers.parameters() if each.ndim == 2]
    others = nn.ParameterList(each for each in model.parameters() if all(each is not matrix for matrix in matrices))
    muon = torch.optim.Muon(matrices, LR, WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")
    adamw = new_optimizer(others)

    def step() -> None:
        # It casts to bf16, whose matmuls most CPUs only emulate. There it gets fp32, as ours does.
        with mock.patch.object(Tensor, "bfloat16", lambda update: update) if matrices[0].is_cpu else nullcontext():
            muon.step()
        adamw.step()

    return step


def token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def _clip(model: nn.Module) -> None:
    nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)


def _by_mesh(model: nn.Module) -> list[list[Any]]:
    """Groups the parameters, as PyTorch's norms and fused optimizers take those of one device mesh at a time."""
    meshes = defaultdict(list)
    for parameter in model.parameters():
        meshes[getattr(parameter, "device_mesh", None)].append(parameter)
    return list(meshes.values())


def _clip_over_meshes(model: nn.Module) -> None:
    norms: list[Any] = [
        nn.utils.get_total_norm([each.grad for each in group], foreach=True) for group in _by_mesh(model)
    ]
    total = torch.stack([norm.full_tensor() for norm in norms]).norm()
    for group in _by_mesh(model):
        nn.utils.clip_grads_with_norm_(group, CLIP, total, foreach=True)


def _replicated(
    setup: Setup, model: Any, syncing: Callable[[bool], Any], clip: Callable[[nn.Module], None] = _clip
) -> Step:
    update = muon_step(setup.model) if setup.option == "muon" else new_optimizer(model).step
    replicas, replica = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)

    def step(tokens: Tensor, labels: Tensor) -> Tensor:
        pending, losses = setup.own_micro_batches(tokens, labels, replicas, replica), []
        for number, (inputs, targets) in enumerate(pending, start=1):
            with syncing(number == len(pending)):
                with setup.autocast():
                    share = (targets >= 0).sum() * replicas / (labels >= 0).sum()
                    losses.append(setup.loss(model, inputs, targets) * share)
                losses[-1].backward()
        clip(model)
        update()
        model.zero_grad()
        return torch.stack(losses).detach().sum() / replicas

    return step


def single(setup: Setup) -> Step:
    model = torch.compile(setup.model) if setup.option == "compiled" else setup.model
    return _replicated(setup, model, lambda is_last: nullcontext())


def ddp(setup: Setup) -> Step:
    """The option muon trains with torch.optim.Muon."""
    model = nn.parallel.DistributedDataParallel(setup.model, gradient_as_bucket_view=True)
    return _replicated(setup, model, lambda is_last: nullcontext() if is_last else model.no_sync())


def fsdp2(setup: Setup) -> Step:
    """In its fastest form: weights stay gathered through a step, and gradients are reduced once. Option 3 is ZeRO-3."""
    from torch.distributed.fsdp import fully_shard

    if setup.option.startswith("3"):
        return _fsdp2_zero_3(setup)
    model, mesh = setup.model, dist.init_device_mesh(setup.device.type, (dist.get_world_size(),))
    for unit in [*model.model.layers, model]:
        fully_shard(unit, mesh=mesh, reshard_after_forward=False)
    return _replicated(setup, model, partial(_fsdp2_syncing, model))


def transformers_ep(setup: Setup) -> Step:
    """FSDP2 for the dense weights, in the form above. The option is transformers' `experts_implementation`."""
    model = setup.model
    model.set_reshard_after_forward(False)
    return _replicated(setup, model, partial(_fsdp2_syncing, model), _clip_over_meshes)


def _fsdp2_syncing(model: Any, is_last: bool) -> Any:
    model.set_requires_gradient_sync(is_last)
    model.set_reshard_after_backward(is_last)
    return nullcontext()


def _fsdp2_zero_3(setup: Setup) -> Step:
    """Layers are resharded after forward, and gradients are reduced in every micro-batch."""
    from torch.distributed.fsdp import fully_shard

    model, mesh = setup.model, dist.init_device_mesh(setup.device.type, (dist.get_world_size(),))
    layers = list(model.model.layers)
    # A head of its own is gathered behind the layers. Like the root, it stays gathered until its backward.
    head = [] if model.config.tie_word_embeddings else [model.lm_head]
    for layer in layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=True)
    for unit in [*head, model]:
        fully_shard(unit, mesh=mesh, reshard_after_forward=False)
    if setup.option != "3:plain":
        for unit, following in pairwise([model, *layers, *head]):
            unit.set_modules_to_forward_prefetch([following])
        if setup.device.type == "cpu":
            model._set_unshard_async_op(True)  # without streams, a prefetch would otherwise block
    return _replicated(setup, model, lambda is_last: nullcontext())


def deepspeed_zero(setup: Setup) -> Step:
    """The option is the ZeRO stage. A model's experts are dealt to all ranks by AutoEP."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # 40 s to build, and only inference calls it
    config = {
        "train_micro_batch_size_per_gpu": setup.micro_batch,
        "train_batch_size": setup.global_batch,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": int(setup.option)},
        "bf16": {"enabled": setup.device.type == "cuda"},
    }
    has_experts = hasattr(setup.model.config, "num_experts_per_tok")
    if has_experts:
        preset = setup.model.config.model_type
        config["expert_parallel"] = {"enabled": True, "autoep_size": dist.get_world_size(), "preset_model": preset}

    def optimizer_after_autoep(parameters: Any) -> torch.optim.Optimizer:
        split = deepspeed.moe.utils.split_params_into_different_moe_groups_for_optimizer
        return new_optimizer(
            setup.model, lambda groups: split([each | {"name": str(n)} for n, each in enumerate(groups)])
        )

    optimizer = optimizer_after_autoep if has_experts else new_optimizer(setup.model)
    engine = deepspeed.initialize(model=setup.model, optimizer=optimizer, config=config)[0]

    def step(tokens: Tensor, labels: Tensor) -> Tensor:
        losses = []
        for inputs, targets in setup.own_micro_batches(tokens, labels, dist.get_world_size(), dist.get_rank()):
            losses.append(setup.loss(engine, inputs, targets))
            engine.backward(losses[-1])
            engine.step()
        return torch.stack(losses).detach().mean() / dist.get_world_size()

    return step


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
        nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)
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


BUILDERS: dict[str, Callable[[Setup], Step]] = {
    "transformers": single,
    "transformers-ep": transformers_ep,
    "ddp": ddp,
    "fsdp2": fsdp2,
    "deepspeed": deepspeed_zero,
    "dtensor": dtensor,
    "pipelining": pipelining,
}
