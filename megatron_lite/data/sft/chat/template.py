"""A model's chat template, which turns a conversation into the text to train on or to prompt with."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from jinja2 import TemplateError

from megatron_lite.data.readers.record import MAX_RECORD_CHARACTERS, BadRecord
from megatron_lite.data.sft.chat.content_forms import (
    forms_of,
    has_names,
    is_garbled,
    leaves_out_speakers,
    left_out,
    with_unique_names,
)
from megatron_lite.data.sft.chat.conversation import REASONING_KEYS, Conversation, Message, content_text
from megatron_lite.data.sft.chat.rendering import Rendering, Span, TemplateRefusal, TracedTemplate
from megatron_lite.data.sft.chat.turns import find_turns
from megatron_lite.data.tokenizers.files import TokenizerSettings
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import read_json, read_text
from megatron_lite.utils.hub import resolve_folder

_CHECKED_KEYS = {"role", "content", "name", "tool_calls", *REASONING_KEYS}  # their values are looked for in the text
_END_MARK = "END_OF_THE_LAST_MESSAGE"


@dataclass(frozen=True, slots=True)
class Chat:
    text: str
    trained: Sequence[Span]
    answer_start: int  # of the last answer, which ends the text
    target: str  # what that answer says
    is_answer_empty: bool  # it has neither text nor a tool call
    omissions: frozenset[str]  # what is not trained on, each as the end of a sentence about records


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str], origin: str) -> None:
        """`sources` are the Jinja texts by name, and `origin` says in messages where they are from."""
        self._sources, self._origin = sources, origin
        try:
            self._templates = {name: TracedTemplate(source, special_tokens) for name, source in sources.items()}
        except (TemplateError, SyntaxError, RecursionError) as error:
            raise UserError(f"The chat template of {origin} is not valid Jinja: {str(error).rstrip('.')}.") from None

    @property
    def source(self) -> str:
        return self._sources["default"]

    def with_answers(self, conversation: Conversation) -> Chat:
        messages, answers = conversation.messages, conversation.answers
        if not answers:
            raise BadRecord("the chat has no answer with the role 'assistant' to learn from.")
        kept, rendering, omissions = self._render_in_best_form(
            replace(conversation, messages=messages[: answers[-1] + 1])
        )
        turns = find_turns(kept.messages, answers, rendering, partial(self._render, kept))
        if rendering.generation_spans:
            probe, probed = self._probe(kept, rendering)
            marked = "\n".join(probed.text[span.start : span.stop] for span in probed.generation_spans)
            said = Conversation([probe.messages[number] for number in answers])
            unmarked = left_out(said, marked) - left_out(said, probed.text)
            omissions |= {f"hold {what} outside the chat template's generation blocks" for what in unmarked}
        if len(kept.messages) < len(messages):
            omissions.add("have messages after the last trained answer, which are left out")
        if any(message["role"] == "assistant" and number not in answers for number, message in enumerate(messages)):
            omissions.add("have answers without loss, as they have weight 0 or belong to the prompt")
        if not any(span.stop > max(span.start, turns.last_start) for span in turns.trained):
            raise BadRecord(f"the chat template of {self._origin} leaves nothing of the last answer to train on.")
        target = content_text(kept.messages[-1])
        is_empty = not (target.strip() or "tool_calls" in kept.messages[-1])
        return Chat(turns.text, turns.trained, turns.last_start, target, is_empty, frozenset(omissions))

    def prompt(self, conversation: Conversation) -> Chat:
        """Returns the text from which the model generates the next answer, or the last one anew."""
        messages = conversation.messages
        if messages[-1]["role"] == "assistant":
            conversation = replace(conversation, messages=messages[:-1])
        _, rendering, omissions = self._render_in_best_form(conversation, add_generation_prompt=True)
        return Chat(rendering.text, (), len(rendering.text), "", True, frozenset(omissions))

    def unfinished(self, conversation: Conversation) -> str:
        """Returns the text from which the model goes on with the last message."""
        *earlier, last = conversation.messages
        marked = {**last, "content": f"{content_text(last)}{_END_MARK} "}
        _, rendering, _ = self._render_in_best_form(replace(conversation, messages=[*earlier, marked]))
        text, mark, rest = rendering.text.rpartition(_END_MARK)
        require(mark, f"The chat template of {self._origin} leaves out the last message, so it cannot be continued.")
        return text if rest.startswith(" ") else text.rstrip()  # the template trims its messages

    def _render_in_best_form(
        self, conversation: Conversation, add_generation_prompt: bool = False
    ) -> tuple[Conversation, Rendering, set[str]]:
        """Returns the form of the content that the template keeps the most of, its rendering, and what is left out."""
        results, faults = [], []
        for messages in forms_of(conversation.messages):
            try:
                rendering = self._render(conversation, messages, add_generation_prompt)
            except BadRecord as fault:
                faults.append(fault)
                continue
            if not is_garbled(messages, rendering.text):
                form = replace(conversation, messages=messages)
                probe, probed = self._probe(form, rendering, add_generation_prompt)
                missing = left_out(probe, probed.text)
                results.append((form, rendering, missing, leaves_out_speakers(probe, probed.text)))
                if not missing:
                    break
        if not results:
            refusals = [fault for fault in faults if isinstance(fault.__cause__, TemplateRefusal)]
            raise next(iter(refusals + faults), BadRecord(f"the chat template of {self._origin} garbles its content."))
        best, rendering, missing, lacks_speakers = min(results, key=lambda result: len(result[2]))
        keys = {key for message in best.messages for key in message} - _CHECKED_KEYS
        keys |= set(conversation.variables) - {"tools", "documents"}
        missing |= {f"the key {key!r}" for key in keys if key not in self._sources[self._name_for(conversation)]}
        if lacks_speakers:
            missing.add("the key 'name'")
        return best, rendering, {f"hold {what} that the chat template leaves out" for what in missing}

    def _probe(
        self, conversation: Conversation, rendering: Rendering, add_generation_prompt: bool = False
    ) -> tuple[Conversation, Rendering]:
        """Returns the conversation with unique names and its rendering, in which to look for what is left out."""
        if has_names(conversation):
            probe = with_unique_names(conversation)
            with suppress(BadRecord):  # a template may check the names, and then the real text must do
                return probe, self._render(probe, probe.messages, add_generation_prompt)
        return conversation, rendering

    def _render(
        self, conversation: Conversation, messages: Sequence[Message], add_generation_prompt: bool
    ) -> Rendering:
        template = self._templates[self._name_for(conversation)]
        variables = {"tools": None, "documents": None, **conversation.variables}
        try:
            rendering = template.render(messages, variables | {"add_generation_prompt": add_generation_prompt})
        except Exception as error:  # a template can fail in any way
            raise BadRecord(f"the chat template of {self._origin} fails on it: {str(error).rstrip('.')}.") from error
        if len(rendering.text) > MAX_RECORD_CHARACTERS:
            raise BadRecord(f"the chat is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters.")
        return rendering

    def _name_for(self, conversation: Conversation) -> str:
        return "tool_use" if conversation.variables.get("tools") and "tool_use" in self._sources else "default"


def read_chat_template(given: str) -> str:
    """Returns the Jinja text of --chat-template, which is a template, a file that holds one, or a model."""
    if "{{" in given or "{%" in given:
        return given
    path = Path(given).expanduser()
    if os.path.isfile(path):
        source = read_json(path).get("chat_template") if path.suffix == ".json" else read_text(path).rstrip()
        is_template = isinstance(source, str) and ("{{" in source or "{%" in source)
        require(is_template, f"--chat-template {given} holds no Jinja template.")
        return str(source)
    require(path.suffix not in (".jinja", ".j2", ".json"), f"--chat-template {given}: there is no such file.")
    folder = resolve_folder(given, ("tokenizer_config.json", "*.jinja"), "--chat-template")
    sources = TokenizerSettings(folder).chat_templates()
    require(sources, f"--chat-template {given} is a model without a chat template.")
    require(len(sources) == 1, f"--chat-template {given} has the templates {', '.join(sources)}. Give one as a file.")
    return next(iter(sources.values()))
