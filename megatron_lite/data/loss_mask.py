"""The loss mask that may lie beside a corpus. It is a corpus itself, with the same documents, of 0 and 1."""

import os

import numpy as np

from megatron_lite.config.data import MASK_SUFFIX
from megatron_lite.data.indexed_dataset import IndexedDataset
from megatron_lite.data.sidecar import read_sidecar
from megatron_lite.errors import require


def open_loss_mask(corpus: IndexedDataset) -> IndexedDataset | None:
    """The sidecar decides if there is one, so that neither a lost mask nor a stale one goes unnoticed."""
    prefix, sidecar = corpus.prefix + MASK_SUFFIX, read_sidecar(corpus.prefix)
    if not (sidecar.has_loss_mask if sidecar else os.path.exists(f"{prefix}.idx")):
        return None
    mask = IndexedDataset(prefix)
    require(
        np.array_equal(mask.lengths, corpus.lengths),
        f"{mask.idx_path} is the loss mask of other documents than {corpus.idx_path}'s. Preprocess the text again.",
    )
    return mask
