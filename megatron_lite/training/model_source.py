"""From the settings that name a model to its architecture, weights and tokenizer, for every command that takes them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from megatron_lite.checkpoint.averaging import averaged
from megatron_lite.checkpoint.generation_config import unapplied_notices
from megatron_lite.checkpoint.growing import grown, table_names
from megatron_lite.checkpoint.loading import open_model
from megatron_lite.checkpoint.megatron.reader import GivenArchitecture
from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel
from megatron_lite.checkpoint.tokenizer_files import (
    check_tokenizer,
    first_added_token,
    generation_settings,
    has_tokenizer,
    own_tokenizer,
    require_own_tokenizer,
    with_tokenizer,
)
from megatron_lite.checkpoint.trimming import trimmed
from megatron_lite.config.architecture import Architecture
from megatron_lite.config.commands import PRETRAIN_LLAMA, PRETRAIN_T5
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.decoding import DecodingConfig
from megatron_lite.config.options import UnusedFlagRule, flag_name
from megatron_lite.config.resolve import Command
from megatron_lite.config.settings import ConvertSettings, ModelSettings, PretrainSettings, TrainingSettings
from megatron_lite.config.span_corruption import SpanCorruptionConfig
from megatron_lite.data.sft.chat.template import read_chat_template
from megatron_lite.data.sft.example import SftExample
from megatron_lite.data.tokenizers.tokenizer import Tokenizer, load_configured_tokenizer
from megatron_lite.models.family import Family, Transformer
from megatron_lite.models.registry import (
    default_family,
    family_named,
    preset_named,
)
from megatron_lite.training.decoder_notices import length_notices, training_notices
from megatron_lite.training.expert_settings import review_experts, with_experts
from megatron_lite.training.load_plan import LoadPlan, weights_only_if_other_objective
from megatron_lite.utils.errors import UserError, require


class ModelSource:
    """Finds the architecture, the weights and the tokenizer that a command's settings name, and collects notices."""

    def __init__(self, settings: ModelSettings, is_encoder_decoder: bool | None = None) -> None:
        """`is_encoder_decoder` says which models the command takes, if it does not take all."""
        self._settings, self._choice, self._is_encoder_decoder = settings, settings.model, is_encoder_decoder
        self._preset_family: Family | None = None
        self._preset: Mapping[str, Any] = {}
        if self._choice.model:
            self._preset_family, self._preset = preset_named(self._choice.model)
        self.tokenizer = load_configured_tokenizer(settings.tokenizer) if settings.tokenizer.tokenizer else None
        self.names_sizes = bool(
            self._choice.model or {"num_layers", "hidden_size", "num_attention_heads"} & set(settings.architecture)
        )
        self.notices: list[str] = list(self.tokenizer.notices) if self.tokenizer else []
        self.has_added_tensors = False  # experts, or a router's bias
        self.grown_from: int | None = None  # the stored model's vocabulary size, if it has been made larger
        self._is_upcycled = False
        template = settings.chat.chat_template
        self.chat_template = None if template is None else read_chat_template(template)

    def open(self, name: str, flag: str = "--load") -> StoredModel:
        return self._adapted(self._open_stored(name, flag))

    def open_average(self, names: Sequence[str]) -> tuple[StoredModel, list[StoredModel]]:
        """Returns the mean of the named models, and those models."""
        models = [self._open_stored(name, "--average") for name in names]
        folders = [model.folder.resolve() for model in models]
        self.notices += [
            f"--average names {folder} {folders.count(folder)} times, so it has that weight in the mean."
            for folder in dict.fromkeys(folders)
            if folders.count(folder) > 1
        ]
        return self._adapted(averaged(models)), models

    def load_plan(self) -> LoadPlan:
        settings = self._settings
        assert isinstance(settings, TrainingSettings)
        plan = LoadPlan.find(settings.checkpoint, settings.run, self._open_stored)
        require(plan.stored or not self._choice.keep_tokens, "--keep-tokens trims a trained model. Add --load.")
        require(plan.stored or not self._choice.moe_use_upcycling, "--moe-use-upcycling needs a dense model to --load.")
        if plan.stored is None:
            return plan
        self._review(plan.stored, plan.resumes)
        stored = self._trimmed(plan.stored)
        require(
            stored is plan.stored or not plan.from_save_dir,
            f"The run in {plan.name} was not trimmed like that. For --keep-tokens, --load it with a new --save.",
        )
        stored = self._with_experts(stored)
        require(
            stored.state is not None or not plan.from_save_dir or plan.stored.state is None,
            f"The run in {plan.name} is dense. To upcycle it, --load it with a new --save.",
        )
        stored = self._grown(stored)
        resumes = plan.resumes and stored.state is not None
        if self.grown_from:
            require(
                not plan.from_save_dir,
                f"The run in {plan.name} has {self.grown_from:,} tokens. To grow its vocabulary, --load it with a new "
                "--save.",
            )
        if self.grown_from and resumes:
            self.notices.append(
                "A larger vocabulary starts a new run, so only the weights are taken, as with --finetune."
            )
        plan = replace(plan, stored=stored, resumes=resumes and not self.grown_from)
        return weights_only_if_other_objective(plan, settings)

    def rows_of_new_tokens(self, stored: StoredModel) -> dict[str, int]:
        """Returns the embedding's and the head's first row of a token that --vocab-size or --tokenizer adds, by name.

        A tokenizer's new tokens may take rows that the model had as padding.
        """
        firsts = [self.grown_from, first_added_token(stored, self.tokenizer) if self.tokenizer else None]
        first = min(filter(None, firsts), default=None)
        return {} if first is None else dict.fromkeys(table_names(stored.record), first)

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

    def _open_stored(self, name: str, flag: str) -> StoredModel:
        settings = self._settings
        tokenizer_size = self.tokenizer.vocab_size if self.tokenizer else None
        given = GivenArchitecture(settings.architecture, self._preset, tokenizer_size, settings.default_architecture)
        is_dry_run = isinstance(settings, TrainingSettings) and settings.cluster.dry_run
        needs_weights = not is_dry_run or bool(self._choice.keep_tokens)
        return open_model(name, flag, given, self._choice.base_model, needs_weights)

    def _adapted(self, stored: StoredModel) -> StoredModel:
        """Applies the flags that change a model's tensors."""
        self._review(stored, resumes=False)
        return self._grown(self._with_experts(self._trimmed(stored)))

    def _review(self, stored: StoredModel, resumes: bool) -> None:
        self.notices += stored.notices
        if self.tokenizer and not self._choice.keep_tokens:  # which has a check of its own
            self.notices += check_tokenizer(stored, self.tokenizer, resumes)

    def _trimmed(self, stored: StoredModel) -> StoredModel:
        return trimmed(stored, self._choice.keep_tokens, self.tokenizer) if self._choice.keep_tokens else stored

    @property
    def _may_grow(self) -> bool:
        return isinstance(self._settings, TrainingSettings | ConvertSettings) and not self._choice.keep_tokens

    def _grown(self, stored: StoredModel) -> StoredModel:
        """Adds rows for a larger --vocab-size, or else for the tokens that --tokenizer adds to the model's own."""
        rows, tokenizer = stored.record.config.get("vocab_size"), self.tokenizer
        if rows is None:  # a user's own model
            return stored
        is_extended = tokenizer and tokenizer.vocab_size > rows and first_added_token(stored, tokenizer)
        size = self._settings.architecture.get("vocab_size", tokenizer.vocab_size if tokenizer and is_extended else 0)
        if size <= rows or not self._may_grow:
            return stored
        self.grown_from = rows
        self.notices.append(
            f"The vocabulary grows from {rows:,} to {size:,} tokens. Each new row starts as the mean of the old ones."
        )
        return grown(stored, size)

    def _with_experts(self, stored: StoredModel) -> StoredModel:
        result = with_experts(stored, {**self._preset, **self._settings.architecture}, self._settings)
        self.has_added_tensors = result is not stored
        self._is_upcycled = self.has_added_tensors and not stored.record.config.get("num_experts")
        return result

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
