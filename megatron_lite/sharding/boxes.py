"""Rectangular parts of tensors."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Box:
    starts: tuple[int, ...]
    shape: tuple[int, ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def stops(self) -> tuple[int, ...]:
        return tuple(start + size for start, size in zip(self.starts, self.shape, strict=True))

    def narrow(self, dim: int, span: range) -> "Box":
        """Returns the part of this box that `span` selects along `dim`, counted from the box's own corner."""
        starts, shape = list(self.starts), list(self.shape)
        starts[dim] += span.start
        shape[dim] = len(span)
        return Box(tuple(starts), tuple(shape))

    def overlap(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.starts, other.starts))
        shape = tuple(stop - start for start, stop in zip(starts, map(min, self.stops, other.stops), strict=True))
        return Box(starts, shape) if all(size > 0 for size in shape) else None

    def is_tiled_by(self, parts: Sequence["Box"]) -> bool:
        """Returns whether each element lies in exactly one part."""
        if list(parts) == [self]:
            return True
        corners = np.array([(part.starts, part.shape) for part in parts], np.int64).reshape(-1, 2, len(self.shape))
        return is_tiled(self.shape, corners[:, 0] - self.starts, corners[:, 1])

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Returns the index that selects this box from a tensor that holds `outer`."""
        corners = zip(self.starts, self.stops, outer.starts, strict=True)
        return tuple(slice(start - origin, stop - origin) for start, stop, origin in corners)

    def flat_range(self, start: int, stop: int, dim: int = 0) -> Iterator["Box"]:
        """Yields this box's elements `start` to `stop`, in row-major order, as boxes. A matrix gives at most three."""
        row = math.prod(self.shape[dim + 1 :])
        while start < stop:
            index, offset = divmod(start, row)
            if offset == 0 and stop - start >= row:
                rows = (stop - start) // row
                yield self.narrow(dim, range(index, index + rows))
                start += rows * row
            else:
                count = min(stop - start, row - offset)
                yield from self.narrow(dim, range(index, index + 1)).flat_range(offset, offset + count, dim + 1)
                start += count


def is_tiled(shape: Sequence[int], starts: np.ndarray, shapes: np.ndarray) -> bool:
    """Returns whether boxes, given as [boxes, dimensions], hold each element of a tensor exactly once.

    If so, their signed corners add up to the tensor's own.
    """
    if (starts < 0).any() or (shapes < 0).any() or (starts + shapes > shape).any():
        return False
    starts, shapes = np.vstack([starts, np.zeros(len(shape), np.int64)]), np.vstack([shapes, shape])
    signs = np.append(np.ones(len(starts) - 1), -1)
    # Along each dimension, a corner lies at the start and counts +1, or at the stop and counts -1.
    is_stop = np.array(list(itertools.product((0, 1), repeat=len(shape))))[:, None]  # [corners, 1, dimensions]
    corners = (starts + is_stop * shapes).reshape(-1, len(shape))
    _, places = np.unique(np.ravel_multi_index(tuple(corners.T), np.add(shape, 1).tolist()), return_inverse=True)
    return not np.bincount(places, weights=((-1) ** is_stop.sum(2) * signs).ravel()).any()
