"""Tune a T5 or a Llama on sources and targets. See --help."""

from megatron_lite.cli.commands import run_command

if __name__ == "__main__":
    run_command("finetune")
