"""Show that a layout equals one process. See --help."""

from megatron_lite.cli.commands import run_command

if __name__ == "__main__":
    run_command("verify")
