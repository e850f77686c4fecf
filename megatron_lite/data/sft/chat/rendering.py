"""Renders a chat template as transformers does, and traces which message each part of the text was written for.

A template is a stranger's code, so it runs in Jinja's sandbox.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from megatron_lite.data.sft.chat.conversation import Message

# Some templates print the date. A resume must give the same tokens, so it is always this one.
_TODAY = date(2025, 1, 1)
# The name of a variable and of a filter. No template can spell it, so none clashes with it.
_TRACE = "the trace"


class TemplateRefusal(TemplateError):
    """The template called raise_exception, with a reason of its own."""


class Span(NamedTuple):
    start: int
    stop: int


@dataclass(frozen=True)
class Rendering:
    text: str
    message_spans: Mapping[int, Sequence[Span]]  # by message number: what the template wrote while at that message
    generation_spans: Sequence[Span]  # what its {% generation %} blocks wrote

    @property
    def ending(self) -> str:
        """Returns the text after the last message's."""
        return self.text[max((spans[-1].stop for spans in self.message_spans.values()), default=len(self.text)) :]


class TracedTemplate:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters |= {"tojson": _to_json, _TRACE: _call_trace}
        traced = _TraceInserter().visit(sandbox.parse(source)).set_environment(sandbox)
        functions = {"raise_exception": _raise_exception, "strftime_now": _TODAY.strftime}
        self._template = sandbox.from_string(traced, {**functions, **variables})

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> Rendering:
        trace = _Trace({id(message): number for number, message in enumerate(messages)})
        chunks = []
        for chunk in self._template.generate({**variables, "messages": messages, _TRACE: trace}):
            chunks.append(chunk)
            trace.wrote(len(chunk))
        text, generation_spans = "".join(chunks), list[Span]()
        for earliest, block in trace.generation_blocks:  # one inside a macro reaches the text later
            start = text.find(block, max(earliest, generation_spans[-1].stop if generation_spans else 0))
            if start >= 0:
                generation_spans.append(Span(start, start + len(block)))
        return Rendering(text, trace.message_spans, generation_spans)


@dataclass
class _Trace:
    """Follows one rendering. Text belongs to the message of the innermost loop that is at one."""

    message_numbers: Mapping[int, int]  # by the identity of the message
    loops: list[int | None] = field(default_factory=list)
    length: int = 0
    message_spans: dict[int, list[Span]] = field(default_factory=dict)
    generation_blocks: list[tuple[int, str]] = field(default_factory=list)

    def enter_loop(self) -> None:
        self.loops.append(None)

    def start_iteration(self, *items: object) -> None:
        self.loops[-1] = None
        self.assign(*items)

    def assign(self, *values: object) -> None:
        """Ties the current iteration to the first message that it assigns, which a loop over indices needs."""
        for value in values:
            if self.loops and self.loops[-1] is None:
                self.loops[-1] = self.message_numbers.get(id(value))

    def leave_loop(self) -> None:
        self.loops.pop()

    def wrote(self, length: int) -> None:
        start, self.length = self.length, self.length + length
        number = next((number for number in reversed(self.loops) if number is not None), None)
        if number is None or length == 0:
            return
        spans = self.message_spans.setdefault(number, [])
        if spans and spans[-1].stop == start:
            start = spans.pop().start
        spans.append(Span(start, self.length))


class _TraceInserter(NodeTransformer):
    """Makes a template's loops and assignments report to the trace."""

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        self.generic_visit(node)
        node.body.insert(0, _report("start_iteration", node.target))
        return [_report("enter_loop"), node, _report("leave_loop")]

    def visit_Assign(self, node: nodes.Assign) -> list[nodes.Node]:
        return [node, _report("assign", node.target)] if isinstance(node.target, nodes.Name) else [node]

    def visit_Macro(self, node: nodes.Macro) -> nodes.Node:
        return node  # its text reaches the output in one piece, where it is called


def _report(event: str, *targets: nodes.Node) -> nodes.Node:
    values = [nodes.Name(name.name, "load") for name in nodes.List(list(targets)).find_all(nodes.Name)]
    return nodes.ExprStmt(nodes.Filter(nodes.Const(event), _TRACE, values, [], None, None)).set_lineno(0)


@pass_context
def _call_trace(context: Context, event: str, *values: object) -> None:
    trace: _Trace = context[_TRACE]
    events: dict[str, Callable[..., None]] = {
        "enter_loop": trace.enter_loop,
        "start_iteration": trace.start_iteration,
        "assign": trace.assign,
        "leave_loop": trace.leave_loop,
    }
    events[event](*values)


class _GenerationTag(Extension):
    """transformers' {% generation %} block, with which a template marks the text to train on."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_note_block"), [], [], body).set_lineno(line)

    @pass_context
    def _note_block(self, context: Context, caller: Callable[[], str]) -> str:
        block, trace = caller(), context[_TRACE]
        trace.generation_blocks.append((trace.length, block))
        return block


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateRefusal(message)
