"""Train a causal language model of the Llama family. See --help."""

from megatron_lite.cli.commands import run_command

if __name__ == "__main__":
    run_command("pretrain-llama")
