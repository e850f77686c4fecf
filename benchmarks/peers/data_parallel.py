"""The peers that give each rank its own samples: DDP, FSDP2 and DeepSpeed."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.peers.optimizers import CLIP, clip_grads, clip_grads_over_meshes, muon_step, new_optimizer
from benchmarks.peers.setup import Setup, Step


def _replicated(
    setup: Setup, model: Any, syncing: Callable[[bool], Any], clip: Callable[[nn.Module], None] = clip_grads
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
    return _replicated(setup, model, partial(_fsdp2_syncing, model), clip_grads_over_meshes)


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
