"""The machines that a job is planned for."""

from dataclasses import MISSING, dataclass

from megatron_lite.config.options import OptionGroup, option
from megatron_lite.utils.gpus import GPUS, GpuSpec


@dataclass(frozen=True, kw_only=True)
class ClusterConfig(OptionGroup):
    """Cluster (for the planner and --dry-run)."""

    dry_run: bool = option(
        False, "Rehearse the job without a GPU, ranks or weights, and report its memory, FLOPs and traffic."
    )
    gpus: int = option(
        MISSING,
        "GPUs in all. Default for --dry-run: those of the launcher or the layout.",
        aliases=("world_size",),
        at_least=1,
    )
    gpus_per_node: int = option(8, "GPUs in each machine.", at_least=1)
    gpu: str = option("h100", "The card.", choices=tuple(GPUS))
    gpu_memory_gib: float | None = option(None, "Default: the card's.", above=0)
    network_gbps: float = option(400.0, "Gbit/s between machines, for each GPU.", above=0)
    efficiency: float = option(0.62, "The share of the card's peak that a layer with large matmuls reaches.", above=0)
    top: int = option(8, "Layouts to show.", at_least=1)
    timeline: str | None = option(None, "Draw the best layout's schedule into this SVG file.")

    @property
    def gpu_spec(self) -> GpuSpec:
        return GPUS[self.gpu]

    @property
    def memory_bytes(self) -> float:
        return (self.gpu_memory_gib or self.gpu_spec.memory_gib) * 2**30

    def bandwidth(self, span: int) -> float:
        """Bytes/s in each direction, for a group whose members lie within runs of `span` consecutive ranks."""
        is_local = self.gpus <= self.gpus_per_node or self.gpus_per_node % span == 0
        return (
            self.gpu_spec.link_bandwidth if is_local else min(self.gpu_spec.link_bandwidth, self.network_gbps * 1e9 / 8)
        )
