"""Writes made-up chats with tools, and preference pairs on when to call one, for examples/post_training.sh.

In the chats, a fitting tool is always there. The pairs teach what the chats leave open: not to call a tool that is not
offered. Held-out pairs ask in other words, about other places and things.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any, NamedTuple

Record = dict[str, Any]


class Tool(NamedTuple):
    name: str
    parameter: str
    questions: tuple[str, ...]  # the last is held out
    values: tuple[str, ...]  # so are the last three
    answer: str


CITIES = ("Oslo", "Lima", "Cairo", "Perth", "Quito", "Hanoi", "Porto", "Dakar", "Riga", "Osaka", "Tunis")
GOODS = ("tea", "rice", "soap", "milk", "bread", "salt", "paper", "honey", "rope", "flour", "coffee")
TOOLS = (
    Tool(
        "get_temperature",
        "city",
        ("How warm is {}?", "Is it cold in {}?", "Do I need a coat in {}?"),
        CITIES,
        "It is {} degrees.",
    ),
    Tool(
        "get_hour",
        "city",
        ("What time is it in {}?", "Is it late in {}?", "What do clocks show in {}?"),
        CITIES,
        "It is {} o'clock.",
    ),
    Tool(
        "get_price",
        "item",
        ("What does {} cost?", "How much is {}?", "What do I pay for {}?"),
        GOODS,
        "It costs {} euros.",
    ),
    Tool(
        "get_stock",
        "item",
        ("Is any {} left?", "How much {} do we have?", "Have we run out of {}?"),
        GOODS,
        "We have {} boxes.",
    ),
)
DECLINE = {"role": "assistant", "content": "I have no tool for that."}


def question_and_call(tool: Tool, draw: random.Random, is_held_out: bool = False) -> tuple[Record, Record]:
    wording = tool.questions[-1] if is_held_out else draw.choice(tool.questions[:-1])
    value = draw.choice(tool.values[-3:] if is_held_out else tool.values[:-3])
    call = {"type": "function", "function": {"name": tool.name, "arguments": {tool.parameter: value}}}
    return {"role": "user", "content": wording.format(value)}, {"role": "assistant", "tool_calls": [call]}


def offer(tool: Tool) -> list[Record]:
    parameters = {"type": "object", "properties": {tool.parameter: {"type": "string"}}}
    return [{"type": "function", "function": {"name": tool.name, "parameters": parameters}}]


def chat(draw: random.Random) -> Record:
    tool, number = draw.choice(TOOLS), draw.randint(2, 12)
    result = {"role": "tool", "content": str(number)}
    answer = {"role": "assistant", "content": tool.answer.format(number)}
    return {"tools": offer(tool), "messages": [*question_and_call(tool, draw), result, answer]}


def pair(draw: random.Random, is_offered: bool, is_held_out: bool) -> Record:
    needed = draw.choice(TOOLS)
    other = draw.choice([tool for tool in TOOLS if tool.parameter != needed.parameter])
    question, call = question_and_call(needed, draw, is_held_out)
    chosen, rejected = (call, DECLINE) if is_offered else (DECLINE, call)
    tools = offer(needed if is_offered else other)
    return {"tools": tools, "prompt": [question], "chosen": [chosen], "rejected": [rejected]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, draw = parser.parse_args().folder, random.Random(0)
    files = {
        "chats": [chat(draw) for _ in range(64)],
        "pairs": [pair(draw, number % 2 == 0, is_held_out=False) for number in range(128)],
        "held_out_pairs": [pair(draw, number % 2 == 0, is_held_out=True) for number in range(32)],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, records in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    main()
