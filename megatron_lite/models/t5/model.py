"""T5, v1.1, mT5 and Flan as one list of blocks: the encoder, then the decoder. A stage may end after any of them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import nn

from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.span_corruption import SpanCorruptionConfig
from megatron_lite.config.t5 import T5Config
from megatron_lite.data.pretrain.span_corruption import SENTINELS, SpanCorruptionDataset, named_sentinels, sentinel_ids
from megatron_lite.data.samples import MockSamples, Samples, padded_rows
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.distributed.device import to_device
from megatron_lite.layers.kv_cache import KVCache
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.layers.varlen import VarlenBatch, padding_mask
from megatron_lite.models.costs import BlockInfo, BlockUsage, Cost, Footprint
from megatron_lite.models.family import Transformer, few_layers
from megatron_lite.models.t5.attention import DECODER, ENCODER, distance_buckets
from megatron_lite.models.t5.blocks import EMBEDDING, Embedding, EncoderEnd, Head, Layer
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.linear import residual_dtype


class T5(Transformer):
    """The encoder-decoder model.

    Its samples are "source" and "labels". Those that are padded, on the right, add "source_lengths" and
    "target_lengths".
    """

    config_class = T5Config
    is_encoder_decoder = True
    embedding_name = EMBEDDING
    config: T5Config

    def __init__(self, config: T5Config, seq_length: int, target_length: int = 0) -> None:
        super().__init__(config, seq_length, target_length)
        self._decoder_start = config.num_layers + 2  # the block of its embedding
        self._head = self._decoder_start + config.decoder_num_layers + 1

    @classmethod
    def for_pretraining(cls, config: T5Config, seq_length: int, spans: SpanCorruptionConfig) -> Self:
        counts = spans.counts(seq_length)
        return cls(config, counts.source_length, counts.target_length)

    @classmethod
    def options_from_tokenizer(cls, tokenizer: Tokenizer) -> dict[str, int]:
        options = {"vocab_size": tokenizer.vocab_size + (0 if named_sentinels(tokenizer) else SENTINELS)}
        return options if tokenizer.eos_id is None else options | {"eos_id": tokenizer.eos_id}

    def blocks(self) -> list[BlockInfo]:
        config = self.config

        def layers(side: str, count: int) -> list[BlockInfo]:
            cost = Cost.of_layer(*self._layer_work(side))
            return [BlockInfo(f"{side} layer {index}", cost, is_layer=True) for index in range(count)]

        return [
            BlockInfo("encoder embedding", Cost()),
            *layers(ENCODER, config.num_layers),
            BlockInfo("encoder norm", Cost()),
            BlockInfo("decoder embedding", Cost()),
            *layers(DECODER, config.decoder_num_layers),
            BlockInfo("head", Cost.of_head(self.target_length, config.hidden_size, config.vocab_size)),
        ]

    def build_block(self, index: int, group: TensorParallelGroup) -> nn.Module:
        if index == self._head:
            return Head(self.config, self.objective, group)
        if index == self._decoder_start - 1:
            return EncoderEnd(self.config, group)
        side, offset = self._locate(index)
        return Layer(side, offset - 1, self.config, group) if offset else Embedding(side, self.config, group)

    def activation_shapes(self, index: int, batch: MicroBatch, group: TensorParallelGroup) -> list[tuple[int, ...]]:
        sides = [side for side in self._inputs_of(index) if side in batch.sequences]
        return [(group.local_tokens(batch.sequences[side].tokens), self.config.hidden_size) for side in sides]

    def activation_type(self, dtype: torch.dtype) -> torch.dtype:
        return residual_dtype(dtype)

    def micro_batch(self, arrays: Mapping[str, np.ndarray], device: torch.device) -> MicroBatch:
        source, labels = arrays["source"], arrays["labels"]
        varies = "source_lengths" in arrays
        source_lengths = arrays.get("source_lengths", np.full(len(source), source.shape[1]))
        lengths = arrays.get("target_lengths", np.full(len(labels), labels.shape[1]))
        # As in transformers, the decoder reads the start token, which is padding, in place of a label without loss.
        inputs = np.pad(labels[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
        inputs[inputs < 0] = self.config.decoder_start_id
        sides = {ENCODER: (source, source_lengths), DECODER: (inputs, lengths)}
        batch = self._without_padding(sides, device, varies)
        unpadded_labels = to_device(labels[padding_mask(lengths, labels.shape[1])], device)
        return replace(batch, tensors={**batch.tensors, "labels": unpadded_labels})

    def generation_batch(self, cache: KVCache) -> MicroBatch:
        lengths = cache.prompt_lengths
        tokens = cache.last_tokens if cache.generated else np.full_like(lengths, self.config.decoder_start_id)
        sides = {DECODER: (tokens[:, None], np.ones_like(lengths))}
        if not cache.generated:
            sides[ENCODER] = padded_rows(cache.prompts), lengths
        batch = self._without_padding(sides, cache.device, False, cache.generated)
        mask = to_device(padding_mask(lengths, cache.prompt_width), cache.device)
        first_block = self._decoder_start if cache.generated else 0
        return replace(batch, tensors={**batch.tensors, "source_mask": mask}, cache=cache, first_block=first_block)

    def mock_samples(self, seed: int) -> Samples:
        vocab_size, counts = self.config.vocab_size, SpanCorruptionConfig().counts(self.seq_length)
        windows, sentinels = MockSamples(counts.window, vocab_size, seed), sentinel_ids(None, vocab_size, counts.spans)
        return SpanCorruptionDataset(windows, counts, sentinels, self.config.eos_id, seed)

    def scaled_down(self, layout: LayoutConfig) -> Self:
        length, sizes = self.small_sizes(layout)
        config = replace(
            self.config,
            decoder_num_layers=few_layers(self.config.decoder_num_layers, layout),
            activation="gelu",  # ReLU's gradient jumps where rounding changes a sign
            eos_id=1,
            decoder_start_id=0,
            **sizes,
        )
        return self.for_pretraining(config, length, SpanCorruptionConfig())

    def describe(self) -> str:
        config = self.config
        return (
            f"T5: {config.num_layers} + {config.decoder_num_layers} layers, hidden {config.hidden_size}, "
            f"{'gated ' if config.gated_mlp else ''}MLP {config.ffn_hidden_size}, {config.num_attention_heads} heads, "
            f"vocabulary {config.vocab_size:,}" + (", tied" if config.tie_embeddings else "")
        )

    def flops_per_token(self) -> float:
        """Returns the FLOPs of forward and backward for each token of the source."""
        config = self.config
        encoder, decoder = (sum(self._layer_work(side)[:2]) for side in (ENCODER, DECODER))
        head = 2 * self.target_length * config.hidden_size * config.vocab_size
        return 3 * (config.num_layers * encoder + config.decoder_num_layers * decoder + head) / self.seq_length

    def usage(self, index: int, recompute: str | None, fused: bool) -> BlockUsage:
        config = self.config
        side, offset = self._locate(index)
        tokens = self._length(side)
        is_decoder = side == DECODER
        sublayers = 3 if is_decoder else 2
        hidden = tokens * config.hidden_size
        norms = sublayers * (2 if fused else 3)
        output = sum(map(self._length, self._inputs_of(index + 1))) * config.hidden_size
        if index == self._head:
            return BlockUsage(
                Footprint(sp_sharded=norms * hidden / 3), tp_comm=hidden, logits=(tokens, config.vocab_size)
            )
        if offset == 0 or index == self._decoder_start - 1:
            return BlockUsage(Footprint(sp_sharded=hidden), tp_comm=hidden if offset == 0 else 0, output=output)
        ffn = tokens * config.ffn_hidden_size
        up_projections = 2 if config.gated_mlp else 1
        projected = config.attention_width * self._projected_rows(side)
        # A fused kernel keeps the bias for all pairs. The CPU keeps the probabilities, with and without dropout.
        keys = tokens + self.seq_length if is_decoder and not fused else tokens
        pairs = config.num_attention_heads * tokens * keys
        attention = projected + pairs * (1 if fused or not config.attention_dropout else 3)
        mlp = (up_projections + (1 if fused else 2)) * ffn
        memory = self.seq_length * config.hidden_size if is_decoder else 0
        matmuls, scores, _ = self._layer_work(side)
        mlp_fraction = 2 * (up_projections + 1) * ffn * config.hidden_size / (matmuls + scores)
        kept, recomputed = {
            None: (Footprint(attention + mlp, norms * hidden), 0.0),
            "selective": (Footprint(projected + up_projections * ffn, norms * hidden / 2), 0.0),
            "attention": (Footprint(mlp, norms * hidden), 1 - mlp_fraction),
            "mlp": (Footprint(attention, norms * hidden), mlp_fraction),
            "full": (Footprint(sp_sharded=hidden), 1.0),
        }[recompute]
        for_weights = Footprint(
            tp_sharded=projected + (up_projections + 1) * ffn, replicated=2 * sublayers * hidden + memory
        )
        return BlockUsage(kept, for_weights, recomputed, sublayers * hidden + memory / 2, output=output)

    def _locate(self, index: int) -> tuple[str, int]:
        """Returns a block's stack and its offset in it, at which 0 is the embedding."""
        return (ENCODER, index) if index < self._decoder_start else (DECODER, index - self._decoder_start)

    def _inputs_of(self, index: int) -> tuple[str, ...]:
        if index <= self._decoder_start:
            return (ENCODER,)
        return (DECODER,) if index >= self._head else (DECODER, ENCODER)

    def _length(self, side: str) -> int:
        return self.seq_length if side == ENCODER else self.target_length

    def _projected_rows(self, side: str) -> int:
        """Returns the rows that pass a layer's q, k, v and o projections, summed over them."""
        tokens = self._length(side)
        cross_attention = 2 * (tokens + self.seq_length) if side == DECODER else 0
        return 4 * tokens + cross_attention

    def _layer_work(self, side: str) -> tuple[float, float, float]:
        """Returns the arguments of `Cost.of_layer` for one layer of a stack."""
        config = self.config
        tokens = self._length(side)
        pairs = tokens * tokens
        if side == DECODER:
            pairs += tokens * self.seq_length
        mlp = (3 if config.gated_mlp else 2) * config.ffn_hidden_size * tokens
        matmuls = 2 * config.hidden_size * (self._projected_rows(side) * config.attention_width + mlp)
        return matmuls, 4 * pairs * config.attention_width, 8 * tokens * config.hidden_size + mlp

    def _without_padding(
        self, sides: Mapping[str, tuple[np.ndarray, np.ndarray]], device: torch.device, varies: bool, cached: int = 0
    ) -> MicroBatch:
        """Builds a micro-batch of the real tokens alone. `sides` has each stack's padded tokens and their lengths."""
        tensors, sequences = {}, {}
        for side, (tokens, lengths) in sides.items():
            sequences[side] = VarlenBatch.of(lengths.tolist(), device, varies)
            tensors[side] = to_device(tokens[padding_mask(lengths, tokens.shape[1])], device)
            length = sequences[side].is_real.shape[1] + cached
            tensors[f"{side}_buckets"] = distance_buckets(self.config, side, length, device)
        return MicroBatch(tensors, sequences=sequences)
