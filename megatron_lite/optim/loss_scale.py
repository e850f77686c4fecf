"""fp16's loss scale. The dynamic one follows DeepSpeed's, step for step."""

from dataclasses import dataclass

from megatron_lite.config.optimizer import LossScaleConfig
from megatron_lite.utils.errors import NotFinite
from megatron_lite.utils.stored import StoredRecord

_OVERFLOWS_AT_A_FIXED_SCALE = 20


@dataclass(frozen=True)
class LossScale(StoredRecord):
    scale: float
    overflows_left: int  # until the scale is halved, or a fixed one is given up
    clean_steps: int = 0  # since the last overflow

    stored_keys = ("scale", "credit", "clean_steps")

    @staticmethod
    def initial(config: LossScaleConfig) -> "LossScale":
        if config.loss_scale:
            return LossScale(config.loss_scale, _OVERFLOWS_AT_A_FIXED_SCALE)
        return LossScale(config.initial_loss_scale, config.hysteresis)

    def after_step(self, overflowed: bool, config: LossScaleConfig) -> "LossScale":
        if config.loss_scale:
            if overflowed and self.overflows_left <= 1:
                raise NotFinite(
                    f"{_OVERFLOWS_AT_A_FIXED_SCALE} steps in a row overflowed fp16 at the fixed loss scale "
                    f"{self.scale:g}, so the run stops. Lower --loss-scale, drop it for a dynamic scale, or use --bf16."
                )
            return LossScale(self.scale, self.overflows_left - 1) if overflowed else self.initial(config)
        if not overflowed:
            doubles = self.clean_steps > 0 and self.clean_steps % config.loss_scale_window == 0
            overflows_left = config.hysteresis if doubles or config.consecutive_hysteresis else self.overflows_left
            return LossScale(self.scale * (2 if doubles else 1), overflows_left, self.clean_steps + 1)
        if self.overflows_left > 1:
            return LossScale(self.scale, self.overflows_left - 1)
        if self.scale <= config.min_loss_scale:
            raise NotFinite(
                f"The gradients overflow fp16 even at the least loss scale, {self.scale:g}, so the run stops without "
                "that update. Use --bf16, or a lower --lr."
            )
        return LossScale(max(self.scale / 2, config.min_loss_scale), self.overflows_left)
