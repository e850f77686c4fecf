"""A rank's part of each sample in a micro-batch."""

from collections.abc import Mapping

import numpy as np

from megatron_lite.context_parallel.tiles import held_chunks, padded_length
from megatron_lite.data.samples import IGNORED_LABEL
from megatron_lite.distributed.groups import Group


def own_tokens(arrays: Mapping[str, np.ndarray], ring: Group) -> dict[str, np.ndarray]:
    """Adds "places", each token's index in its sample, and "positions" for the rotations. "documents" stays whole.

    Padding goes at the end, without labels, where no real token can see it.
    """
    if ring.size == 1:
        return dict(arrays)
    samples, length = arrays["tokens"].shape
    padded = padded_length(length, ring.size)
    places = np.concatenate(
        [np.arange(chunk.start, chunk.stop) for chunk in held_chunks(padded, ring.size, ring.index)]
    )
    whole = {"positions": np.broadcast_to(np.arange(length), (samples, length)), **arrays}
    own = {name: np.ascontiguousarray(array[:, places.clip(max=length - 1)]) for name, array in whole.items()}
    own["labels"][:, places >= length] = IGNORED_LABEL
    if "documents" in arrays:
        own["documents"] = np.pad(arrays["documents"], ((0, 0), (0, padded - length)), mode="edge")
    return own | {"places": places}
