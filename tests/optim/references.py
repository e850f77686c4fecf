"""PyTorch's own optimizers, applied to the logical tensors of a model from transformers."""

from contextlib import nullcontext
from fnmatch import fnmatchcase
from typing import NamedTuple
from unittest import mock

import torch

from tests.ranks import DECAY, EPS, LR

_TABLES = ("embed", "lm_head", "shared.weight", "relative_attention_bias")


class Recipe(NamedTuple):
    """Muon with AdamW, or AdamW alone. `mults` has (pattern, factor of the rate, factor of the decay)."""

    muon: bool = True
    mults: tuple = ()
    excluded: str = ""
    muon_options: tuple = (("adjust_lr_fn", "match_rms_adamw"),)

    def optimizers(self, tensors):
        for_muon, for_adamw = [], []
        for name, tensor in tensors.items():
            matches = [factors for pattern, *factors in self.mults if fnmatchcase(name, pattern)]
            lr_mult, decay_mult = matches[-1] if matches else (1, float(tensor.ndim > 1))
            is_hidden = tensor.ndim == 2 and not any(word in name for word in _TABLES)
            groups = for_muon if self.muon and is_hidden and not fnmatchcase(name, self.excluded) else for_adamw
            groups.append({"params": [tensor], "lr": LR * lr_mult, "weight_decay": DECAY * decay_mult})
        adamw = [torch.optim.AdamW(for_adamw, eps=EPS)] if for_adamw else []
        return adamw + ([MuonIn(torch.float32, for_muon, **dict(self.muon_options))] if for_muon else [])


class MuonIn(torch.optim.Muon):
    """PyTorch's always iterates in bf16, which magnifies rounding too much for a close comparison."""

    def __init__(self, dtype, *arguments, **options):
        super().__init__(*arguments, **options)
        self.is_fp32 = dtype == torch.float32

    def step(self):
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone) if self.is_fp32 else nullcontext():
            super().step()
