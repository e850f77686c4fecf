"""A cluster's interconnect: which links a transfer crosses, and for how long it occupies each.

A GPU has two links: NVLink or PCIe within its machine, and the network. CPU ranks all share a single link.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from megatron_lite.config.cluster import ClusterConfig


@dataclass(frozen=True)
class Interconnect:
    """Its methods return the seconds for which a byte that a rank sends occupies the local link and the network."""

    ranks: int
    per_node: int
    local_rate: float  # bytes/s
    network_rate: float
    is_shared: bool  # whether all ranks and both directions use one link
    latency: float  # of a collective or a send
    hop_latency: float  # for each member of a collective's ring
    cpu_seconds_per_byte: float  # that the sending rank's own processor spends, which nothing can hide

    def ring(self, members: int, stride: int) -> np.ndarray:
        """Rates a collective among every `stride`-th rank. It uses the network links of all members in a machine."""
        if self._is_local(members * stride):
            return self._seconds(local=1, network=0)
        neighbours = self._in_one_machine(members, stride)
        return self._seconds(local=1 - 1 / neighbours, network=1 / neighbours)

    def all_to_all(self, members: int, stride: int) -> np.ndarray:
        if self._is_local(members * stride):
            return self._seconds(local=1, network=0)
        local = (self._in_one_machine(members, stride) - 1) / max(1, members - 1)
        return self._seconds(local=local, network=1 - local)

    def sends(self, members: int, stride: int) -> np.ndarray:
        """Rates sends from each member to the next, of which the slowest sets the pace."""
        if self._is_local(members * stride):
            return self._seconds(local=1, network=0)
        return self._seconds(local=0, network=1)

    def _is_local(self, span: int) -> bool:
        return self.ranks <= self.per_node or self.per_node % span == 0

    def _in_one_machine(self, members: int, stride: int) -> int:
        """Counts the members that a group can rely on having in each of its machines."""
        return max(1, math.gcd(self.per_node, members * stride) // stride)

    def _seconds(self, local: float, network: float) -> np.ndarray:
        if self.is_shared:
            return np.array([0.0, self.ranks / self.network_rate])
        return np.array([local / self.local_rate, network / self.network_rate])


@lru_cache(maxsize=8)
def interconnect_of(cluster: ClusterConfig) -> Interconnect:
    local, network = cluster.gpu_spec.link_bandwidth, cluster.network_gbps * 1e9 / 8
    if cluster.is_cpu:  # fitted to the timings in docs/performance.md
        return Interconnect(
            cluster.gpus,
            cluster.gpus,
            local,
            network,
            True,
            latency=1e-3,
            hop_latency=0.0,
            cpu_seconds_per_byte=1 / local,
        )
    efficiency = 0.75  # this and the delays are assumptions
    rates = efficiency * local, efficiency * min(local, network)
    return Interconnect(
        cluster.gpus, cluster.gpus_per_node, *rates, False, latency=20e-6, hop_latency=5e-6, cpu_seconds_per_byte=0.0
    )
