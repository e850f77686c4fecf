"""From the flags that name a model to its architecture, weights and tokenizer, for every command that takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from megatron_lite.checkpoint.companions import (
    check_tokenizer,
    generation_settings,
    has_tokenizer,
    own_tokenizer,
    require_own_tokenizer,
    with_tokenizer,
)
from megatron_lite.checkpoint.loading import open_model
from megatron_lite.checkpoint.stored_model import ModelRecord, StoredModel
from megatron_lite.checkpoint.trimming import trimmed
from megatron_lite.config.architecture import Architecture
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.config.data import TokenizerConfig
from megatron_lite.config.decoding import DecodingConfig
from megatron_lite.config.huggingface_generation import unapplied_notices
from megatron_lite.config.llama import LlamaConfig
from megatron_lite.config.options import flag_name, idle_notices
from megatron_lite.config.pairs import ChatConfig
from megatron_lite.config.presets import PRESETS, T5_PRESETS, ModelChoice
from megatron_lite.config.run import RunConfig
from megatron_lite.config.span_corruption import SpanCorruptionConfig
from megatron_lite.config.t5 import T5Config
from megatron_lite.data.chat.template import read_chat_template
from megatron_lite.data.pairs import Pair
from megatron_lite.data.span_corruption import SENTINELS, named_sentinels
from megatron_lite.data.tokenizer import Tokenizer, load_configured_tokenizer
from megatron_lite.errors import UserError, require
from megatron_lite.models.blocks import Model
from megatron_lite.models.families import family_named
from megatron_lite.models.llama import Llama
from megatron_lite.models.t5 import T5
from megatron_lite.training.start import Start

_LONGEST_DEFAULT_SEQUENCE, _T5_SEQUENCE = 2048, 512
_ONLY_T5 = set(T5Config.options()) - set(LlamaConfig.options())


class ModelFlags:
    def __init__(self, given: Mapping[str, Any], family: str | None = None) -> None:
        """`family` is the only one that the command takes, if it does not take all."""
        self._given, self._family, self._choice = given, family, ModelChoice.from_flags(given)
        tokenizer = TokenizerConfig.from_flags(given)
        self.tokenizer = load_configured_tokenizer(tokenizer) if tokenizer.tokenizer else None
        self.names_sizes = bool(self._choice.model or {"num_layers", "hidden_size", "num_attention_heads"} & set(given))
        self.notices: list[str] = list(self.tokenizer.notices) if self.tokenizer else []
        template = ChatConfig.from_flags(given).chat_template
        self.chat_template = None if template is None else read_chat_template(template)

    def open(self, name: str) -> StoredModel:
        stored = self._as_stored(name, "--load")
        self._review(stored, resumes=False)
        return self._trimmed(stored)

    def start(self) -> Start:
        given = self._given
        start = Start.find(CheckpointConfig.from_flags(given), RunConfig.from_flags(given), self._as_stored)
        require(start.stored or not self._choice.keep_tokens, "--keep-tokens trims a trained model. Add --load.")
        if start.stored is None:
            return start
        self._review(start.stored, start.resumes)
        stored = self._trimmed(start.stored)
        require(
            stored is start.stored or not start.is_own,
            f"The run in {start.name} was not trimmed like that. For --keep-tokens, --load it with a new --save.",
        )
        return replace(start, stored=stored, resumes=start.resumes and stored.state is not None)

    def architecture(self, stored: StoredModel | None) -> Architecture:
        given, kind = dict(self._given), self._kind(stored)
        if self._choice.base_model and not (stored and stored.base):
            self.notices.append("--base-model has no effect, as no LoRA adapters are loaded.")
        name = self._choice.model or ("" if self.names_sizes or stored else "t5-" * (kind is T5Config) + "tiny")
        preset, tokens = PRESETS.get(name, {}), self.tokenizer.vocab_size if self.tokenizer else 0
        for option in sorted(set(given) & {*LlamaConfig.options(), *_ONLY_T5} - set(kind.options())):
            raise UserError(f"{flag_name(option)} is no option of a {kind.family} model.")
        if stored:
            # A tokenizer may have replaced the preset's vocabulary.
            shape = {key: value for key, value in preset.items() if key in kind.shape_options and key != "vocab_size"}
            config = kind.from_stored(stored.record.config).overridden(shape | given, str(stored.folder))
        else:
            config = kind.from_flags(preset | self._from_tokenizer(kind, preset.get("vocab_size", 0)) | given)
        idle = [(stored, ("init_method_std",), "on loaded weights"), *config.idle_rules()]
        self.notices += idle_notices(given, idle)
        require(
            tokens <= config.vocab_size,
            f"--tokenizer {given.get('tokenizer')} has {tokens} tokens, but the model's vocabulary size is "
            f"{config.vocab_size}. Use the model's own tokenizer.",
        )
        return config

    def for_pretraining(self, stored: StoredModel | None) -> Llama | T5:
        config, length = self.architecture(stored), RunConfig.from_flags(self._given).seq_length
        if isinstance(config, T5Config):
            counts = SpanCorruptionConfig.from_flags(self._given).counts(length or _T5_SEQUENCE)
            return T5(config, counts.source_length, counts.target_length)
        assert isinstance(config, LlamaConfig)
        context = config.max_position_embeddings
        length = length or min(context, _LONGEST_DEFAULT_SEQUENCE)
        if length > context:
            longer = f"--seq-length {length} is longer than the model's context of {context}"
            require("max_position_embeddings" not in self._given, f"{longer}. Raise --max-position-embeddings.")
            if stored:
                self.notices.append(f"{longer}, which grows to match. See --rope-theta and --rope-scaling.")
        return Llama(replace(config, max_position_embeddings=max(context, length)), length)

    def for_pairs(self, config: Architecture, pairs: Sequence[Pair], decoding: DecodingConfig) -> Model:
        source, target = max(len(pair.source) for pair in pairs), decoding.max_target_length
        if isinstance(config, LlamaConfig) and source + target > config.max_position_embeddings:
            self.notices.append(
                f"A source and its target can have {source + target:,} tokens, more than the model's context of "
                f"{config.max_position_embeddings:,}. See --max-source-length and --max-target-length."
            )
        return family_named(config.family).build(config, source, target)

    def named_model(self) -> Llama | T5:
        """For commands that need the architecture alone."""
        return self.for_pretraining(self.start().stored)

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

    def review_decoding(self, stored: StoredModel | None) -> None:
        """Notes the model's generation settings that are not applied."""
        if stored:
            settings, start = generation_settings(stored.companions), stored.record.config.get("decoder_start_id")
            self.notices += unapplied_notices(settings, DecodingConfig.from_flags(self._given), self._given, start)

    def record(self, stored: StoredModel | None, config: Architecture) -> tuple[ModelRecord, Mapping[str, bytes]]:
        """What a checkpoint says of this model, and the files that it carries."""
        record = stored.record if stored else ModelRecord(config.family, {})
        record = replace(record, config=asdict(config), adapter=None)
        record, companions = with_tokenizer(record, stored, self.tokenizer)
        if self.chat_template is None:
            return record, companions
        require(
            has_tokenizer(companions),
            "--chat-template is saved with a tokenizer, and the model has none. Give --tokenizer.",
        )
        others = {name: content for name, content in companions.items() if not name.endswith(".jinja")}
        return record, others | {"chat_template.jinja": self.chat_template.encode()}

    def _as_stored(self, name: str, flag: str) -> StoredModel:
        def for_megatron_files() -> LlamaConfig:
            require(
                self.names_sizes and (self.tokenizer or "vocab_size" in self._given),
                f"{flag} {name} holds Megatron-DeepSpeed's files, which record neither the architecture nor the true "
                "vocabulary. Give --model or --num-layers and the other sizes, and --tokenizer.",
            )
            vocabulary = {"vocab_size": self.tokenizer.vocab_size} if self.tokenizer else {}
            return LlamaConfig.from_flags(PRESETS.get(self._choice.model or "", {}) | vocabulary | dict(self._given))

        needs_weights = not self._given.get("dry_run") or bool(self._choice.keep_tokens)
        return open_model(name, flag, for_megatron_files, self._choice.base_model, needs_weights)

    def _review(self, stored: StoredModel, resumes: bool) -> None:
        self.notices += stored.notices
        if self.tokenizer and not self._choice.keep_tokens:  # which has a check of its own
            self.notices += check_tokenizer(stored, self.tokenizer, resumes)

    def _trimmed(self, stored: StoredModel) -> StoredModel:
        return trimmed(stored, self._choice.keep_tokens, self.tokenizer) if self._choice.keep_tokens else stored

    def _kind(self, stored: StoredModel | None) -> type[Architecture]:
        claims = {f"{stored.folder} holds": stored.record.family} if stored else {}
        if preset := self._choice.model:
            claims[f"--model {preset} is"] = "t5" if preset in T5_PRESETS else "llama"
        family = self._family or next(iter(claims.values()), "t5" if _ONLY_T5 & set(self._given) else "llama")
        for claim, other in claims.items():
            advice = f" See pretrain_{other}.py." if self._family and other in ("llama", "t5") else ""
            require(other == family, f"{claim} a model of the kind '{other}', not a {family}.{advice}")
        return family_named(family).config

    def _from_tokenizer(self, kind: type[Architecture], preset_size: int) -> dict[str, int]:
        """For a model that starts from random weights."""
        if self.tokenizer is None:
            return {}
        lacks_sentinels = kind is T5Config and not named_sentinels(self.tokenizer)
        flags = {"vocab_size": max(preset_size, self.tokenizer.vocab_size + SENTINELS * lacks_sentinels)}
        return flags if self.tokenizer.eos_id is None else flags | {"eos_id": self.tokenizer.eos_id}
