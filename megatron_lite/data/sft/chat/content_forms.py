"""Offers a chat template each form that messages can have, and finds what its text has left out."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from megatron_lite.data.sft.chat.conversation import Conversation, Message, content_text, decoded

_REASONING_TAG = re.compile(r"</?think>")


def forms_of(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """Yields the messages as they are, then with content as text or parts, and arguments as objects or JSON."""
    offered = []
    for convert_content in (dict, _with_text, _with_parts):
        for convert_arguments in (lambda arguments: arguments, decoded, _as_json):
            form = [_with_arguments(convert_content(message), convert_arguments) for message in messages]
            if form not in offered:
                offered.append(form)
                yield form


def is_garbled(messages: Sequence[Message], text: str) -> bool:
    """Returns whether the template printed a list of parts as Python does, or quoted arguments that were JSON."""
    for message in messages:
        if isinstance(parts := message.get("content"), list):
            printed = (str(parts), _as_json(parts), *map(str, parts)) if parts else ()
            if any(each in text for each in printed):
                return True
        for function in _functions(message):
            arguments = function.get("arguments")
            if decoded(arguments) is not arguments and json.dumps(arguments, ensure_ascii=False) in text:
                return True
    return False


def with_unique_names(conversation: Conversation) -> Conversation:
    """Returns the conversation with a unique suffix on the name of each speaker, tool, tool call and argument.

    A tool's name occurs in its definition, its calls and its results, so finding it does not show which was rendered.
    """
    numbers = count()

    def unique(name: str) -> str:
        return f"{name}_90417_{next(numbers)}_0"

    def renamed(item: Any) -> Any:
        has_name = isinstance(item, dict) and isinstance(item.get("name"), str) and item["name"]
        return item | {"name": unique(item["name"])} if has_name else item

    def renamed_function(item: Any) -> Any:
        is_wrapped = isinstance(item, dict) and "function" in item
        return item | {"function": renamed(item["function"])} if is_wrapped else renamed(item)

    def renamed_arguments(arguments: Any) -> Any:
        if not isinstance(values := decoded(arguments), dict):
            return arguments
        values = {unique(name): value for name, value in values.items()}
        return _as_json(values) if isinstance(arguments, str) else values

    messages = [_with_arguments(renamed(message), renamed_arguments) for message in conversation.messages]
    messages = [
        message | {"tool_calls": list(map(renamed_function, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in messages
    ]
    variables = dict(conversation.variables)
    if isinstance(variables.get("tools"), list):
        variables["tools"] = list(map(renamed_function, variables["tools"]))
    return replace(conversation, messages=messages, variables=variables)


def has_names(conversation: Conversation) -> bool:
    """Returns whether the conversation names a speaker or a tool."""
    names_any = any("name" in message or "tool_calls" in message for message in conversation.messages)
    return names_any or bool(conversation.variables.get("tools"))


def leaves_out_speakers(conversation: Conversation, text: str) -> bool:
    """Returns whether the text lacks the `name` of any message."""
    return not all(_occurs(str(message.get("name", "")), text) for message in conversation.messages)


def left_out(conversation: Conversation, text: str) -> set[str]:
    """Returns the kinds of content that the conversation holds and the text lacks."""
    wanted: list[tuple[str, str]] = []
    for message in conversation.messages:
        content = message.get("content", "")
        for part in [content] if isinstance(content, str) else [part["text"] for part in content]:
            *reasoning, rest = _REASONING_TAG.split(part)
            wanted += [(f"text of the role {message['role']}", rest), *(("reasoning", each) for each in reasoning)]
        wanted.append(("reasoning", message.get("reasoning_content", "")))
        for function in _functions(message):
            arguments = decoded(function.get("arguments"))
            names = [function["name"], *(arguments if isinstance(arguments, dict) else ())]
            wanted += [("tool calls", name) for name in names]
    for key, label in (("tools", "name"), ("documents", "text")):
        for item in conversation.variables.get(key) or ():
            described = item.get("function", item) if isinstance(item, dict) else {}
            if isinstance(described, dict) and isinstance(described.get(label), str):
                wanted.append((key, described[label]))
    return {what for what, piece in wanted if not _occurs(piece.strip(), text)}


def _occurs(piece: str, text: str) -> bool:
    return piece in text or json.dumps(piece, ensure_ascii=False)[1:-1] in text


def _functions(message: Message) -> list[dict[str, Any]]:
    return [call["function"] for call in message.get("tool_calls", ())]


def _with_text(message: Message) -> Message:
    return message | {"content": content_text(message)}


def _with_parts(message: Message) -> Message:
    content = message.get("content", "")
    return message | {"content": [{"type": "text", "text": content}] if isinstance(content, str) else content}


def _with_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": convert(call["function"].get("arguments", {}))}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
