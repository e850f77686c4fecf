"""The buffers that checkpoints hold, such as a router's bias. They are too small to shard."""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from megatron_lite.sharding.parameters import Slice, TensorSource, declared_buffers


class SavedBuffers:
    def __init__(self, blocks: Iterable[nn.Module], is_first_replica: bool) -> None:
        self._declared = [each for block in blocks for each in declared_buffers(block)]
        self._is_first_replica = is_first_replica

    def load(self, state_name: str, source: TensorSource) -> None:
        for part, values in self._of_state(state_name):
            source.read_into(values, part)

    def pieces(self, state_name: str) -> Iterator[tuple[Slice, Tensor]]:
        """Yields the buffers on the one rank of the stage that saves them."""
        if self._is_first_replica:
            yield from self._of_state(state_name)

    def _of_state(self, state_name: str) -> Iterator[tuple[Slice, Tensor]]:
        for module, attribute, buffer in self._declared:
            if buffer.state_name == state_name:
                yield buffer.tensor.whole(), getattr(module, attribute)
