"""Sources and targets as tokens, and as the samples of a run."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megatron_lite.data import _native
from megatron_lite.data.samples import IGNORED_LABEL, padded_rows
from megatron_lite.utils.seeds import derive_seed


@dataclass(frozen=True, slots=True)
class SftExample:
    source: np.ndarray
    target: np.ndarray
    source_tokens_cut: int
    target_tokens_cut: int
    reference: str  # the target's text, uncut
    task: str = ""
    dataset: str = ""
    has_loss: np.ndarray | None = None  # of a chat, for each of `tokens`

    @property
    def tokens(self) -> np.ndarray:
        return np.concatenate([self.source, self.target])

    @property
    def loss_mask(self) -> np.ndarray:
        """Returns which of `tokens` are trained. Nothing comes before the first, so it never is."""
        positions = np.arange(len(self.source) + len(self.target))
        return positions >= len(self.source) if self.has_loss is None else self.has_loss & (positions > 0)


@dataclass(frozen=True)
class SftDataset:
    """Serves fine-tuning examples in batches, shuffled anew in each epoch if there is a seed."""

    pairs: Sequence[SftExample]
    has_encoder: bool
    seed: int | None = None

    @property
    def per_epoch(self) -> int:
        return len(self.pairs)

    def at(self, position: int) -> SftExample:
        epoch, visit = divmod(position, len(self.pairs))
        if self.seed is None:
            return self.pairs[visit]
        return self.pairs[_native.permuted(visit, len(self.pairs), derive_seed("pairs", self.seed, epoch))]

    def sizes(self, positions: Sequence[int]) -> list[int]:
        return [len(pair.source) + len(pair.target) for pair in map(self.at, positions)]

    def batch(self, positions: Sequence[int]) -> dict[str, np.ndarray]:
        pairs = [self.at(position) for position in positions]
        if self.has_encoder:
            return {
                "source": padded_rows([pair.source for pair in pairs]),
                "labels": padded_rows([pair.target for pair in pairs], IGNORED_LABEL),
                "source_lengths": np.array([len(pair.source) for pair in pairs]),
                "target_lengths": np.array([len(pair.target) for pair in pairs]),
            }
        # Padding needs no mask here, as no token sees what follows it.
        tokens = [pair.tokens[:-1] for pair in pairs]
        labels = [np.where(pair.loss_mask, pair.tokens, IGNORED_LABEL)[1:] for pair in pairs]
        return {"tokens": padded_rows(tokens), "labels": padded_rows(labels, IGNORED_LABEL)}

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for pair in self.pairs:
            digest.update(
                b"%d %d %b%b" % (len(pair.source), len(pair.target), pair.source.tobytes(), pair.target.tobytes())
            )
        return digest.hexdigest()[:16]

    def describe(self) -> str:
        sources = sum(pair.source_tokens_cut > 0 for pair in self.pairs)
        targets = sum(pair.target_tokens_cut > 0 for pair in self.pairs)
        tokens = sum(len(pair.source) + len(pair.target) for pair in self.pairs)
        trained = sum(int(pair.loss_mask.sum()) for pair in self.pairs)
        return (
            f"{len(self.pairs):,} examples, {tokens:,} tokens, {trained:,} with loss; "
            f"{sources:,} sources and {targets:,} targets were cut"
        )

    def cut_notices(self, split: str) -> list[str]:
        """Returns notices of how many tokens each length limit cuts, and which limit would keep them all."""
        sides = {
            "source": [(len(pair.source), pair.source_tokens_cut) for pair in self.pairs if pair.source_tokens_cut],
            "target": [(len(pair.target), pair.target_tokens_cut) for pair in self.pairs if pair.target_tokens_cut],
        }
        notices = []
        for side, cuts in sides.items():
            if cuts:
                total, longest = sum(lost for _, lost in cuts), max(kept + lost for kept, lost in cuts)
                notices.append(
                    f"{len(cuts):,} of the {len(self.pairs):,} {split} {side}s are cut, and lose {total:,} tokens. "
                    f"--max-{side}-length {longest} would keep all."
                )
        return notices
