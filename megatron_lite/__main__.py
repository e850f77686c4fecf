"""`megatron-lite COMMAND ...` and `python -m megatron_lite COMMAND ...`."""

import sys
from importlib.metadata import version

from megatron_lite.cli.commands import LISTING, run_command


def main() -> None:
    arguments = sys.argv[1:]
    if arguments and arguments[0].replace("_", "-").startswith("--local-rank="):  # the deepspeed launcher puts it first
        del arguments[0]
    command, *argv = arguments or ["--help"]
    if command in ("-h", "--help"):
        print(f"usage: megatron-lite COMMAND [flags]\n\n{LISTING}")
    elif command == "--version":
        print(version("megatron_lite"))
    else:
        run_command(command, argv)


if __name__ == "__main__":
    main()
