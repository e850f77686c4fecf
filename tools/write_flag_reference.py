"""Writes docs/flags.md from the options' declarations."""

from pathlib import Path

from megatron_lite.config.commands import COMMANDS
from megatron_lite.config.flags import documented_flags

PAGE = Path(__file__).parent.parent / "docs" / "flags.md"
_INTRODUCTION = """# Flags

`python tools/write_flag_reference.py` makes this page from the code, as `--help` is made.

In a flag's name, `_` and `-` are the same. `--config FILE.yaml` gives flags as `name: value` lines, and the command
line wins, also with `--train-samples` over the file's `train-iters`. A repeated flag's last value counts, so only one
file is read. A flag that has no effect in a job is refused or noted.
"""


def flag_reference() -> str:
    sections: dict[tuple[str, tuple[tuple[str, str], ...]], list[str]] = {}
    for command in COMMANDS:
        for group in COMMANDS[command].groups:
            for heading, rows in documented_flags([group]):
                sections.setdefault((heading, tuple(rows)), []).append(f"`{command}`")
    parts = [_INTRODUCTION]
    for (heading, shown), commands in sections.items():
        table = "".join(f"| `{flags}` | {text.replace('|', '&#124;')} |\n" for flags, text in shown)
        parts.append(f"## {heading}\n\nFor {', '.join(commands)}.\n\n| Flag | Meaning |\n|---|---|\n{table}")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(flag_reference())
