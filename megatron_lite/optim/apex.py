"""NVIDIA Apex's kernels, for users who have built them."""

import importlib
from collections.abc import Sequence

from torch import Tensor

from megatron_lite.errors import UserError, require
from megatron_lite.optim.adamw import AdamW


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


class ApexAdamW(AdamW):
    def step(self, number: int, grad: Tensor, lr: float, grad_scale: float) -> None:
        from apex.optimizers import FusedAdam

        # The state is ours, so this object is only a way to call the kernel.
        config, master = self.config, self._masters[number]
        betas = (config.adam_beta1, config.adam_beta2)
        optimizer = FusedAdam([master.values], lr, betas=betas, eps=config.adam_eps, weight_decay=self._decay(number))
        optimizer.param_groups[0]["step"] = self.updates
        optimizer.state[master.values] = {kind: self.moments[kind][number] for kind in self.kinds}
        master.values.grad = grad.mul_(grad_scale)
        optimizer.step()
        master.update_weights()


def apex_rms_norm(
    hidden: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """What FusedRMSNorm calls, in the argument order of torch's rms_norm."""
    from apex.normalization.fused_layer_norm import fused_rms_norm_affine

    return fused_rms_norm_affine(hidden, weight, shape, eps)
