"""Collects the named sums that blocks return, and gives the losses among them their gradients."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from torch import Tensor

from megatron_lite.layers.micro_batch import BlockOutputs
from megatron_lite.layers.objective import TOKENS_PER_EXPERT, Loss, Metric
from megatron_lite.utils.errors import require


class NamedSums:
    """Holds this rank's part of each term over one step or one evaluation."""

    def __init__(self, terms: Mapping[str, Metric], gradient_of: Callable[[Loss], Tensor] | None = None) -> None:
        """`gradient_of` returns the gradient with respect to a loss's sum. Evaluation needs none."""
        self._terms, self._gradient_of = terms, gradient_of
        self.values: dict[str, list[Tensor]] = {name: [] for name in terms}
        self.tokens_per_expert: dict[int, list[Tensor]] = defaultdict(list)  # by block

    def take(self, block: int, outputs: BlockOutputs) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        """Records a block's sums. Returns its activations, and the sums that are differentiable losses."""
        if not (outputs and isinstance(outputs[-1], dict)):
            return tuple(outputs), {}
        *activations, sums = outputs
        losses = {}
        for name, value in sums.items():
            if name == TOKENS_PER_EXPERT:
                self.tokens_per_expert[block].append(value)
                continue
            require(name in self._terms, f"A sum named {name!r} was returned, but no such term is declared.")
            is_scalar = isinstance(value, Tensor) and value.ndim == 0
            require(is_scalar, f"{name!r} must be a scalar tensor: its sum over the local tokens.")
            self.values[name].append(value.detach())
            term = self._terms[name]
            if isinstance(term, Loss) and term.weight and value.requires_grad:
                losses[name] = value
        return tuple(activations), losses

    def gradient(self, name: str) -> Tensor:
        term = self._terms[name]
        assert self._gradient_of and isinstance(term, Loss)
        return self._gradient_of(term)
