"""Runs a command by name. Each is a module here with a `main(argv)`."""

import importlib
import os
import sys
from collections.abc import Sequence

from megatron_lite.config.commands import COMMANDS
from megatron_lite.distributed.rank_info import launcher_rank_info
from megatron_lite.utils.errors import exiting_on_mistakes, require

LISTING = "\n".join(f"  {name:18}{command.summary}" for name, command in COMMANDS.items())


def run_command(command: str, argv: Sequence[str] | None = None) -> None:
    """Runs a command as a shell would: `argv` defaults to the program's own, and a mistake exits with a message."""
    name = command.replace("_", "-")
    if argv is None:
        argv = sys.argv[1:]
    with exiting_on_mistakes():
        require(name in COMMANDS, f"Unknown command {command}. The commands are:\n{LISTING}")
        will_not_run = {"-h", "--help"} & set(argv) or COMMANDS[name].refuses_a_flag(argv)
        if will_not_run and launcher_rank_info(os.environ) is None:  # a launcher's ranks first agree on who reports
            COMMANDS[name].parse(argv)  # before the slow import of torch
        importlib.import_module(f"megatron_lite.cli.{name.replace('-', '_')}").main(argv)
