"""The step of the compiled transformers peer, in a form that the meta device can run.

Autocast, fused AdamW's class and foreach clipping each refuse that device, so their operators are called here.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks.peers.models import huggingface_config, model_class
from benchmarks.peers.optimizers import CLIP, LR, WEIGHT_DECAY
from megatron_lite.config.architecture import Architecture


class _AutocastLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs.bfloat16(), self.weight.bfloat16(), None if self.bias is None else self.bias.bfloat16())


def _autocast_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> Any:
    """It is given no mask, which is the peer's fastest case."""
    return sdpa_attention_forward(module, query.bfloat16(), key.bfloat16(), value.bfloat16(), *rest, **options)


def transformers_step(config: Architecture) -> Callable[[list[Tensor]], None]:
    """Builds the model and its optimizer's state. The step takes the tokens of each micro-batch."""
    transformers.AttentionInterface.register("autocast", _autocast_attention)
    described = huggingface_config(config)
    described.use_cache = False
    with torch.device("meta"):
        model = model_class(described).from_config(described, attn_implementation="autocast", dtype=torch.float32)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.__class__ = _AutocastLinear
    compiled, weights = torch.compile(model.train()), list(model.parameters())
    moments = [[torch.zeros_like(weight) for weight in weights] for _ in range(2)]
    steps = [weight.new_zeros(()) for weight in weights]

    def step(micro_batches: list[Tensor]) -> None:
        for tokens in micro_batches:
            (compiled(tokens, labels=tokens, shift_labels=tokens).loss / len(micro_batches)).backward()
        with torch.no_grad():
            grads = [weight.grad for weight in weights]
            norm = torch.stack(torch._foreach_norm(grads)).norm()
            torch._foreach_mul_(grads, (CLIP / norm).clamp(max=1))
            numbers = {"lr": LR, "beta1": 0.9, "beta2": 0.999, "weight_decay": WEIGHT_DECAY, "eps": 1e-8}
            torch.ops.aten._fused_adamw_(weights, grads, *moments, [], steps, **numbers, amsgrad=False, maximize=False)
        model.zero_grad()

    return step
