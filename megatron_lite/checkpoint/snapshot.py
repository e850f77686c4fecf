"""The copy in host memory from which a save in the background is written."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from megatron_lite.distributed.device import host_zeros


class Snapshot:
    """Weights and optimizer state change only in an update, so they are copied beside the next forward and backward."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffer: Tensor | None = None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._is_idle = threading.Event()
        self._is_idle.set()

    def reserve(self, elements: int) -> Tensor:
        if self._buffer is None:
            self._buffer = host_zeros(elements, torch.float32, self._device)
        return self._buffer

    def start(self, values: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Returns the function with which another thread copies the values, as the current stream leaves them."""
        self._is_idle.clear()
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        sources = list(values)

        def copy() -> list[Tensor]:
            try:
                return self._copy(sources)
            finally:
                sources.clear()  # some were made for this save alone
                self._is_idle.set()

        return copy

    def wait(self) -> None:
        """Returns once the values may change."""
        self._is_idle.wait()

    def _copy(self, values: Sequence[Tensor]) -> list[Tensor]:
        sizes = [tensor.numel() for tensor in values]
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            copies = list(self.reserve(sum(sizes)).split(sizes)) if sizes else []
            for copy, tensor in zip(copies, values, strict=True):
                copy.copy_(tensor.detach().view(-1), non_blocking=True)
        if self._stream:
            self._stream.synchronize()
        return copies
