"""The run of a bucket that one rank updates. Every engine describes its fp32 state in these."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from megatron_lite.tensor_parallel.sharding import Slice, TensorSource
from megatron_lite.zero.grouping import BucketPlan


@dataclass
class Shard:
    plan: BucketPlan
    owned: range  # the elements of the bucket that `master` and `grad` hold
    unique: range  # those that this rank answers for in the gradient norm and in checkpoints; no other rank does
    master: Tensor
    grad: Tensor
    weights: Tensor | None = None  # the masters in the compute precision, where the optimizer is to write them

    def unique_part(self, flat: Tensor) -> Tensor:
        """`flat` is laid out like `master`."""
        return flat[self.unique.start - self.owned.start : self.unique.stop - self.owned.start]

    def fill(self, flat: Tensor, source: TensorSource) -> None:
        for part, view in self.pieces(flat, self.owned):
            source.read_into(view, part)

    def pieces(self, flat: Tensor, span: range) -> Iterator[tuple[Slice, Tensor]]:
        """Views of `flat`, each with the slice of a logical tensor that it holds."""
        for part, position in self.plan.slices(span):
            start = position - self.owned.start
            yield part, flat[start : start + part.box.numel].view(part.box.shape)
