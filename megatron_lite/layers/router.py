"""Chooses each token's experts, and balances their load in ways that no layout can change."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.config.decoder import DecoderConfig
from megatron_lite.layers.micro_batch import MicroBatch
from megatron_lite.layers.objective import TOKENS_PER_EXPERT, Loss, Metric
from megatron_lite.sharding.parameters import STATISTICS, WEIGHT, LogicalTensor, ShardedModule
from megatron_lite.tensor_parallel.all_reduce import AllReduce
from megatron_lite.tensor_parallel.group import TensorParallelGroup
from megatron_lite.tensor_parallel.linear import Fp32OutputLinear, Projection

AUX_LOSS, Z_LOSS = "aux_loss", "router_z_loss"
BIAS = "e_score_correction_bias"
_TINY = 1e-20  # sigmoid scores can all be zero


def router_terms(config: DecoderConfig) -> dict[str, Metric]:
    """Declares the routers' losses. Each is logged as its mean over the layers, and trained on as its sum."""
    terms: dict[str, Metric] = {}
    layers = len(config.expert_layers)
    if config.aux_loss_type == "seq_aux_loss":
        terms[AUX_LOSS] = Loss(weight=config.moe_aux_loss_coeff * layers, per="sample")
    elif config.aux_loss_type == "global_aux_loss":
        terms[AUX_LOSS] = Loss(weight=config.moe_aux_loss_coeff * layers, per="token")
    if config.moe_z_loss_coeff:
        terms[Z_LOSS] = Loss(weight=config.moe_z_loss_coeff * layers, per="token")
    return terms


class Routing(NamedTuple):
    weights: Tensor  # [local tokens, top k], fp32
    choices: Tensor  # [local tokens, top k]; padding has the number of experts
    sums: dict[str, Tensor]


class Router(ShardedModule):
    """All that follows its matmul is fp32, as half precision would turn close scores into ties."""

    bias: Tensor  # it changes which experts are chosen, but not their weights
    last_load: Tensor  # each expert's part of all choices in the last step's global batch

    def __init__(self, name: str, config: DecoderConfig, group: TensorParallelGroup, routes_padding: bool) -> None:
        super().__init__()
        self.config, self.group, self.experts = config, group, config.num_experts
        self.routes_padding = routes_padding  # it is never counted
        self.aux_loss_type, self.layers = config.aux_loss_type, len(config.expert_layers)
        self.logits = Fp32OutputLinear(
            Projection(name, config.hidden_size, self.experts, config.init_method_std, config.moe_router_linear_bias),
            group,
        )
        self.sum_over_sample = AllReduce.over_sample(group)
        self.declare_buffer("last_load", LogicalTensor(f"{name}.load", (self.experts,), 1 / self.experts), STATISTICS)
        if config.moe_router_enable_expert_bias:
            self.declare_buffer("bias", LogicalTensor(f"{name}.{BIAS}", (self.experts,)), WEIGHT)

    def forward(self, hidden: Tensor, batch: MicroBatch) -> Routing:
        config, logits = self.config, self.logits(hidden)
        scores = logits.sigmoid() if config.moe_router_score_function == "sigmoid" else logits.softmax(1)
        choices = self._choose(logits.detach(), scores.detach())
        weights = scores.gather(1, choices)
        if config.renormalizes:
            weights = weights / (weights.sum(1, keepdim=True) + _TINY)
        weights = weights * config.moe_router_topk_scaling_factor
        if "is_real" not in batch.tensors:  # while generating
            return Routing(weights, choices, {})
        is_real = self.group.local_part(batch["is_real"].flatten())[:, None]
        sums = {TOKENS_PER_EXPERT: self._is_chosen(choices, is_real).sum(0)}
        if self.aux_loss_type:
            sums[AUX_LOSS] = self._aux_loss(scores, choices, is_real, batch) / self.layers
        if config.moe_z_loss_coeff:
            sums[Z_LOSS] = (logits.logsumexp(1, keepdim=True).square() * is_real).sum() / self.layers
        return Routing(weights, choices if self.routes_padding else choices.masked_fill(~is_real, self.experts), sums)

    def update(self, counts: Tensor, moves_bias: bool = True) -> None:
        """Takes the integer counts of a step's global batch."""
        total = counts.sum()
        self.last_load.copy_(torch.where(total > 0, counts / total, self.last_load))
        if moves_bias and "bias" in self.saved_buffers and self.saved_buffers["bias"].state_name == WEIGHT:
            self.bias.add_((total - self.experts * counts).sign(), alpha=self.config.moe_router_bias_update_rate)

    def _choose(self, logits: Tensor, scores: Tensor) -> Tensor:
        config = self.config
        if config.moe_router_enable_expert_bias:
            scores = scores + self.bias
        elif config.moe_router_num_groups and config.moe_router_score_function == "softmax" and config.renormalizes:
            scores = logits  # as in Megatron, whose softmax then follows the choice
        if config.moe_router_num_groups and config.moe_router_group_topk:
            grouped = scores.view(scores.shape[0], config.moe_router_num_groups, -1)
            groups = grouped.topk(config.group_scores).values.sum(2).topk(config.moe_router_group_topk).indices
            is_open = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter(1, groups, True)
            scores = grouped.masked_fill(~is_open[..., None], -torch.inf).flatten(1)
        return scores.topk(config.moe_router_topk).indices

    def _is_chosen(self, choices: Tensor, is_real: Tensor) -> Tensor:
        """Returns [local tokens, experts]."""
        return is_real.new_zeros(choices.shape[0], self.experts).scatter(1, choices, True) & is_real

    def _aux_loss(self, scores: Tensor, choices: Tensor, is_real: Tensor, batch: MicroBatch) -> Tensor:
        """Returns the local tokens' part of experts x sum(f x P). As f has no gradient, that is a sum over tokens."""
        config = self.config
        if config.moe_router_score_function == "sigmoid":
            scores = scores / (scores.sum(1, keepdim=True) + _TINY)
        if self.aux_loss_type == "global_aux_loss":  # this step's f is known only once its passes have ended
            return self.experts * (scores * self.last_load * is_real).sum()
        if config.moe_router_enable_expert_bias or config.moe_router_num_groups:  # as in Megatron, f is without them
            choices = scores.detach().topk(config.moe_router_topk).indices
        samples, sample_numbers = batch.samples_of_tokens()
        sample_of = self.group.local_part(sample_numbers)
        # These are whole numbers, so the order of their sum does not matter.
        local = scores.new_zeros(samples, self.experts).index_add(
            0, sample_of, self._is_chosen(choices, is_real).float()
        )
        counts = self.sum_over_sample(local)
        totals = counts.sum(1, keepdim=True).clamp(min=1)  # top k x a sample's tokens
        factors = counts * (self.experts * config.moe_router_topk / totals.square())
        return (scores * factors[sample_of] * is_real).sum()
