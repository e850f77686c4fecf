"""DeepSeek's multi-head latent attention."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.layers.core_attention import CoreAttention
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.layers.norm import configured_norm
from megatron_lite.layers.rope import Rotary
from megatron_lite.tensor_parallel.gather import GatherTokens
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.linear import ColumnParallelLinear, LocalLinear, Projection, RowParallelLinear
from megatron_lite.utils.ranges import scaled, split_heads


class LatentAttention(nn.Module):
    """Each rank computes the narrow latents of its local tokens, and its own heads from the latents of all tokens."""

    def __init__(self, name: str, config: DecoderConfig, index: int, group: TensorParallelGroup) -> None:
        super().__init__()
        self.kv_rank, self.value_size = config.kv_lora_rank, config.v_head_dim
        self.plain_size, self.rotary_size = config.qk_head_dim, config.qk_pos_emb_head_dim
        hidden, all_heads, query_rank = config.hidden_size, config.num_attention_heads, config.q_lora_rank
        heads = split_heads(all_heads, all_heads, group.size, group.rank).query_heads
        project = partial(Projection, init_std=config.init_method_std)
        with_epsilon = replace(config, norm_epsilon=config.latent_norm_epsilon)

        def down(projection: str, width: int) -> LocalLinear:
            return LocalLinear(project(f"{name}.{projection}", hidden, width, bias=config.qkv_bias), group)

        def up(projection: str, width: int, head_size: int) -> ColumnParallelLinear:
            rows = scaled(heads, head_size)
            return ColumnParallelLinear(
                [project(f"{name}.{projection}", width, all_heads * head_size, share=rows)], group
            )

        self.query_down = down("q_a_proj", query_rank) if query_rank else nn.Identity()
        self.query_norm = (
            configured_norm(f"{name}.q_a_layernorm", with_epsilon, query_rank, group) if query_rank else nn.Identity()
        )
        self.query_up = up("q_b_proj" if query_rank else "q_proj", query_rank or hidden, config.query_size)
        self.kv_down = down("kv_a_proj_with_mqa", self.kv_rank + self.rotary_size)
        self.kv_norm = configured_norm(f"{name}.kv_a_layernorm", with_epsilon, self.kv_rank, group)
        self.kv_up = up("kv_b_proj", self.kv_rank, self.plain_size + self.value_size)
        self.gather = GatherTokens(group)
        self.rotary = Rotary(config, index)
        self.core = CoreAttention(name, config, index, heads, group)
        width, columns = all_heads * self.value_size, scaled(heads, self.value_size)
        self.output = RowParallelLinear(
            Projection(f"{name}.o_proj", width, hidden, config.output_init_std, config.attention_output_bias, columns),
            group,
        )

    def forward(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        """Takes and returns [local tokens, hidden]."""
        samples, length = batch["tokens"].shape
        tokens = samples * length
        (query,) = self.query_up(self.query_norm(self.query_down(hidden)), tokens)
        latent, rotary_key = self.kv_down(hidden).split([self.kv_rank, self.rotary_size], dim=1)
        (key_value,) = self.kv_up(self.kv_norm(latent), tokens)
        rotary_key = self.gather(rotary_key, tokens).view(samples, length, 1, self.rotary_size)  # one for all heads

        plain_query, rotary_query = _head_parts(query.view(samples, length, -1), self.plain_size, self.rotary_size)
        plain_key, value = _head_parts(key_value.view(samples, length, -1), self.plain_size, self.value_size)
        query = torch.cat([plain_query, self.rotary(rotary_query, batch)], dim=-1)
        key = torch.cat([plain_key, self.rotary(rotary_key, batch).expand_as(rotary_query)], dim=-1)
        return self.output(self.core(query, key, value, batch).reshape(tokens, -1))


def _head_parts(channels: Tensor, first: int, second: int) -> tuple[Tensor, ...]:
    """Cuts [batch, sequence, channels] into heads, and each head into two parts of those sizes."""
    return channels.unflatten(-1, (-1, first + second)).split([first, second], dim=-1)
