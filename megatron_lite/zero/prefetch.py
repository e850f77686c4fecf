"""Gathers the weights that ZeRO-3 shards ahead of the blocks that need them, and frees them afterwards."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from megatron_lite.zero.bucket import Bucket


class Prefetcher:
    """Looks ahead across micro-batches and pipeline stages, from the order of all passes in a step.

    As many weights are whole as fit in twice the largest block's. Small layers are then gathered several at a time
    while a large head computes, and weights that are soon needed again are kept.
    """

    def __init__(self, buckets_of: Mapping[int, Sequence[Bucket]]) -> None:
        self._needs: dict[tuple[int, bool], list[Bucket]] = {}
        for block, buckets in buckets_of.items():
            self._needs[block, False] = list(buckets)
            self._needs[block, True] = [bucket for bucket in buckets if bucket.plan.is_read_in_backward]
        sharded = [[bucket for bucket in buckets if bucket.zero_stage == 3] for buckets in buckets_of.values()]
        self._budget = 2 * max(map(_size, sharded), default=0)
        self._sharded_count = len({bucket for buckets in sharded for bucket in buckets})
        self._coming: deque[tuple[int, bool]] = deque()

    def expect(self, passes: Iterable[tuple[int, bool]]) -> None:
        """Takes the coming passes, each a block and whether it runs backward. `running` must follow this order."""
        self._coming = deque(passes)

    @contextmanager
    def running(self, block: int, backward: bool) -> Iterator[None]:
        assert self._coming[0] == (block, backward)
        needed = self._needs.get((block, backward), [])
        for bucket in (*needed, *self._window()):
            bucket.prefetch()
        for bucket in needed:
            bucket.wait_for_weights()
        yield
        self._coming.popleft()
        kept = self._window()
        for bucket in needed:
            if bucket not in kept:
                bucket.release()

    def _window(self) -> list[Bucket]:
        """Returns the sharded buckets of as many coming passes as the budget allows, in the order of their use."""
        window: list[Bucket] = []
        for coming in self._coming:
            new = [bucket for bucket in self._needs.get(coming, ()) if bucket.zero_stage == 3 and bucket not in window]
            if len(window) == self._sharded_count or _size(window) + _size(new) > self._budget:
                break
            window += new
        return window


def _size(buckets: Iterable[Bucket]) -> int:
    return sum(bucket.plan.nominal_size for bucket in buckets)
