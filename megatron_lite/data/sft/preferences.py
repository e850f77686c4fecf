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
from megatron_lite.utils.console import Notify
from megatron_lite.utils.errors import UserError

_FIELD_FLAGS = "--chosen-field and --rejected-field"
_LAST_WORD = re.compile(r"(?<!\s)\s+\S*\Z")
_QUESTION_KEYS = ("question", "instruction", "input", "query")  # where other tools' records have their prompt
_NOTHING: tuple[object, ...] = (None, "", [])


class PreferenceReader(ExampleReader):
    """Encodes each pair as it is read, so that one whose tokens teach nothing is a bad record with a line number."""

    def __init__(
        self,
        config: PromptConfig,
        preferences: PreferenceConfig,
        prompt_key: str | None,
        encoder: SftEncoder,
        chat_template: str | None,
    ) -> None:
        """`prompt_key` is the one that the user named, which every record must then have."""
        super().__init__(config, encoder.tokenizer, has_encoder=False, chat_template=chat_template)
        self._encoder, self._named_key = encoder, prompt_key
        self._answer_keys = preferences.chosen_field, preferences.rejected_field
        self._prompt_keys = (prompt_key,) if prompt_key else ("prompt", "conversations")

    def read_pairs(self, names: Sequence[str], flag: str, limit: int | None, notify: Notify) -> list[SftExample]:
        optional_keys = (*self._prompt_keys, *_QUESTION_KEYS, *CONTEXT_KEYS)
        reader = RecordReader(names, flag, self._answer_keys, _FIELD_FLAGS, self._config, (), optional_keys)
        return self._read_all(reader, self._encoded_pair, limit, notify)

    def _encoded_pair(self, record: Record) -> SftExample:
        fields = record.fields
        for key in (*self._answer_keys, *filter(None, [self._named_key])):
            if key not in fields:
                raise BadRecord(
                    f"{record.where} has no key {key!r}. Keys found: {list_keys(fields)}. A pair has 'prompt', "
                    f"'chosen' and 'rejected'; see --source-field, {_FIELD_FLAGS}."
                )
            _require(record, fields[key] not in _NOTHING, f"{key!r} is empty.")
        first, second = (fields[key] for key in self._answer_keys)
        _require(record, first != second, "its two answers are identical, so neither can be preferred.")
        prompt_key = next((key for key in self._prompt_keys if fields.get(key) not in _NOTHING), None)
        keys = [*self._answer_keys, *filter(None, [prompt_key])]
        has_messages = any(_messages_in(fields[key]) for key in keys)
        texts: Sequence[TextExample | Chat] = (self._chats if has_messages else self._plain)(record, prompt_key)
        chosen, rejected = self._encoder.encode(texts)
        for key, text, sequence in zip(self._answer_keys, texts, (chosen, rejected), strict=True):
            _require(record, not text.is_answer_empty, f"{key!r} is empty.")
            has_content = sequence.loss_mask.sum() > 1 or not sequence.target_tokens_cut
            _require(record, has_content, f"--max-target-length cuts {key!r} to nothing.")
        _require(
            record,
            chosen.source_tokens_cut == rejected.source_tokens_cut,
            "--max-source-length would leave its answers different prompts, as it also counts their turns before the "
            "last. Raise it.",
        )
        is_cut = chosen.target_tokens_cut or rejected.target_tokens_cut
        _require(
            record,
            not np.array_equal(chosen.tokens, rejected.tokens),
            f"its two answers are identical {'once --max-target-length has cut them' if is_cut else 'as tokens'}.",
        )
        self._omissions.update({omission for text in texts if isinstance(text, Chat) for omission in text.omissions})
        used = (*keys, *CONTEXT_KEYS) if has_messages else keys
        self._count_unread(record, [key for key in fields if key not in used])
        return replace(chosen, rejected=rejected)

    def _plain(self, record: Record, prompt_key: str | None) -> list[TextExample]:
        answers = [record.text(key, _FIELD_FLAGS) for key in self._answer_keys]
        if prompt_key:
            return [TextExample(record.text(prompt_key, "--source-field"), answer) for answer in answers]
        # Skipping such records would leave those whose answers happen to begin alike, without their questions.
        if key := next((key for key in _QUESTION_KEYS if record.fields.get(key)), None):
            raise UserError(f"{record.where} has no 'prompt', but {key!r}. If that is it, give --source-field {key}.")
        shared = answers[0][: shared_start(*answers)]
        last_word = _LAST_WORD.search(shared)  # which may go on differently, and so belongs to the answers
        prompt = shared[: last_word.start()] if last_word else ""
        _require(record, prompt, "it has no 'prompt', and its answers begin with different words. See --source-field.")
        return [TextExample(prompt, answer[len(prompt) :]) for answer in answers]

    def _chats(self, record: Record, prompt_key: str | None) -> list[Chat]:
        answers = [_as_messages(record, key, "assistant") for key in self._answer_keys]
        prompt = _as_messages(record, prompt_key, "user") if prompt_key else []
        if not (prompt and is_answer(answers[0][0])):  # each is a whole chat
            count = _shared_messages(*answers)
            shared, answers = answers[0][:count], [answer[count:] for answer in answers]
            _require(record, shared, "its two chats begin with different messages, and so have no prompt in common.")
            # A prompt beside whole chats repeats their question, unless it has messages that come before theirs.
            own = _messages_in(record.fields[prompt_key]) if prompt_key else []
            is_repeated = any(_shared_messages(own[-1:], [message]) for message in shared)
            prompt = shared if is_repeated else [*own, *shared]
        for key, answer in zip(self._answer_keys, answers, strict=True):
            _require(record, answer and is_answer(answer[0]), f"{key!r} has no answer right after the shared prompt.")
        return [self._rendered(record, prompt, answer, has_answer=True) for answer in answers]


def _require(record: Record, condition: object, fault: str) -> None:
    if not condition:
        raise BadRecord(f"{record.where}: {fault}")


def _messages_in(value: Any) -> list[Any]:
    """Returns a list of messages, or a lone one as a list, and for anything else no message."""
    value = decoded(value)
    messages = [value] if isinstance(value, dict) else value
    return messages if is_chat(messages) else []


def _as_messages(record: Record, key: str, role: str) -> list[Any]:
    if messages := _messages_in(record.fields[key]):
        return messages
    return [{"role": role, "content": record.text(key, f"--source-field, {_FIELD_FLAGS}")}]


def _shared_messages(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Counts the messages that two chats begin with. A table gives a message null for each key of its column."""

    def without_nulls(message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        return {key: value for key, value in message.items() if value is not None}

    return shared_start(list(map(without_nulls, first)), list(map(without_nulls, second)))
