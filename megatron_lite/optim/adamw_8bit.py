"""bitsandbytes' AdamW with 8-bit moments (Dettmers et al., 2022), on each rank's own shard."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.optim.adamw import AdamW
from megatron_lite.optim.optimizer import ParamGroup, Role
from megatron_lite.utils.machine import require_extra

_BLOCK = 256  # elements that share a scale; the kernel fixes this


class AdamW8Bit(AdamW):
    """Quantises the moments of matrices. Tables keep fp32 ones, as their rare rows' would round to zero."""

    depends_on_layout = True  # the shards decide which elements share a scale

    def __init__(self, groups: Sequence[ParamGroup], config: OptimizerConfig) -> None:
        from bitsandbytes import functional

        super().__init__(groups, config)
        self._kernels = functional
        device = groups[0].main.device if groups else None
        self._codes = {
            name: functional.create_dynamic_map(signed=name == "exp_avg").to(device) for name in self.state_names
        }

    @classmethod
    def require_installed(cls) -> None:
        require_extra("8bit", "bitsandbytes", "--optimizer adam8bit")

    @classmethod
    def state_bytes(cls, role: Role) -> float:
        return 2 * (1 + 4 / _BLOCK) if role == "matrix" else super().state_bytes(role)

    def new_state(self, group: ParamGroup) -> dict[str, Tensor]:
        if not _is_quantised(group):
            return super().new_state(group)
        moments = {name: torch.zeros_like(group.main, dtype=torch.uint8) for name in self.state_names}
        return moments | {f"{name}_scales": group.main.new_zeros(-(-len(group.main) // _BLOCK)) for name in moments}

    def read_state(self, group: ParamGroup, name: str) -> Tensor:
        """Dequantises onto the host, or a save would need all the device memory that quantising has freed."""
        if not _is_quantised(group):
            return super().read_state(group, name)
        moment, scales = group.state[name], group.state[f"{name}_scales"]
        return self._kernels.dequantize_blockwise(moment, absmax=scales, code=self._codes[name], blocksize=_BLOCK).cpu()

    def write_state(self, group: ParamGroup, name: str, values: Tensor) -> None:
        if _is_quantised(group):
            code = self._codes[name]
            values, details = self._kernels.quantize_blockwise(values.to(code.device), code=code, blocksize=_BLOCK)
            group.state[f"{name}_scales"] = details.absmax
        super().write_state(group, name, values)

    def update(self, group: ParamGroup, grad: Tensor, lr: float, grad_scale: float) -> None:
        if not _is_quantised(group):
            super().update(group, grad, lr, grad_scale)
            return
        self._kernels.optimizer_update_8bit_blockwise(
            "adam",
            grad,
            group.main,
            state1=group.state["exp_avg"],
            state2=group.state["exp_avg_sq"],
            beta1=self.config.adam_beta1,
            beta2=self.config.adam_beta2,
            beta3=0.0,
            alpha=0.0,
            eps=self.config.adam_eps,
            step=self.updates + 1,
            lr=lr,
            qmap1=self._codes["exp_avg"],
            qmap2=self._codes["exp_avg_sq"],
            absmax1=group.state["exp_avg_scales"],
            absmax2=group.state["exp_avg_sq_scales"],
            weight_decay=group.weight_decay,
            gnorm_scale=grad_scale,
        )
        group.sync_weights()


def _is_quantised(group: ParamGroup) -> bool:
    return group.role == "matrix" and not group.is_table
