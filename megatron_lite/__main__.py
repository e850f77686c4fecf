"""`megatron-lite COMMAND ...` and `python -m megatron_lite COMMAND ...`."""

import importlib
import sys
from collections.abc import Sequence

from megatron_lite.errors import UserError

# Each is a module of megatron_lite.cli with a `main(argv)`, imported only when asked for: the data tools need no torch.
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


def run_command(command: str, argv: Sequence[str] | None = None) -> None:
    try:
        module = importlib.import_module(f"megatron_lite.cli.{command.replace('-', '_')}")
        module.main(sys.argv[1:] if argv is None else argv)
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def main() -> None:
    command, *argv = sys.argv[1:] or ["--help"]
    listing = "\n".join(f"  {name:16}{summary}" for name, summary in COMMANDS.items())
    if command in ("-h", "--help"):
        print(f"usage: megatron-lite COMMAND [flags]\n\n{listing}")
    elif command.replace("_", "-") in COMMANDS:
        run_command(command, argv)
    else:
        sys.exit(f"error: Unknown command {command}. The commands are:\n{listing}")


if __name__ == "__main__":
    main()
