"""Train a causal language model with Megatron-LM's flags and defaults. See --help."""

from megatron_lite.cli.commands import run_command

if __name__ == "__main__":
    run_command("pretrain-gpt")
