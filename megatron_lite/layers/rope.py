"""Rotary positions. As in Hugging Face's files, channel i pairs with the one half the rotated width further on."""

import math
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor, nn

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.distributed.device import to_device
from megatron_lite.layers.micro_batch import MicroBatch

_IN_WINDOW = "window_"  # begins the names of the tables for layers with a sliding window, if they have their own


class Rotary(nn.Module):
    """Rotates the first channels of each head, by the tables that `batch_tables` put into the micro-batch."""

    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__()
        self.is_used = config.position_embedding_type == "rope" and index not in config.no_rope_layers
        self.prefix = _IN_WINDOW if config.window(index) and config.window_rope_theta else ""
        self.channels, self.interleaved = config.rotary_size, config.rotary_interleaved

    def forward(self, heads: Tensor, batch: MicroBatch) -> Tensor:
        """Takes and returns [batch, sequence, heads, head size]."""
        if not self.is_used:
            return heads
        cos, sin = batch[f"{self.prefix}cos"], batch[f"{self.prefix}sin"]
        if "positions" in batch.tensors:
            cos, sin = cos[batch["positions"]], sin[batch["positions"]]
        if self.channels == heads.shape[-1]:
            return rotate(heads, cos, sin, self.interleaved)
        turning, still = heads.split([self.channels, heads.shape[-1] - self.channels], dim=-1)
        return torch.cat([rotate(turning, cos, sin, self.interleaved), still], dim=-1)


def batch_tables(config: DecoderConfig, length: int, device: torch.device) -> dict[str, Tensor]:
    """Returns the tables of all layers by name, for a run whose samples have up to `length` tokens."""
    if config.position_embedding_type != "rope":
        return {}
    tables = {}
    tables["cos"], tables["sin"] = rotary_tables(config, length, device)
    if config.sliding_window and config.window_rope_theta:
        plain = replace(config, rope_theta=config.window_rope_theta, rope_scaling="none", rope_scaling_factor=1.0)
        tables[f"{_IN_WINDOW}cos"], tables[f"{_IN_WINDOW}sin"] = rotary_tables(plain, length, device)
    return tables


@lru_cache(maxsize=4)
def rotary_tables(config: DecoderConfig, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns cos and sin, [length, 1, rotated channels]. They are always fp32, as bf16 cannot count past 256."""
    frequencies, scale = _frequencies(config, length), attention_factor(config)
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies)[:, None]
    cos, sin = angles.cos() * scale, angles.sin() * scale
    pair_dim = -1 if config.rotary_interleaved else -2
    # The first channel of a pair turns the other way.
    cos, sin = torch.stack([cos, cos], pair_dim).flatten(-2), torch.stack([-sin, sin], pair_dim).flatten(-2)
    return to_device(cos.numpy(), device), to_device(sin.numpy(), device)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates [batch, sequence, heads, channels]."""
    # A flip fuses with its neighbours, where joining two halves would not.
    pairs = heads.unflatten(-1, (-1, 2)).flip(-1) if interleaved else heads.unflatten(-1, (2, -1)).flip(-2)
    return (heads * cos + pairs.flatten(-2) * sin).to(heads.dtype)


def attention_factor(config: DecoderConfig) -> float:
    """Returns the factor on cos and sin."""
    factor, context = config.rope_scaling_factor, config.rope_original_length or 0
    if config.rope_scaling == "longrope":
        return config.rope_attention_factor or math.sqrt(1 + math.log(factor, context))
    if config.rope_scaling == "yarn":
        return config.rope_attention_factor or 1 + 0.1 * math.log(factor)
    return 1.0


def _frequencies(config: DecoderConfig, length: int) -> Tensor:
    """Returns each pair's frequency."""
    pairs = torch.arange(config.rotary_size // 2, dtype=torch.float32)
    plain = 1.0 / config.rope_theta ** (2 * pairs / config.rotary_size)
    factor, context = config.rope_scaling_factor, config.rope_original_length or 0
    if config.rope_scaling == "longrope":
        # The run's length decides. transformers looks at each batch's, which would follow the micro-batch.
        stretches = config.rope_long_factors if length > context else config.rope_short_factors
        return plain / torch.tensor(stretches)
    # Each pair is a mix of its plain frequency and its stretched one, by how often it turns in the original context.
    if config.rope_scaling == "llama3":
        slow, fast = config.rope_slow_turns, config.fast_turns
        stretched = 1 - ((plain * context / math.tau - slow) / (fast - slow)).clamp(0, 1)
    elif config.rope_scaling == "yarn":
        first, last = (
            len(pairs) * math.log(context / (turns * math.tau), config.rope_theta)
            for turns in (config.fast_turns, config.rope_slow_turns)
        )
        if config.rope_truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, config.rotary_size - 1)
        stretched = ((pairs - first) / ((last - first) or 1e-3)).clamp(0, 1)
    else:
        return plain / factor
    return torch.lerp(plain, plain / factor, stretched)
