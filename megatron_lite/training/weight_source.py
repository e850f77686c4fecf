"""Opens the stored model that a command names, and applies the flags that change its tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from megatron_lite.checkpoint.averaging import averaged
from megatron_lite.checkpoint.growing import grown, table_names
from megatron_lite.checkpoint.loading import open_model
from megatron_lite.checkpoint.megatron.reader import GivenArchitecture
from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.checkpoint.tokenizer_files import (
    check_tokenizer,
    first_added_token,
)
from megatron_lite.checkpoint.trimming import trimmed
from megatron_lite.config.settings import ConvertSettings, ModelSettings, TrainingSettings
from megatron_lite.data.tokenizers.tokenizer import load_configured_tokenizer
from megatron_lite.models.family import Family
from megatron_lite.models.registry import (
    preset_named,
)
from megatron_lite.training.expert_settings import with_experts
from megatron_lite.training.load_plan import LoadPlan, weights_only_if_other_objective
from megatron_lite.utils.errors import require


class WeightSource:
    """Opens stored models, and trims, upcycles or grows them as the settings ask. It collects notices on the way."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings, self._choice = settings, settings.model
        self._preset_family: Family | None = None
        self._preset: Mapping[str, Any] = {}
        if self._choice.model:
            self._preset_family, self._preset = preset_named(self._choice.model)
        self.tokenizer = load_configured_tokenizer(settings.tokenizer) if settings.tokenizer.tokenizer else None
        self.notices: list[str] = list(self.tokenizer.notices) if self.tokenizer else []
        self.has_added_tensors = False  # experts, or a router's bias
        self.grown_from: int | None = None  # the stored model's vocabulary size, if it has been made larger
        self._is_upcycled = False

    def open(self, name: str, flag: str = "--load") -> StoredModel:
        """Returns the named model. `flag` is the one that gave the name, for messages."""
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
        """Returns what a training run starts from. A model whose tensors the flags change starts a new run."""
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
