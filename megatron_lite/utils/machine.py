"""What this machine offers: its processor, and the optional packages."""

import importlib.util
import os
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from megatron_lite.utils.errors import require

STARTED_AT = time.time()  # the package imports this first, so it is as near to the program's start as we can see


@dataclass(frozen=True)
class Machine:
    """The facts about a machine that --layout auto plans with. None of them is timed, so they never vary."""

    ranks: int | None = None  # that a launcher started on it
    host_memory_gib: float | None = None
    gpus: int = 0
    gpu_name: str = ""  # as the driver reports it
    gpu_memory_gib: float | None = None


def usable_cores() -> int:
    """Returns the number of cores that this process may use. A batch system may grant fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def has_amd_processor() -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and "AuthenticAMD" in description.read_text()


def require_extra(extra: str, module: str, needed_by: str, otherwise: str = "") -> None:
    require(
        importlib.util.find_spec(module),
        f"{needed_by} needs the {module} package: pip install 'megatron_lite[{extra}]'. {otherwise}".rstrip(),
    )
