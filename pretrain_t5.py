"""Train a T5 by span corruption. See --help."""

from megatron_lite.__main__ import run_command

if __name__ == "__main__":
    run_command("pretrain-t5")
