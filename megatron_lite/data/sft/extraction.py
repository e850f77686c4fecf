"""How each extraction task spells its options and its target, and how a text's items are read back for scoring."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

# From a record to its questions, each a line of options and a target.
Questions = Callable[[Mapping[str, Any]], Iterable[tuple[str, str]]]
_NOTHING = " None"


def _entities(labels: Any) -> Questions:
    options = _options(labels)
    return lambda record: [(options, _listed(e["type"] + ": " + e["name"] for e in _typed(record["entities"])))]


def _relations(labels: Any) -> Questions:
    def spelled(relation: Any) -> str:
        return relation["type"] + ": " + relation["head"]["name"] + ", " + relation["tail"]["name"]

    options = _options(labels)
    return lambda record: [(options, _listed(map(spelled, _typed(record["relations"]))))]


def _events(labels: Any) -> Questions:
    def spelled(event: Any) -> str:
        arguments = ",".join(f" {argument}" for argument in _arguments(event)) or "None"
        return f" ( {_trigger(event)}, {arguments}) "

    types, roles = map(_texts, labels)
    options = f" Option: Event type: {types}, Arguments type: {roles}."
    return lambda record: [(options, ",".join(map(spelled, _typed(record["events"]))) or _NOTHING)]


def _event_triggers(labels: Any) -> Questions:
    options = _options(list(labels.keys()))
    return lambda record: [(options, _listed(map(_trigger, _typed(record["events"]))))]


def _event_arguments(labels: Any) -> Questions:
    options = {kind: f"Event type: {kind} \n{_options(roles)}" for kind, roles in labels.items()}
    return lambda record: [(options[event["type"]], _listed(_arguments(event))) for event in _typed(record["events"])]


# Each takes the content of labels.json.
TASKS = {"NER": _entities, "RE": _relations, "EE": _events, "EET": _event_triggers, "EEA": _event_arguments}


def items_of(text: str, task: str) -> set[str]:
    """Returns the items that an answer lists, without "None".

    It drops case and the spaces around punctuation, as tokenizers change those.
    """
    text = re.sub(r" ?([,:()._;'-]) ?", r"\1", " ".join(text.lower().split()))
    if task == "EE":
        events = (event.split(",") for event in text.removeprefix("(").removesuffix(")").split("),("))
        return {",".join([trigger, *sorted(arguments)]) for trigger, *arguments in events} - {"", "none"}
    return set(text.split(";")) - {"", "none"}


def _texts(labels: Any) -> list[str]:
    if not (isinstance(labels, list) and all(isinstance(label, str) for label in labels)):
        raise TypeError("not a list of texts")
    return labels


def _options(labels: Any) -> str:
    return f"Option: {', '.join(_texts(labels))}"


def _typed(items: Iterable[Any]) -> list[Any]:
    stripped = (item | {"type": item["type"].strip()} for item in items)
    return [item for item in stripped if item["type"] not in ("NA", "")]


def _trigger(event: Any) -> str:
    return event["type"] + ": " + event["trigger"]


def _arguments(event: Any) -> list[str]:
    return [argument["name"] + ": " + argument["role"] for argument in event["arguments"]]


def _listed(items: Iterable[str]) -> str:
    return ";".join(f" {item}" for item in items) or _NOTHING
