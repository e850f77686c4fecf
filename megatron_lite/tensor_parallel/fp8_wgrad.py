"""The weight gradients of the tensorwise recipe, whose FP8 operands are transposed, as they sum over tokens."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megatron_lite.distributed.async_work import AsyncWork
from megatron_lite.distributed.collectives import all_gather
from megatron_lite.kernels.fp8 import Fp8Matrix, padded
from megatron_lite.sharding.main_grad import MainGrad
from megatron_lite.tensor_parallel.group import TensorParallelGroup

# Waits for their operands, adds or defers a layer's wgrads, and returns those that a `MainGrad` hands back.
Wgrads = Callable[[], list[Tensor | None]]


def start_fp8_wgrads(
    grad: Fp8Matrix,
    inputs: Fp8Matrix,
    weights: Sequence[Tensor],
    main_grads: Sequence[MainGrad],
    split_side: str | None,
    group: TensorParallelGroup,
) -> Wgrads:
    """Starts gathering the wgrads' operands, [out, tokens] and [in, tokens]. The unsplit side has the local tokens."""
    tokens = (inputs if split_side == "input" else grad).values.shape[1]
    whole_grad = _start_gather(grad, tokens, group if split_side == "input" else TensorParallelGroup())
    whole_inputs = _start_gather(inputs, tokens, group if split_side == "output" else TensorParallelGroup())

    def finish() -> list[Tensor | None]:
        left, right = whole_grad(), whole_inputs()
        wgrads, start = [], 0
        for weight, main_grad in zip(weights, main_grads, strict=True):
            wgrads.append(main_grad.accumulate_fp8_wgrad(left.rows(slice(start, start + len(weight))), right, weight))
            start += len(weight)
        return wgrads

    return finish


def _start_gather(local: Fp8Matrix, tokens: int, group: TensorParallelGroup) -> Callable[[], Fp8Matrix]:
    """Returns a function that gives [channels, tokens], padded. Zeros are zero bytes in both formats."""
    own = local.values.view(torch.int8)
    by_rank, gathering = own[None], AsyncWork()
    if group.sequence_parallel:
        by_rank = own.new_empty(group.size, *own.shape)
        gathering = all_gather(by_rank, own[None], group)

    def finish() -> Fp8Matrix:
        gathering.wait()
        joined = padded(by_rank.transpose(0, 1).flatten(1)[:, :tokens]).contiguous()
        return Fp8Matrix(joined.view(local.values.dtype), local.scales)

    return finish
