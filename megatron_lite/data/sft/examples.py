"""Fine-tuning's examples as text, from records of any format."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

from megatron_lite.config.sft import PromptConfig
from megatron_lite.data.readers.reader import RecordReader
from megatron_lite.data.readers.record import BadRecord, Record, list_keys, require_unicode
from megatron_lite.data.sft.chat.conversation import ALPACA_KEYS, CONTEXT_KEYS, alpaca_turns, decoded, read_conversation
from megatron_lite.data.sft.chat.template import Chat, ChatTemplate
from megatron_lite.data.tokenizers.tokenizer import Tokenizer
from megatron_lite.utils.console import Notify
from megatron_lite.utils.errors import UserError, require

_MESSAGES_KEYS = ("messages", "conversations", "conversation")
_KNOWN_KEYS = (*_MESSAGES_KEYS, *CONTEXT_KEYS, *ALPACA_KEYS, "prompt", "completion", "source", "target")
_PREFERENCE_KEYS = ("chosen", "rejected")
_MOST_OMISSIONS = 12  # that are reported for one flag

Example = TypeVar("Example")


@dataclass(frozen=True, slots=True)
class TextExample:
    source: str
    target: str
    prompt_suffix: str = ""  # follows the source, and stays when that is cut
    task: str = ""
    dataset: str = ""

    @property
    def is_answer_empty(self) -> bool:
        return not self.target.strip()


class ExampleReader:
    """Tells each record's format by its keys, and counts whatever a record holds that its example does not."""

    def __init__(
        self, config: PromptConfig, tokenizer: Tokenizer, has_encoder: bool, chat_template: str | None = None
    ) -> None:
        """`chat_template` is Jinja text that takes the place of the tokenizer's."""
        self._config, self._tokenizer, self._has_encoder = config, tokenizer, has_encoder
        self._given_template = chat_template
        self._omissions = Counter[str]()

    def read(
        self, names: Sequence[str], flag: str, target_field: str | None, limit: int | None, notify: Notify
    ) -> list[TextExample | Chat]:
        """Returns the examples of the named files. Without a `target_field` they are prompts alone."""
        config, pair_length = self._config, 1 if target_field is None else 2
        if config.messages_field:
            keys, keys_flag, alternatives = [config.messages_field], "--messages-field", []
        else:
            keys, keys_flag = (
                [config.source_field, target_field or ""][:pair_length],
                "--source-field and --target-field",
            )
            alternatives = [[key] for key in _MESSAGES_KEYS]
            if self._has_default_fields(target_field):
                alternatives += [["prompt", "completion"][:pair_length], ["instruction", "output"][:pair_length]]
                if target_field:  # a table of these is opened only to be refused by name
                    alternatives.append(list(_PREFERENCE_KEYS))
        reader = RecordReader(names, flag, keys, keys_flag, config, alternatives, _KNOWN_KEYS)
        return self._read_all(reader, lambda record: self._example(record, target_field), limit, notify)

    def _read_all(
        self, reader: RecordReader, convert: Callable[[Record], Example], limit: int | None, notify: Notify
    ) -> list[Example]:
        self._omissions.clear()
        examples = list(islice(reader.read(convert), limit))
        self._omissions.update(omission for each in examples if isinstance(each, Chat) for omission in each.omissions)
        commonest = sorted(self._omissions.items(), key=lambda item: (-item[1], item[0]))[:_MOST_OMISSIONS]
        counted = [f"{count:,} of {len(examples):,} records {omission}." for omission, count in commonest]
        for notice in (*reader.notices(), *counted):
            notify(notice)
        return examples

    @cached_property
    def template(self) -> ChatTemplate:
        require(self._why_no_chats is None, str(self._why_no_chats))
        origin = "--chat-template" if self._given_template else self._tokenizer.name
        return ChatTemplate(self._template_sources, self._special_tokens(), origin)

    def _special_tokens(self) -> dict[str, str]:
        """Returns the spellings of the template's token variables. BOS and EOS default to the tokenizer's own."""
        tokenizer = self._tokenizer
        spellings = {number: token for token, number in tokenizer.vocabulary.items()}
        own = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        tokens = {key: spellings[number] for key, number in own.items() if number is not None}
        tokens |= tokenizer.settings.special_tokens()
        for key in tokenizer.settings.class_tokens():
            require(
                key in tokens or not any(re.search(rf"\b{key}\b", text) for text in self._template_sources.values()),
                f"The chat template uses {key}, which the settings of {tokenizer.name} do not name. Set it in "
                "tokenizer_config.json.",
            )
        return tokens

    @cached_property
    def _template_sources(self) -> Mapping[str, str]:
        return {"default": self._given_template} if self._given_template else self._tokenizer.settings.chat_templates()

    @cached_property
    def _why_no_chats(self) -> str | None:
        name = self._tokenizer.name
        if self._has_encoder:
            return "Chats are for the Llama family. Give T5 --source-field and --target-field."
        if self._config.source_prefix or self._config.source_suffix:
            return "The template makes a chat's whole text. Drop --source-prefix and --source-suffix."
        if "default" not in self._template_sources:
            return f"The tokenizer {name} has no chat template. Give --chat-template, or --tokenizer of a chat model."
        return None

    def _has_default_fields(self, target_field: str | None) -> bool:
        return self._config.source_field == "source" and target_field in ("target", None)

    def _example(self, record: Record, target_field: str | None) -> TextExample | Chat:
        source_field, has_answer = self._config.source_field, target_field is not None
        keys = {key for key, value in record.fields.items() if value is not None}
        # Chats often have a column "source", which says where they came from.
        is_pair = source_field in keys and (source_field != "source" or (target_field or "target") in keys)
        messages_key = None if is_pair else next((key for key in _MESSAGES_KEYS if key in keys), None)
        if key := self._config.messages_field or messages_key:
            return self._chat(record, [], _messages(record, key), has_answer, [key])
        answer_keys = {"target", "completion", "output"} if self._has_default_fields(target_field) else {target_field}
        if has_answer and set(_PREFERENCE_KEYS) <= record.fields.keys() and answer_keys.isdisjoint(record.fields):
            raise UserError(f"{record.where} is a preference pair. Add --objective dpo, simpo or orpo.")
        if self._has_default_fields(target_field) and not is_pair:
            if "prompt" in keys and ("completion" in keys or source_field not in keys):
                return self._pair(record, "prompt", "completion" if has_answer else None)
            if "instruction" in keys:
                return self._instruction(record, has_answer)
        return self._pair(record, source_field, target_field)

    def _pair(self, record: Record, source_field: str, target_field: str | None) -> TextExample | Chat:
        if is_chat(record.fields.get(source_field)):
            completion = record.fields.get(target_field) if target_field else []
            if isinstance(completion, str):
                completion = [{"role": "assistant", "content": completion}]
            elif target_field:
                completion = _messages(record, target_field)
            used = [source_field, target_field or "completion"]
            return self._chat(record, _messages(record, source_field), completion or [], bool(target_field), used)
        source = record.text(source_field, "--source-field")
        target = "" if target_field is None else record.text(target_field, "--target-field")
        # A file of prompts may well hold the answers too.
        used = [source_field, target_field] if target_field else [source_field, "target", "completion"]
        self._count_unread(record, [key for key in record.fields if key not in used])
        return TextExample(source, target)

    def _instruction(self, record: Record, has_answer: bool) -> TextExample | Chat:
        """Returns an Alpaca record as a chat for a model that takes chats, and as plain text for any other."""
        question = record.text("instruction", "--source-field")
        if record.fields.get("input") not in (None, ""):
            question += "\n\n" + record.text("input", "--source-field")
        answer = record.text("output", "--target-field") if has_answer else None
        if self._why_no_chats is None:
            return self._chat(record, [], alpaca_turns(record, question, answer), has_answer, ALPACA_KEYS)
        self._count_unread(record, [key for key in record.fields if key not in ("instruction", "input", "output")])
        return TextExample(question, answer or "")

    def _chat(
        self, record: Record, prompt: Sequence[Any], turns: Sequence[Any], has_answer: bool, used_keys: Sequence[str]
    ) -> Chat:
        chat = self._rendered(record, prompt, turns, has_answer)
        self._count_unread(record, [key for key in record.fields if key not in (*used_keys, *CONTEXT_KEYS)])
        return chat

    def _rendered(self, record: Record, prompt: Sequence[Any], turns: Sequence[Any], has_answer: bool) -> Chat:
        try:
            conversation = read_conversation(record.fields, prompt, turns)
            chat = self.template.with_answers(conversation) if has_answer else self.template.prompt(conversation)
        except BadRecord as fault:
            raise BadRecord(f"{record.where}: {fault}") from None
        require_unicode(chat.text, record.where)
        return chat

    def _count_unread(self, record: Record, keys: Sequence[str]) -> None:
        # A table has a null or an empty cell where a record lacks the key. False and 0 are values.
        filled = (key for key in keys if record.fields[key] not in (None, "", [], {}))
        self._omissions.update(f"have the key {key[:40]!r}, which is not read" for key in filled)


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(each, dict) and {"role", "from"} & set(each) for each in value)


def _messages(record: Record, key: str) -> list[Any]:
    if key not in record.fields:
        raise BadRecord(
            f"{record.where} has no key {key!r}. Keys found: {list_keys(record.fields)}. See --messages-field."
        )
    messages = decoded(record.fields[key])
    if not (isinstance(messages, list) and messages):
        raise BadRecord(f"{record.where}: {key!r} must be a list of messages, each with 'role' and 'content'.")
    return messages
