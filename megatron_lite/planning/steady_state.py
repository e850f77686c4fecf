"""How few micro-batches stand for a whole step. Past a pipeline's warm-up, each adds the same time and no memory."""

from collections import Counter
from functools import lru_cache

from megatron_lite.pipeline.schedules import interleaved_rounds


@lru_cache(maxsize=1024)
def micro_batches_to_simulate(schedule: str, pp: int, micro_batches: int) -> int:
    """Returns enough for every rank to reach its steady state, in both time and memory."""
    if micro_batches < 4 * pp:
        return micro_batches
    if schedule != "interleaved":
        return 3 * pp
    # A rank holds parts of at most three rounds, so it takes three of each size that the real rounds have.
    rounds = Counter(map(len, interleaved_rounds(pp, micro_batches)))
    return sum(size * min(3, count) for size, count in rounds.items())


def micro_batches_to_rehearse(schedule: str, pp: int, micro_batches: int, rank: int) -> int:
    """Returns enough for one pipeline rank to reach its peak memory. They are fewer, as rehearsing one is slow."""
    if schedule == "1f1b":
        enough = pp - rank + 1
    elif schedule == "interleaved":
        enough = 2 * max(map(len, interleaved_rounds(pp, micro_batches)))
    else:
        enough = 2 * pp
    return min(micro_batches, enough)
