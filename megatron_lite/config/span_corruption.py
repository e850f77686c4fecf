"""T5's pretraining objective, and the lengths that follow from it."""

import itertools
from dataclasses import dataclass

from megatron_lite.config.options import OptionGroup, option
from megatron_lite.utils.errors import require


@dataclass(frozen=True)
class SpanCounts:
    window: int  # raw tokens
    noise: int  # those that are masked
    spans: int

    @property
    def source_length(self) -> int:
        return self.window - self.noise + self.spans + 1

    @property
    def target_length(self) -> int:
        return self.noise + self.spans + 1


@dataclass(frozen=True, kw_only=True)
class SpanCorruptionConfig(OptionGroup):
    """Span corruption."""

    noise_density: float = option(0.15, "The fraction of tokens that are masked.", above=0, below=1)
    mean_noise_span_length: float = option(3.0, "The mean number of tokens in a masked span.", at_least=1)

    def counts(self, seq_length: int) -> SpanCounts:
        """Returns the counts of the longest window whose corrupted form fits the encoder."""
        require(seq_length >= 3, f"--seq-length {seq_length} has no room for a token, a sentinel and EOS.")
        windows = map(self._for_window, itertools.count(2))
        return list(itertools.takewhile(lambda counts: counts.source_length <= seq_length, windows))[-1]

    def _for_window(self, window: int) -> SpanCounts:
        noise = min(max(round(window * self.noise_density), 1), window - 1)
        return SpanCounts(window, noise, min(max(round(noise / self.mean_noise_span_length), 1), window - noise))
