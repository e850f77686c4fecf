"""NVIDIA Apex's RMSNorm, for users who have built Apex."""

import importlib
from collections.abc import Sequence

from torch import Tensor

from megatron_lite.utils.errors import UserError, require


def require_apex(device: str | None) -> None:
    try:
        for module in ("apex.optimizers", "amp_C", "fused_layer_norm_cuda"):
            importlib.import_module(module)
    except Exception as error:  # the unrelated package of that name fails in ways of its own
        raise UserError(
            f"--use-apex needs NVIDIA Apex with its CUDA extensions ({error}). Build it from a clone of "
            "https://github.com/NVIDIA/apex with `APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation .`; "
            "`pip install apex` gives an unrelated project. Or drop the flag: PyTorch's fused kernels are the default."
        ) from None
    require(device == "cuda", "--use-apex needs a GPU, but the device is cpu.")


def apex_rms_norm(
    hidden: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Calls the kernel of FusedRMSNorm, with the arguments of torch's rms_norm."""
    from apex.normalization.fused_layer_norm import fused_rms_norm_affine

    return fused_rms_norm_affine(hidden, weight, shape, eps)
