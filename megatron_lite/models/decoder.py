"""The decoder-only transformer of Llama and its relatives. A variant overrides the methods that build its parts."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import nn

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.options import UnusedFlagRule
from megatron_lite.data.samples import MockSamples, Samples, padded_rows
from megatron_lite.distributed.device import to_device
from megatron_lite.layers.attention import Attention
from megatron_lite.layers.gated_delta_net import GatedDeltaNet
from megatron_lite.layers.kv_cache import KVCache
from megatron_lite.layers.latent_attention import LatentAttention
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.layers.mixture_of_experts import MixtureOfExperts
from megatron_lite.layers.mlp import configured_mlp
from megatron_lite.layers.norm import configured_norm
from megatron_lite.layers.objective import Metric, OutputLayer
from megatron_lite.layers.rope import batch_tables
from megatron_lite.layers.router import router_terms
from megatron_lite.layers.transformer import EmbeddingBlock, HeadBlock, TransformerLayer
from megatron_lite.layers.varlen import VarlenBatch, padding_mask
from megatron_lite.models.costs import BlockInfo, BlockUsage, Cost
from megatron_lite.models.decoder_costs import block_usage, flops_per_token, layer_cost
from megatron_lite.models.decoder_scaling import scaled_down_config
from megatron_lite.models.family import Transformer
from megatron_lite.sharding.parameters import LogicalTensor
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.head_chunks import labelled_rows
from megatron_lite.utils.errors import UserError, require

# The norms before and after attention, and before and after the MLP, by their names in Hugging Face's files.
_NORM_NAMES = {
    "pre": ("input", None, "post_attention", None),
    "post": (None, "post_attention", None, "post_feedforward"),
    "sandwich": ("input", "post_attention", "pre_feedforward", "post_feedforward"),
}


class Decoder(Transformer):
    config_class = DecoderConfig
    is_encoder_decoder = False
    embedding_name = "model.embed_tokens.weight"
    positions_name = "model.embed_positions.weight"
    supports_context_parallel = True
    layer_class: ClassVar[type[TransformerLayer]] = TransformerLayer
    config: DecoderConfig

    def __init__(self, config: DecoderConfig, seq_length: int, target_length: int = 0) -> None:
        super().__init__(config, seq_length + target_length)
        self.has_dropout |= config.embedding_dropout_rate > 0
        self.has_experts = config.num_experts > 0
        self.needs_last_load = self.has_experts and config.aux_loss_type == "global_aux_loss"

    def build_block(self, index: int, group: TensorParallelGroup) -> nn.Module:
        config = self.config
        if index == 0:
            positions = self._table(self.positions_name, config.max_position_embeddings)
            table = self._table(self.embedding_name, config.vocab_size)
            return EmbeddingBlock(table, positions if config.has_learned_positions else None, config, group)
        if index <= config.num_layers:
            return self.build_layer(index - 1, group)
        table = self._table(self.embedding_name if config.tie_embeddings else self.head_name, config.vocab_size)
        output = OutputLayer(table, self.objective, group, config.logit_softcap)
        return HeadBlock(self.build_norm("model.norm", group), output, config.logits_scaling)

    def build_layer(self, index: int, group: TensorParallelGroup) -> nn.Module:
        config, name = self.config, f"model.layers.{index}"
        attention_name = "linear_attn" if index in config.linear_attention_layers else "self_attn"
        build_mlp = self.build_experts if index in config.expert_layers else self.build_mlp
        before_attention, after_attention, before_mlp, after_mlp = (
            self.build_norm(f"{name}.{norm}_layernorm", group) if norm else nn.Identity()
            for norm in _NORM_NAMES[config.norm_placement]
        )
        residual: dict[str, Any] = {}
        if config.norm_placement != "pre" or config.residual_multiplier != 1 or config.parallel_residual:
            require(
                self.layer_class is TransformerLayer,
                f"{self.layer_class.__name__} joins a layer's parts in its own way, so it takes no --norm-placement, "
                "--residual-multiplier or --parallel-residual.",
            )
            residual = {"multiplier": config.residual_multiplier, "is_parallel": config.parallel_residual}
            residual["output_norms"] = None if config.norm_placement == "pre" else (after_attention, after_mlp)
        return self.layer_class(
            before_attention,
            self.build_attention(f"{name}.{attention_name}", index, group),
            before_mlp,
            build_mlp(f"{name}.mlp", index, group),
            config.hidden_dropout,
            group,
            **residual,
        )

    def build_norm(self, name: str, group: TensorParallelGroup) -> nn.Module:
        return configured_norm(name, self.config, self.config.hidden_size, group)

    def build_attention(self, name: str, index: int, group: TensorParallelGroup) -> nn.Module:
        if index in self.config.linear_attention_layers:
            return GatedDeltaNet(name, self.config, group)
        attention = LatentAttention if self.config.multi_latent_attention else Attention
        return attention(name, self.config, index, group)

    def build_mlp(self, name: str, index: int, group: TensorParallelGroup) -> nn.Module:
        return configured_mlp(name, self.config, self.config.ffn_hidden_size, group)

    def build_experts(self, name: str, index: int, group: TensorParallelGroup) -> nn.Module:
        routes_padding = bool(self.objective.terms) and self.objective.reads_padding
        return MixtureOfExperts(name, self.config, group, routes_padding)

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
        longest = int(arrays["positions"].max()) + 1 if "sample_numbers" in arrays else length  # a row may be longer
        for name, table in batch_tables(self.config, max(longest, self.seq_length), device).items():
            tensors[name] = table if "positions" in arrays else table[:length]
        labelled = labelled_rows(arrays["labels"], device) if "labels" in arrays else None
        if not self.has_dropout:
            return MicroBatch(tensors, labelled_rows=labelled)
        rows = VarlenBatch.of([length] * samples, device)
        if "sample_numbers" in arrays:
            numbers, positions = (to_device(arrays[name].ravel(), device) for name in ("sample_numbers", "positions"))
            rows = replace(rows, samples=numbers, token_indices=positions)
        elif "token_indices" in tensors:  # this rank has only some of each sample
            rows = replace(rows, token_indices=tensors["token_indices"].repeat(samples))
        return MicroBatch(tensors, sequences={"tokens": rows}, labelled_rows=labelled)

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
    def has_own_attention(self) -> bool:
        """Returns whether a user's subclass may attend in a way that does not keep packed documents apart."""
        kind = type(self)
        builders = ("build_block", "build_layer", "build_attention", "micro_batch")
        return any(getattr(kind, name) is not getattr(Decoder, name) for name in builders)

    @property
    def is_windowed(self) -> bool:
        layers = range(self.config.num_layers)
        return any((self.config.window(layer) or math.inf) < self.seq_length for layer in layers)

    def check_layout(self, layout: LayoutConfig) -> None:
        config = self.config
        in_tiles = {
            "--cp": layout.cp > 1,
            "a sliding window": self.is_windowed,
            "a soft cap": config.attention_softcap,
            "sinks": config.attention_sinks,
        }
        for cause, applies in in_tiles.items():
            require(
                not (config.attention_dropout and applies),
                f"Attention dropout ({config.attention_dropout}) does not work with {cause}. "
                "Give --attention-dropout 0.",
            )
        require(
            not config.has_learned_positions or self.seq_length <= config.max_position_embeddings,
            f"A sample can have {self.seq_length} tokens, but the model has learned only "
            f"{config.max_position_embeddings} positions. Lower --seq-length, or in fine-tuning and generation "
            "--max-source-length and --max-target-length.",
        )
        config.check_linear_attention_split(layout.tp, layout.cp)
        if experts := self.config.num_experts:
            require(layout.ep <= experts, f"--ep {layout.ep} is more than the model's {experts} experts.")
            require(
                not layout.deepspeed or layout.ep == layout.tp == 1,
                "--deepspeed shards all weights over one group, but under --ep or --tp experts have their own. "
                "Drop that flag: the native engine computes the same, and reads --deepspeed-config too.",
            )
        super().check_layout(layout)

    def unused_flag_rules(self) -> list[UnusedFlagRule]:
        has_own_kernel = self.config.attention_softcap or self.config.attention_sinks
        return [
            UnusedFlagRule(self.is_windowed, ["attention_backend"], "on layers with a sliding window"),
            UnusedFlagRule(has_own_kernel, ["attention_backend"], "with a soft cap or sinks"),
        ]

    def describe(self) -> str:
        config = self.config
        is_llama = config.gated_linear_unit and config.norm_placement == "pre" and not config.linear_attention_layers
        name, mlp = "Llama" if is_llama else "Decoder", f"MLP {config.ffn_hidden_size}"
        if self.has_experts:
            name, mlp = (
                "MoE",
                f"{config.moe_router_topk} of {config.num_experts} experts of width {config.expert_width}",
            )
        kv_heads = "latent" if config.multi_latent_attention else config.num_key_value_heads
        attention = f"{config.num_attention_heads} heads ({kv_heads} KV)"
        if config.linear_attention_layers:
            attention += f", Gated DeltaNet in {len(set(config.linear_attention_layers))} layers"
        return (
            f"{name if type(self) is Decoder else type(self).__name__}: {config.num_layers} layers, "
            f"hidden {config.hidden_size}, {mlp}, "
            f"{attention}, vocabulary {config.vocab_size:,}" + (", tied" if config.tie_embeddings else "")
        )

    def mock_samples(self, seed: int) -> Samples:
        return MockSamples(self.seq_length, self.config.vocab_size, seed)

    def scaled_down(self, layout: LayoutConfig) -> Self:
        length, sizes = self.small_sizes(layout)
        return type(self)(scaled_down_config(self.config, sizes, length, self.is_windowed), length)

    def without_choices(self) -> Self:
        model = copy.copy(self)
        model.teacher = self.teacher and self.teacher.without_choices()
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

    def _table(self, name: str, rows: int) -> LogicalTensor:
        return LogicalTensor(name, (rows, self.config.hidden_size), init_std=self.config.init_method_std)
