"""A seeded shuffle that gives the same order in every release."""

from megatron_lite.data import _native
from megatron_lite.utils.seeds import derive_seed


def shuffled_indices(count: int, *seed: int | str) -> list[int]:
    return _native.shuffled_range(0, count, derive_seed(*seed)).tolist()
