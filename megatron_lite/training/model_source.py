"""From the settings that name a model to its architecture, weights and tokenizer, for every command that takes them."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any

from megatron_lite.checkpoint.generation_config import unapplied_notices
from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel
from megatron_lite.checkpoint.tokenizer_files import (
    generation_settings,
    has_tokenizer,
    own_tokenizer,
    require_own_tokenizer,
    with_tokenizer,
)
from megatron_lite.config.architecture import Architecture
from megatron_lite.config.commands import PRETRAIN_LLAMA, PRETRAIN_T5
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.decoding import DecodingConfig
from megatron_lite.config.options import UnusedFlagRule, flag_name
from megatron_lite.config.resolve import Command
from megatron_lite.config.settings import ModelSettings, PretrainSettings, TrainingSettings
from megatron_lite.config.span_corruption import SpanCorruptionConfig
from megatron_lite.data.sft.chat.template import read_chat_template
from megatron_lite.data.sft.example import SftExample
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.models.family import Family, Transformer
from megatron_lite.models.registry import (
    default_family,
    family_named,
)
from megatron_lite.training.decoder_notices import length_notices, training_notices
from megatron_lite.training.expert_settings import review_experts
from megatron_lite.training.weight_source import WeightSource
from megatron_lite.utils.errors import UserError, require


class ModelSource(WeightSource):
    """Adds to a command's weights the family, the architecture and the tokenizer that its settings give."""

    def __init__(self, settings: ModelSettings, is_encoder_decoder: bool | None = None) -> None:
        """`is_encoder_decoder` says which models the command takes, if it does not take all."""
        super().__init__(settings)
        self._is_encoder_decoder = is_encoder_decoder
        self.names_sizes = bool(
            self._choice.model or {"num_layers", "hidden_size", "num_attention_heads"} & set(settings.architecture)
        )
        template = settings.chat.chat_template
        self.chat_template = None if template is None else read_chat_template(template)

    def family(self, stored: StoredModel | None) -> Family:
        """Returns the family of the stored model or the preset, or else the one that the flags belong to."""
        claims = {f"{stored.folder} holds": family_named(stored.record.family)} if stored else {}
        if self._preset_family:
            claims[f"--model {self._choice.model} is"] = self._preset_family
        wanted = self._is_encoder_decoder
        if wanted is None:
            wanted = not self._settings.architecture.keys() <= default_family(False).model.config_class.options().keys()
        family = next(iter(claims.values()), default_family(wanted))
        for claim, other in claims.items():
            if self._is_encoder_decoder not in (None, other.model.is_encoder_decoder):
                script = pretraining_command(other.model).script
                raise UserError(
                    f"{claim} a model of the kind '{other.name}', not a {default_family(wanted).name}. See {script}."
                )
            require(other.model is family.model, f"{claim} a model of the kind '{other.name}', not a {family.name}.")
        return family

    def architecture(self, stored: StoredModel | None) -> Architecture:
        """Returns the stored model's or the preset's architecture, with the flags applied."""
        family, overrides = self.family(stored), dict(self._settings.architecture)
        config_class = family.model.config_class
        if self._choice.base_model and not (stored and stored.base):
            self.notices.append("--base-model has no effect, as no LoRA adapters are loaded.")
        if foreign := sorted(set(overrides) - set(config_class.options())):
            raise UserError(f"{flag_name(foreign[0])} is no option of a {family.name} model.")
        own_preset = config_class.fitted_preset(self._preset, overrides)
        if stored:
            # A tokenizer may have replaced the preset's vocabulary.
            shape = {name: own_preset[name] for name in config_class.shape_options if name in own_preset}
            shape.pop("vocab_size", None)
            config = family.stored_config(stored.record.config).overridden(shape | overrides, str(stored.folder))
        else:
            preset = dict(own_preset if self.names_sizes else next(iter(family.presets.values())))
            preset = {**self._settings.default_architecture, **preset}
            config = config_class.from_values(preset | self._from_tokenizer(family, preset) | overrides)
        upcycling = ["moe_use_upcycling", "moe_upcycling_granularity"]
        self.notices += self._settings.unused_flag_notices(
            UnusedFlagRule(stored, ["init_method_std"], "on loaded weights"),
            UnusedFlagRule(not self._is_upcycled, upcycling, "as no dense model is being upcycled"),
            *config.unused_flag_rules(),
        )
        if isinstance(config, DecoderConfig) and config.num_experts:
            self.notices += review_experts(config, self._settings, self._is_upcycled)
        if isinstance(config, DecoderConfig) and isinstance(self._settings, TrainingSettings):
            self.notices += training_notices(family, config, overrides)
        if self.tokenizer:
            size = self.tokenizer.vocab_size
            or_grow = f", or add rows with --vocab-size {size}" if stored and self._may_grow else ""
            require(
                size <= config.vocab_size,
                f"--tokenizer {self._settings.tokenizer.tokenizer} has {size} tokens, but the "
                f"model's vocabulary size is {config.vocab_size}. Use the model's own tokenizer{or_grow}.",
            )
        return config

    def for_pretraining(
        self, stored: StoredModel | None, seq_length: int | None, spans: SpanCorruptionConfig
    ) -> Transformer:
        config = self.architecture(stored)
        length = seq_length or config.default_seq_length
        if config.context_length and length > config.context_length:
            longer = f"--seq-length {length} is longer than the model's context of {config.context_length}"
            require(
                "max_position_embeddings" not in self._settings.architecture,
                f"{longer}. Raise --max-position-embeddings.",
            )
            if stored:
                require(
                    not (isinstance(config, DecoderConfig) and config.has_learned_positions),
                    f"{longer}, whose positions are learned.",
                )
                self.notices.append(f"{longer}, which grows to match. See --rope-theta and --rope-scaling.")
        self.notices += length_notices(config, length)
        return self.family(stored).model.for_pretraining(config.with_context(length), length, spans)

    def for_examples(
        self, stored: StoredModel | None, config: Architecture, examples: Iterable[SftExample], target_length: int
    ) -> Transformer:
        source_length = max(len(example.source) for example in examples)
        if config.context_length and source_length + target_length > config.context_length:
            self.notices.append(
                f"A source and its target can have {source_length + target_length:,} tokens, more than the model's "
                f"context of {config.context_length:,}. See --max-source-length and --max-target-length."
            )
        self.notices += length_notices(config, source_length + target_length)
        return self.family(stored).model(config, source_length, target_length)

    def tokenizer_for(self, stored: StoredModel | None) -> Tokenizer | None:
        own = own_tokenizer(stored) if stored and not self.tokenizer else None
        self.notices += [notice for notice in (own.notices if own else ()) if notice not in self.notices]
        return self.tokenizer or own

    def required_tokenizer(self, stored: StoredModel | None) -> Tokenizer:
        if tokenizer := self.tokenizer_for(stored):
            return tokenizer
        fault, advice = "The model comes without a tokenizer that fits it.", "Give --tokenizer NAME_OR_PATH."
        if stored is None:
            raise UserError(f"{fault} {advice}")
        try:
            return require_own_tokenizer(stored)
        except UserError as error:
            raise UserError(f"{fault} {error} {advice}") from None

    def review_decoding(self, stored: StoredModel | None, decoding: DecodingConfig) -> None:
        """Notes the model's generation settings that are not applied."""
        if stored:
            settings, start = generation_settings(stored.tokenizer_files), stored.record.config.get("decoder_start_id")
            self.notices += unapplied_notices(settings, decoding, self._settings.explicit, start)

    def record(self, stored: StoredModel | None, config: Architecture) -> tuple[ModelRecord, Mapping[str, bytes]]:
        """Returns what a checkpoint says of this model, and the tokenizer's files that it carries."""
        record = stored.record if stored else ModelRecord(self.family(None).name, {})
        record = replace(record, config=asdict(config), adapter=None)
        record, files = with_tokenizer(record, stored, self.tokenizer)
        if self.chat_template is None:
            return record, files
        require(
            has_tokenizer(files), "--chat-template is saved with a tokenizer, and the model has none. Give --tokenizer."
        )
        others = {name: content for name, content in files.items() if not name.endswith(".jinja")}
        return record, others | {"chat_template.jinja": self.chat_template.encode()}

    def _from_tokenizer(self, family: Family, preset: Mapping[str, Any]) -> dict[str, int]:
        if self.tokenizer is None:
            return {}
        options = family.model.options_from_tokenizer(self.tokenizer)
        return options | {"vocab_size": max(preset.get("vocab_size", 0), options["vocab_size"])}


def pretraining_command(model: type[Transformer]) -> Command[PretrainSettings]:
    return PRETRAIN_T5 if model.is_encoder_decoder else PRETRAIN_LLAMA


def named_model(settings: PretrainSettings) -> Transformer:
    """Returns the model that a pretraining command with these settings would train."""
    source = ModelSource(settings)
    return source.for_pretraining(source.load_plan().stored, settings.run.seq_length, settings.spans)
