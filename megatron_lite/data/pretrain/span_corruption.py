"""T5's objective: sentinels replace spans of the source, and the target lists what each one stands for."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megatron_lite.config.span_corruption import SpanCounts
from megatron_lite.data.samples import Samples
from megatron_lite.data.shuffle import shuffled_indices
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.utils.errors import require

SENTINELS = 100  # in every published T5
_UNPADDED = {32128: 32100, 250112: 250100}  # the rows of T5 and of mT5, and how many of them are tokens


@dataclass(frozen=True)
class SpanCorruptionDataset:
    """Masks spans in windows of tokens.

    The seed and a sample's position, which says which epoch and which visit in it this is, decide the mask.
    """

    windows: Samples
    counts: SpanCounts
    sentinels: tuple[int, ...]  # one for each span
    eos_id: int
    seed: int

    @property
    def per_epoch(self) -> int | None:
        return self.windows.per_epoch

    def batch(self, positions: Sequence[int]) -> dict[str, np.ndarray]:
        counts, rows = self.counts, len(positions)
        source, labels = (np.empty((rows, width), np.int64) for width in (counts.source_length, counts.target_length))
        for row, (window, position) in enumerate(zip(self.windows.batch(positions)["tokens"], positions, strict=True)):
            kept, masked, is_masked = self._spans(position)
            source[row, :-1] = np.insert(window[~is_masked], kept.cumsum(), self.sentinels)
            labels[row, :-1] = np.insert(window[is_masked], masked.cumsum() - masked, self.sentinels)
        source[:, -1] = labels[:, -1] = self.eos_id
        return {"source": source, "labels": labels}

    def label_places(self, position: int) -> np.ndarray:
        """Returns each label's place in the sample's window, or -1 for a sentinel and for EOS."""
        _, masked, is_masked = self._spans(position)
        return np.append(np.insert(np.flatnonzero(is_masked), masked.cumsum() - masked, -1), -1)

    def _spans(self, position: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the lengths of the kept runs and of the masked ones, which alternate, and the window's mask."""
        counts = self.counts
        kept = self._run_lengths(counts.window - counts.noise, "kept", position)
        masked = self._run_lengths(counts.noise, "masked", position)
        return kept, masked, np.repeat(np.tile([False, True], counts.spans), np.stack([kept, masked], axis=1).ravel())

    def _run_lengths(self, total: int, name: str, position: int) -> np.ndarray:
        """Cuts `total` tokens into one run for each span, none empty. Every such cut is equally likely."""
        gaps = shuffled_indices(total - 1, self.seed, name, position)[: self.counts.spans - 1]
        return np.diff([-1, *sorted(gaps), total - 1])


def sentinel_ids(tokenizer: Tokenizer | None, vocab_size: int, spans: int) -> tuple[int, ...]:
    """Returns a sentinel for each span: the tokenizer's <extra_id_N>.

    Failing that, they count down from the last of the embedding's rows that the tokenizer leaves free.
    """
    ids: Sequence[int] = range(_UNPADDED.get(vocab_size, vocab_size) - 1, vocab_size // 2, -1)
    if tokenizer:
        spare = range(tokenizer.vocab_size, min(vocab_size, tokenizer.vocab_size + SENTINELS))
        ids = named_sentinels(tokenizer) or spare[::-1]
    require(
        spans <= len(ids),
        f"A sample has {spans} masked spans, but the vocabulary has {len(ids)} sentinels (<extra_id_N>, or rows of "
        "the model beyond the tokenizer's). Lower --seq-length or --noise-density, or raise --mean-noise-span-length.",
    )
    return tuple(ids[:spans])


def named_sentinels(tokenizer: Tokenizer) -> list[int]:
    """Returns the ids of <extra_id_0>, <extra_id_1> and so on, as far as the tokenizer has them."""
    ids: list[int] = []
    while True:
        name = f"<extra_id_{len(ids)}>"
        if name not in tokenizer.vocabulary:
            name = f"▁{name}"  # mT5's are pieces of its SentencePiece model, which start with a space
        if name not in tokenizer.vocabulary:
            return ids
        ids.append(tokenizer.vocabulary[name])
