"""Finds the assistant's turns in a rendered chat, without assuming that a shorter chat renders as its prefix."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from megatron_lite.data.readers.record import BadRecord
from megatron_lite.data.sft.chat.conversation import Message, content_text
from megatron_lite.data.sft.chat.rendering import Rendering, Span

# Takes messages, and whether to add the generation prompt.
Render = Callable[[Sequence[Message], bool], Rendering]

_WORD_OR_TAG = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_ANY_QUESTION = ({"role": "user", "content": "?"},)


@dataclass(frozen=True)
class Turns:
    text: str
    trained: Sequence[Span]
    last_start: int  # where the model would begin to generate the last answer


def find_turns(messages: Sequence[Message], answers: Sequence[int], rendering: Rendering, render: Render) -> Turns:
    """Returns the spans to train on for the messages numbered in `answers`, which must include the last.

    A turn is what the template wrote for its message, less the generation prompt, which the model is given. Where a
    template has {% generation %} blocks, they say what is trained.
    """
    text, turns, prompts = rendering.text, dict[int, list[Span]](), dict[str | None, str]()
    for number, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        if number not in rendering.message_spans:
            turns[number] = [_turn_by_prefixes(messages, number, text, render)]
            continue
        previous_role = messages[number - 1]["role"] if number else None
        if previous_role not in prompts:
            prompts[previous_role] = _generation_prompt(messages[:number], render)
        first, *others = rendering.message_spans[number]
        start = first.start + _shared_length(text[first.start : first.stop], prompts[previous_role])
        turns[number] = [Span(start, first.stop), *others]
        if number == len(messages) - 1 and start > first.start and rendering.ending == prompts[previous_role]:
            text = text.removesuffix(rendering.ending)  # the template opens another turn, asked or not
    last = turns[answers[-1]]
    last[-1] = Span(last[-1].start, len(text))  # some templates close the chat after their loop
    if not rendering.generation_spans:
        return Turns(text, [span for number in answers for span in turns[number]], last[0].start)

    def turn_of(block: Span) -> int:
        return max((number for number, spans in turns.items() if spans[0].start < block.stop), default=min(turns))

    return Turns(text, [block for block in rendering.generation_spans if turn_of(block) in answers], last[0].start)


def _generation_prompt(before: Sequence[Message], render: Render) -> str:
    try:
        opened, closed = render(before, True), render(before, False)
    except BadRecord:  # some templates refuse a chat that has no question yet
        opened, closed = render(_ANY_QUESTION, True), render(_ANY_QUESTION, False)
    if opened.text == closed.text:
        return opened.ending
    return opened.text[_shared_length(opened.text, closed.text) :]


def _turn_by_prefixes(messages: Sequence[Message], number: int, text: str, render: Render) -> Span:
    """Finds a turn by rendering shorter chats, for a template that hides its messages from the trace."""
    prompt, through = render(messages[:number], True).text, render(messages[: number + 1], False).text
    start, stop = _shared_length(prompt, text), len(through)
    content = content_text(messages[number]).strip()
    if not text.startswith(through):  # such a template adds something to whichever turn is the last
        closing = through.rpartition(content)[2] if content else ""
        found = text.find(content + closing, start)
        stop = found + len(content + closing) if found >= 0 else -1
    question = content_text(messages[number - 1]).strip() if number else ""
    if stop < start or (question and question in prompt[start:]):
        raise BadRecord(
            "the chat template rewrites earlier turns outside its loop over the messages, so the answers cannot be "
            "found. Mark them with {% generation %} in a copy of it, and give that as --chat-template."
        )
    return Span(start, stop)


def _shared_length(first: str, second: str) -> int:
    """Returns the length of the start that two texts share, in whole words and tags."""
    if first.startswith(second):
        return len(second)
    for ours, theirs in zip(_WORD_OR_TAG.finditer(first), _WORD_OR_TAG.finditer(second), strict=False):
        if ours[0] != theirs[0]:
            return ours.start()
    return len(first)
