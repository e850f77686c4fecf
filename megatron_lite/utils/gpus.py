"""The makers' figures for common GPUs, and measured ones for a CPU core."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuSpec:
    reported_as: tuple[str, ...]  # words that are all in the driver's name for it
    flops: float  # dense bf16 or fp16, with fp32 accumulation
    memory_gib: float  # as the driver reports it
    memory_bandwidth: float  # bytes/s
    link_bandwidth: float  # bytes/s in each direction, to the other GPUs of its machine
    has_fp8: bool = True  # whose matmuls have twice the rate
    has_bf16: bool = True


# The first match counts, so variants come before their base model.
GPUS = {
    "b200": GpuSpec(("B200",), 2250e12, 179, 8e12, 900e9),
    "h200-nvl": GpuSpec(("H200", "NVL"), 835e12, 140, 4.8e12, 64e9),
    "h200": GpuSpec(("H200",), 989e12, 140, 4.8e12, 450e9),
    "h100-nvl": GpuSpec(("H100", "NVL"), 835e12, 93, 3.9e12, 64e9),
    "h100-pcie": GpuSpec(("H100", "PCIe"), 756e12, 79, 2e12, 64e9),
    "h100": GpuSpec(("H100",), 989e12, 79, 3.35e12, 450e9),
    "a100-40gb": GpuSpec(("A100", "40GB"), 312e12, 39, 1.555e12, 300e9, has_fp8=False),
    "a100": GpuSpec(("A100",), 312e12, 79, 2.039e12, 300e9, has_fp8=False),
    "l40s": GpuSpec(("L40S",), 362e12, 44, 0.864e12, 32e9),
    "rtx-4090": GpuSpec(("RTX", "4090"), 165e12, 23, 1.008e12, 32e9),
    "v100": GpuSpec(("V100", "SXM2"), 125e12, 31, 0.9e12, 150e9, has_fp8=False, has_bf16=False),
}

# One core of the EPYC in docs/performance.md, in fp32. Its link is gloo on loopback, which all ranks share.
CPU = GpuSpec((), 185e9, 4, 10e9, 0.6e9)


def gpu_key(driver_name: str) -> str | None:
    """Returns what --gpu calls the card that the driver reports under this name."""
    words = driver_name.replace("-", " ").split()
    return next((key for key, spec in GPUS.items() if set(spec.reported_as) <= set(words)), None)


def gpu_named(driver_name: str) -> GpuSpec | None:
    return GPUS.get(gpu_key(driver_name) or "")
