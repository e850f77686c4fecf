"""Rank the layouts for a model and a cluster. See --help."""

from megatron_lite.__main__ import run_command

if __name__ == "__main__":
    run_command("plan")
