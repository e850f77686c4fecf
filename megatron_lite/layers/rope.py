"""Rotary positions in Hugging Face's layout: channel i pairs with channel i + head size / 2."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.distributed.device import to_device


@lru_cache(maxsize=4)
def rotary_tables(config: DecoderConfig, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """cos and sin, [length, 1, head size]. They stay fp32 in any precision: bf16 cannot count past 256."""
    frequencies, scale = _frequencies(config)
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies)[:, None]
    cos, sin = angles.cos() * scale, angles.sin() * scale
    cos, sin = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)  # the first half turns the other way
    return to_device(cos.numpy(), device), to_device(sin.numpy(), device)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """[batch, sequence, heads, head size]. A flip fuses with its neighbours, where joining two halves would not."""
    partners = heads.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return (heads * cos + partners * sin).to(heads.dtype)


def _frequencies(config: DecoderConfig) -> tuple[Tensor, float]:
    pairs = torch.arange(config.head_size // 2, dtype=torch.float32)
    plain = 1.0 / config.rope_theta ** (2 * pairs / config.head_size)
    factor, context = config.rope_scaling_factor, config.rope_original_length or 0
    scale = 1.0
    # Each pair is a mix of its plain frequency and its stretched one, by how often it turns in the original context.
    if config.rope_scaling == "llama3":
        slow, fast = config.rope_slow_turns, config.fast_turns
        stretched = 1 - ((plain * context / math.tau - slow) / (fast - slow)).clamp(0, 1)
    elif config.rope_scaling == "yarn":
        fast, slow = (
            len(pairs) * math.log(context / (turns * math.tau), config.rope_theta)
            for turns in (config.fast_turns, config.rope_slow_turns)
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), config.head_size - 1)
        stretched = ((pairs - first) / ((last - first) or 1e-3)).clamp(0, 1)
        scale = config.rope_attention_factor or 1 + 0.1 * math.log(factor)
    else:
        return plain / factor, scale
    return torch.lerp(plain, plain / factor, stretched), scale
