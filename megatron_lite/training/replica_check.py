"""Ends a run in which replicas have come apart, before that state can be saved."""

from megatron_lite.distributed.heartbeat import describe_rank
from megatron_lite.distributed.trace import traced
from megatron_lite.training.engine import TrainEngine
from megatron_lite.utils.errors import UserError
from megatron_lite.zero.replicas import compare_replicas

_NAMED_RANKS = 4


class ReplicaCheck:
    """Compares the state that several ranks hold, as --replica-check-interval asks. All ranks call it together."""

    def __init__(self, engine: TrainEngine, interval: int) -> None:
        self._engine, self._interval = engine, interval
        self._equal_at: int | None = None

    def run_if_due(self, step: int, is_forced: bool) -> None:
        if self._interval and (is_forced or step % self._interval == 0):
            with traced("compare replicas"):
                _require_equal_replicas(self._engine, step, self._equal_at)
            self._equal_at = step


def _require_equal_replicas(engine: TrainEngine, step: int, equal_at: int | None) -> None:
    """Fails on all ranks if any replicas differ. `equal_at` is the last step in which they did not."""
    world = engine.mesh.world
    mismatch = world.group.first_value(compare_replicas(engine.zero))
    if mismatch is None:
        return
    suspects = " and ".join(describe_rank(world, rank) for rank in mismatch.suspects[:_NAMED_RANKS])
    if mismatch.agreeing:
        verdict = f"differ on {suspects} from those on {mismatch.agreeing:,} other ranks"
    else:
        verdict = f"differ between {suspects}, with no majority"
    history = f"They were equal before the update of step {equal_at}. " if equal_at else ""
    raise UserError(
        f"At step {step}, {mismatch.what} {verdict}. Replicas stay equal bit for bit, so a device or a link has "
        f"corrupted them, and the run stops without saving. {history}If ranks run on unlike processors, give "
        "--replica-check-interval 0."
    )
