"""Joining pairs of token files into one."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from megatron_lite.data.dataset_writer import DatasetWriter, explain_write_errors
from megatron_lite.data.indexed_dataset import IndexedDataset
from megatron_lite.data.loss_mask import open_loss_mask
from megatron_lite.config.data import MASK_SUFFIX
from megatron_lite.data.sidecar import Sidecar, compare_tokenizers, read_sidecar
from megatron_lite.errors import UserError, require

_ANY_ID = 1 << 31


def merge(prefixes: Sequence[str], output_prefix: str, notify: Callable[[str], object] = lambda notice: None) -> None:
    """The result is uint16 if every input fits that type, and int32 otherwise."""
    corpora = [IndexedDataset(prefix) for prefix in prefixes]
    sidecar, boundaries = _common_sidecar(prefixes, notify), _joined_boundaries(corpora)
    masks = [mask.prefix for corpus in corpora if (mask := open_loss_mask(corpus)) is not None]
    if masks:
        require(len(masks) == len(corpora), f"Only some inputs have a loss mask, such as {masks[0]}. Blend them instead.")
        merge(masks, output_prefix + MASK_SUFFIX)
    narrow = all(np.can_cast(corpus.tokens.dtype, np.uint16) for corpus in corpora)
    if len(types := sorted({corpus.tokens.dtype.name for corpus in corpora})) > 1:
        notify(f"The inputs hold {' and '.join(types)} tokens. The result holds {'uint16' if narrow else 'int32'}.")
    with explain_write_errors(output_prefix), DatasetWriter(output_prefix, _ANY_ID, narrow) as writer:
        builder = writer.start()
        for corpus in corpora:
            builder.add_lengths(corpus.lengths)
            try:
                for chunk in corpus.token_chunks():
                    builder.add_tokens(chunk)
            except ValueError as error:
                raise UserError(f"{corpus.bin_path} is corrupt: {error}. Copy it again.") from None
        writer.finish(sidecar, boundaries)
        writer.publish()


def _joined_boundaries(corpora: Sequence[IndexedDataset]) -> np.ndarray:
    firsts = np.cumsum([0, *map(len, corpora)])
    return np.concatenate([[0], *(each.boundaries()[1:] + first for each, first in zip(corpora, firsts, strict=False))])


def _common_sidecar(prefixes: Sequence[str], notify: Callable[[str], object]) -> Sidecar | None:
    """Says only what is true of every input."""
    sidecars = {prefix: read_sidecar(prefix) for prefix in prefixes}
    differences = compare_tokenizers(sidecars)
    for notice in differences:
        notify(notice)
    known = [sidecar for sidecar in sidecars.values() if sidecar]
    if len(known) < len(sidecars) or differences:
        if known:
            notify("The result does not record its tokenizer, as the inputs do not all record the same one.")
        return None
    if len({sidecar.eod_id for sidecar in known}) > 1:
        notify("The documents of the inputs do not all end with the same EOD token.")
        return replace(known[0], eod_id=None)
    return known[0]
