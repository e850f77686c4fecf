"""Score a model on tasks of lm-evaluation-harness. See --help."""

from megatron_lite.cli.commands import run_command

if __name__ == "__main__":
    run_command("score")
