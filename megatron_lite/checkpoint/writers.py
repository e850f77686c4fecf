"""What the ranks that save tell rank 0: once, the pieces that each holds, and for each save, that it has written them.

They meet through the store, so a save in the background needs no collective and makes no file of its own for it.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist

from megatron_lite.checkpoint.piece_table import ELEMENT_BYTES, Manifest
from megatron_lite.checkpoint.stored_model import Extent
from megatron_lite.distributed.mesh import World
from megatron_lite.sharding.parameters import Slice

MOST_FILES = 1024  # in a larger world, neighbouring ranks share a file
_ALIGNMENT = 4 << 20  # of their extents, so that no two machines write to one page or one stripe
_PIECES_AT_A_TIME = 10_000  # the store takes no message above 8 MiB


class Writers:
    """One rank's side of that exchange. `job` names this launch, as the store may outlive it."""

    def __init__(self, world: World, job: str) -> None:
        self._rank, self._ranks = world.rank, world.group.size
        self._store: Any = dist.PrefixStore(f"save/{job}", world.store or dist.HashStore())  # its stub lacks append
        self._ranks_per_file = math.ceil(self._ranks / MOST_FILES)

    def join(self, parts: Sequence[tuple[str, Slice]]) -> Manifest:
        """Takes room in this rank's file for its parts, in every save to come."""
        file = self._rank // self._ranks_per_file
        room = math.ceil(byte_count(parts) / _ALIGNMENT) * _ALIGNMENT
        manifest = Manifest.of(parts, file, offset=self._store.add(f"size/{file}", room) - room)
        offset = manifest.offset
        for start in range(0, len(parts), _PIECES_AT_A_TIME):
            some = parts[start : start + _PIECES_AT_A_TIME]
            self._store.append(f"manifests/{file}", json.dumps(Manifest.of(some, file, offset)) + "\n")
            offset += byte_count(some)
        self._store.add("joined", 1)
        return manifest

    def count_joined(self) -> int:
        return self._store.add("joined", 0)

    def take_manifests(self) -> Iterator[Manifest]:
        for file in range(math.ceil(self._ranks / self._ranks_per_file)):
            yield from (Manifest(*json.loads(line)) for line in self._lines(f"manifests/{file}"))
            self._store.delete_key(f"manifests/{file}")

    def report(self, step: int, extent: Extent | None) -> None:
        """Says that this rank's extent is on the disk. A rank without pieces has none."""
        self._store.append(f"extents/{step}", json.dumps([self._rank, extent]) + "\n")
        self._store.add(f"reported/{step}", 1)

    def count_reported(self, step: int) -> int:
        return self._store.add(f"reported/{step}", 0)

    def unreported(self, step: int) -> set[int]:
        """Returns the ranks that have yet to write their part of that step."""
        reported = {json.loads(line)[0] for line in self._lines(f"extents/{step}")}
        return set(range(self._ranks)) - reported

    def extents(self, step: int) -> list[tuple[int, Extent]]:
        """Returns each extent with its file's number."""
        reports = map(json.loads, self._lines(f"extents/{step}"))
        return [(rank // self._ranks_per_file, Extent(*extent)) for rank, extent in reports if extent]

    def forget(self, step: int) -> None:
        for key in (f"extents/{step}", f"reported/{step}"):
            self._store.delete_key(key)

    def _lines(self, key: str) -> list[bytes]:
        return self._store.get(key).splitlines() if self._store.check([key]) else []


def byte_count(parts: Sequence[tuple[str, Slice]]) -> int:
    return ELEMENT_BYTES * sum(part.box.numel for _, part in parts)
