"""DPO's losses for each pair, under TRL's names. docs/preferences.md has their formulas."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from megatron_lite.config.preferences import PreferenceConfig


@dataclass(frozen=True)
class LogRatios:
    """Each answer's log-probability less the reference's, and its number of labels. Both are [pairs, 2]."""

    summed: Tensor
    lengths: Tensor
    config: PreferenceConfig

    @property
    def rewards(self) -> tuple[Tensor, ...]:
        return (self.config.preference_beta * self.summed).unbind(1)

    @property
    def margin(self) -> Tensor:
        chosen, rejected = self.rewards
        return chosen - rejected

    @property
    def margin_per_token(self) -> Tensor:
        chosen, rejected = self.rewards
        return chosen / self.lengths[:, 0] - rejected / self.lengths[:, 1]


def _ipo(ratios: LogRatios) -> Tensor:
    return ((ratios.margin_per_token - 0.5) / ratios.config.preference_beta).square()


def _robust(ratios: LogRatios) -> Tensor:
    flipped = ratios.config.preference_label_smoothing
    return (flipped * logsigmoid(-ratios.margin) - (1 - flipped) * logsigmoid(ratios.margin)) / (1 - 2 * flipped)


def _udpo(ratios: LogRatios) -> Tensor:
    flipped = ratios.config.preference_label_smoothing
    if not flipped:
        return -logsigmoid(ratios.margin)
    odds = flipped / (1 - flipped)
    log_likelihood = torch.logaddexp(logsigmoid(ratios.margin), logsigmoid(-ratios.margin) + math.log(odds))
    return log_likelihood * (odds**0.5 + 1) / (odds**0.5 - 1)


def _exo_pair(ratios: LogRatios) -> Tensor:
    flipped = ratios.config.preference_label_smoothing
    agrees, disagrees = logsigmoid(ratios.margin), logsigmoid(-ratios.margin)
    return agrees.exp() * (agrees - math.log(1 - flipped)) + disagrees.exp() * (disagrees - math.log(flipped))


def _nca_pair(ratios: LogRatios) -> Tensor:
    chosen, rejected = ratios.rewards
    return -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2


def _bco_pair(ratios: LogRatios) -> Tensor:
    chosen, rejected = ratios.rewards
    return -logsigmoid(chosen) - logsigmoid(-rejected)


def _sppo_hard(ratios: LogRatios) -> Tensor:
    chosen, rejected = ratios.rewards
    return ((chosen - 0.5).square() + (rejected + 0.5).square()) / ratios.config.preference_beta**2


def _apo_zero(ratios: LogRatios) -> Tensor:
    chosen, rejected = ratios.rewards
    return (-chosen).sigmoid() + rejected.sigmoid()


def _apo_down(ratios: LogRatios) -> Tensor:
    chosen, _ = ratios.rewards
    return chosen.sigmoid() + (-ratios.margin).sigmoid()


def _discopop(ratios: LogRatios) -> Tensor:
    tempered = ratios.margin / ratios.config.discopop_tau
    # One exponential for the second product, whose factors alone can overflow and underflow.
    return -logsigmoid(ratios.margin) * (-tempered).sigmoid() + (logsigmoid(tempered) - ratios.margin).exp()


PAIR_LOSSES: dict[str, Callable[[LogRatios], Tensor]] = {
    "sigmoid": lambda ratios: -logsigmoid(ratios.margin),
    "sigmoid_norm": lambda ratios: -logsigmoid(ratios.margin_per_token),
    "hinge": lambda ratios: (1 - ratios.margin).relu(),
    "ipo": _ipo,
    "robust": _robust,
    "udpo": _udpo,
    "exo_pair": _exo_pair,
    "nca_pair": _nca_pair,
    "bco_pair": _bco_pair,
    "sppo_hard": _sppo_hard,
    "apo_zero": _apo_zero,
    "apo_down": _apo_down,
    "discopop": _discopop,
}
