"""What fine-tuning minimises: the cross-entropy of targets, or a loss on preference pairs."""

from dataclasses import dataclass

from megatron_lite.config.options import OptionGroup, UnusedFlagRule, flag_name, option
from megatron_lite.utils.errors import UserError, require

SFT, DPO = "sft", "dpo"
DPO_LOSS_TYPES = (
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "udpo", "exo_pair", "nca_pair", "bco_pair", "sppo_hard"),
    *("apo_zero", "apo_down", "discopop", "sft"),
)
_SORTING_TYPES = ("aot", "aot_unpaired")
_SMOOTHED_TYPES = ("robust", "udpo", "exo_pair")


@dataclass(frozen=True, kw_only=True)
class PreferenceConfig(OptionGroup):
    """Preferences."""

    objective: str = option(
        SFT,
        "The loss. sft is the cross-entropy of targets, and the others read pairs of a chosen and a rejected answer.",
        choices=(SFT, DPO, "simpo", "orpo"),
    )
    chosen_field: str = option("chosen", "The key or column that holds the better answer.")
    rejected_field: str = option("rejected", "The key or column that holds the worse answer.")
    preference_beta: float = option(
        0.1,
        "The beta that scales the rewards, or in ORPO weighs the odds ratio's loss.",
        aliases=("beta", "dpo_beta"),
        above=0,
    )
    dpo_loss_type: tuple[str, ...] = option(
        ("sigmoid",), f"One or more of TRL's losses: {', '.join(DPO_LOSS_TYPES)}.", aliases=("loss_type",)
    )
    dpo_loss_weights: tuple[float, ...] = option(
        (), "A weight for each loss of --dpo-loss-type. Default: 1 for each.", aliases=("loss_weights",), at_least=0
    )
    preference_label_smoothing: float = option(
        0.0,
        "The share of pairs that are taken to be the wrong way round, in robust, udpo, exo_pair and SimPO.",
        aliases=("label_smoothing",),
        at_least=0,
        below=0.5,
    )
    discopop_tau: float = option(0.05, "The temperature at which discopop blends its two losses.", above=0)
    simpo_gamma: float = option(0.5, "The margin of rewards that SimPO aims for.", at_least=0)
    reference_model: str | None = option(
        None,
        "DPO's reference model, or its new place if it has moved. Default: the model that the run began with.",
        is_local=True,
    )

    @property
    def reads_pairs(self) -> bool:
        return self.objective != SFT

    @property
    def loss_weights(self) -> dict[str, float]:
        return dict(zip(self.dpo_loss_type, self.dpo_loss_weights or [1.0] * len(self.dpo_loss_type), strict=True))

    def check(self) -> None:
        if not self.reads_pairs and (details := self.changed_options()):  # it was surely meant to be DPO
            raise UserError(f"{flag_name(details[0])} is about preferences. Add --objective dpo, simpo or orpo.")
        types, weights = self.dpo_loss_type, self.dpo_loss_weights
        for name in types:
            require(
                name not in _SORTING_TYPES,
                f"--dpo-loss-type {name} sorts the pairs of a micro-batch, so its result would follow the layout. "
                "Choose another.",
            )
            require(name in DPO_LOSS_TYPES, f"--dpo-loss-type {name} is none of {', '.join(DPO_LOSS_TYPES)}.")
        require(types and len(set(types)) == len(types), "--dpo-loss-type must name at least one loss, and each once.")
        require(
            len(weights) in (0, len(types)),
            f"--dpo-loss-weights has {len(weights)} weights, but --dpo-loss-type names {len(types)} losses.",
        )
        require(any(self.loss_weights.values()), "--dpo-loss-weights are all 0, so nothing would be learnt.")
        require(
            self.preference_label_smoothing or "exo_pair" not in types,
            "--dpo-loss-type exo_pair needs a --preference-label-smoothing above 0, such as 1e-3.",
        )

    def unused_flag_rules(self) -> list[UnusedFlagRule]:
        if not self.reads_pairs:
            return []
        is_dpo, types = self.objective == DPO, set(self.dpo_loss_type)
        is_smoothed = self.objective == "simpo" or (is_dpo and types.intersection(_SMOOTHED_TYPES))
        with_this = f"with --objective {self.objective}"
        with_types = f"with --dpo-loss-type {' '.join(self.dpo_loss_type)}" if is_dpo else with_this
        return [
            UnusedFlagRule(not is_dpo, ["dpo_loss_type", "dpo_loss_weights", "reference_model"], with_this),
            UnusedFlagRule(self.objective != "simpo", ["simpo_gamma"], with_this),
            UnusedFlagRule(not is_smoothed, ["preference_label_smoothing"], with_types),
            UnusedFlagRule(not (is_dpo and "discopop" in types), ["discopop_tau"], with_types),
            UnusedFlagRule(True, ["target_field", "eval_target_field"], with_this),
        ]
