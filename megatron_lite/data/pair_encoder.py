"""From examples and chats to pairs of token ids, cut to length."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from megatron_lite.config.pairs import PromptConfig
from megatron_lite.data.chat import Chat, ChatTemplate
from megatron_lite.data.examples import Example
from megatron_lite.data.pairs import Pair
from megatron_lite.data.tokenizer import Tokenizer
from megatron_lite.errors import UserError, require

_EXAMPLES_AT_A_TIME = 1024


class PairEncoder:
    """A target ends with EOS. So does an encoder's source; a causal model's has BOS if its tokenizer adds that."""

    def __init__(self, tokenizer: Tokenizer, config: PromptConfig, target_length: int, has_encoder: bool) -> None:
        if tokenizer.eos_id is None:
            raise UserError(f"The tokenizer {tokenizer.name} has no EOS token, with which a target must end.")
        self.tokenizer, self.has_encoder = tokenizer, has_encoder
        self._config, self._target_length, self._eos = config, target_length, tokenizer.eos_id
        first = tokenizer.encode_batch(["a"])[0][:1]
        self._before = first if first == [tokenizer.bos_id] and not has_encoder else []

    @cached_property
    def template(self) -> ChatTemplate:
        require(not self.has_encoder, "Chats are for the Llama family. Give T5 --source-field and --target-field.")
        has_affix = self._config.source_prefix or self._config.source_suffix
        require(not has_affix, "The template makes a chat's whole text. Drop --source-prefix and --source-suffix.")
        return ChatTemplate(self.tokenizer)

    def encode(self, examples: Sequence[Example | Chat]) -> list[Pair]:
        pairs = []
        for start in range(0, len(examples), _EXAMPLES_AT_A_TIME):
            some = examples[start : start + _EXAMPLES_AT_A_TIME]
            texts = [
                text for each in some if isinstance(each, Example) for text in ("".join(self._parts(each)), each.target)
            ]
            ids = iter(self._ids(*texts))
            pairs += [self._pair(e, next(ids), next(ids)) if isinstance(e, Example) else self._chat(e) for e in some]
        return pairs

    def _parts(self, example: Example) -> tuple[str, str]:
        """What may be cut, and what may not."""
        return self._config.source_prefix + example.source, example.cue + self._config.source_suffix

    def _pair(self, example: Example, body: list[int], target: list[int]) -> Pair:
        after = [self._eos] * self.has_encoder
        room = self._config.max_source_length - len(self._before) - len(after)
        if is_cut := len(body) > room:
            text, cue = self._parts(example)
            ending = body[_shared_start(body, self._ids(text)[0]) :] if cue else []
            require(len(ending) < room, f"--max-source-length leaves no room for any text before {cue!r}. Raise it.")
            body = body[: room - len(ending)] + ending
        source = np.array([*self._before, *body, *after] or [self._eos], np.int32)
        return Pair(source, *self._cut([*target, self._eos], is_cut), example.target, example.task, example.dataset)

    def _chat(self, chat: Chat) -> Pair:
        """The last answer is the target. A long source loses its start, and so keeps the question."""
        ids, *starts = self._ids(chat.text, *(chat.text[:place] for answer in chat.answers for place in answer))
        edges, has_loss = [_shared_start(ids, start) for start in starts], np.zeros(len(ids), bool)
        for first, stop in zip(edges[::2], edges[1::2], strict=True):
            has_loss[first:stop] = True
        kept, limit = np.arange(max(1, edges[-2])), self._config.max_source_length
        if is_cut := len(kept) > limit:
            kept = kept[-limit:]
            kept[0] *= ids[0] != self.tokenizer.bos_id
        answer = ids[kept[-1] + 1 :]
        # A base model's template may close a turn with a token at which generation does not stop.
        target = self._cut(answer if self._eos in answer else [*answer, self._eos], is_cut)
        return Pair(np.array(ids, np.int32)[kept], *target, chat.target, source_has_loss=has_loss[kept])

    def _cut(self, target: list[int], is_source_cut: bool) -> tuple[np.ndarray, bool, bool]:
        is_cut = len(target) > self._target_length
        kept = [*target[: self._target_length - 1], self._eos] if is_cut else target
        return np.array(kept, np.int32), is_source_cut, is_cut

    def _ids(self, *texts: str) -> list[list[int]]:
        return self.tokenizer.encode_batch(texts, add_special_tokens=False) if texts else []


def _shared_start(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
