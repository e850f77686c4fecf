"""A stored model with a smaller vocabulary: the chosen rows of its embedding and its head, in a new order."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from megatron_lite.checkpoint.stored_model import StoredModel
from megatron_lite.checkpoint.stored_tensors import ROWS_AT_A_TIME, StoredTensor, StoredTensors
from megatron_lite.checkpoint.tokenizer_files import own_tokenizer
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.models.registry import family_named
from megatron_lite.sharding.parameters import WEIGHT, Slice
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import read_json


@dataclass(frozen=True)
class _TrimmedTensors(StoredTensors):
    untrimmed: StoredTensors
    old_ids: tuple[int, ...]
    tables: frozenset[str]

    def read_into(self, out: Tensor, part: Slice) -> None:
        if part.tensor.name not in self.tables:
            return self.untrimmed.read_into(out, part)
        wanted = torch.tensor(self.old_ids[part.box.starts[0] : part.box.stops[0]])
        for chunk in (wanted // ROWS_AT_A_TIME).unique().tolist():
            targets = (wanted // ROWS_AT_A_TIME == chunk).nonzero()[:, 0]
            span = range(int(wanted[targets].min()), int(wanted[targets].max()) + 1)
            rows = self.untrimmed.read(part.tensor.name, span, range(part.box.starts[1], part.box.stops[1]))
            out[targets.to(out.device)] = rows[wanted[targets] - span.start].to(out)


def trimmed(stored: StoredModel, file: str, tokenizer: Tokenizer | None) -> StoredModel:
    """Returns the model's weights alone, for the ids in `file`.

    A model that already has this tokenizer is returned as it is.
    """
    if tokenizer is None:
        raise UserError("--keep-tokens needs the tokenizer of the new vocabulary. Add --tokenizer NEW.model.")
    old_ids = _read_ids(file)
    config = dict(stored.record.config)
    family = family_named(stored.record.family)
    if config["vocab_size"] == len(old_ids) and tokenizer.files[0].read_bytes() in stored.tokenizer_files.values():
        return stored
    require(
        max(old_ids) < config["vocab_size"],
        f"--keep-tokens {file} names the id {max(old_ids)}, but the model has {config['vocab_size']} tokens.",
    )
    _require_same_tokens(old_ids, file, tokenizer, stored)
    for name in {"eos_id", "decoder_start_id"} & set(config):
        require(config[name] in old_ids, f"--keep-tokens {file} leaves out {config[name]}, the model's {name}.")
        config[name] = old_ids.index(config[name])
    untrimmed = stored.weights
    tables = frozenset({family.model.embedding_name, family.model.head_name} & set(untrimmed.tensors))
    shapes = {name: StoredTensor((len(old_ids), untrimmed.tensors[name].shape[1]), ()) for name in tables}
    weights = _TrimmedTensors(stored.folder, {**untrimmed.tensors, **shapes}, untrimmed, old_ids, tables)
    record = replace(stored.record, config=config | {"vocab_size": len(old_ids)}, adapter=None)
    return replace(stored, record=record, tensors={WEIGHT: weights}, state=None, base=None, merged=None)


def _read_ids(file: str) -> tuple[int, ...]:
    ids = read_json(Path(file), list)
    require(
        ids and all(type(each) is int and each >= 0 for each in ids),
        f"--keep-tokens {file} must be a JSON array with the old id of each new token, as in [0, 1, 2, 259].",
    )
    require(len(set(ids)) == len(ids), f"--keep-tokens {file} names an id more than once.")
    return tuple(ids)


def _require_same_tokens(old_ids: tuple[int, ...], file: str, tokenizer: Tokenizer, stored: StoredModel) -> None:
    spellings = {number: token for token, number in tokenizer.vocabulary.items()}
    require(
        len(old_ids) == tokenizer.vocab_size,
        f"--keep-tokens {file} has {len(old_ids):,} ids, but --tokenizer has {tokenizer.vocab_size:,} tokens.",
    )
    old = own_tokenizer(stored)
    if old is None:
        raise UserError(f"{stored.folder} has no tokenizer to check --keep-tokens against. Put its own in that folder.")
    old_spellings = {number: token for token, number in old.vocabulary.items()}
    for new_id, old_id in enumerate(old_ids):
        now, before = spellings.get(new_id, ""), old_spellings.get(old_id, "")
        require(
            now.replace("▁<extra_id_", "<extra_id_") == before.replace("▁<extra_id_", "<extra_id_"),
            f"Token {new_id} of --tokenizer is {now!r}, but --keep-tokens {file} gives it the row of {before!r} "
            f"(id {old_id}). The two files do not belong together.",
        )
