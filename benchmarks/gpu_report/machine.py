"""Prints the hardware and software that a report's figures belong to."""

import importlib.metadata
import os
import platform
import shutil
import subprocess

import torch

from megatron_lite.utils.machine import usable_cores

_PACKAGES = ("triton", "transformers", "deepspeed", "bitsandbytes", "apex")
_VARIABLES = ("CUDA_", "NCCL_", "PYTORCH_", "TORCH", "OMP_")
_COMMANDS = ("git describe --always --dirty", "nvidia-smi", "nvidia-smi topo -m")


def main() -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    print(f"Host: {platform.platform()}, {usable_cores()} cores, {memory:.0f} GiB")
    print(f"Python: {platform.python_version()}\ntorch: {torch.__version__}")
    for package in _PACKAGES:
        print(f"{package}: {_version(package)}")
    if torch.cuda.is_available():
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        print(f"CUDA: {torch.version.cuda}\ncuDNN: {torch.backends.cudnn.version()}\nNCCL: {nccl}")
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        print(f"GPU {index}: {card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB")
    for name in sorted(os.environ):
        if name.startswith(_VARIABLES):
            print(f"{name}={os.environ[name]}")
    for command in _COMMANDS:
        if shutil.which(command.split()[0]):
            print(f"\n$ {command}", flush=True)
            subprocess.run(command.split())


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


if __name__ == "__main__":
    main()
