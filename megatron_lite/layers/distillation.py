"""The objectives of a student and of its teacher."""

from collections.abc import Mapping
from typing import ClassVar

from megatron_lite.config.distillation import DistillationConfig
from megatron_lite.layers.micro_batch import BlockOutputs, MicroBatch
from megatron_lite.layers.objective import CROSS_ENTROPY, HeadOutputs, Metric, Objective
from megatron_lite.tensor_parallel.soft_targets import SoftTargets

DIVERGENCE = "divergence"


class Distillation(Objective):
    """The head mixes the divergence into its fused loss, so the student's logits are computed only once."""

    terms: ClassVar[Mapping[str, Metric]] = {DIVERGENCE: Metric(), CROSS_ENTROPY: Metric()}
    reads_padding = needs_head_in_backward = False

    def __init__(self, config: DistillationConfig, vocab_size: int) -> None:
        """Both distributions are over the first `vocab_size` tokens."""
        self.config, self.vocab_size = config, vocab_size

    def block_outputs(self, outputs: HeadOutputs, batch: MicroBatch) -> BlockOutputs:
        assert batch.teacher_outputs
        targets = SoftTargets(batch.teacher_outputs, self.config, self.vocab_size)
        loss, predicted = outputs.fused_loss(targets)
        return loss, predicted, {DIVERGENCE: targets.divergence, CROSS_ENTROPY: targets.cross_entropy}


class Teaching(Objective):
    """Stops before the logits, and gives the head's input."""

    def block_outputs(self, outputs: HeadOutputs, batch: MicroBatch) -> BlockOutputs:
        return (outputs.hidden,)
