"""Runs consecutive blocks. Each block has an autograd graph of its own, so the engine can act between any two."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from megatron_lite.distributed.trace import traced
from megatron_lite.kernels.dropout import seed_kernels
from megatron_lite.layers.micro_batch import BlockOutputs, MicroBatch
from megatron_lite.pipeline.sums import NamedSums
from megatron_lite.sharding.main_grad import DeferredWgrads, WeightGradStore

Activations = tuple[Tensor, ...]
Block = Callable[..., BlockOutputs]
Shapes = list[tuple[tuple[int, ...], torch.dtype]]
# Gives the shapes and types of the activations that a block takes for a micro-batch.
Expected = Callable[[int, MicroBatch], Shapes]
# Watches each pass. It gets the block, the micro-batch, whether the pass was backward, and the inputs and outputs.
Observer = Callable[[int, int, bool, Iterable[Tensor], Iterable[Tensor]], None]


class BlockHooks(Protocol):
    """What a stage tells the ZeRO engine."""

    wgrad_store: WeightGradStore

    def expect(self, passes: Iterable[tuple[int, bool]]) -> None:
        """Announces the arguments of all coming calls of `running`, in order."""

    def running(self, block: int, backward: bool) -> AbstractContextManager[None]:
        """Keeps the block's weights whole meanwhile."""

    def gradients_ready(self, block: int, is_last: bool) -> None:
        """One micro-batch's weight gradients are complete. `is_last`: the step has no more for this block."""


@dataclass
class _Tape:
    """What one block keeps of one micro-batch. Edges stand for the outputs, whose memory can then be freed."""

    inputs: Activations
    outputs: list[GradientEdge | None]
    losses: dict[str, GradientEdge]
    deferred: DeferredWgrads = field(default_factory=list)


class Stage:
    def __init__(self, blocks: Mapping[int, Block], names: Sequence[str], hooks: BlockHooks) -> None:
        """`names` are those of all the model's blocks."""
        self.blocks, self._names, self._hooks = blocks, names, hooks
        self.observer: Observer | None = None
        self._tapes: dict[int, dict[int, _Tape]] = {}

    def order(self, batch: MicroBatch, backward: bool) -> list[int]:
        """Returns the blocks that a pass goes through."""
        return sorted((index for index in self.blocks if index >= batch.first_block), reverse=backward)

    def forward(self, micro_batch: int, batch: MicroBatch, activations: Activations, sums: NamedSums) -> Activations:
        recording = torch.is_grad_enabled()
        for index in self.order(batch, backward=False):
            inputs = tuple(tensor.detach().requires_grad_(recording) for tensor in activations)
            with traced(f"{self._names[index]} forward"), self._hooks.running(index, backward=False):
                activations, losses = sums.take(index, self.blocks[index](_for_block(batch, index), *inputs))
            if self.observer:
                self.observer(index, micro_batch, False, inputs, (*activations, *losses.values()))
            if recording:
                edges = [get_gradient_edge(tensor) if tensor.requires_grad else None for tensor in activations]
                loss_edges = {name: get_gradient_edge(loss) for name, loss in losses.items()}
                self._tapes.setdefault(micro_batch, {})[index] = _Tape(inputs, edges, loss_edges)
        return tuple(tensor.detach() for tensor in activations)

    def backward(
        self, micro_batch: int, grads: Activations, sums: NamedSums, defer_weights: bool, is_last: bool
    ) -> Activations:
        """Takes the gradients of the stage's outputs, and returns those of its inputs."""
        tapes = self._tapes[micro_batch] if defer_weights else self._tapes.pop(micro_batch)
        for index, tape in reversed(tapes.items()):
            with (
                traced(f"{self._names[index]} backward"),
                self._hooks.running(index, backward=True),
                self._hooks.wgrad_store.collect(tape.deferred if defer_weights else None),
            ):
                _backpropagate([*tape.outputs, *tape.losses.values()], (*grads, *map(sums.gradient, tape.losses)))
            input_grads = tuple(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in tape.inputs)
            if self.observer:
                self.observer(index, micro_batch, True, grads, input_grads)
            grads = input_grads
            tape.inputs, tape.outputs, tape.losses = (), [], {}
            if not defer_weights:
                self._hooks.gradients_ready(index, is_last)
        return grads

    def backward_weights(self, micro_batch: int, is_last: bool) -> None:
        for index, tape in reversed(self._tapes.pop(micro_batch).items()):
            with traced(f"{self._names[index]} wgrad"):
                while tape.deferred:
                    tape.deferred.pop()()
            self._hooks.gradients_ready(index, is_last)


def _backpropagate(edges: Sequence[GradientEdge | None], grads: Activations) -> None:
    roots = [(edge, grad) for edge, grad in zip(edges, grads, strict=True) if edge is not None]
    if roots:
        torch.autograd.backward([edge for edge, _ in roots], [grad for _, grad in roots])


def _for_block(batch: MicroBatch, index: int) -> MicroBatch:
    """Gives the block random streams of its own, whichever stage it is on."""
    if batch.dropout_keys is None:
        return batch
    offset = index * 0x9E3779B1
    seed_kernels(batch.dropout_keys.device, (batch.kernel_seed + offset) % 2**63)
    # The seed is used up. Under recomputation, PyTorch 2.11 would compile its value into the graph.
    return replace(batch, dropout_keys=batch.dropout_keys + offset, kernel_seed=0)
