"""Runs a command by name. Each is a module here with a `main(argv)`."""

import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from megatron_lite.config.commands import COMMANDS
from megatron_lite.config.flags import unknown_flags
from megatron_lite.distributed.seat import launcher_seat
from megatron_lite.errors import UserError, require

LISTING = "\n".join(f"  {name:18}{command.summary}" for name, command in COMMANDS.items())


def run_command(command: str, argv: Sequence[str] | None = None) -> None:
    """As from a shell: `argv` defaults to the program's own, and a mistake exits with a message."""
    name, argv = command.replace("_", "-"), sys.argv[1:] if argv is None else argv
    with exiting_on_mistakes():
        require(name in COMMANDS, f"Unknown command {command}. The commands are:\n{LISTING}")
        will_not_run = {"-h", "--help"} & set(argv) or unknown_flags(argv, COMMANDS[name].groups)
        if will_not_run and launcher_seat(os.environ) is None:  # a launcher's ranks first agree on who reports
            COMMANDS[name].parse(argv)  # before the slow import of torch
        importlib.import_module(f"megatron_lite.cli.{name.replace('-', '_')}").main(argv)


@contextmanager
def exiting_on_mistakes() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
