"""Causal self-attention with grouped queries and rotary positions."""

from functools import partial

from torch import Tensor, nn

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.context_parallel.ring import RingAttention
from megatron_lite.distributed.mesh import Group
from megatron_lite.kernels.attention import attend, causal_attention
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.layers.norm import QKNormAcrossHeads, RMSNorm
from megatron_lite.layers.rope import rotate
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.linear import ColumnParallelLinear, Projection, RowParallelLinear
from megatron_lite.utils.ranges import scaled, split_heads


class Attention(nn.Module):
    """Each rank computes its own heads. Under context parallelism the keys and values pass round a ring."""

    def __init__(self, name: str, config: DecoderConfig, window: int | None, group: TensorParallelGroup) -> None:
        super().__init__()
        self.head_size, self.window, self.dropout = config.head_size, window, config.attention_dropout
        hidden, width, kv_width = config.hidden_size, config.attention_width, config.kv_width
        heads = split_heads(config.num_attention_heads, config.num_key_value_heads, group.size, group.rank)
        rows, kv_rows = scaled(heads.query_heads, self.head_size), scaled(heads.kv_heads, self.head_size)
        project = partial(Projection, in_features=hidden, init_std=config.init_method_std, bias=config.qkv_bias)
        query = project(f"{name}.q_proj", out_features=width, share=rows)
        key = project(f"{name}.k_proj", out_features=kv_width, share=kv_rows, holders=heads.kv_holders)
        value = project(f"{name}.v_proj", out_features=kv_width, share=kv_rows, holders=heads.kv_holders)
        output = Projection(f"{name}.o_proj", width, hidden, config.output_init_std, config.attention_output_bias, rows)
        self.qkv = ColumnParallelLinear([query, key, value], group)
        self.output = RowParallelLinear(output, group)
        self.over_ring = RingAttention(group.mesh.cp, window)
        self.in_window = RingAttention(Group(), window)
        self.is_split = group.mesh.cp.size > 1
        self.query_norm, self.key_norm = (
            RMSNorm(f"{name}.{norm}", self.head_size, config.norm_epsilon, group, per_head=True)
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
        projected = self.qkv(hidden, samples * length)
        if self.norm_across_heads is not None:
            projected = [*self.norm_across_heads(*projected[:2]), projected[2]]
        if self.qkv_clip:
            projected = [each.clamp(-self.qkv_clip, self.qkv_clip) for each in projected]
        query, key, value = (heads.view(samples, length, -1, self.head_size) for heads in projected)
        cos, sin = batch["cos"], batch["sin"]
        if "positions" in batch.tensors:
            cos, sin = cos[batch["positions"]], sin[batch["positions"]]
        query = rotate(self.query_norm(query), cos, sin)
        key = rotate(self.key_norm(key), cos, sin)
        if batch.cache is not None:
            attn_out = self._with_cache(query, *batch.cache.extend(self, key, value), batch.tensors.get("distances"))
        elif self.is_split or "documents" in batch.tensors:
            attn_out = self.over_ring(query, key, value, batch.tensors.get("documents"))
        else:
            attn_out = self._on_whole_samples(query, key, value, 0.0 if batch.dropout_keys is None else self.dropout)
        return self.output(attn_out.reshape(samples * length, -1))

    def _on_whole_samples(self, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        if self.window and self.window < query.shape[1]:
            return self.in_window(query, key, value, None)
        return causal_attention(query, key, value, dropout)

    def _with_cache(self, query: Tensor, key: Tensor, value: Tensor, distances: Tensor | None) -> Tensor:
        """`distances` is [rows, keys], from each key to the one new token, and negative for a prompt's padding."""
        if distances is None:  # the prompts themselves, which never see the padding to their right
            return self._on_whole_samples(query, key, value, 0.0)
        is_seen = (distances >= 0) & (distances < (self.window or key.shape[1]))
        # The queries of a KV head attend as the rows of one matrix, so that no kernel copies the cache for each.
        grouped = query.view(len(query), key.shape[2], -1, self.head_size).transpose(1, 2)
        return attend(grouped, key, value, is_seen[:, None, None], 0.0).transpose(1, 2)
