"""A rank's part of each sample in a micro-batch."""

from collections.abc import Mapping

import numpy as np

from megatron_lite.context_parallel.tiles import local_chunks, padded_length
from megatron_lite.data.samples import IGNORED_LABEL
from megatron_lite.distributed.mesh import Group


def local_cp_tokens(arrays: Mapping[str, np.ndarray], ring: Group) -> dict[str, np.ndarray]:
    """Takes this rank's tokens, and adds their "token_indices" and rotary "positions". "documents" stays whole.

    So do arrays of one dimension, which are about samples. Padding goes at the end, without labels, where no real
    token can see it.
    """
    if ring.size == 1:
        return dict(arrays)
    samples, length = arrays["tokens"].shape
    padded = padded_length(length, ring.size)
    token_indices = np.concatenate(
        [np.arange(chunk.start, chunk.stop) for chunk in local_chunks(padded, ring.size, ring.rank)]
    )
    whole = {"positions": np.broadcast_to(np.arange(length), (samples, length)), **arrays}
    columns = token_indices.clip(max=length - 1)
    local = {
        name: array if array.ndim == 1 else np.ascontiguousarray(array[:, columns]) for name, array in whole.items()
    }
    local["labels"][:, token_indices >= length] = IGNORED_LABEL
    if "is_real" in arrays:
        local["is_real"][:, token_indices >= length] = False
    if "documents" in arrays:
        local["documents"] = np.pad(arrays["documents"], ((0, 0), (0, padded - length)), mode="edge")
    return local | {"token_indices": token_indices}
