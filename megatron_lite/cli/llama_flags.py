"""From the flags that name a Llama to its architecture and weights, for every command that takes them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_lite.checkpoint.loading import open_model
from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.config.data import TokenizerConfig
from megatron_lite.config.llama import SHAPE_OPTIONS, LlamaConfig
from megatron_lite.config.presets import PRESETS, PresetChoice
from megatron_lite.config.run import RunConfig
from megatron_lite.data.tokenizer import load_configured_tokenizer
from megatron_lite.errors import require
from megatron_lite.models.llama import Llama
from megatron_lite.training.start import Start

_LONGEST_DEFAULT_SEQUENCE = 2048


class LlamaFlags:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given, self._preset = given, PresetChoice.from_flags(given).model
        tokenizer = TokenizerConfig.from_flags(given)
        self.tokenizer = load_configured_tokenizer(tokenizer) if tokenizer.tokenizer else None
        self.names_sizes = bool(self._preset or {"num_layers", "hidden_size", "num_attention_heads"} & set(given))
        self.notices: list[str] = []

    def open(self, name: str, flag: str = "--load") -> StoredModel:
        def for_megatron_files() -> LlamaConfig:
            require(
                self.names_sizes and (self.tokenizer or "vocab_size" in self._given),
                f"{flag} {name} holds Megatron-DeepSpeed's files, which record neither the architecture nor the true "
                "vocabulary. Give --model or --num-layers and the other sizes, and --tokenizer.",
            )
            vocabulary = {"vocab_size": self.tokenizer.vocab_size} if self.tokenizer else {}
            return LlamaConfig.from_flags(PRESETS.get(self._preset or "", {}) | vocabulary | dict(self._given))

        return open_model(name, flag, for_megatron_files)

    def architecture(self, stored: StoredModel | None) -> LlamaConfig:
        given, tokens = dict(self._given), self.tokenizer.vocab_size if self.tokenizer else 0
        preset = PRESETS.get(self._preset or ("" if self.names_sizes or stored else "tiny"), {})
        if stored:
            family = stored.record.family
            require(family == "llama", f"{stored.folder} holds a model of the kind '{family}', not a Llama.")
            # A tokenizer may have replaced the preset's vocabulary.
            shape = {key: value for key, value in preset.items() if key in SHAPE_OPTIONS and key != "vocab_size"}
            config = LlamaConfig.from_stored(stored.record.config).overridden(shape | given, str(stored.folder))
        else:
            vocabulary = {"vocab_size": tokens} if tokens > preset.get("vocab_size", 0) else {}
            config = LlamaConfig.from_flags(preset | vocabulary | given)
        require(
            tokens <= config.vocab_size,
            f"--tokenizer {given.get('tokenizer')} has {tokens} tokens, but the model's vocabulary size is "
            f"{config.vocab_size}. Use the model's own tokenizer.",
        )
        return config

    def model(self, stored: StoredModel | None) -> Llama:
        config = self.architecture(stored)
        context = config.max_position_embeddings
        length = RunConfig.from_flags(self._given).seq_length or min(context, _LONGEST_DEFAULT_SEQUENCE)
        if length > context:
            longer = f"--seq-length {length} is longer than the model's context of {context}"
            require("max_position_embeddings" not in self._given, f"{longer}. Raise --max-position-embeddings.")
            if stored:
                self.notices.append(f"{longer}, which grows to match. See --rope-theta and --rope-scaling.")
        return Llama(replace(config, max_position_embeddings=max(context, length)), length)

    def named_model(self) -> Llama:
        """For commands that need the architecture alone."""
        return self.model(Start.find(CheckpointConfig.from_flags(self._given), self.open).stored)
