"""Learning a teacher's distribution over the next token."""

from dataclasses import dataclass

from megatron_lite.config.options import OptionGroup, UnusedFlagRule, flag_name, option
from megatron_lite.utils.errors import UserError

FORWARD_KL, REVERSE_KL, JSD = "forward_kl", "reverse_kl", "jsd"


@dataclass(frozen=True, kw_only=True)
class DistillationConfig(OptionGroup):
    """Distillation."""

    teacher: str | None = option(
        None,
        "Learn from this model, which must have the same vocabulary. It may be whatever --load takes.",
        is_local=True,
    )
    distillation_loss: str = option(
        FORWARD_KL, "The divergence between teacher and student.", choices=(FORWARD_KL, REVERSE_KL, JSD)
    )
    distillation_temperature: float = option(
        1.0, "Divide both models' logits by this, and multiply the divergence by its square.", above=0
    )
    distillation_weight: float = option(
        1.0, "The divergence's share of the loss. The labels' cross-entropy has the rest.", at_least=0, at_most=1
    )
    jsd_beta: float = option(
        0.5, "The teacher's weight in the mixture that jsd compares both models with.", above=0, below=1
    )

    def check(self) -> None:
        if self.teacher is None and (details := self.changed_options()):
            raise UserError(f"{flag_name(details[0])} is about distillation, and needs --teacher.")

    def unused_flag_rules(self) -> list[UnusedFlagRule]:
        return [UnusedFlagRule(self.distillation_loss != JSD, ["jsd_beta"], "without --distillation-loss jsd")]
