"""Ending an answer once it holds one of some texts, whichever tokens spell them."""

from collections.abc import Sequence
from dataclasses import dataclass

from megatron_lite.data.tokenizers.tokenizer import Tokenizer


@dataclass(frozen=True)
class StopTexts:
    texts: tuple[str, ...]
    tokenizer: Tokenizer

    def ends(self, tokens: Sequence[int]) -> bool:
        """Returns whether the newest token has completed one of the texts."""
        # A token has at least a byte. The end alone is quick to decode, but may decode otherwise than within the whole.
        reach = max(len(text.encode()) for text in self.texts) + 1
        return self._holds_one(tokens[-reach:]) and self._holds_one(tokens)

    def _holds_one(self, tokens: Sequence[int]) -> bool:
        spellings = (self.tokenizer.decode(tokens, keep_special) for keep_special in (False, True))
        return any(text in spelled for spelled in spellings for text in self.texts)
