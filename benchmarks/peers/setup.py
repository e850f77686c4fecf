"""What a peer is given, and the step that it returns."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Takes the tokens and labels of the global batch, and returns this rank's term of its mean loss.
Step = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Setup:
    model: Any  # a transformers language model, in fp32
    device: torch.device
    micro_batch: int
    global_batch: int
    seq_length: int
    option: str  # what follows the colon in the peer's name

    def autocast(self) -> Any:
        """bf16 with fp32 masters on a GPU, as in megatron_lite."""
        return torch.autocast("cuda", torch.bfloat16) if self.device.type == "cuda" else nullcontext()

    def loss(self, model: Any, inputs: Tensor, targets: Tensor) -> Tensor:
        """The mean over a micro-batch's labels. A T5's is padded only to its own longest source and target."""
        if not self.model.config.is_encoder_decoder:
            return model(inputs, labels=targets, shift_labels=targets).loss
        # A source ends with EOS, and only zeros follow that.
        is_real = (inputs != 0).flip(1).cummax(1).values.flip(1)
        width, target_width = int(is_real.sum(1).max()), int((targets >= 0).sum(1).max())
        mask = None if is_real[:, :width].all() else is_real[:, :width]
        return model(inputs[:, :width], attention_mask=mask, labels=targets[:, :target_width].contiguous()).loss

    def own_micro_batches(self, tokens: Tensor, labels: Tensor, replicas: int, replica: int) -> list[Any]:
        pairs = zip(tokens.split(self.micro_batch), labels.split(self.micro_batch), strict=True)
        return list(pairs)[replica::replicas]
