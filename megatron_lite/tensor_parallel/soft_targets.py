"""A teacher's distribution as the target of a vocabulary-parallel head. Neither model's logits are gathered."""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from megatron_lite.config.distillation import DistillationConfig
from megatron_lite.distributed.collectives import all_gather_stack
from megatron_lite.kernels.divergence import divergence_gradient, divergence_sums, log_sums, run_pass
from megatron_lite.tensor_parallel.head_chunks import HeadTokens

if TYPE_CHECKING:
    from megatron_lite.tensor_parallel.head import VocabParallelHead


class TeacherOutputs(NamedTuple):
    """A teacher's head with its input. The student's head computes the logits, a chunk at a time beside its own."""

    head: "VocabParallelHead"
    hidden: Tensor  # [local tokens, the teacher's hidden size]


@dataclass
class SoftTargets:
    """Mixes a divergence into one micro-batch's loss. Afterwards it holds the sums of the two parts."""

    teacher: TeacherOutputs
    config: DistillationConfig
    vocab_size: int  # the tokens that both models have. Beyond them, one of the two has only padding.
    cross_entropy: Tensor = field(init=False)  # over the labels among the local tokens
    divergence: Tensor = field(init=False)

    def cross_entropy_weights(self, weights: Tensor) -> Tensor:
        """Returns the part of each token's weight that the divergence leaves to the cross-entropy."""
        return weights * (1 - self.config.distillation_weight)

    def start(self, tokens: HeadTokens, chunk_size: int, differentiate: bool, compiles: bool) -> None:
        """Prepares for the student's chunks, which `add_chunk` must then get in order."""
        self._tokens, self._differentiates, self._compiles = tokens, differentiate, compiles
        self._chunks = self.teacher.head.chunks(self.teacher.hidden, tokens, chunk_size)
        self._divergences: list[Tensor] = []

    def add_chunk(self, logits: Tensor, weights: Tensor) -> Tensor | None:
        """Records each token's divergence. Returns its gradient for the first columns of `logits`, if one is wanted."""
        head, squared_temperature = self.teacher.head, self.config.distillation_temperature**2
        columns = len(range(head.ids.start, min(head.ids.stop, self.vocab_size)))
        _, _, compute_teacher_logits = next(self._chunks)
        both = logits[:, :columns], compute_teacher_logits()[:, :columns]
        run = partial(run_pass, config=self.config, is_compiled=self._compiles and columns > 0)
        log_totals = all_gather_stack(run(log_sums, *both), head.group).logsumexp(0)
        sums = all_gather_stack(run(divergence_sums, *both, log_totals), head.group).sum(0)
        self._divergences.append(sums[:, 0] * squared_temperature)
        if not self._differentiates:
            return None
        weights = weights * self.config.distillation_weight * squared_temperature
        return run(divergence_gradient, *both, log_totals, sums, weights)

    def finish(self, cross_entropies: Tensor, has_label: Tensor) -> Tensor:
        """Records the sums of the two parts, and returns each token's mixed loss."""
        divergences, group = torch.cat(self._divergences), self.teacher.head.group
        self.cross_entropy = self._tokens.local_sum(cross_entropies * has_label, group)
        self.divergence = self._tokens.local_sum(divergences * has_label, group)
        weight = self.config.distillation_weight
        return (1 - weight) * cross_entropies + weight * divergences
