"""Convert between native checkpoints and Hugging Face folders. See --help."""

from megatron_lite.cli.commands import run_command

if __name__ == "__main__":
    run_command("convert")
