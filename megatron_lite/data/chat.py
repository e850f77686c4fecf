"""Chats, rendered through the tokenizer's template. A template is a stranger's code, so it runs in Jinja's sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from megatron_lite.data.readers.record import BadRecord, Record, list_keys
from megatron_lite.data.tokenizer import Tokenizer
from megatron_lite.data.tokenizer_files import TokenizerSettings
from megatron_lite.errors import UserError, require

_ROLES = ("system", "developer", "user", "assistant", "tool")
# Some templates print the date. A resume must give the same tokens, so it is always this one.
_TODAY = date(2025, 1, 1)


@dataclass(frozen=True, slots=True)
class Chat:
    text: str
    answers: tuple[tuple[int, int], ...]  # where each of the assistant's turns starts and stops; the last ends the text
    target: str  # what the last one says


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        settings, self._name = TokenizerSettings(tokenizer.files[0].parent), tokenizer.name
        source = settings.chat_templates().get("default")
        if source is None:
            raise UserError(f"The tokenizer {self._name} has no chat template. Give --tokenizer of a chat model.")
        require(
            tokenizer.files[0].suffix == ".json",
            f"A chat spells out special tokens, which the SentencePiece model {self._name} would take for text. "
            "Give --tokenizer with a tokenizer.json.",
        )
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False, **how})
        # transformers marks the assistant's turns with a tag of its own, which renders as its content.
        source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
        source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
        names = {"raise_exception": _refuse, "strftime_now": _TODAY.strftime, **settings.special_tokens()}
        try:
            self._template = sandbox.from_string(source, names)
        except TemplateError as error:
            raise UserError(f"The chat template of {self._name} is not valid Jinja: {error}.") from None

    def read(self, record: Record, key: str, has_answer: bool) -> Chat:
        messages = record.fields.get(key)
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            raise BadRecord(
                f"{record.where} needs {key!r}: a list of messages, each with text under 'role' and 'content'. "
                f"Keys found: {list_keys(record.fields)}. See --messages-field."
            )
        messages = [message | {"role": message["role"].strip().lower()} for message in messages]
        for role in sorted({message["role"] for message in messages} - set(_ROLES)):
            raise BadRecord(f"{record.where} has the role {role!r}, which is none of {', '.join(_ROLES)}.")
        try:
            if has_answer:
                return self._with_answers(messages)
            return self.prompt(messages[:-1] if messages[-1]["role"] == "assistant" else messages)
        except BadRecord as fault:
            raise BadRecord(f"{record.where}: {fault}") from None

    def prompt(self, messages: Sequence[Mapping[str, Any]]) -> Chat:
        text = self._render(messages, asks=True)
        return Chat(text, ((len(text), len(text)),), "")

    def _with_answers(self, messages: Sequence[Mapping[str, Any]]) -> Chat:
        turns = [number for number, message in enumerate(messages) if message["role"] == "assistant" and number]
        if not turns:
            raise BadRecord("the chat has no answer with the role 'assistant' to learn from.")
        text, answers = self._render(messages[: turns[-1] + 1]), []
        for turn in turns:
            before, through = self._render(messages[:turn], asks=True), self._render(messages[: turn + 1])
            content, stop = messages[turn]["content"].strip(), len(through)
            if not text.startswith(through):  # such a template adds something to whichever turn is the last
                closing = through.rpartition(content)[2] if content else ""
                found = text.find(content + closing, len(before))
                stop = found + len(content + closing) if found >= 0 else 0
            if not text.startswith(before) or stop < len(before):
                raise BadRecord(f"the template of {self._name} rewrites earlier turns, so the answers cannot be found.")
            answers.append((len(before), stop))
        return Chat(text, tuple(answers), messages[turns[-1]]["content"])

    def _render(self, messages: Sequence[Mapping[str, Any]], asks: bool = False) -> str:
        try:
            text = self._template.render(messages=messages, add_generation_prompt=asks)
            text.encode()
        except Exception as error:  # a template can fail in any way
            raise BadRecord(f"the chat template of {self._name} fails on it: {error}.") from None
        return text


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
