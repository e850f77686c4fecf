"""The decoder-only transformer of Llama and its relatives. A variant overrides the methods that build its parts."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import nn

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.experts import layer_freq
from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.options import UnusedFlagRule
from megatron_lite.data.samples import MockSamples, Samples, padded_rows
from megatron_lite.distributed.device import to_device
from megatron_lite.layers.attention import Attention
from megatron_lite.layers.kv_cache import KVCache
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.layers.mixture_of_experts import MixtureOfExperts
from megatron_lite.layers.mlp import gated_mlp
from megatron_lite.layers.norm import RMSNorm
from megatron_lite.layers.objective import Metric, OutputLayer
from megatron_lite.layers.rope import rotary_tables
from megatron_lite.layers.router import router_terms
from megatron_lite.layers.transformer import EmbeddingBlock, HeadBlock, TransformerLayer
from megatron_lite.layers.varlen import VarlenBatch, padding_mask
from megatron_lite.models.costs import BlockInfo, BlockUsage, Cost
from megatron_lite.models.decoder_costs import block_usage, flops_per_token, layer_cost
from megatron_lite.models.family import Transformer
from megatron_lite.sharding.parameters import LogicalTensor
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.utils.errors import UserError, require


class Decoder(Transformer):
    config_class = DecoderConfig
    is_encoder_decoder = False
    embedding_name = "model.embed_tokens.weight"
    supports_context_parallel = True
    layer_class: ClassVar[type[TransformerLayer]] = TransformerLayer
    config: DecoderConfig

    def __init__(self, config: DecoderConfig, seq_length: int, target_length: int = 0) -> None:
        super().__init__(config, seq_length + target_length)
        self.has_experts = config.num_experts > 0
        self.needs_last_load = self.has_experts and config.aux_loss_type == "global_aux_loss"

    def build_block(self, index: int, group: TensorParallelGroup) -> nn.Module:
        if index == 0:
            return EmbeddingBlock(self._table(self.embedding_name), group)
        if index <= self.config.num_layers:
            return self.build_layer(index - 1, group)
        table = self._table(self.embedding_name if self.config.tie_embeddings else self.head_name)
        return HeadBlock(self.build_norm("model.norm", group), OutputLayer(table, self.objective, group))

    def build_layer(self, index: int, group: TensorParallelGroup) -> nn.Module:
        name = f"model.layers.{index}"
        build_mlp = self.build_experts if index in self.config.expert_layers else self.build_mlp
        return self.layer_class(
            self.build_norm(f"{name}.input_layernorm", group),
            self.build_attention(f"{name}.self_attn", index, group),
            self.build_norm(f"{name}.post_attention_layernorm", group),
            build_mlp(f"{name}.mlp", index, group),
            self.config.hidden_dropout,
            group,
        )

    def build_norm(self, name: str, group: TensorParallelGroup) -> nn.Module:
        return RMSNorm(name, self.config.hidden_size, self.config.norm_epsilon, group)

    def build_attention(self, name: str, index: int, group: TensorParallelGroup) -> nn.Module:
        return Attention(name, self.config, self.config.window(index), group)

    def build_mlp(self, name: str, index: int, group: TensorParallelGroup) -> nn.Module:
        return gated_mlp(name, self.config, self.config.ffn_hidden_size, group)

    def build_experts(self, name: str, index: int, group: TensorParallelGroup) -> nn.Module:
        # An objective may read the hidden states of any token.
        return MixtureOfExperts(name, self.config, group, routes_padding=bool(self.objective.terms))

    def loss_terms(self) -> Mapping[str, Metric]:
        own = router_terms(self.config) if self.has_experts else {}
        if taken := own.keys() & self.objective.terms.keys():
            raise UserError(f"The routers have a loss named {taken.pop()!r}. Give the objective's term another name.")
        return {**self.objective.terms, **own}

    def activation_shapes(self, index: int, batch: MicroBatch, group: TensorParallelGroup) -> list[tuple[int, ...]]:
        return [(group.local_tokens(batch["tokens"].numel()), self.config.hidden_size)]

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
        rows = VarlenBatch.of([length] * samples, device)
        if "token_indices" in tensors:  # this rank has only some of each sample
            rows = replace(rows, token_indices=tensors["token_indices"].repeat(samples))
        return MicroBatch(tensors, sequences={"tokens": rows})

    def generation_batch(self, cache: KVCache) -> MicroBatch:
        lengths, width = cache.prompt_lengths, cache.prompt_width
        if not cache.generated:
            arrays = {"tokens": padded_rows(cache.prompts), "last_rows": np.arange(len(lengths)) * width + lengths - 1}
        else:
            newest = lengths[:, None] + cache.generated - 1
            to_prompt = np.where(padding_mask(lengths, width), newest - np.arange(width), -1)
            to_generated = np.tile(np.arange(cache.generated)[::-1], (len(lengths), 1))
            distances = np.hstack([to_prompt, to_generated])
            arrays = {"tokens": cache.last_tokens[:, None], "positions": newest, "distances": distances}
        return replace(self.micro_batch(arrays, cache.device), cache=cache)

    @property
    def is_windowed(self) -> bool:
        layers = range(self.config.num_layers)
        return any((self.config.window(layer) or math.inf) < self.seq_length for layer in layers)

    def check_layout(self, layout: LayoutConfig) -> None:
        rate = self.config.attention_dropout
        require(
            not (rate and (layout.cp > 1 or self.is_windowed)),
            f"Attention dropout ({rate}) does not work with {'--cp' if layout.cp > 1 else 'a sliding window'}. "
            "Give --attention-dropout 0.",
        )
        if experts := self.config.num_experts:
            require(layout.ep <= experts, f"--ep {layout.ep} is more than the model's {experts} experts.")
            require(
                not layout.deepspeed or layout.ep == layout.tp == 1,
                "--deepspeed shards all weights over one group, but under --ep or --tp experts have their own. "
                "Drop that flag: the native engine computes the same, and reads --deepspeed-config too.",
            )
        super().check_layout(layout)

    def unused_flag_rules(self) -> list[UnusedFlagRule]:
        return [UnusedFlagRule(self.is_windowed, ["attention_backend"], "on layers with a sliding window")]

    def describe(self) -> str:
        config = self.config
        name, mlp = "Llama", f"MLP {config.ffn_hidden_size}"
        if self.has_experts:
            name, mlp = (
                "MoE",
                f"{config.moe_router_topk} of {config.num_experts} experts of width {config.expert_width}",
            )
        return (
            f"{name if type(self) is Decoder else type(self).__name__}: {config.num_layers} layers, "
            f"hidden {config.hidden_size}, {mlp}, "
            f"{config.num_attention_heads} heads ({config.num_key_value_heads} KV), vocabulary {config.vocab_size:,}"
            + (", tied" if config.tie_embeddings else "")
        )

    def mock_samples(self, seed: int) -> Samples:
        return MockSamples(self.seq_length, self.config.vocab_size, seed)

    def scaled_down(self, layout: LayoutConfig) -> Self:
        length, sizes = self.small_sizes(layout)
        # It keeps the kinds of attention that the real job runs.
        window = min(self.config.sliding_window or 0, 9, max(1, length - 1)) if self.is_windowed else None
        full = (0,) if window and self.config.full_attention_layers else ()
        if self.has_experts:
            is_mixed = len(self.config.expert_layers) < self.config.num_layers
            layers = sizes["num_layers"]
            sizes["moe_layer_freq"] = layer_freq([not is_mixed or index > 0 or layers == 1 for index in range(layers)])
            sizes["moe_ffn_hidden_size"] = min(self.config.expert_width, 16)
            shared = self.config.moe_shared_expert_intermediate_size
            sizes["moe_shared_expert_intermediate_size"] = min(shared, sizes["ffn_hidden_size"])
        config = replace(self.config, sliding_window=window, full_attention_layers=full, init_method_std=0.1, **sizes)
        return type(self)(config, length)

    def without_choices(self) -> Self:
        model = copy.copy(self)
        if self.has_experts:
            ungrouped = replace(self.config, moe_router_num_groups=None, moe_router_group_topk=None)
            model.config = replace(ungrouped, moe_router_topk=self.config.num_experts)
        return model

    def blocks(self) -> list[BlockInfo]:
        config, tokens = self.config, self.seq_length
        return [
            BlockInfo("embedding", Cost()),
            *(
                BlockInfo(f"layer {index}", layer_cost(config, index, tokens), is_layer=True)
                for index in range(config.num_layers)
            ),
            BlockInfo("head", Cost.of_head(tokens, config.hidden_size, config.vocab_size)),
        ]

    def flops_per_token(self) -> float:
        return flops_per_token(self.config, self.seq_length)

    def usage(self, index: int, recompute: str | None, fused: bool) -> BlockUsage:
        return block_usage(self.config, index, self.seq_length, recompute, fused)

    def _table(self, name: str) -> LogicalTensor:
        config = self.config
        return LogicalTensor(name, (config.vocab_size, config.hidden_size), init_std=config.init_method_std)
