"""bitsandbytes' AdamW with 8-bit moments (Dettmers et al., 2022), on each rank's own shard."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_lite.config.optimizer import OptimizerConfig
from megatron_lite.optim.adamw import AdamW
from megatron_lite.optim.optimizer import Master

_BLOCK = 256  # elements that share a scale; the kernel fixes this


class AdamW8Bit(AdamW):
    """Norms and biases keep fp32 moments, and so do embeddings, whose rare rows' variances would round to zero."""

    def __init__(self, masters: Sequence[Master], config: OptimizerConfig) -> None:
        from bitsandbytes import functional

        super().__init__(masters, config)
        self._kernels = functional
        narrow = {number: each.values for number, each in enumerate(masters) if _is_quantised(each)}
        self._scales = {
            kind: {number: values.new_zeros(-(-len(values) // _BLOCK)) for number, values in narrow.items()}
            for kind in self.kinds
        }
        device = masters[0].values.device if masters else None
        self._codes = {kind: functional.create_dynamic_map(signed=kind == "exp_avg").to(device) for kind in self.kinds}

    def new_moment(self, master: Master) -> Tensor:
        return torch.zeros_like(master.values, dtype=torch.uint8 if _is_quantised(master) else None)

    def moment(self, kind: str, number: int) -> Tensor:
        """On the host, or a save would need all the device memory that quantising has freed."""
        if number not in self._scales[kind]:
            return super().moment(kind, number)
        stored, scales = self.moments[kind][number], self._scales[kind][number]
        return self._kernels.dequantize_blockwise(stored, absmax=scales, code=self._codes[kind], blocksize=_BLOCK).cpu()

    def set_moment(self, kind: str, number: int, values: Tensor) -> None:
        if number in self._scales[kind]:
            code = self._codes[kind]
            values, state = self._kernels.quantize_blockwise(values.to(code.device), code=code, blocksize=_BLOCK)
            self._scales[kind][number] = state.absmax
        super().set_moment(kind, number, values)

    def step(self, number: int, grad: Tensor, lr: float, grad_scale: float) -> None:
        config, master, (mean, variance) = self.config, self._masters[number], self.kinds
        if number not in self._scales[mean]:
            super().step(number, grad, lr, grad_scale)
            return
        self._kernels.optimizer_update_8bit_blockwise(
            "adam",
            grad,
            master.values,
            state1=self.moments[mean][number],
            state2=self.moments[variance][number],
            beta1=config.adam_beta1,
            beta2=config.adam_beta2,
            beta3=0.0,
            alpha=0.0,
            eps=config.adam_eps,
            step=self.updates + 1,
            lr=lr,
            qmap1=self._codes[mean],
            qmap2=self._codes[variance],
            absmax1=self._scales[mean][number],
            absmax2=self._scales[variance][number],
            weight_decay=config.weight_decay,
            gnorm_scale=grad_scale,
        )
        master.update_weights()


def _is_quantised(master: Master) -> bool:
    return master.holds_matrices and not master.holds_tables
