"""Train a T5 by span corruption. See --help."""

from megatron_lite.cli.commands import run_command

if __name__ == "__main__":
    run_command("pretrain-t5")
