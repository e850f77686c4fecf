"""A file whose holder shows that it is alive by touching it. Unlike a lock, it works on every file system."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

_RENEWAL_SECONDS = 1.0


class Lease:
    """Touches the file from a thread until it is released."""

    def __init__(self, path: Path) -> None:
        self._is_released = threading.Event()
        threading.Thread(target=self._renew, args=(path,), name="lease", daemon=True).start()

    def release(self) -> None:
        self._is_released.set()

    def _renew(self, path: Path) -> None:
        while not self._is_released.wait(_RENEWAL_SECONDS):
            with suppress(OSError):
                os.utime(path)


class LeaseWatcher:
    """Times how long a lease goes without renewal, by this machine's clock alone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._touched_at: int | None = None
        self._noticed_at = time.monotonic()

    def idle_seconds(self) -> float:
        """Looks at the file, and returns the time since it was last seen to change."""
        touched_at = None
        with suppress(OSError), self.path.open("rb") as file:  # on NFS, only opening gives fresh attributes
            touched_at = os.fstat(file.fileno()).st_mtime_ns
        if touched_at != self._touched_at:
            self._touched_at, self._noticed_at = touched_at, time.monotonic()
        return time.monotonic() - self._noticed_at
