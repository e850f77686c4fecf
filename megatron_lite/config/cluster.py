"""The machines that a job is planned for."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from typing import Any

from megatron_lite.config.layout import ComputeConfig
from megatron_lite.config.options import OptionGroup, option
from megatron_lite.utils.errors import require
from megatron_lite.utils.gpus import CPU, GPUS, GpuSpec, gpu_key
from megatron_lite.utils.machine import Machine


@dataclass(frozen=True, kw_only=True)
class ClusterConfig(OptionGroup):
    """Cluster (for the planner, --layout auto and --dry-run)."""

    layout: str | None = option(
        None,
        "At each start, the planner chooses the layout, micro-batch and recomputation flags that are not given.",
        choices=("auto",),
    )
    dry_run: bool = option(
        False, "Rehearse the job without a GPU, ranks or weights, and report its memory, FLOPs and traffic."
    )
    gpus: int = option(
        MISSING,
        "The number of GPUs in the job. Default: the launcher's ranks, or else what the layout needs, or for --layout "
        "auto this machine's GPUs.",
        aliases=("world_size",),
        at_least=1,
    )
    gpus_per_node: int = option(
        8, "The number of GPUs in each machine. --layout auto takes it from the launcher.", at_least=1
    )
    gpu: str = option(
        "h100", "The kind of GPU, or cpu for CPU ranks. --layout auto takes it from the device.", choices=(*GPUS, "cpu")
    )
    gpu_memory_gib: float | None = option(None, "The memory of each GPU, in GiB. Default: that of --gpu.", above=0)
    network_gbps: float = option(
        400.0, "Each GPU's bandwidth to other machines, in Gbit/s. CPU ranks all share one such link.", above=0
    )
    efficiency: float = option(
        0.62, "The fraction of the GPU's peak FLOP/s that a layer with large matmuls reaches.", above=0
    )
    top: int = option(8, "The number of layouts that the planner lists.", at_least=1)
    timeline: str | None = option(None, "Draw the best layout's schedule into this SVG file.")

    @property
    def is_cpu(self) -> bool:
        return self.gpu == "cpu"

    @property
    def gpu_spec(self) -> GpuSpec:
        return CPU if self.is_cpu else GPUS[self.gpu]

    def why_unsupported(self, compute: ComputeConfig) -> str | None:
        """Returns why these GPUs cannot train in the job's precision, or None if they can."""
        if compute.fp8_format and not self.gpu_spec.has_fp8:
            return f"The {self.gpu} has no FP8 matmuls, so leave out --fp8-format."
        if compute.precision == "bf16" and not self.gpu_spec.has_bf16:
            return f"The {self.gpu} cannot train in bf16, the default on a GPU. Give --fp16 or --fp32."
        return None

    @property
    def memory_bytes(self) -> float:
        return (self.gpu_memory_gib or self.gpu_spec.memory_gib) * 2**30


def options_from_machine(
    machine: Machine, device: str | None, given: Mapping[str, Any], shares_gpus: bool
) -> dict[str, Any]:
    """Returns the cluster options that describe machines like this one. What it does not say is left out."""
    card, memory = given.get("gpu"), None
    if device == "cuda":
        card, memory = card or gpu_key(machine.gpu_name), machine.gpu_memory_gib
        if memory and card in GPUS and "gpu" in given:  # which may name the smallest of unlike cards
            memory = min(memory, GPUS[card].memory_gib)
        if memory and machine.ranks and shares_gpus:
            memory /= math.ceil(machine.ranks / machine.gpus)
        require(
            card or not machine.gpu_name,
            f"--layout auto does not know the card '{machine.gpu_name}'. Name the most similar one with --gpu: "
            f"{', '.join(GPUS)}.",
        )
    elif card in (None, "cpu"):
        card = "cpu"
        if machine.host_memory_gib and machine.ranks:
            memory = machine.host_memory_gib / machine.ranks
    found = {"gpus_per_node": machine.ranks, "gpu": card, "gpu_memory_gib": memory}
    return {name: value for name, value in found.items() if value}
