"""Llama, with the options that make it Mistral, Qwen2 or Qwen3."""

import math
from collections.abc import Mapping
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.llama import LlamaConfig
from megatron_lite.errors import require
from megatron_lite.models import short_attention
from megatron_lite.models.attention import causal_attention
from megatron_lite.models.blocks import BlockInfo, BlockUsage, Cost, Footprint, MicroBatch, Model
from megatron_lite.models.dropout import hidden_dropout
from megatron_lite.models.rotary import rotary_tables, rotate
from megatron_lite.tensor_parallel.embedding import VocabParallelEmbedding
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.head import VocabParallelHead
from megatron_lite.tensor_parallel.linear import ColumnParallelLinear, Projection, RowParallelLinear
from megatron_lite.tensor_parallel.norm import RMSNorm
from megatron_lite.tensor_parallel.sharding import LogicalTensor
from megatron_lite.tensor_parallel.splits import head_share, scaled

EMBEDDING, OUTPUT_LAYER = "model.embed_tokens.weight", "lm_head.weight"


class Attention(nn.Module):
    def __init__(self, name: str, config: LlamaConfig, window: int | None, group: TensorParallelGroup) -> None:
        super().__init__()
        self.head_size, self.window, self.dropout = config.head_size, window, config.attention_dropout
        hidden, size = config.hidden_size, config.head_size
        width, kv_width = config.num_attention_heads * size, config.num_key_value_heads * size
        mine = head_share(config.num_attention_heads, config.num_key_value_heads, group.size, group.index)
        rows, kv_rows = scaled(mine.query_heads, size), scaled(mine.kv_heads, size)
        project = partial(Projection, in_features=hidden, init_std=config.init_method_std, bias=config.qkv_bias)
        query = project(f"{name}.q_proj", out_features=width, share=rows)
        key = project(f"{name}.k_proj", out_features=kv_width, share=kv_rows, holders=mine.kv_holders)
        value = project(f"{name}.v_proj", out_features=kv_width, share=kv_rows, holders=mine.kv_holders)
        output = Projection(f"{name}.o_proj", width, hidden, _output_std(config), config.attention_output_bias, rows)
        self.qkv = ColumnParallelLinear([query, key, value], group)
        self.output = RowParallelLinear(output, group)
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
        query = rotate(self.query_norm(query), batch["cos"], batch["sin"])
        key = rotate(self.key_norm(key), batch["cos"], batch["sin"])
        dropout = 0.0 if batch.dropout_keys is None else self.dropout
        return self.output(causal_attention(query, key, value, self.window, dropout).reshape(samples * length, -1))


class MLP(nn.Module):
    def __init__(self, name: str, config: LlamaConfig, group: TensorParallelGroup) -> None:
        super().__init__()
        hidden, width, bias = config.hidden_size, config.ffn_hidden_size, config.mlp_bias
        inward = [
            Projection(f"{name}.{each}_proj", hidden, width, config.init_method_std, bias) for each in ("gate", "up")
        ]
        self.gate_up = ColumnParallelLinear(inward, group)
        self.down = RowParallelLinear(Projection(f"{name}.down_proj", width, hidden, _output_std(config), bias), group)

    def forward(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        gate, up = self.gate_up(hidden, batch["tokens"].numel())
        return self.down(F.silu(gate) * up)


class Layer(nn.Module):
    def __init__(self, index: int, config: LlamaConfig, group: TensorParallelGroup) -> None:
        super().__init__()
        name, hidden, epsilon = f"model.layers.{index}", config.hidden_size, config.norm_epsilon
        self.group, self.dropout = group, config.hidden_dropout
        self.attention_norm = RMSNorm(f"{name}.input_layernorm", hidden, epsilon, group)
        self.attention = Attention(f"{name}.self_attn", config, config.window(index), group)
        self.mlp_norm = RMSNorm(f"{name}.post_attention_layernorm", hidden, epsilon, group)
        self.mlp = MLP(f"{name}.mlp", config, group)

    def forward(self, batch: MicroBatch, hidden: Tensor) -> tuple[Tensor]:
        """[held rows, hidden] in and out."""
        attended = self.attention(self.attention_norm(hidden), batch)
        hidden = hidden + hidden_dropout(attended, self.dropout, 0, batch, self.group)
        transformed = self.mlp(self.mlp_norm(hidden), batch)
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

    def forward(self, batch: MicroBatch, hidden: Tensor) -> tuple[Tensor]:
        if "labels" not in batch.tensors:
            return (self.output.logits(self.norm(hidden), batch["tokens"].numel()),)
        return (self.output(self.norm(hidden), batch["labels"], batch.token_weight),)


class Llama(Model):
    def __init__(self, config: LlamaConfig, seq_length: int) -> None:
        self.config, self.seq_length = config, seq_length
        self.has_dropout = config.hidden_dropout > 0 or config.attention_dropout > 0

    def blocks(self) -> list[BlockInfo]:
        config, tokens = self.config, self.seq_length
        width, kv_width = (
            heads * config.head_size for heads in (config.num_attention_heads, config.num_key_value_heads)
        )
        matmuls = 2 * tokens * config.hidden_size * (2 * width + 2 * kv_width + 3 * config.ffn_hidden_size)
        scores = 2 * tokens * tokens * width  # two matmuls over the causal half; backward has five
        # Time, not arithmetic: attention runs at half a matmul's rate, and memory bounds the element-wise parts.
        elementwise = 100 * tokens * (8 * config.hidden_size + 3 * config.ffn_hidden_size)
        layer = Cost(matmuls + 2 * scores + elementwise, matmuls + 5 * scores + 2 * elementwise, matmuls)
        logits = 2 * tokens * config.hidden_size * config.vocab_size
        return [
            BlockInfo("embedding", Cost()),
            *(BlockInfo(f"layer {index}", layer, is_layer=True) for index in range(config.num_layers)),
            BlockInfo("head", Cost(forward=3 * logits)),  # it computes its gradients as it goes
        ]

    def build_block(self, index: int, group: TensorParallelGroup) -> nn.Module:
        if index == 0:
            return Embedding(self.config, group)
        return Layer(index - 1, self.config, group) if index <= self.config.num_layers else Head(self.config, group)

    def activation_shapes(self, index: int, batch: MicroBatch, group: TensorParallelGroup) -> list[tuple[int, ...]]:
        return [(group.held_rows(batch["tokens"].numel()), self.config.hidden_size)]

    def flops_per_token(self) -> float:
        config = self.config
        width, kv_width = (
            heads * config.head_size for heads in (config.num_attention_heads, config.num_key_value_heads)
        )
        layer = config.hidden_size * (2 * width + 2 * kv_width + 3 * config.ffn_hidden_size)
        weights = config.num_layers * layer + config.hidden_size * config.vocab_size
        return 6 * weights + 12 * config.num_layers * width * self.seq_length

    def usage(self, index: int, recompute: str | None, fused: bool) -> BlockUsage:
        config, tokens = self.config, self.seq_length
        hidden, ffn = tokens * config.hidden_size, tokens * config.ffn_hidden_size
        width, kv_width = (
            tokens * config.head_size * n for n in (config.num_attention_heads, config.num_key_value_heads)
        )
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
        return BlockUsage(kept, for_weights, recomputed, exchanged=2 * hidden, output=hidden)

    def describe(self) -> str:
        config = self.config
        return (
            f"Llama: {config.num_layers} layers, hidden {config.hidden_size}, MLP {config.ffn_hidden_size}, "
            f"{config.num_attention_heads} heads ({config.num_key_value_heads} KV), vocabulary {config.vocab_size:,}"
            + (", tied" if config.tie_embeddings else "")
        )

    def derived_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        cos, sin = rotary_tables(self.config, tensors["tokens"].shape[1], tensors["tokens"].device)
        return {"cos": cos, "sin": sin}

    def check_tensor_parallel(self, ranks: int) -> None:
        config = self.config
        for count, what in (
            (config.num_attention_heads, "attention heads"),
            (config.ffn_hidden_size, "MLP channels"),
            (config.vocab_size, "vocabulary entries"),
        ):
            require(ranks <= count, f"--tp {ranks} is more than the model's {count} {what}. Each rank needs one.")


def _table(name: str, config: LlamaConfig) -> LogicalTensor:
    return LogicalTensor(name, (config.vocab_size, config.hidden_size), init_std=config.init_method_std)


def _output_std(config: LlamaConfig) -> float:
    """Smaller for the projections into the residual stream, whose variance would otherwise grow with depth."""
    return config.init_method_std / math.sqrt(2 * config.num_layers)
