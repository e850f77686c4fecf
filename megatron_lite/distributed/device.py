"""Setting up a rank's device, moving data to it, and measuring its memory."""

import ctypes
import os
import platform
import re
import resource
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from megatron_lite.errors import require
from megatron_lite.machine import usable_cores

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def require_devices(kind: str, local_ranks: int) -> None:
    require(
        kind == "cpu" or torch.cuda.device_count() >= local_ranks,
        f"This layout needs {local_ranks} GPUs on this machine, which has {torch.cuda.device_count()}. "
        "Choose a smaller layout, or rehearse it with --device cpu.",
    )


def claim_device(kind: str, local_rank: int, local_ranks: int) -> torch.device:
    if kind == "cuda":
        torch.cuda.set_device(local_rank)
        return torch.device("cuda", local_rank)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, usable_cores() // local_ranks))
    threadpool_limits(torch.get_num_threads(), "blas")
    keep_freed_memory()
    return torch.device("cpu")


def keep_freed_memory() -> None:
    """By default glibc hands each large tensor back to the kernel, and page faults then take a third of a step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Only a copy from pinned memory leaves the host free to run ahead."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def peak_memory_mib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    # On Linux, getrusage would also count the program that started this one.
    status = Path("/proc/self/status")
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return int(peak[1]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if platform.system() == "Darwin" else 2**10)
