"""The Triton kernel of adamw.py."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK, WARPS = 1024, 4


@triton.jit
def adamw_kernel(
    masters: tl.tensor,
    grads: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    weights: tl.tensor,
    count: int,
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
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    grad = tl.load(grads + places, inside) * grad_scale
    mean = tl.load(means + places, inside)
    variance = tl.load(variances + places, inside)
    master = tl.load(masters + places, inside)
    mean += mean_rate * (grad - mean)
    variance += variance_rate * (grad * grad - variance)
    master -= shrinkage * master
    master -= step_size * mean / (tl.sqrt(variance) * variance_correction + eps)
    tl.store(means + places, mean, inside)
    tl.store(variances + places, variance, inside)
    tl.store(masters + places, master, inside)
    if HAS_WEIGHTS:
        tl.store(weights + places, master, inside)


def adamw(
    master: Tensor,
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
    adamw_kernel[(triton.cdiv(len(master), BLOCK),)](
        master,
        grad,
        mean,
        variance,
        master if weights is None else weights,
        len(master),
        grad_scale,
        mean_rate=1 - beta1,
        variance_rate=1 - beta2,
        variance_correction=(1 - beta2**number) ** -0.5,
        eps=eps,
        step_size=lr / (1 - beta1**number),
        shrinkage=lr * decay,
        HAS_WEIGHTS=weights is not None,
        BLOCK=BLOCK,
        num_warps=WARPS,
    )
