"""Reads preference pairs: a prompt with a chosen and a rejected answer, as text or as messages."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from megatron_lite.config.preferences import PreferenceConfig
from megatron_lite.config.sft import PromptConfig
from megatron_lite.data.readers.reader import RecordReader
from megatron_lite.data.readers.record import BadRecord, Record, list_keys
from megatron_lite.data.sft.chat.conversation import CONTEXT_KEYS, decoded, is_answer
from megatron_lite.data.sft.chat.template import Chat
from megatron_lite.data.sft.encoder import SftEncoder, shared_start
from megatron_lite.data.sft.example import SftExample
from megatron_lite.data.sft.examples import ExampleReader, TextExample, is_chat

_FIELD_FLAGS = "--chosen-field and --rejected-field"
_LAST_WORD = re.compile(r"(?<!\s)\s+\S*\Z")


class PreferenceReader(ExampleReader):
    """Encodes each pair as it is read, so that one whose tokens teach nothing is a bad record with a line number."""

    def __init__(
        self, config: PromptConfig, preferences: PreferenceConfig, encoder: SftEncoder, chat_template: str | None
    ) -> None:
        super().__init__(config, encoder.tokenizer, has_encoder=False, chat_template=chat_template)
        self._encoder = encoder
        self._answer_keys = preferences.chosen_field, preferences.rejected_field
        self._names_prompt = config.source_field != PromptConfig.source_field
        self._prompt_key = config.source_field if self._names_prompt else "prompt"

    def read_pairs(self, names: Sequence[str], flag: str, limit: int | None, notices: list[str]) -> list[SftExample]:
        optional_keys = (self._prompt_key, *CONTEXT_KEYS)
        reader = RecordReader(names, flag, self._answer_keys, _FIELD_FLAGS, self._config, (), optional_keys)
        return self._read_all(reader, self._encoded_pair, flag, limit, notices)

    def _encoded_pair(self, record: Record) -> SftExample:
        for key in self._answer_keys:
            if key not in record.fields:
                raise BadRecord(
                    f"{record.where} has no key {key!r}. Keys found: {list_keys(record.fields)}. A pair has 'prompt', "
                    f"'chosen' and 'rejected'; see --source-field, {_FIELD_FLAGS}."
                )
        if self._names_prompt and record.fields.get(self._prompt_key) is None:
            record.text(self._prompt_key, "--source-field")
        first, second = (record.fields[key] for key in self._answer_keys)
        for key, answer in zip(self._answer_keys, (first, second), strict=True):
            self._require(record, answer not in (None, "", []), f"the answer under {key!r} is empty.")
        self._require(record, first != second, "its two answers are identical, so neither can be preferred.")
        keys = (self._prompt_key, *self._answer_keys)
        has_messages = any(is_chat(decoded(record.fields.get(key))) for key in keys)
        texts: Sequence[TextExample | Chat] = self._chats(record) if has_messages else self._plain(record)
        chosen, rejected = self._encoder.encode(texts)
        for key, text, sequence in zip(self._answer_keys, texts, (chosen, rejected), strict=True):
            self._require(record, not text.is_answer_empty, f"the answer under {key!r} is empty.")
            has_content = sequence.loss_mask.sum() > 1 or not sequence.target_tokens_cut
            self._require(record, has_content, f"--max-target-length cuts the answer under {key!r} to nothing.")
        is_cut = chosen.target_tokens_cut or rejected.target_tokens_cut
        self._require(
            record,
            not np.array_equal(chosen.tokens, rejected.tokens),
            f"its two answers are identical {'once --max-target-length has cut them' if is_cut else 'as tokens'}.",
        )
        self._omissions.update({omission for text in texts if isinstance(text, Chat) for omission in text.omissions})
        used = (*keys, *CONTEXT_KEYS) if has_messages else keys
        self._count_unread(record, [key for key in record.fields if key not in used])
        return replace(chosen, rejected=rejected)

    def _plain(self, record: Record) -> list[TextExample]:
        answers = [record.text(key, _FIELD_FLAGS) for key in self._answer_keys]
        if record.fields.get(self._prompt_key) is not None:
            prompt = record.text(self._prompt_key, "--source-field")
            return [TextExample(prompt, answer) for answer in answers]
        shared = answers[0][: shared_start(*answers)]
        last_word = _LAST_WORD.search(shared)  # which may go on differently, and so belongs to the answers
        prompt = shared[: last_word.start()] if last_word else shared
        self._require_shared(record, prompt)
        return [TextExample(prompt, answer[len(prompt) :]) for answer in answers]

    def _chats(self, record: Record) -> list[Chat]:
        answers = [self._as_messages(record, key, "assistant") for key in self._answer_keys]
        given = record.fields.get(self._prompt_key)
        prompt = [] if given in (None, "", []) else self._as_messages(record, self._prompt_key, "user")
        # Beside two whole chats, a prompt of text only repeats their question.
        if not prompt or not (is_chat(decoded(given)) or is_answer(answers[0][0])):
            prompt = answers[0][: _shared_messages(*answers)]
            self._require_shared(record, prompt)
        if all(_shared_messages(prompt, answer) == len(prompt) for answer in answers):
            answers = [answer[len(prompt) :] for answer in answers]
        return [self._rendered(record, prompt, answer, has_answer=True) for answer in answers]

    def _as_messages(self, record: Record, key: str, role: str) -> list[Any]:
        value = decoded(record.fields[key])
        if is_chat(value):
            return value
        if is_chat([value]):
            return [value]
        return [{"role": role, "content": record.text(key, f"--source-field, {_FIELD_FLAGS}")}]

    def _require_shared(self, record: Record, prompt: object) -> None:
        self._require(
            record, prompt, f"it has no {self._prompt_key!r}, and its answers do not begin alike. See --source-field."
        )

    def _require(self, record: Record, condition: object, fault: str) -> None:
        if not condition:
            raise BadRecord(f"{record.where}: {fault}")


def _shared_messages(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Counts the messages that two chats begin with. A table gives a message null for each key of its column."""

    def without_nulls(message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        return {key: value for key, value in message.items() if value is not None}

    return shared_start(list(map(without_nulls, first)), list(map(without_nulls, second)))
