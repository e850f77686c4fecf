"""Sources and targets as tokens, and as the samples of a run."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megatron_lite.data import _native
from megatron_lite.data.samples import IGNORED_LABEL, derive_seed, padded_rows


@dataclass(frozen=True, slots=True)
class Pair:
    source: np.ndarray
    target: np.ndarray
    is_source_cut: bool
    is_target_cut: bool
    reference: str  # the target's text, uncut
    task: str = ""
    dataset: str = ""
    source_has_loss: np.ndarray | None = None  # the earlier answers of a chat


@dataclass(frozen=True)
class PairSamples:
    """With a seed, every epoch has an order of its own. Without, the pairs stay in theirs."""

    pairs: Sequence[Pair]
    has_encoder: bool
    seed: int | None = None

    @property
    def per_epoch(self) -> int:
        return len(self.pairs)

    def at(self, position: int) -> Pair:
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
        tokens = [np.concatenate([pair.source, pair.target[:-1]]) for pair in pairs]
        labels = [np.concatenate([_source_labels(pair)[1:], pair.target]) for pair in pairs]
        return {"tokens": padded_rows(tokens), "labels": padded_rows(labels, IGNORED_LABEL)}

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for pair in self.pairs:
            digest.update(
                b"%d %d %b%b" % (len(pair.source), len(pair.target), pair.source.tobytes(), pair.target.tobytes())
            )
        return digest.hexdigest()[:16]

    def describe(self) -> str:
        sources = sum(pair.is_source_cut for pair in self.pairs)
        targets = sum(pair.is_target_cut for pair in self.pairs)
        tokens = sum(len(pair.source) + len(pair.target) for pair in self.pairs)
        return f"{len(self.pairs):,} examples, {tokens:,} tokens; {sources:,} sources and {targets:,} targets were cut"


def _source_labels(pair: Pair) -> np.ndarray:
    return np.where(False if pair.source_has_loss is None else pair.source_has_loss, pair.source, IGNORED_LABEL)
