"""The gated delta rule and its convolution on a sequence that is split among ranks. A single rank is fine.

Tokens stay where they are, and each of a rank's chunks counts as a sample of its own. Ranks exchange only what a chunk
does to the state, and its last tokens, so the traffic does not grow with the length and heads need not divide.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from megatron_lite.context_parallel.tiles import local_chunks
from megatron_lite.distributed.collectives import all_gather_stack
from megatron_lite.distributed.device import to_device
from megatron_lite.distributed.mesh import Group
from megatron_lite.kernels.custom_op import define_op, lookup_module, register_module
from megatron_lite.kernels.gated_delta_rule import (
    DeltaInputs,
    delta_rule_backward,
    delta_rule_forward,
    scan,
    span_length,
    state_map,
)


class DeltaRule(nn.Module):
    """The gated delta rule over a ring. Its tensors are [batch x this rank's chunks, tokens of a chunk, ...]."""

    def __init__(self, ring: Group) -> None:
        super().__init__()
        self.ring = ring
        self.chunk_count = 1 if ring.size == 1 else 2 * ring.size
        self.own_chunks = [chunk.start for chunk in local_chunks(self.chunk_count, ring.size, ring.rank)]
        self.handle = register_module(self)

    def forward(self, inputs: DeltaInputs) -> Tensor:
        return _DeltaRule.apply(self.handle, *inputs)[0]

    def document_positions(self, documents: Tensor, like: Tensor) -> Tensor:
        """Returns each token's index in its document, on the device of `like`, which has this rank's tokens.

        `documents` is on the host, and has the document number of each token of the whole sequence.
        """
        return torch.ops.megatron_lite.document_positions(self.handle, documents, like)

    def edge_terms(self, tokens: Tensor, count: int) -> Tensor:
        """Returns the `count` tokens before every rank's chunks, [batch, all chunks, count, channels].

        Those that this rank lacks are zero, so a sum over the ranks completes them.
        """
        length, device = tokens.shape[1], tokens.device
        wanted = torch.arange(self.chunk_count, device=device)[:, None] * length + torch.arange(
            -count, 0, device=device
        )
        rows, is_held = torch.zeros_like(wanted), torch.zeros_like(wanted, dtype=torch.bool)
        for number, chunk in enumerate(self.own_chunks):
            is_inside = (wanted >= chunk * length) & (wanted < (chunk + 1) * length)
            rows, is_held = torch.where(is_inside, wanted + (number - chunk) * length, rows), is_held | is_inside
        samples = tokens.reshape(-1, len(self.own_chunks) * length, tokens.shape[2])
        return samples[:, rows].masked_fill(~is_held[..., None], 0)

    def own(self, of_chunks: Tensor) -> Tensor:
        """[batch, all chunks, ...] -> [batch x this rank's chunks, ...]."""
        return torch.stack([of_chunks[:, chunk] for chunk in self.own_chunks], dim=1).flatten(0, 1)

    def edge_states(self, inputs: DeltaInputs, grad: Tensor | None = None) -> Tensor:
        """Returns the state before each chunk or, given the output's gradient, the gradient of the state after it."""
        if self.ring.size == 1:
            return inputs.zero_state()
        early, late = all_gather_stack(state_map(inputs, grad).contiguous(), self.ring).unflatten(1, (-1, 2)).unbind(2)
        maps = torch.cat([early, late.flip(0)])  # [all chunks, batch, heads, key size, key size + value size]
        transitions, additions = maps.split([inputs.key.shape[3], inputs.value.shape[3]], dim=-1)
        zeros = torch.zeros_like(additions[0])
        if grad is None:
            states = scan(transitions, additions, zeros)[:-1]
        else:  # these transitions are transposed already
            states = scan(transitions.mT, additions, zeros, backward=True)[1:]
        return self.own(states.transpose(0, 1))


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: Tensor, *inputs: Tensor) -> Any:
        out, states = torch.ops.megatron_lite.delta_rule(handle, list(inputs))
        ctx.save_for_backward(handle, states, *inputs)
        return (out,)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        handle, states, *inputs = ctx.saved_tensors
        return None, *torch.ops.megatron_lite.delta_rule_backward(handle, inputs, states, grad)


def _forward(handle: Tensor, tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
    inputs = DeltaInputs(*tensors)
    return delta_rule_forward(inputs, lookup_module(handle).edge_states(inputs))


def _forward_shapes(handle: Tensor, tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
    inputs = DeltaInputs(*tensors)
    (batch, tokens, heads, _), state = inputs.value.shape, inputs.zero_state()
    spans = (tokens - 1) // span_length(batch, heads) + 1
    return inputs.value.new_empty(inputs.value.shape), state.new_empty(spans + 1, *state.shape)


def _backward(handle: Tensor, tensors: list[Tensor], states: Tensor, grad: Tensor) -> list[Tensor]:
    inputs = DeltaInputs(*tensors)
    return delta_rule_backward(inputs, states, grad, lookup_module(handle).edge_states(inputs, grad))


def _document_positions(handle: Tensor, documents: Tensor, like: Tensor) -> Tensor:
    rule, numbers = lookup_module(handle), documents.numpy()
    columns = np.arange(numbers.shape[1], dtype=np.int64)
    is_start = np.diff(numbers, prepend=numbers[:, :1]) != 0
    positions = columns - np.maximum.accumulate(columns * is_start, axis=1)
    own = positions.reshape(len(numbers), rule.chunk_count, -1)[:, rule.own_chunks]
    return to_device(np.ascontiguousarray(own).reshape(like.shape[:2]), like.device)


define_op(
    "delta_rule(Tensor handle, Tensor[] inputs) -> (Tensor, Tensor)", _forward, _forward_shapes, save_in_selective=True
)
define_op(
    "delta_rule_backward(Tensor handle, Tensor[] inputs, Tensor states, Tensor grad) -> Tensor[]",
    _backward,
    lambda handle, inputs, states, grad: [each.new_empty(each.shape) for each in inputs],
)
define_op(
    "document_positions(Tensor handle, Tensor documents, Tensor like) -> Tensor",
    _document_positions,
    lambda handle, documents, like: like.new_empty(like.shape[:2], dtype=torch.int64),
)
