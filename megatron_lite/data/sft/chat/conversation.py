"""Reads the records of OpenAI, ShareGPT, Alpaca and TRL into one form: the messages that transformers takes."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from megatron_lite.data.readers.record import BadRecord, Record

Message = dict[str, Any]

# Keys of a record that go with its messages.
CONTEXT_KEYS = ("system", "tools", "functions", "documents", "chat_template_kwargs")
ALPACA_KEYS = ("instruction", "input", "output", "history")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"function": "tool", "ipython": "tool"}
_SHAREGPT_ROLES = _ROLES | {"human": "user", "gpt": "assistant", "function_call": "assistant"}
_SHAREGPT_ROLES |= {"observation": "tool", "function_response": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_WEIGHT_KEYS = ("weight", "train", "training", "loss")  # OpenAI's, axolotl's two and ms-swift's


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    answers: Sequence[int] = ()  # the numbers of the messages to train on
    variables: Mapping[str, Any] = field(default_factory=dict)  # tools, documents and the template's own


def read_conversation(fields: Mapping[str, Any], prompt: Sequence[Any], turns: Sequence[Any]) -> Conversation:
    """Returns `prompt` and `turns` as one conversation, in which only the answers among `turns` are trained."""
    messages, answers = [], []
    for number, stored in enumerate([*prompt, *turns]):
        try:
            message, has_loss = _read_message(stored)
        except BadRecord as fault:
            raise BadRecord(f"message {number + 1} {fault}") from None
        messages.append(message)
        if has_loss and message["role"] == "assistant" and number >= len(prompt):
            answers.append(number)
    if (system := _typed(fields, "system", str)) and not (messages and content_text(messages[0]) == system):
        messages.insert(0, {"role": "system", "content": system})
        answers = [number + 1 for number in answers]
    functions = [{"type": "function", "function": function} for function in _typed(fields, "functions", list) or ()]
    tools = [*(_typed(fields, "tools", list) or ()), *functions]
    variables = {"tools": [decoded(tool) for tool in tools] or None, "documents": _typed(fields, "documents", list)}
    return Conversation(messages, answers, variables | (_typed(fields, "chat_template_kwargs", dict) or {}))


def alpaca_turns(record: Record, question: str, answer: str | None) -> list[Message]:
    history = decoded(record.fields.get("history")) or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise BadRecord(f"{record.where}: 'history' must be a list of pairs, each a question and its answer.")
    texts = [*(text for pair in history for text in pair), question, *([] if answer is None else [answer])]
    return [{"role": "assistant" if number % 2 else "user", "content": text} for number, text in enumerate(texts)]


def is_answer(stored: Any) -> bool:
    """Returns whether a message, in any form that a record may have, is the assistant's."""
    role = stored.get("role") or stored.get("from") if isinstance(stored, dict) else None
    return _SHAREGPT_ROLES.get(str(role).strip().lower()) == "assistant"


def content_text(message: Message) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def decoded(value: Any) -> Any:
    """Returns the list or object that a string spells in JSON, as tables hold them, and any other value as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _typed(fields: Mapping[str, Any], key: str, kind: type) -> Any:
    value = fields.get(key) if kind is str else decoded(fields.get(key))
    if value and not isinstance(value, kind):
        names: dict[type, str] = {str: "text", list: "a list", dict: "an object"}
        wanted = names[kind]
        raise BadRecord(f"{key!r} holds {reprlib.repr(value)}, not {wanted}.")
    return value or None


def _read_message(stored: Any) -> tuple[Message, bool]:
    """Returns the message in transformers' form, and whether its weight allows loss."""
    if not isinstance(stored, dict):
        raise BadRecord(f"is {reprlib.repr(stored)}, not an object with 'role' and 'content'.")
    message = {key: value for key, value in stored.items() if value is not None}
    is_sharegpt = "role" not in message and "from" in message
    roles, role = (_SHAREGPT_ROLES, message.pop("from")) if is_sharegpt else (_ROLES, message.get("role"))
    if not isinstance(role, str):
        raise BadRecord("needs text under 'role' and 'content', or under 'from' and 'value'.")
    role = role.strip().lower()
    if role not in roles:
        raise BadRecord(f"has the role {role!r}, which is none of {', '.join(roles)}.")
    message["role"] = roles[role]
    if is_sharegpt and "value" in message:
        message["function_call" if role == "function_call" else "content"] = message.pop("value")
    if calls := decoded(message.pop("tool_calls", None) or message.pop("function_call", None)):
        message["tool_calls"] = [_read_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if "content" in message and not isinstance(message["content"], str):
        _read_parts(message)
    if reasoning := [message[key] for key in REASONING_KEYS if key in message]:
        if not isinstance(reasoning[0], str):
            raise BadRecord(f"has the reasoning {reprlib.repr(reasoning[0])}, which is not text.")
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}  # templates read either
    has_null_content = "content" in stored or "value" in stored
    if not (has_null_content or calls or reasoning):
        raise BadRecord("has no 'content'.")
    weights = [message.pop(key) for key in _WEIGHT_KEYS if key in message]
    if any(weight not in (0, 1) for weight in weights):
        raise BadRecord(f"has the weight {reprlib.repr(weights[0])}. Only 0 and 1 are supported.")
    return message, all(weights)


def _read_parts(message: Message) -> None:
    """Leaves only parts of text in the content. Parts of reasoning move to the key that templates read."""
    if not isinstance(message["content"], list):
        raise BadRecord(
            f"has the content {reprlib.repr(message['content'])}, which is neither text nor a list of parts."
        )
    parts = []
    for stored in message["content"]:
        part = stored if isinstance(stored, dict) else {"text": stored}
        kind = part.get("type", "text")
        if kind == "thinking" and isinstance(part.get("thinking"), str):
            message["reasoning_content"] = f"{message.get('reasoning_content', '')}{part['thinking']}"
        elif kind in _TEXT_PARTS and isinstance(part.get("text"), str):
            parts.append({"type": "text", "text": part["text"]})
        else:
            raise BadRecord(
                f"has a content part of the type {reprlib.repr(kind)} without text. Only text is supported."
            )
    message["content"] = parts


def _read_tool_call(call: Any) -> dict[str, Any]:
    if isinstance(call, dict) and "function" not in call:
        call = {"type": "function", "function": call}
    function = call["function"] if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRecord(f"has the tool call {reprlib.repr(call)}, which names no function.")
    return call
