"""Show fine-tuning examples with their trained tokens marked. See --help."""

from megatron_lite.cli.commands import run_command

if __name__ == "__main__":
    run_command("inspect-examples")
