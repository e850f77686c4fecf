"""Routing and balancing by megatron-core's functions, on the whole global batch, inside a transformers model."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch

from megatron_lite.data.samples import IGNORED_LABEL


@dataclass(frozen=True)
class Routing:
    """It holds the values of the flags."""

    balancing: str = "none"
    aux: float = 0.0
    z: float = 0.0
    bias_rate: float = 0.0
    score: str = "softmax"
    groups: tuple[int, int] | None = None
    scale: float = 1.0

    def flags(self):
        flags = (
            f"--moe-router-load-balancing-type {self.balancing} --moe-aux-loss-coeff {self.aux} "
            f"--moe-z-loss-coeff {self.z} --moe-router-score-function {self.score} "
            f"--moe-router-topk-scaling-factor {self.scale}"
        )
        if self.bias_rate:
            flags += f" --moe-router-enable-expert-bias --moe-router-bias-update-rate {self.bias_rate}"
        if self.groups:
            flags += f" --moe-router-num-groups {self.groups[0]} --moe-router-group-topk {self.groups[1]}"
        return flags

    def attach(self, model):
        return _Routers(self, model)


class _Routers:
    def __init__(self, routing, model):
        self.megatron = pytest.importorskip("megatron.core.transformer.moe.moe_utils")  # a GPU machine may lack it
        self.routing, self.metrics, self.seen = routing, [], {}
        self.gates = {name: module for name, module in model.named_modules() if name.endswith("mlp.gate")}
        self.bias = {name: torch.zeros(gate.num_experts) for name, gate in self.gates.items()}
        self.last_counts = {}
        for name, gate in self.gates.items():
            gate.forward = partial(self._route, name, gate)

    def _route(self, name, gate, hidden):
        routing, logits = self.routing, hidden.flatten(0, -2) @ gate.weight.t()
        weights, is_chosen = self.megatron.topk_routing_with_score_function(
            logits,
            gate.top_k,
            not getattr(gate, "norm_topk_prob", True),
            *(routing.groups or (None, None)),
            scaling_factor=routing.scale,
            score_function=routing.score,
            expert_bias=self.bias[name] if routing.bias_rate else None,
        )
        self.seen[name] = logits, is_chosen
        choices = is_chosen.nonzero()[:, 1].view(len(logits), -1)
        return logits, weights.gather(1, choices), choices

    def end_step(self, labels):
        """Moves the biases, and returns the weighted losses of the last forward pass."""
        lengths = [max((row != IGNORED_LABEL).nonzero()[0], default=-1) + 1 for row in labels]
        samples = [torch.arange(length) + number * labels.shape[1] for number, length in enumerate(lengths)]
        real, aux, z, imbalance = torch.cat(samples), [], [], []
        for name, (logits, is_chosen) in self.seen.items():
            counts, top_k = is_chosen[real].sum(0).float(), self.gates[name].top_k
            if self.routing.balancing == "seq_aux_loss":
                losses = [self._aux_loss(logits[rows], top_k) for rows in samples if len(rows)]
                aux.append(sum(losses) / len(samples))
            else:
                last_counts = self.last_counts.get(name, counts)
                load = last_counts / last_counts.sum()
                aux.append(self._aux_loss(logits[real], top_k, load * top_k * len(real)))
            z.append(self.megatron.z_loss_func(logits[real], 1.0))
            imbalance.append(counts.max() / counts.mean())
            self.bias[name] = self.bias[name] + self.routing.bias_rate * (counts.mean() - counts).sign()
            self.last_counts[name] = counts
        logged = {"expert_imbalance": imbalance}
        logged |= {"aux_loss": aux} if self.routing.aux else {}
        logged |= {"router_z_loss": z} if self.routing.z else {}
        self.metrics.append({name: torch.stack(layers).mean().item() for name, layers in logged.items()})
        return self.routing.aux * sum(aux) + self.routing.z * sum(z)

    def biases(self):
        return {f"{name}.e_score_correction_bias": bias for name, bias in self.bias.items() if self.routing.bias_rate}

    def _aux_loss(self, logits, top_k, counts=None):
        is_chosen, scores = self.megatron.compute_routing_scores_for_aux_loss(logits, top_k, self.routing.score)
        counts = is_chosen.sum(0) if counts is None else counts
        return self.megatron.switch_load_balancing_loss_func(scores, counts, len(logits), top_k, logits.shape[1], 1.0)
