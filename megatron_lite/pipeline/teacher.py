"""Runs each stage of a teacher just before the student's, so that one pipeline carries both.

The teacher's activations travel beside the student's, forward only. No more of them exist than micro-batches are in
flight, and the teacher adds no bubble of its own.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.layers.objective import Metric
from megatron_lite.pipeline.partition import Partition
from megatron_lite.pipeline.stage import Activations, BlockHooks, Expected, Shapes, Stage
from megatron_lite.pipeline.sums import NamedSums
from megatron_lite.tensor_parallel.head import VocabParallelHead
from megatron_lite.tensor_parallel.soft_targets import TeacherOutputs


@dataclass(frozen=True)
class TeacherStages:
    stages: Mapping[int, Stage]
    partition: Partition  # into as many stages as the student's, on the same ranks
    hooks: BlockHooks
    expected: Expected
    terms: Mapping[str, Metric]
    head: VocabParallelHead | None  # on the rank of the last stage

    def expect(self, passes: Iterable[tuple[int, MicroBatch]]) -> None:
        """Announces the stage and the student's micro-batch of all coming forward passes, in order."""
        blocks = []
        for stage, batch in passes:
            if batch.teacher:
                blocks += self.stages[stage].order(batch.teacher, backward=False)
                blocks += blocks[-1:] if self._is_last(stage) else []  # the student reads the head's weight
        self.hooks.expect((block, False) for block in blocks)

    def inputs(self, stage: int, batch: MicroBatch) -> Shapes:
        return self.expected(self.partition.stages[stage].start, batch.teacher) if batch.teacher else []

    def forward(
        self,
        stage: int,
        micro_batch: int,
        batch: MicroBatch,
        tensors: Activations,
        run_student: Callable[[MicroBatch, Activations], Activations],
    ) -> Activations:
        """Takes and returns the student's activations followed by the teacher's."""
        assert batch.teacher
        count = len(tensors) - len(self.inputs(stage, batch))
        with torch.no_grad():
            own = self.stages[stage].forward(micro_batch, batch.teacher, tensors[count:], NamedSums(self.terms))
        if not self._is_last(stage):
            return *run_student(batch, tensors[:count]), *own
        assert self.head is not None
        with self.hooks.running(len(self.partition.blocks) - 1, backward=False):
            return run_student(replace(batch, teacher_outputs=TeacherOutputs(self.head, *own)), tensors[:count])

    def _is_last(self, stage: int) -> bool:
        return stage == len(self.partition.stages) - 1
