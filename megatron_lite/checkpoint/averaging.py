"""The mean of several stored models, which is computed a few rows at a time as it is read."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from megatron_lite.checkpoint.adapters import NOT_IN_LOGITS
from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.checkpoint.stored_tensors import StoredTensors
from megatron_lite.checkpoint.tokenizer_files import own_tokenizer
from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.config.options import flag_name
from megatron_lite.config.positions import PositionOptions
from megatron_lite.models.decoder_function import function_of
from megatron_lite.models.registry import family_named
from megatron_lite.sharding.parameters import Slice
from megatron_lite.utils.errors import require


@dataclass(frozen=True)
class _AveragedTensors(StoredTensors):
    sources: Sequence[StoredTensors]

    def read_into(self, out: Tensor, part: Slice) -> None:
        first, *others = self.sources
        first.read_into(start := torch.empty(part.box.shape), part)
        total, values, is_constant = start.clone(), torch.empty_like(start), torch.ones_like(start, dtype=torch.bool)
        for source in others:
            source.read_into(values, part)
            total += values
            is_constant &= values == start
        # (x + x + x) / 3 is not always x, and a frozen weight must stay as it is.
        out.copy_(torch.where(is_constant, start, total.div_(len(self.sources)), out=total))


def averaged(models: Sequence[StoredModel]) -> StoredModel:
    """Returns the last model with the mean of all their weights, LoRA adapters merged in, and no run to resume."""
    last = models[-1]
    tensors = family_named(last.record.family).stored_model(last.record.config).logical_tensors()
    for model in models:
        _require_same_architecture(model, last)
        model.weights.require_match(tensors)
    _require_same_tokens(models)
    weights = _AveragedTensors(last.folder, last.weights.tensors, [model.weights for model in models])
    dtype = last.record.dtype if len({model.record.dtype for model in models}) == 1 else "fp32"
    return replace(last.with_weights(weights), record=replace(last.record, dtype=dtype), state=None)


def _require_same_architecture(one: StoredModel, other: StoredModel) -> None:
    first, second = _description(one), _description(other)
    shared = [name for name in first if name in second]
    differences = [f"{name} is {first[name]} and {second[name]}" for name in shared if first[name] != second[name]]
    require(
        not differences,
        f"--average needs one architecture, but {one.folder} and {other.folder} differ: {'; '.join(differences[:4])}.",
    )


def _description(stored: StoredModel) -> dict[str, Any]:
    """Returns what decides the model's results apart from its weights. An export may spell it with other options."""
    family = family_named(stored.record.family)
    config = family.stored_config(stored.record.config)
    options = asdict(config)
    values = options
    if isinstance(config, DecoderConfig):
        options["rope_fast_turns"] = config.fast_turns
        stretching = PositionOptions.options() if config.rope_scaling != "none" else ()
        values = function_of(config) | {name: options[name] for name in stretching}
    named = {flag_name(name) if name in options else name: values[name] for name in values if name not in NOT_IN_LOGITS}
    return {"the kind of model": family.model.__name__, **named}


def _require_same_tokens(models: Sequence[StoredModel]) -> None:
    distinct = {frozenset(model.tokenizer_files.items()): model for model in models}.values()
    if len(distinct) == 1:
        return
    known = [(model.folder, tokenizer.vocabulary) for model in distinct if (tokenizer := own_tokenizer(model))]
    for folder, vocabulary in known:
        shorter, longer = sorted((vocabulary, known[0][1]), key=len)
        require(
            shorter.items() <= longer.items(),
            f"--average needs one tokenizer, but the ids of {known[0][0]} and {folder} mean different tokens.",
        )
