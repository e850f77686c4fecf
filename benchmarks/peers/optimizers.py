"""The peers' optimizers and gradient clipping, with the settings that we get too."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

LR, WEIGHT_DECAY, CLIP = 3e-4, 0.1, 1.0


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


def clip_grads(model: nn.Module) -> None:
    nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)


def _by_mesh(model: nn.Module) -> list[list[Any]]:
    """Groups the parameters, as PyTorch's norms and fused optimizers take those of one device mesh at a time."""
    meshes = defaultdict(list)
    for parameter in model.parameters():
        meshes[getattr(parameter, "device_mesh", None)].append(parameter)
    return list(meshes.values())


def clip_grads_over_meshes(model: nn.Module) -> None:
    norms: list[Any] = [
        nn.utils.get_total_norm([each.grad for each in group], foreach=True) for group in _by_mesh(model)
    ]
    total = torch.stack([norm.full_tensor() for norm in norms]).norm()
    for group in _by_mesh(model):
        nn.utils.clip_grads_with_norm_(group, CLIP, total, foreach=True)
