"""Check token files and show what they hold. See --help."""

from megatron_lite.cli.commands import run_command

if __name__ == "__main__":
    run_command("inspect-data")
