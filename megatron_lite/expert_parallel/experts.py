"""A layer's routed experts, which drop no token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.collectives import all_reduce
from megatron_lite.expert_parallel.dispatch import Dispatch, plan_dispatches
from megatron_lite.expert_parallel.experts_op import apply_experts
from megatron_lite.expert_parallel.local_experts import ExpertActivations, LocalExperts
from megatron_lite.kernels.custom_op import register_module
from megatron_lite.kernels.permutation import Permutation
from megatron_lite.sharding.parameters import ExpertShard, LogicalTensor, ShardedModule, Sharding, Slice
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.utils.ranges import split_range


@dataclass(frozen=True)
class _Chunk:
    """What backward needs of one chunk of the tokens. Without EP there is one, and it has not travelled."""

    activations: ExpertActivations
    dispatch: Dispatch | None = None
    received: Tensor | None = None


class ParallelExperts(ShardedModule):
    """SwiGLU experts, each whole on one rank of the EP group. Expert 3's tensors are NAME.3.gate_proj.weight, etc."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor
    down_bias: Tensor
    owners: Tensor

    def __init__(
        self,
        name: str,
        count: int,
        hidden: int,
        width: int,
        stds: tuple[float, float],
        group: TensorParallelGroup,
        *,
        has_biases: bool = False,
        swiglu_limit: float | None = None,
    ) -> None:
        """`stds` initialise the projections into an expert and out of it. A limit makes the SwiGLU gpt-oss's."""
        super().__init__()
        self.has_biases, self.swiglu_limit = has_biases, swiglu_limit
        self.group, self.ep, self.count = group, group.mesh.ep, count
        self.local = split_range(count, self.ep.size, self.ep.rank)
        self.uses_triton = False  # on a GPU
        self.chunk_count = 2  # under EP, so that one travels while the other is computed
        self.handle = register_module(self)

        def stacked(projections: Sequence[str], kind: str, shape: tuple[int, ...], std: float = 0.0) -> Sharding:
            slices: list[Slice] = [
                LogicalTensor(f"{name}.{expert}.{projection}.{kind}", shape, init_std=std).whole()
                for expert in self.local
                for projection in projections
            ]
            return Sharding(tuple(slices), group.this_rank, partial=True, experts=ExpertShard(self.local, count))

        self.declare("gate_up", stacked(("gate_proj", "up_proj"), "weight", (width, hidden), stds[0]))
        self.declare("down", stacked(("down_proj",), "weight", (hidden, width), stds[1]))
        if has_biases:
            self.declare("gate_up_bias", stacked(("gate_proj", "up_proj"), "bias", (width,)))
            self.declare("down_bias", stacked(("down_proj",), "bias", (hidden,)))
        owners = [rank for rank in range(self.ep.size) for _ in split_range(count, self.ep.size, rank)]
        self.register_buffer("owners", torch.tensor([*owners, self.ep.size]))

    def forward(self, hidden: Tensor, weights: Tensor, choices: Tensor) -> Tensor:
        """Maps [local tokens, hidden] to the weighted sum of each token's experts.

        The fp32 `weights` and the `choices` are [local tokens, top k]. Padding chooses `count`, which is no expert.
        """
        biases = (self.gate_up_bias, self.down_bias) if self.has_biases else ()
        return apply_experts(self.handle, hidden, weights, choices, self.gate_up, self.down, *biases)

    def forward_impl(
        self, hidden: Tensor, weights: Tensor, choices: Tensor, parameters: Sequence[Tensor]
    ) -> tuple[Tensor, list[_Chunk]]:
        experts = self._local_experts(parameters)
        if self._shares_tokens:
            is_others = torch.arange(len(choices), device=choices.device) % self.group.size != self.group.rank
            choices = choices.masked_fill(is_others[:, None], self.count)
        if self.ep.size == 1:
            output, activations = experts.forward(hidden, weights, Permutation.of(choices, self.count))
            chunks = [_Chunk(activations)]
        else:
            output, chunks = self._forward_over_ranks(experts, hidden, weights, choices)
        self._sum_over_shared_tokens(output)
        return output, chunks

    def backward_impl(
        self, grad: Tensor, hidden: Tensor, parameters: Sequence[Tensor], chunks: list[_Chunk], top_k: int
    ) -> tuple[Tensor, Tensor]:
        """Returns the gradients of `hidden` and of the routing weights."""
        experts = self._local_experts(parameters)
        if self.ep.size == 1:
            dgrad, weights_grad, operands = experts.backward(grad, hidden, chunks.pop().activations)
            experts.accumulate_wgrads(operands, self.main_grads)
        else:
            dgrad, weights_grad = self._backward_over_ranks(experts, grad, chunks, top_k)
        self._sum_over_shared_tokens(dgrad, weights_grad)
        return dgrad, weights_grad

    def _forward_over_ranks(
        self, experts: LocalExperts, hidden: Tensor, weights: Tensor, choices: Tensor
    ) -> tuple[Tensor, list[_Chunk]]:
        dispatches = plan_dispatches(self._chunks(choices), self.owners, self.ep)
        routing = torch.cat([weights, choices], dim=1)  # fp32 holds an expert's number exactly
        arrivals = [
            (dispatch.send(its_routing), dispatch.send(tokens))
            for dispatch, its_routing, tokens in zip(
                dispatches, self._chunks(routing), self._chunks(hidden), strict=True
            )
        ]
        output, chunks, returning = hidden.new_empty(hidden.shape), [], []
        for dispatch, arrival, out in zip(dispatches, arrivals, self._chunks(output), strict=True):
            (received_routing, routing_arrives), (received, tokens_arrive) = arrival
            routing_arrives.wait()
            received_weights, received_choices = received_routing.chunk(2, dim=1)
            by_expert = self._by_local_expert(received_choices, dispatch.received_choices)
            tokens_arrive.wait()
            results, activations = experts.forward(received, received_weights, by_expert)
            returning.append(dispatch.combine(results, out, experts.uses_triton))
            chunks.append(_Chunk(activations, dispatch, received))
        AsyncWork(returning).wait()
        return output, chunks

    def _backward_over_ranks(
        self, experts: LocalExperts, grad: Tensor, chunks: list[_Chunk], top_k: int
    ) -> tuple[Tensor, Tensor]:
        dispatches = [chunk.dispatch for chunk in chunks if chunk.dispatch]
        arrivals = [dispatch.send(part) for dispatch, part in zip(dispatches, self._chunks(grad), strict=True)]
        dgrad, weights_grad = grad.new_empty(grad.shape), grad.new_empty(len(grad), top_k, dtype=torch.float32)
        returning = []
        for dispatch, out, weights_out in zip(dispatches, self._chunks(dgrad), self._chunks(weights_grad), strict=True):
            chunk, (received_grad, arrives) = chunks.pop(0), arrivals.pop(0)
            assert chunk.received is not None
            arrives.wait()
            tokens_grad, scales_grad, operands = experts.backward(received_grad, chunk.received, chunk.activations)
            returning.append(dispatch.combine(tokens_grad, out, experts.uses_triton))
            returning.append(dispatch.combine(scales_grad, weights_out, experts.uses_triton))
            # The wgrads hide the way back.
            experts.accumulate_wgrads(operands, self.main_grads)
            del chunk, operands
        AsyncWork(returning).wait()
        return dgrad, weights_grad

    def _by_local_expert(self, choices: Tensor, rows: int) -> Permutation:
        numbers, count = choices - self.local.start, len(self.local)
        return Permutation.of(numbers.masked_fill_((numbers < 0) | (numbers > count), count), count, rows)

    def _chunks(self, per_token: Tensor) -> Sequence[Tensor]:
        return per_token.tensor_split(self.chunk_count)

    def _local_experts(self, parameters: Sequence[Tensor]) -> LocalExperts:
        gate_up, down, *biases = (each.detach().view(len(self.local), -1, *each.shape[1:]) for each in parameters)
        gate_up_bias, down_bias = biases or (None, None)
        uses_triton = self.uses_triton and not down.is_cpu
        return LocalExperts(gate_up, down, uses_triton, gate_up_bias, down_bias, self.swiglu_limit)

    @property
    def _shares_tokens(self) -> bool:
        """Whether the TP ranks have the same tokens. Each then sends only some of them to the experts."""
        return self.group.size > 1 and not self.group.sequence_parallel

    def _sum_over_shared_tokens(self, *partial_sums: Tensor) -> None:
        if self._shares_tokens:
            AsyncWork([all_reduce(tensor, self.group) for tensor in partial_sums]).wait()
