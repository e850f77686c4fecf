"""Generate text, under any layout. See --help."""

from megatron_lite.__main__ import run_command

if __name__ == "__main__":
    run_command("generate")
