"""Llama, with the options that make it Mistral, Qwen2 or Qwen3."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.llama import LlamaConfig
from megatron_lite.context_parallel.ring import RingAttention
from megatron_lite.data.samples import padded_rows
from megatron_lite.distributed.device import to_device
from megatron_lite.distributed.groups import Group
from megatron_lite.errors import require
from megatron_lite.kernels import short_attention
from megatron_lite.kernels.attention import attend, causal_attention
from megatron_lite.models.blocks import BlockInfo, BlockUsage, Cost, Footprint, MicroBatch, Model
from megatron_lite.models.dropout import hidden_dropout
from megatron_lite.models.kv_cache import KVCache
from megatron_lite.models.rotary import rotary_tables, rotate
from megatron_lite.models.sequences import Sequences, real_cells
from megatron_lite.tensor_parallel.embedding import VocabParallelEmbedding
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.head import VocabParallelHead
from megatron_lite.tensor_parallel.linear import ColumnParallelLinear, Projection, RowParallelLinear
from megatron_lite.tensor_parallel.norm import RMSNorm
from megatron_lite.tensor_parallel.sharding import LogicalTensor
from megatron_lite.tensor_parallel.splits import head_share, scaled

EMBEDDING, OUTPUT_LAYER = "model.embed_tokens.weight", "lm_head.weight"


class Attention(nn.Module):
    def __init__(
        self, name: str, config: LlamaConfig, window: int | None, group: TensorParallelGroup, ring: Group
    ) -> None:
        super().__init__()
        self.head_size, self.window, self.dropout = config.head_size, window, config.attention_dropout
        hidden, size, width, kv_width = config.hidden_size, config.head_size, config.attention_width, config.kv_width
        mine = head_share(config.num_attention_heads, config.num_key_value_heads, group.size, group.index)
        rows, kv_rows = scaled(mine.query_heads, size), scaled(mine.kv_heads, size)
        project = partial(Projection, in_features=hidden, init_std=config.init_method_std, bias=config.qkv_bias)
        query = project(f"{name}.q_proj", out_features=width, share=rows)
        key = project(f"{name}.k_proj", out_features=kv_width, share=kv_rows, holders=mine.kv_holders)
        value = project(f"{name}.v_proj", out_features=kv_width, share=kv_rows, holders=mine.kv_holders)
        output = Projection(f"{name}.o_proj", width, hidden, _output_std(config), config.attention_output_bias, rows)
        self.qkv = ColumnParallelLinear([query, key, value], group)
        self.output = RowParallelLinear(output, group)
        self.over_ring, self.in_window = RingAttention(ring, window), RingAttention(Group(), window)
        self.is_split = ring.size > 1
        self.query_norm, self.key_norm = (
            RMSNorm(f"{name}.{norm}", size, config.norm_epsilon, group, per_head=True)
            if config.qk_norm
            else nn.Identity()
            for norm in ("q_norm", "k_norm")
        )

    def forward(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        samples, length = batch["tokens"].shape
        projected = self.qkv(hidden, samples * length)
        query, key, value = (heads.view(samples, length, -1, self.head_size) for heads in projected)
        cos, sin = batch["cos"], batch["sin"]
        if "positions" in batch.tensors:
            cos, sin = cos[batch["positions"]], sin[batch["positions"]]
        query, key = rotate(self.query_norm(query), cos, sin), rotate(self.key_norm(key), cos, sin)
        if batch.cache is not None:
            mixed = self._with_cache(query, *batch.cache.extend(self, key, value), batch.tensors.get("distances"))
        elif self.is_split or "documents" in batch.tensors:
            mixed = self.over_ring(query, key, value, batch.tensors.get("documents"))
        else:
            mixed = self._on_whole_samples(query, key, value, 0.0 if batch.dropout_keys is None else self.dropout)
        return self.output(mixed.reshape(samples * length, -1))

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


class MLP(nn.Module):
    def __init__(self, name: str, config: LlamaConfig, group: TensorParallelGroup) -> None:
        super().__init__()
        hidden, width, bias = config.hidden_size, config.ffn_hidden_size, config.mlp_bias
        inward = [
            Projection(f"{name}.{each}_proj", hidden, width, config.init_method_std, bias) for each in ("gate", "up")
        ]
        self.group = group
        self.gate_up = ColumnParallelLinear(inward, group)
        self.down = RowParallelLinear(Projection(f"{name}.down_proj", width, hidden, _output_std(config), bias), group)

    def forward(self, hidden: Tensor) -> Tensor:
        """Any rows will do, as each is treated alone."""
        gate, up = self.gate_up(hidden, self.group.gathered_rows(hidden.shape[0]))
        return self.down(F.silu(gate) * up)


class Layer(nn.Module):
    def __init__(self, index: int, config: LlamaConfig, group: TensorParallelGroup, ring: Group) -> None:
        super().__init__()
        name, hidden, epsilon = f"model.layers.{index}", config.hidden_size, config.norm_epsilon
        self.group, self.dropout = group, config.hidden_dropout
        self.attention_norm = RMSNorm(f"{name}.input_layernorm", hidden, epsilon, group)
        self.attention = Attention(f"{name}.self_attn", config, config.window(index), group, ring)
        self.mlp_norm = RMSNorm(f"{name}.post_attention_layernorm", hidden, epsilon, group)
        self.mlp = MLP(f"{name}.mlp", config, group)

    def forward(self, batch: MicroBatch, hidden: Tensor) -> tuple[Tensor]:
        """[held rows, hidden] in and out."""
        attended = self.attention(self.attention_norm(hidden), batch)
        hidden = hidden + hidden_dropout(attended, self.dropout, 0, batch, self.group)
        transformed = self.mlp(self.mlp_norm(hidden))
        return (hidden + hidden_dropout(transformed, self.dropout, 1, batch, self.group),)


class Embedding(nn.Module):
    def __init__(self, config: LlamaConfig, group: TensorParallelGroup) -> None:
        super().__init__()
        self.table = VocabParallelEmbedding(_table(EMBEDDING, config), group)

    def forward(self, batch: MicroBatch) -> tuple[Tensor]:
        return (self.table(batch["tokens"]),)


class Head(nn.Module):
    def __init__(self, config: LlamaConfig, group: TensorParallelGroup) -> None:
        super().__init__()
        self.norm = RMSNorm("model.norm", config.hidden_size, config.norm_epsilon, group)
        self.output = VocabParallelHead(_table(EMBEDDING if config.tie_embeddings else OUTPUT_LAYER, config), group)

    def forward(self, batch: MicroBatch, hidden: Tensor) -> tuple[Tensor, ...]:
        if "labels" not in batch.tensors:
            return (self.output.logits(self.norm(hidden), batch["tokens"].numel(), batch.tensors.get("last_rows")),)
        return self.output(self.norm(hidden), batch["labels"], batch.token_weight)


class Llama(Model):
    def __init__(self, config: LlamaConfig, seq_length: int, ring: Group | None = None) -> None:
        self.config, self.seq_length, self._ring = config, seq_length, ring or Group()
        self.has_dropout = config.hidden_dropout > 0 or config.attention_dropout > 0

    @property
    def is_windowed(self) -> bool:
        layers = range(self.config.num_layers)
        return any((self.config.window(layer) or math.inf) < self.seq_length for layer in layers)

    def blocks(self) -> list[BlockInfo]:
        config, tokens = self.config, self.seq_length
        scores = 2 * tokens * tokens * config.attention_width  # two matmuls over the causal half
        elements = tokens * (8 * config.hidden_size + 3 * config.ffn_hidden_size)
        layer = Cost.of_layer(2 * tokens * self._layer_weights(), scores, elements)
        return [
            BlockInfo("embedding", Cost()),
            *(BlockInfo(f"layer {index}", layer, is_layer=True) for index in range(config.num_layers)),
            BlockInfo("head", Cost.of_head(tokens, config.hidden_size, config.vocab_size)),
        ]

    def build_block(self, index: int, group: TensorParallelGroup) -> nn.Module:
        if index == 0:
            return Embedding(self.config, group)
        if index > self.config.num_layers:
            return Head(self.config, group)
        return Layer(index - 1, self.config, group, self._ring)

    def across(self, ring: Group) -> "Llama":
        return Llama(self.config, self.seq_length, ring)

    def activation_shapes(self, index: int, batch: MicroBatch, group: TensorParallelGroup) -> list[tuple[int, ...]]:
        return [(group.held_rows(batch["tokens"].numel()), self.config.hidden_size)]

    def flops_per_token(self) -> float:
        config = self.config
        weights = config.num_layers * self._layer_weights() + config.hidden_size * config.vocab_size
        return 6 * weights + 12 * config.num_layers * config.attention_width * self.seq_length

    def usage(self, index: int, recompute: str | None, fused: bool) -> BlockUsage:
        config, tokens = self.config, self.seq_length
        hidden, ffn = tokens * config.hidden_size, tokens * config.ffn_hidden_size
        width, kv_width = tokens * config.attention_width, tokens * config.kv_width
        norm = (2 if fused else 3) * hidden  # its input, its output, and the output before the weight
        if index == 0:
            return BlockUsage(exchanged=hidden, output=hidden)
        if index > config.num_layers:
            return BlockUsage(Footprint(stream=norm), exchanged=hidden, logits=(tokens, config.vocab_size))
        projected = width + 2 * kv_width
        attention, mlp = projected + 2 * width + kv_width, (3 if fused else 4) * ffn
        if not fused and tokens <= short_attention.LONGEST:  # as on CPU: probabilities in place of the fused operands
            attention += config.num_attention_heads * tokens * (tokens + 64) // 2 - projected + kv_width
        mlp_share = 3 * ffn / (3 * ffn + width + projected + tokens * width / config.hidden_size)
        kept, recomputed = {
            None: (Footprint(attention + mlp, 2 * norm), 0.0),
            "selective": (Footprint(projected + width + 2 * ffn, (2 if fused else 3) * hidden), 0.0),
            "attention": (Footprint(mlp, 2 * norm), 1 - mlp_share),
            "mlp": (Footprint(attention, 2 * norm), mlp_share),
            "full": (Footprint(stream=hidden), 1.0),
        }[recompute]
        for_weights = Footprint(split=projected + width + 3 * ffn, whole=4 * hidden)
        return BlockUsage(kept, for_weights, recomputed, exchanged=2 * hidden, passed_round=2 * kv_width, output=hidden)

    def describe(self) -> str:
        config = self.config
        return (
            f"Llama: {config.num_layers} layers, hidden {config.hidden_size}, MLP {config.ffn_hidden_size}, "
            f"{config.num_attention_heads} heads ({config.num_key_value_heads} KV), vocabulary {config.vocab_size:,}"
            + (", tied" if config.tie_embeddings else "")
        )

    def micro_batch(self, arrays: Mapping[str, np.ndarray], device: torch.device) -> MicroBatch:
        samples, length = arrays["tokens"].shape
        # Attention plans its kernels' calls from the documents, on the host.
        tensors = {
            name: torch.from_numpy(a) if name == "documents" else to_device(a, device) for name, a in arrays.items()
        }
        tables = rotary_tables(self.config, max(length, self.seq_length), device)
        tensors["cos"], tensors["sin"] = tables if "positions" in arrays else (table[:length] for table in tables)
        if not self.has_dropout:
            return MicroBatch(tensors)
        rows = Sequences.of([length] * samples, device)
        if "places" in tensors:  # this rank has only some of each sample
            rows = replace(rows, places=tensors["places"].repeat(samples))
        return MicroBatch(tensors, sequences={"tokens": rows})

    def generation_batch(self, cache: KVCache) -> MicroBatch:
        lengths, width = cache.prompt_lengths, cache.prompt_width
        if not cache.generated:
            arrays = {"tokens": padded_rows(cache.prompts), "last_rows": np.arange(len(lengths)) * width + lengths - 1}
        else:
            newest = lengths[:, None] + cache.generated - 1
            to_prompt = np.where(real_cells(lengths, width), newest - np.arange(width), -1)
            to_generated = np.tile(np.arange(cache.generated)[::-1], (len(lengths), 1))
            distances = np.hstack([to_prompt, to_generated])
            arrays = {"tokens": cache.last_tokens[:, None], "positions": newest, "distances": distances}
        return replace(self.micro_batch(arrays, cache.device), cache=cache)

    def check_layout(self, layout: LayoutConfig) -> None:
        config = self.config
        require(
            not (config.attention_dropout and (layout.cp > 1 or self.is_windowed)),
            f"Attention dropout ({config.attention_dropout}) does not work with "
            f"{'--cp' if layout.cp > 1 else 'a sliding window'}. Give --attention-dropout 0.",
        )
        config.require_divisible(layout.tp)

    def _layer_weights(self) -> int:
        config = self.config
        return config.hidden_size * (2 * config.attention_width + 2 * config.kv_width + 3 * config.ffn_hidden_size)


def _table(name: str, config: LlamaConfig) -> LogicalTensor:
    return LogicalTensor(name, (config.vocab_size, config.hidden_size), init_std=config.init_method_std)


def _output_std(config: LlamaConfig) -> float:
    """Smaller for the projections into the residual stream, whose variance would otherwise grow with depth."""
    return config.init_method_std / math.sqrt(2 * config.num_layers)
