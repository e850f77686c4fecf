"""Setting up a rank's device, moving data to it, and measuring its memory."""

import ctypes
import mmap
import os
import platform
import re
import resource
import weakref
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from megatron_lite.utils.errors import require
from megatron_lite.utils.machine import Machine, usable_cores

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def require_devices(device_type: str, local_ranks: int, shares_gpus: bool = False) -> None:
    needed = 1 if shares_gpus else local_ranks
    require(
        device_type == "cpu" or torch.cuda.device_count() >= needed,
        f"This layout needs {needed} GPUs on this machine, which has {torch.cuda.device_count()}. "
        "Choose a smaller layout, or rehearse it with --device cpu or --dry-run.",
    )


def describe_machine(local_ranks: int | None = None) -> Machine:
    """Describes this machine, on which a launcher has started `local_ranks` ranks."""
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    if not torch.cuda.is_available():
        return Machine(local_ranks, host_memory)
    card = torch.cuda.get_device_properties(0)
    return Machine(local_ranks, host_memory, torch.cuda.device_count(), card.name, card.total_memory / 2**30)


def claim_device(device_type: str, local_rank: int, local_ranks: int) -> torch.device:
    """Sets up this rank's threads and allocator, and returns its device."""
    # torchrun sets one thread unless the user has chosen, which would leave an offloaded optimizer a single core.
    is_torchrun_default = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    if "OMP_NUM_THREADS" not in os.environ or (device_type == "cuda" and is_torchrun_default):
        torch.set_num_threads(max(1, usable_cores() // local_ranks))
    if device_type == "cpu":
        threadpool_limits(torch.get_num_threads(), "blas")
        keep_freed_memory()
        return torch.device("cpu")
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & set(os.environ):
        # Segments that can grow do not fragment when shapes vary, or when ZeRO frees and gathers buckets.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def use_device(device: torch.device) -> None:
    """Sets a new thread's GPU. It would otherwise be the first, on which every rank would then open a context."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def compute_capability(device: torch.device) -> int:
    """Returns a GPU's major version. A rehearsal's meta device takes the branches of an H100."""
    return 9 if device.type == "meta" else torch.cuda.get_device_properties(device).major


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory.

    By default it hands each large tensor back to the kernel, and page faults then take a third of a step.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copies an array to the device through pinned memory, as only that leaves the host free to run ahead."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def host_zeros(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a long-lived host buffer that `device` can copy to and from without blocking the host."""
    if device.type == "cpu" or count == 0:
        return torch.zeros(count, dtype=dtype)
    if device.type == "meta":
        return torch.zeros(count, dtype=dtype).pin_memory()
    # PyTorch's own pinned allocator rounds up to a power of two, so we pin pages of our own.
    pages = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    tensor = torch.frombuffer(pages, dtype=dtype)
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)))
    weakref.finalize(tensor.untyped_storage(), _unpin, tensor.data_ptr(), pages, device).atexit = False
    return tensor


def _unpin(address: int, pages: mmap.mmap, device: torch.device) -> None:
    """Unpins a host buffer. It takes `pages` so that they stay mapped meanwhile, as a copy may still be using them."""
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)


def peak_memory_mib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    # On Linux, getrusage would also count the program that started this one.
    status = Path("/proc/self/status")
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return int(peak[1]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if platform.system() == "Darwin" else 2**10)
