"""The checks that name a slow or corrupted rank."""

from dataclasses import dataclass

from megatron_lite.config.options import OptionGroup, option
from megatron_lite.utils.errors import require


@dataclass(frozen=True, kw_only=True)
class HealthConfig(OptionGroup):
    """Finding faulty hardware."""

    replica_check_interval: int = option(
        100,
        "Compare the state that several ranks hold every this many steps, and before each save. 0 turns both off.",
        aliases=("check_weight_hash_across_dp_replicas_interval",),
        at_least=0,
    )
    straggler_threshold: float = option(
        1.25,
        "Name a rank whose work takes this many times as long as its fastest peer's. 0 turns that off.",
        at_least=0,
    )

    def check(self) -> None:
        threshold = self.straggler_threshold
        require(not 0 < threshold <= 1, f"--straggler-threshold is {threshold}, but must be above 1, or 0 for off.")
