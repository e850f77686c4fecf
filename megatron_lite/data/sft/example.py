"""One example of fine-tuning as tokens."""

import hashlib
from dataclasses import dataclass

import numpy as np

from megatron_lite.data.samples import IGNORED_LABEL


@dataclass(frozen=True, slots=True)
class SftExample:
    """A source and its target. In a preference pair, that target is the chosen answer."""

    source: np.ndarray
    target: np.ndarray
    source_tokens_cut: int
    target_tokens_cut: int
    target_text: str  # uncut
    task: str = ""
    dataset: str = ""
    has_loss: np.ndarray | None = None  # of a chat, for each of `tokens`
    rejected: "SftExample | None" = None  # the same source with the other answer

    @property
    def sequences(self) -> tuple["SftExample", ...]:
        return (self,) if self.rejected is None else (self, self.rejected)

    @property
    def length(self) -> int:
        return len(self.source) + len(self.target)

    @property
    def tokens(self) -> np.ndarray:
        return np.concatenate([self.source, self.target])

    @property
    def loss_mask(self) -> np.ndarray:
        """Returns which of `tokens` are trained. Nothing comes before the first, so it never is."""
        positions = np.arange(self.length)
        return positions >= len(self.source) if self.has_loss is None else self.has_loss & (positions > 0)

    @property
    def labels(self) -> np.ndarray:
        """Returns what a causal model is to predict after each token but the last."""
        return np.where(self.loss_mask, self.tokens, IGNORED_LABEL)[1:]

    @property
    def digest(self) -> int:
        """Identifies this sequence's tokens and labels in 64 bits. Checkpoints store it, so it must never change."""
        content = np.concatenate([self.tokens, self.labels]).astype("<i4").tobytes()
        return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
