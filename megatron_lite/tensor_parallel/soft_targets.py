"""A teacher's distribution as the target of a vocabulary-parallel head. Neither model's logits are gathered."""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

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
    """Mixes a divergence into one micro-batch's loss. The head leaves the sums of the two parts here."""

    teacher: TeacherOutputs
    config: DistillationConfig
    vocab_size: int  # the tokens that both models have. Beyond them, one of the two has only padding.
    cross_entropy: Tensor = field(init=False)  # over the labels among the local tokens
    divergence: Tensor = field(init=False)

    def start(self, tokens: HeadTokens, chunk_size: int) -> None:
        self._chunks = self.teacher.head.chunks(self.teacher.hidden, tokens, chunk_size)

    def of_next_chunk(self, logits: Tensor, weights: Tensor | None, compiles: bool) -> tuple[Tensor, Tensor | None]:
        """Returns each token's divergence and, given their `weights`, the gradient of the first columns of `logits`."""
        head, squared_temperature = self.teacher.head, self.config.distillation_temperature**2
        columns = len(range(head.ids.start, min(head.ids.stop, self.vocab_size)))
        _, _, compute_teacher_logits = next(self._chunks)
        both = logits[:, :columns], compute_teacher_logits()[:, :columns]
        run = partial(run_pass, config=self.config, is_compiled=compiles and columns > 0)
        log_totals = all_gather_stack(run(log_sums, *both), head.group).logsumexp(0)
        sums = all_gather_stack(run(divergence_sums, *both, log_totals), head.group).sum(0)
        if weights is None:
            return sums[:, 0] * squared_temperature, None
        gradient = run(divergence_gradient, *both, log_totals, sums, weights * squared_temperature)
        return sums[:, 0] * squared_temperature, gradient
