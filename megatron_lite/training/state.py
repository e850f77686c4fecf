"""How far a run has come. With the tensors, this is all that a resume needs: no generator's state is involved."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.config.run import BatchSizes
from megatron_lite.optim.learning_rate import LearningRateSchedule
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.stored import StoredRecord


@dataclass
class TrainState(StoredRecord):
    step: int = 0
    consumed_samples: int = 0  # also the position in the data
    consumed_tokens: int = 0
    updates: int = 0  # without the steps that were skipped or that overflowed
    updated_samples: int = 0  # where the learning rate looks. As in Megatron, an overflow does not move it.

    stored_keys = ("step", "consumed_samples", "consumed_tokens", "updates", "updated_samples")


@dataclass(frozen=True)
class BatchStage(StoredRecord):
    """The batch sizes that a run has had since a step, which say what samples each later step has read."""

    step: int
    consumed_samples: int
    full: int  # this and the next are those of `BatchSizes`
    earlier: Sequence[Sequence[int]]

    stored_keys = ("step", "consumed_samples", "full", "earlier")

    @property
    def sizes(self) -> BatchSizes:
        return BatchSizes(self.full, tuple((end, size) for end, size in self.earlier))

    def samples_of(self, step: int) -> range:
        first = self.sizes.samples_in(step - 1 - self.step, self.consumed_samples)
        return range(first, first + self.sizes.at(first))


def resumed_schedule(
    stored: LearningRateSchedule, asked: LearningRateSchedule, config: CheckpointConfig
) -> LearningRateSchedule:
    if config.use_checkpoint_lr_scheduler:
        return stored
    if stored == asked or config.override_lr_scheduler:
        return asked
    before, now = asdict(stored), asdict(asked)
    changes = [f"{name.replace('_', ' ')} {before[name]} -> {now[name]}" for name in now if before[name] != now[name]]
    raise UserError(
        f"The flags' learning-rate schedule differs from the checkpoint's: {', '.join(changes)}. Add "
        "--override-lr-scheduler to follow the flags, or --use-checkpoint-lr-scheduler to keep the old one."
    )
