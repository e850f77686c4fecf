"""The commands by name. Each is a module here with `GROUPS` of flags and a `main(argv)`."""

import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

from megatron_lite.errors import UserError, require

COMMANDS = {
    "pretrain-llama": "Train a causal language model of the Llama family",
    "pretrain-t5": "Train a T5 by span corruption",
    "finetune": "Tune a T5 or a Llama on sources and targets, chats or instruction tasks, and score it",
    "generate": "Generate text, under any layout",
    "preprocess": "Turn text into .bin and .idx token files",
    "merge": "Join token files into one pair",
    "inspect-data": "Check token files, and show a document or the text of a step",
    "convert": "Convert between native checkpoints and Hugging Face folders",
    "plan": "Rank the layouts for a model and a cluster",
    "verify": "Show that a layout equals one process, on this hardware",
}
LISTING = "\n".join(f"  {name:16}{summary}" for name, summary in COMMANDS.items())


def command_module(command: str) -> ModuleType:
    """Imported only when asked for, as the data tools need no torch."""
    require(command.replace("_", "-") in COMMANDS, f"Unknown command {command}. The commands are:\n{LISTING}")
    return importlib.import_module(f"megatron_lite.cli.{command.replace('-', '_')}")


def run_command(command: str, argv: Sequence[str] | None = None) -> None:
    """As from a shell: `argv` defaults to the program's own, and a mistake exits with a message."""
    with exiting_on_mistakes():
        command_module(command).main(sys.argv[1:] if argv is None else argv)


@contextmanager
def exiting_on_mistakes() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
