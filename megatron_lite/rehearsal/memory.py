"""The bytes of all tensors that are alive on the rehearsed device."""

import weakref

from torch import Tensor, UntypedStorage


class LiveMemory:
    def __init__(self) -> None:
        self._sizes: weakref.WeakKeyDictionary[UntypedStorage, list[int]] = weakref.WeakKeyDictionary()
        self._resized: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._total = 0

    def add(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in self._sizes:
            size = [storage.nbytes()]  # a list, so that the finalizer sees when `find_resized` has zeroed it
            self._sizes[storage] = size
            self._total += size[0]
            weakref.finalize(storage, self._remove, size).atexit = False

    def find_resized(self) -> None:
        """Finds the storages whose size has changed, which `total` measures anew from then on.

        ZeRO-3 frees and regrows storages without any operator.
        """
        for storage, size in list(self._sizes.items()):
            if storage.nbytes() != size[0]:
                self._resized.add(storage)
                self._remove(size)

    def total(self) -> int:
        return self._total + sum(storage.nbytes() for storage in self._resized)

    def _remove(self, size: list[int]) -> None:
        self._total -= size[0]
        size[0] = 0
