"""Keeping apart the documents that share a sample. As in Megatron, a document ends with its EOD token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from megatron_lite.config.data import DataConfig
from megatron_lite.data.indexed.dataset import find_prefix
from megatron_lite.data.indexed.meta import DatasetMeta, read_meta
from megatron_lite.data.samples import IGNORED_LABEL, Samples
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.utils.errors import require


@dataclass(frozen=True)
class DocumentMaskDataset:
    """Adds what the EOD flags ask for to other samples: document numbers, positions and masked labels."""

    samples: Samples
    config: DataConfig

    @property
    def per_epoch(self) -> int | None:
        return self.samples.per_epoch

    def batch(self, positions: Sequence[int]) -> dict[str, np.ndarray]:
        batch = self.samples.batch(positions)
        is_end = batch["tokens"] == self.config.eod_id
        is_start = np.zeros_like(is_end)
        is_start[:, 1:] = is_end[:, :-1]
        if self.config.eod_mask_loss:
            batch["labels"][is_end] = IGNORED_LABEL
        if self.config.reset_attention_mask:
            batch["documents"] = is_start.cumsum(axis=1, dtype=np.int64)
        if self.config.reset_position_ids:
            columns = np.arange(is_end.shape[1], dtype=np.int64)
            batch["positions"] = columns - np.maximum.accumulate(columns * is_start, axis=1)
        return batch


def with_eod(config: DataConfig, tokenizer: Tokenizer | None) -> DataConfig:
    """Fills in `eod_id` if a flag needs it: from the corpora's metadata, or else from the tokenizer."""
    if not config.eod_flags or config.eod_id is not None:
        return config
    metas = {prefix: read_meta(find_prefix(prefix, flag)) for flag, prefix in config.prefixes()}
    found = {meta.eod_id: prefix for prefix, meta in metas.items() if meta and meta.eod_id is not None}
    require(
        len(found) <= 1,
        f"{config.eod_flags[0]} needs one EOD token, but the documents end with "
        f"{' and '.join(f'{eod_id} in {prefix}' for eod_id, prefix in found.items())}. Choose with --eod-id.",
    )
    eod_id = next(iter(found), tokenizer.eos_id if tokenizer else None)
    require(
        eod_id is not None,
        f"{config.eod_flags[0]} needs to know the token that ends a document, and the data does not say. "
        "Give --eod-id N or a --tokenizer that has an EOS token, or preprocess the text with --append-eod.",
    )
    return replace(config, eod_id=eod_id)


def check_eod(config: DataConfig, vocab_size: int, metas: Mapping[str, DatasetMeta | None]) -> list[str]:
    """Checks the EOD token against the vocabulary and the corpora, and returns notices."""
    if config.eod_id is None:
        return []
    if not config.eod_flags:
        return ["--eod-id has no effect without --reset-attention-mask, --reset-position-ids or --eod-mask-loss."]
    require(
        config.eod_id < vocab_size,
        f"The EOD token is {config.eod_id}, but the model's vocabulary size is {vocab_size}. Check --eod-id.",
    )
    unended = [prefix for prefix, meta in metas.items() if meta and meta.eod_id != config.eod_id]
    if not unended:
        return []
    others = f" and {len(unended) - 1:,} more" if len(unended) > 1 else ""
    return [
        f"The documents of {unended[0]}{others} were not ended with the EOD token {config.eod_id}, so "
        f"{config.eod_flags[0]} will not find their ends. See --append-eod and --eod-id."
    ]
