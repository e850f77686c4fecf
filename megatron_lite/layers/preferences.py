"""Objectives on pairs of a chosen and a rejected answer: DPO, SimPO and ORPO."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from megatron_lite.config.preferences import DPO, SFT, PreferenceConfig
from megatron_lite.layers.dpo_losses import PAIR_LOSSES, LogRatios
from megatron_lite.layers.micro_batch import BlockOutputs, MicroBatch
from megatron_lite.layers.objective import LOSS, HeadOutputs, Loss, Metric, Objective, TotalLoss

REWARD_ACCURACY = "rewards/accuracies"
_CHOSEN, _REJECTED, _MARGIN, _LIKELIER = "rewards/chosen", "rewards/rejected", "rewards/margins", "logps/accuracies"
_PAIR_LOSS, _SFT_LOSS = "preference_loss", "sft_loss"
_TIE = 1e-4  # a smaller margin is rounding, whose sign would follow the layout
_NEARLY_CERTAIN = -1e-7  # the odds of an answer whose log-probability has been rounded to 0 are infinite


class Answers(NamedTuple):
    """Both are [pairs, 2] in fp64, with the chosen answer first. A filler has no labels."""

    log_probs: Tensor
    label_counts: Tensor

    @staticmethod
    def of(outputs: HeadOutputs, batch: MicroBatch) -> "Answers":
        pairs, pair_numbers = batch.samples_of_tokens()
        per_token = torch.stack([outputs.log_probs, outputs.is_labelled.float()])
        sums = outputs.sum_by_sequence(per_token, 2 * pair_numbers + batch["is_rejected"].flatten(), 2 * pairs)
        return Answers(sums[0].view(pairs, 2), sums[1].detach().view(pairs, 2))

    @property
    def lengths(self) -> Tensor:
        return self.label_counts.clamp(min=1)

    @property
    def mean_log_probs(self) -> Tensor:
        return self.log_probs / self.lengths


class PreferenceObjective(Objective, ABC):
    """The mean of a loss over the pairs, and perhaps the chosen answers' cross-entropy beside it."""

    reads_padding = False

    def __init__(self, config: PreferenceConfig, sft_weight: float = 0.0) -> None:
        self.config = config
        losses: dict[str, Metric] = {LOSS: Loss(per="sample")}
        if sft_weight:
            parts = {_PAIR_LOSS: Loss(per="sample"), _SFT_LOSS: Loss(weight=sft_weight, per="chosen label")}
            losses = {LOSS: TotalLoss(parts=tuple(parts)), **parts}
        metrics = dict.fromkeys((REWARD_ACCURACY, _MARGIN, _CHOSEN, _REJECTED, _LIKELIER), Metric(per="sample"))
        self.terms = losses | metrics  # type: ignore[misc]

    @abstractmethod
    def losses_and_rewards(self, answers: Answers, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Returns [pairs] and [pairs, 2]."""

    def sums(self, outputs: HeadOutputs, batch: MicroBatch) -> dict[str, Tensor]:
        answers = Answers.of(outputs, batch)
        losses, rewards = self.losses_and_rewards(answers, batch)
        chosen, rejected = rewards.detach().unbind(1)
        by_pair = (
            {_PAIR_LOSS: losses, _SFT_LOSS: -answers.log_probs[:, 0]} if _SFT_LOSS in self.terms else {LOSS: losses}
        )
        by_pair |= {_CHOSEN: chosen, _REJECTED: rejected, _MARGIN: chosen - rejected}
        by_pair[REWARD_ACCURACY] = chosen - rejected > _TIE
        by_pair[_LIKELIER] = answers.log_probs[:, 0] - answers.log_probs[:, 1] > _TIE
        # Every rank that has a part of the tokens has computed all pairs, and so adds only its share of each.
        weights = (answers.label_counts[:, 0] > 0).double() / outputs.token_ranks
        return {name: (values * weights).sum().float() for name, values in by_pair.items()}


class Dpo(PreferenceObjective):
    def __init__(self, config: PreferenceConfig) -> None:
        super().__init__(config, config.loss_weights.get(SFT, 0.0))

    def block_outputs(self, outputs: HeadOutputs, batch: MicroBatch) -> BlockOutputs:
        """Returns the sums. The reference's own pass has no reference yet, and gets the answers' log-probabilities."""
        if "reference_log_probs" not in batch.tensors:
            return (Answers.of(outputs, batch).log_probs,)
        return super().block_outputs(outputs, batch)

    def losses_and_rewards(self, answers: Answers, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        reference = batch["reference_log_probs"].view(-1, 2).masked_fill(answers.label_counts == 0, 0)
        ratios = LogRatios(answers.log_probs - reference, answers.lengths, self.config)
        losses = torch.zeros_like(ratios.margin)
        for name, weight in self.config.loss_weights.items():
            if name != SFT:
                losses = losses + weight * PAIR_LOSSES[name](ratios)
        return losses, self.config.preference_beta * ratios.summed


class Simpo(PreferenceObjective):
    def losses_and_rewards(self, answers: Answers, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        rewards = self.config.preference_beta * answers.mean_log_probs
        surplus = rewards[:, 0] - rewards[:, 1] - self.config.simpo_gamma
        flipped = self.config.preference_label_smoothing
        return -(1 - flipped) * logsigmoid(surplus) - flipped * logsigmoid(-surplus), rewards


class Orpo(PreferenceObjective):
    def __init__(self, config: PreferenceConfig) -> None:
        super().__init__(config, sft_weight=1.0)

    def losses_and_rewards(self, answers: Answers, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        beta, means = self.config.preference_beta, answers.mean_log_probs.clamp(max=_NEARLY_CERTAIN)
        log_odds = means - (-means.expm1()).log()
        return -beta * logsigmoid(log_odds[:, 0] - log_odds[:, 1]), beta * means


PREFERENCE_OBJECTIVES: dict[str, type[Dpo | Simpo | Orpo]] = {DPO: Dpo, "simpo": Simpo, "orpo": Orpo}
