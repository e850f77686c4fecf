"""Joining pairs of token files into one."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from megatron_lite.config.data import MASK_SUFFIX
from megatron_lite.data.indexed.dataset import IndexedDataset
from megatron_lite.data.indexed.meta import DatasetMeta, compare_tokenizers, read_meta
from megatron_lite.data.indexed.writer import DatasetWriter, explain_write_errors
from megatron_lite.data.pretrain.sources import open_loss_mask
from megatron_lite.utils.console import Notify
from megatron_lite.utils.errors import UserError, require

_ANY_ID = 1 << 31


def merge(prefixes: Sequence[str], output_prefix: str, notify: Notify = lambda notice: None) -> None:
    """Joins corpora into one, whose tokens are uint16 if every input fits that type, and int32 otherwise."""
    corpora = [IndexedDataset(prefix) for prefix in prefixes]
    meta = _common_meta(prefixes, notify)
    masks = [mask for mask in map(open_loss_mask, corpora) if mask]
    require(len(masks) in (0, len(corpora)), "Only some of the inputs have a loss mask. Blend them instead.")
    narrow = all(np.can_cast(corpus.tokens.dtype, np.uint16) for corpus in corpora)
    types = sorted({corpus.tokens.dtype.name for corpus in corpora})
    if len(types) > 1:
        notify(f"The inputs hold {' and '.join(types)} tokens. The result holds {'uint16' if narrow else 'int32'}.")
    with explain_write_errors(output_prefix), ExitStack() as stack:
        writers = []
        if masks:
            writers.append(stack.enter_context(DatasetWriter(output_prefix + MASK_SUFFIX, _ANY_ID, narrow)))
            _copy(masks, writers[-1], None)
        writers.append(stack.enter_context(DatasetWriter(output_prefix, _ANY_ID, narrow)))
        _copy(corpora, writers[-1], meta)
        for writer in writers:
            writer.publish()


def _copy(corpora: Sequence[IndexedDataset], writer: DatasetWriter, meta: DatasetMeta | None) -> None:
    builder = writer.start()
    boundaries = _joined_boundaries(corpora)
    for corpus in corpora:
        builder.add_lengths(corpus.lengths)
        try:
            for chunk in corpus.token_chunks():
                builder.add_tokens(chunk)
        except ValueError as error:
            raise UserError(f"{corpus.bin_path} is corrupt: {error}. Copy it again.") from None
    writer.finish(meta, boundaries)


def _joined_boundaries(corpora: Sequence[IndexedDataset]) -> np.ndarray:
    firsts = np.cumsum([0, *map(len, corpora)])
    return np.concatenate([[0], *(each.boundaries()[1:] + first for each, first in zip(corpora, firsts, strict=False))])


def _common_meta(prefixes: Sequence[str], notify: Notify) -> DatasetMeta | None:
    """Returns metadata that says only what is true of every input, or None if their tokenizers may differ."""
    metas = {prefix: read_meta(prefix) for prefix in prefixes}
    differences = compare_tokenizers(metas)
    for notice in differences:
        notify(notice)
    known = [meta for meta in metas.values() if meta]
    if len(known) < len(metas) or differences:
        if known:
            notify("The result does not record its tokenizer, as the inputs do not all record the same one.")
        return None
    if len({meta.eod_id for meta in known}) > 1:
        notify("The documents of the inputs do not all end with the same EOD token.")
        return replace(known[0], eod_id=None)
    return known[0]
