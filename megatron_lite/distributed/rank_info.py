"""Finding this process's rank in the variables of torchrun, deepspeed, Open MPI, MPICH or srun."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from megatron_lite.utils.errors import require


@dataclass(frozen=True)
class RankInfo:
    """A rank's place in the job and on its machine."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1


def is_first_rank() -> bool:
    """Returns whether this is rank 0, for what one process should do before there are process groups."""
    return (launcher_rank_info(os.environ) or RankInfo()).rank == 0


def launcher_rank_info(environment: Mapping[str, str]) -> RankInfo | None:
    """Returns the rank that a launcher gave this process, or None if no launcher started several."""

    def number(*names: str) -> int:
        found = (re.match(r"\d+", environment.get(name, "")) for name in names)
        return next((int(match[0]) for match in found if match), 0)

    if "RANK" in environment and "WORLD_SIZE" in environment:
        local_size = number("LOCAL_WORLD_SIZE", "LOCAL_SIZE") or 1
        rank_info = RankInfo(number("RANK"), number("WORLD_SIZE"), number("LOCAL_RANK"), local_size)
    elif "OMPI_COMM_WORLD_RANK" in environment:
        rank_info = RankInfo(
            *(number(f"OMPI_COMM_WORLD_{name}") for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
        )
    elif "MPI_LOCALNRANKS" in environment and "PMI_RANK" in environment:
        # Under SLURM, mpiexec starts one srun task on each machine, so the SLURM variables do not count its ranks.
        rank_info = RankInfo(*map(number, ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")))
    elif "MV2_COMM_WORLD_RANK" in environment:
        rank_info = RankInfo(
            *(number(f"MV2_COMM_WORLD_{name}") for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
        )
    elif "SLURM_STEP_ID" in environment and "SLURM_PTY_PORT" not in environment:
        # A batch script and an interactive shell have most of SLURM's variables too, but run us once.
        world_size = number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
        local_size = max(1, world_size // (number("SLURM_STEP_NUM_NODES", "SLURM_NNODES") or 1))
        rank_info = RankInfo(number("SLURM_PROCID"), world_size, number("SLURM_LOCALID"), local_size)
    elif "PMI_RANK" in environment and "PMI_SIZE" in environment:
        local_rank = number("PMI_LOCAL_RANK", "PALS_LOCAL_RANKID")
        local_size = number("PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE") or 1
        rank_info = RankInfo(number("PMI_RANK"), number("PMI_SIZE"), local_rank, local_size)
    else:
        for name in ("RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "PMI_ID"):
            require(
                not number(name),
                f"{name} says that this is rank {number(name)}, but not of how many. Set RANK, WORLD_SIZE and "
                "LOCAL_RANK, or each rank would train the whole job alone.",
            )
        return None
    return rank_info if rank_info.world_size > 1 else None
