"""Runs any schedule, for training or evaluation, on one pipeline rank or many."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import partial

import torch

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.collectives import receive, send
from megatron_lite.distributed.mesh import Mesh
from megatron_lite.distributed.trace import traced
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.pipeline.partition import Partition
from megatron_lite.pipeline.schedules import Action, ActionKind, B, F, Schedule, W
from megatron_lite.pipeline.simulator import Program, Transfer, rank_program
from megatron_lite.pipeline.stage import Activations, BlockHooks, Expected, Shapes, Stage
from megatron_lite.pipeline.sums import NamedSums
from megatron_lite.pipeline.teacher import TeacherStages
from megatron_lite.utils.errors import UserError

# Waiting for a send frees its tensors. Waiting for the newest one would stall us until the neighbour is ready.
_SENDS_IN_FLIGHT = 2


class Executor:
    def __init__(
        self,
        stages: Mapping[int, Stage],
        partition: Partition,
        mesh: Mesh,
        hooks: BlockHooks,
        expected: Expected,
        teacher: TeacherStages | None = None,
    ) -> None:
        self._stages, self._partition, self._hooks, self._teacher = stages, partition, hooks, teacher
        self._expected, self._device, self._rank = expected, mesh.device, mesh.pp.rank
        self._links = mesh.connect_stages(partition.neighbours_of(self._rank))
        self._programs: dict[Schedule, Program] = {}

    def run(self, schedule: Schedule, batches: Sequence[MicroBatch], sums: NamedSums) -> list[Activations]:
        """Returns the last block's result for each micro-batch, or nothing on a rank without that block."""
        # What each action is waiting for. It is here before its transfer has ended.
        inbox: dict[Action, tuple[Activations, AsyncWork]] = {}
        sends: dict[int, deque[AsyncWork]] = defaultdict(deque)
        results: list[Activations] = []
        self._hooks.expect(
            (block, kind is B)
            for kind, stage, micro_batch in schedule.actions[self._rank]
            if kind is not W
            for block in self._stages[stage].order(batches[micro_batch], backward=kind is B)
        )
        if self._teacher:
            actions = schedule.actions[self._rank]
            self._teacher.expect((stage, batches[micro_batch]) for kind, stage, micro_batch in actions if kind is F)
        for step in self._program(schedule):
            if isinstance(step, Action):
                with traced(str(step)):
                    self._compute(step, schedule, batches[step.micro_batch], inbox, results, sums)
            elif step.source == self._rank:
                sends[step.target].append(self._send(step, inbox))
                if len(sends[step.target]) > _SENDS_IN_FLIGHT:
                    sends[step.target].popleft().wait()
            else:
                inbox[step.consumer] = self._receive(step, batches[step.consumer.micro_batch])
        for pending in (pending for queue in sends.values() for pending in queue):
            pending.wait()
        return results

    def _compute(
        self,
        action: Action,
        schedule: Schedule,
        batch: MicroBatch,
        inbox: dict[Action, tuple[Activations, AsyncWork]],
        results: list[Activations],
        sums: NamedSums,
    ) -> None:
        stage, is_last = self._stages[action.stage], action.micro_batch == schedule.micro_batches - 1
        tensors, arrival = inbox.pop(action, ((), AsyncWork()))
        arrival.wait()
        if action.kind is F and self._teacher and batch.teacher:
            run_student = partial(stage.forward, action.micro_batch, sums=sums)
            tensors = self._teacher.forward(action.stage, action.micro_batch, batch, tensors, run_student)
        elif action.kind is F:
            tensors = stage.forward(action.micro_batch, batch, tensors, sums)
        elif action.kind is B:
            tensors = stage.backward(action.micro_batch, tensors, sums, W in schedule.kinds, is_last)
        else:
            stage.backward_weights(action.micro_batch, is_last)
        if consumer := schedule.consumer(action):
            if action.kind is F:
                self._require_expected(tensors, consumer.stage, batch)
            inbox[consumer] = tensors, AsyncWork()
        elif action.kind is F:
            results.append(tensors)
            if B in schedule.kinds:
                inbox[action._replace(kind=B)] = tuple(map(torch.ones_like, tensors)), AsyncWork()

    def _inputs(self, stage: int, batch: MicroBatch, kind: ActionKind) -> Shapes:
        """Returns what enters a stage in a forward pass, or leaves it in a backward pass."""
        own = self._expected(self._partition.stages[stage].start, batch)
        return own + self._teacher.inputs(stage, batch) if self._teacher and kind is F else own

    def _require_expected(self, tensors: Activations, stage: int, batch: MicroBatch) -> None:
        """Refuses activations of other shapes than the receiver expects, on which NCCL would hang."""
        found, expected = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors], self._inputs(stage, batch, F)
        if found != expected:
            block = self._partition.stages[stage].start
            raise UserError(f"Block {block} gets {found}, but the model's activation_shapes promise {expected}.")

    def _send(self, transfer: Transfer, inbox: dict[Action, tuple[Activations, AsyncWork]]) -> AsyncWork:
        tensors, _ = inbox.pop(transfer.consumer)
        link = self._links[transfer.target]
        return send([tensor.contiguous() for tensor in tensors], 1 - link.rank, link)

    def _receive(self, transfer: Transfer, batch: MicroBatch) -> tuple[Activations, AsyncWork]:
        later_stage = max(transfer.producer.stage, transfer.consumer.stage)
        expected = self._inputs(later_stage, batch, transfer.consumer.kind)
        tensors = [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in expected]
        link = self._links[transfer.source]
        return tuple(tensors), receive(tensors, 1 - link.rank, link)

    def _program(self, schedule: Schedule) -> Program:
        if schedule not in self._programs:
            # The first stage checks all programs for deadlocks. The others would only repeat that.
            self._programs[schedule] = rank_program(
                schedule, self._partition.costs(), self._rank, check=self._rank == 0
            )
        return self._programs[schedule]
