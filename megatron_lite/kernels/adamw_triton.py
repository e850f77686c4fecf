"""The Triton kernel of adamw.py."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.operators import launch_options

BLOCK, OPTIONS = 1024, launch_options(warps=4)


@triton.jit
def adamw_kernel(
    main_params: tl.tensor,
    grads: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    weights: tl.tensor,
    count: tl.int64,  # Triton takes `int` for 32 bits
    grad_scale: float,
    mean_rate: float,
    variance_rate: float,
    variance_correction: float,
    eps: float,
    step_size: float,
    shrinkage: float,
    HAS_WEIGHTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    in_bounds = offsets < count
    grad = tl.load(grads + offsets, in_bounds) * grad_scale
    mean = tl.load(means + offsets, in_bounds)
    variance = tl.load(variances + offsets, in_bounds)
    main = tl.load(main_params + offsets, in_bounds)
    mean += mean_rate * (grad - mean)
    variance += variance_rate * (grad * grad - variance)
    main -= shrinkage * main
    main -= step_size * mean / (tl.sqrt(variance) * variance_correction + eps)
    tl.store(means + offsets, mean, in_bounds)
    tl.store(variances + offsets, variance, in_bounds)
    tl.store(main_params + offsets, main, in_bounds)
    if HAS_WEIGHTS:
        tl.store(weights + offsets, main, in_bounds)


def adamw(
    main: Tensor,
    grad: Tensor,
    mean: Tensor,
    variance: Tensor,
    weights: Tensor | None,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
    number: int,
    grad_scale: float,
) -> None:
    # The kernel's numbers are fp32, in which 1 - beta would lose digits, so all that is worked out here.
    adamw_kernel[(triton.cdiv(len(main), BLOCK),)](
        main,
        grad,
        mean,
        variance,
        main if weights is None else weights,
        len(main),
        grad_scale,
        mean_rate=1 - beta1,
        variance_rate=1 - beta2,
        variance_correction=(1 - beta2**number) ** -0.5,
        eps=eps,
        step_size=lr / (1 - beta1**number),
        shrinkage=lr * decay,
        HAS_WEIGHTS=weights is not None,
        BLOCK=BLOCK,
        **OPTIONS,
    )
