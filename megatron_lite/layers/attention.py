"""Causal self-attention with grouped queries."""

from functools import partial

from torch import Tensor, nn

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.layers.core_attention import CoreAttention
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.layers.norm import QKNormAcrossHeads, configured_norm
from megatron_lite.layers.rope import Rotary
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.linear import ColumnParallelLinear, Projection, RowParallelLinear
from megatron_lite.utils.ranges import scaled, split_heads


class Attention(nn.Module):
    """Each rank computes its own heads."""

    def __init__(self, name: str, config: DecoderConfig, index: int, group: TensorParallelGroup) -> None:
        super().__init__()
        self.head_size, self.has_gate = config.head_size, config.attention_output_gate
        hidden, width, kv_width = config.hidden_size, config.attention_width, config.kv_width
        heads = split_heads(config.num_attention_heads, config.num_key_value_heads, group.size, group.rank)
        rows, kv_rows = scaled(heads.query_heads, self.head_size), scaled(heads.kv_heads, self.head_size)
        project = partial(Projection, in_features=hidden, init_std=config.init_method_std, bias=config.qkv_bias)
        parts = 2 if self.has_gate else 1  # each head's gate follows its query
        query = project(f"{name}.q_proj", out_features=parts * width, share=scaled(rows, parts))
        key = project(f"{name}.k_proj", out_features=kv_width, share=kv_rows, holders=heads.kv_holders)
        value = project(f"{name}.v_proj", out_features=kv_width, share=kv_rows, holders=heads.kv_holders)
        output = Projection(f"{name}.o_proj", width, hidden, config.output_init_std, config.attention_output_bias, rows)
        self.qkv = ColumnParallelLinear([query, key, value], group)
        self.output = RowParallelLinear(output, group)
        self.rotary = Rotary(config, index)
        self.core = CoreAttention(name, config, index, heads.query_heads, group)
        self.query_norm, self.key_norm = (
            configured_norm(f"{name}.{norm}", config, self.head_size, group, per_head=True)
            if config.qk_norm
            else nn.Identity()
            for norm in ("q_norm", "k_norm")
        )
        self.qkv_clip, self.norm_across_heads = config.qkv_clip, None
        if config.qk_norm_across_heads:
            self.norm_across_heads = QKNormAcrossHeads(name, query, key, config.norm_epsilon, group)

    def forward(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        """Takes and returns [local tokens, hidden]."""
        samples, length = batch["tokens"].shape
        projected, gate = self.qkv(hidden, samples * length), None
        if self.has_gate:
            projected[0], gate = projected[0].view(samples, length, -1, 2, self.head_size).unbind(3)
        if self.norm_across_heads is not None:
            projected = [*self.norm_across_heads(*projected[:2]), projected[2]]
        if self.qkv_clip:
            projected = [each.clamp(-self.qkv_clip, self.qkv_clip) for each in projected]
        query, key, value = (heads.view(samples, length, -1, self.head_size) for heads in projected)
        query = self.rotary(self.query_norm(query), batch)
        key = self.rotary(self.key_norm(key), batch)
        attn_out = self.core(query, key, value, batch)
        if gate is not None:
            attn_out = attn_out * gate.sigmoid()
        return self.output(attn_out.reshape(samples * length, -1))
