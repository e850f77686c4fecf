"""From examples and chats to pairs of token ids, cut to length."""

from collections.abc import Collection, Sequence

import numpy as np

from megatron_lite.config.sft import PromptConfig
from megatron_lite.data.sft.chat.template import Chat
from megatron_lite.data.sft.example import SftExample
from megatron_lite.data.sft.examples import TextExample
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.utils.errors import UserError, require

_EXAMPLES_AT_A_TIME = 1024


class SftEncoder:
    """Turns examples into token ids, and cuts them to length.

    A target ends with EOS, and so does an encoder's source. A causal model's source has BOS if its tokenizer adds that.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        config: PromptConfig,
        target_length: int,
        has_encoder: bool,
        stop_ids: Collection[int] = (),
        cuts_start: bool = False,
    ) -> None:
        """`stop_ids` are the tokens besides EOS at which the model stops generating.

        If it `cuts_start`, a long source of plain text keeps its end, as a chat's always does.
        """
        if tokenizer.eos_id is None:
            raise UserError(f"The tokenizer {tokenizer.name} has no EOS token, with which a target must end.")
        self.tokenizer, self.has_encoder = tokenizer, has_encoder
        self._config, self._target_length, self._eos = config, target_length, tokenizer.eos_id
        self._stop_ids, self._cuts_start = {self._eos, *stop_ids}, cuts_start
        first = tokenizer.encode_batch(["a"])[0][:1]
        self._before = first if first == [tokenizer.bos_id] and not has_encoder else []

    def encode(self, examples: Sequence[TextExample | Chat]) -> list[SftExample]:
        pairs = []
        for start in range(0, len(examples), _EXAMPLES_AT_A_TIME):
            some = examples[start : start + _EXAMPLES_AT_A_TIME]
            texts = [
                text
                for each in some
                if isinstance(each, TextExample)
                for text in ("".join(self._parts(each)), each.target)
            ]
            ids = iter(self._ids(*texts))
            pairs += [
                self._pair(e, next(ids), next(ids)) if isinstance(e, TextExample) else self._chat(e) for e in some
            ]
        return pairs

    def _parts(self, example: TextExample) -> tuple[str, str]:
        """Returns the part of the source that may be cut, and the suffix that must stay."""
        return self._config.source_prefix + example.source, example.prompt_suffix + self._config.source_suffix

    def _pair(self, example: TextExample, body: list[int], target: list[int]) -> SftExample:
        after = [self._eos] if self.has_encoder else []
        room = self._config.max_source_length - len(self._before) - len(after)
        source_excess, target_excess = max(0, len(body) - room), max(0, len(target) + 1 - self._target_length)
        if source_excess and self._cuts_start:
            prefix = body[: shared_start(body, self._ids(self._config.source_prefix)[0])]
            require(len(prefix) < room, "--max-source-length leaves no room for any text after --source-prefix.")
            body = prefix + body[len(prefix) + source_excess :]
        elif source_excess:
            text, prompt_suffix = self._parts(example)
            ending = body[shared_start(body, self._ids(text)[0]) :] if prompt_suffix else []
            require(
                len(ending) < room,
                f"--max-source-length leaves no room for any text before {prompt_suffix!r}. Raise it.",
            )
            body = body[: room - len(ending)] + ending
        return SftExample(
            source=np.array([*self._before, *body, *after] or [self._eos], np.int32),
            target=np.array([*target[: self._target_length - 1], self._eos], np.int32),
            source_tokens_cut=source_excess,
            target_tokens_cut=target_excess,
            target_text=example.target,
            task=example.task,
            dataset=example.dataset,
        )

    def _chat(self, chat: Chat) -> SftExample:
        """Encodes a chat with its last answer as the target. A long source loses its start, and keeps the question.

        A long answer loses its end, and with it the token that ends its turn: the model must not learn to stop there.
        """
        (ids,) = self.tokenizer.encode_chat([chat.text])
        tokens = self._tokens_at(chat.text, ids, {chat.answer_start, *(edge for span in chat.trained for edge in span)})
        has_loss = [False] * len(ids)
        for span in chat.trained:
            first, stop = tokens[span.start].start, tokens[span.stop].stop
            has_loss[first:stop] = [True] * (stop - first)
        source_length = max(1, tokens[chat.answer_start].start)
        # A base model's template may close a turn with a token at which generation does not stop.
        if self._stop_ids.isdisjoint(ids[source_length:]):
            ids, has_loss = [*ids, self._eos], [*has_loss, True]
        source_excess = max(0, source_length - self._config.max_source_length)
        target_excess = max(0, len(ids) - source_length - self._target_length)
        kept = np.arange(source_excess, len(ids) - target_excess)
        if ids[0] == self.tokenizer.bos_id:
            kept[0] = 0
        source, target = np.split(np.array(ids, np.int32)[kept], [source_length - source_excess])
        return SftExample(source, target, source_excess, target_excess, chat.target, has_loss=np.array(has_loss)[kept])

    def _tokens_at(self, text: str, ids: list[int], offsets: Collection[int]) -> dict[int, range]:
        """Returns for each offset into the text the token that lies across it, or an empty range between tokens."""
        tokens, known_offset, known_token = {0: range(0), len(text): range(len(ids), len(ids))}, 0, 0
        for offset in sorted(set(offsets) - set(tokens)):
            # Going on from the last boundary keeps the cost linear.
            first, (piece,) = known_token, self.tokenizer.encode_chat([text[known_offset:offset]])
            if piece and piece[:1] != ids[first : first + 1]:  # a tokenizer may begin a text in a way of its own
                first, (piece,) = 0, self.tokenizer.encode_chat([text[:offset]])
            shared = shared_start(piece, ids[first : first + len(piece)])
            tokens[offset] = self._token_after(piece[shared:], ids, first + shared)
            if not tokens[offset]:
                known_offset, known_token = offset, tokens[offset].start
        return tokens

    def _token_after(self, ending: list[int], ids: list[int], start: int) -> range:
        """Returns where the text of `ending` stops in `ids`, which spell it from `start` on with other tokens."""
        if not ending:
            return range(start, start)
        wanted = self.tokenizer.decode(ending, keep_special=True)
        for stop in range(start + 1, len(ids) + 1):
            spelled = self.tokenizer.decode(ids[start:stop], keep_special=True)
            if spelled == wanted:
                return range(stop, stop)
            if not wanted.startswith(spelled.rstrip("\N{REPLACEMENT CHARACTER}")):  # which is part of a character
                return range(stop - 1, stop)
        return range(len(ids), len(ids))

    def _ids(self, *texts: str) -> list[list[int]]:
        return self.tokenizer.encode_batch(texts, add_special_tokens=False) if texts else []


def shared_start(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
