"""Writes docs/flags.md from the options' declarations."""

from collections.abc import Mapping
from pathlib import Path

from megatron_lite.config.commands import COMMANDS
from megatron_lite.config.flags import as_flags, documented_flags
from megatron_lite.config.megatron.spellings import DERIVED, RENAMED, SWITCHES, VALUES
from megatron_lite.config.megatron.tables import NO_EFFECT, REFUSED
from megatron_lite.config.options import flag_name

PAGE = Path(__file__).parent.parent / "docs" / "flags.md"
_INTRODUCTION = """# Flags

`python tools/write_flag_reference.py` makes this page from the code, as `--help` is made.

In a flag's name, `_` and `-` are the same. `--config FILE.yaml` gives flags as `name: value` lines, and the command
line wins, also with `--train-samples` over the file's `train-iters`. A repeated flag's last value counts, so only one
file is read. A flag that has no effect in a job is refused or noted.
"""
_MEGATRON = "For every command that takes a model. See [megatron-lm.md](megatron-lm.md)."
_PATTERNS = """Each is accepted with a note. Here and in the next table, `*` is any text, and a flag also stands for its
forms with `no-` and `disable-`. A flag that is shown with values is refused with any other."""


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
    return "\n".join([*parts, *_megatron_sections()])


def _megatron_sections() -> list[str]:
    meanings = {flag: f"`{' '.join(as_flags(options, ()))}`" for flag, options in SWITCHES.items()}
    meanings |= {flag: f"`{flag_name(name)}`" for flag, (name, _) in RENAMED.items()}
    for name, spellings in VALUES.items():
        for theirs, ours in spellings.items():
            meanings[f"{flag_name(name)} {theirs}"] = f"`{flag_name(name)} {ours}`" if ours else "The default"
    meanings |= {flag: meaning for flag, (_, meaning) in DERIVED.items()}
    spelled = "".join(f"| `{flag}` | {meaning} |\n" for flag, meaning in meanings.items())
    return [
        f"## Megatron's spellings\n\n{_MEGATRON}\n\n| Flag | Meaning |\n|---|---|\n{spelled}",
        f"## Megatron's flags without effect\n\n{_PATTERNS}\n\n{_by_reason(NO_EFFECT)}",
        f"## Megatron's flags that are refused\n\n{_by_reason(REFUSED)}",
    ]


def _by_reason(table: Mapping[str, str]) -> str:
    rows = ["| Reason | Flags |\n|---|---|\n"]
    for reason, entries in table.items():
        flags = ", ".join(f"`--{entry.replace('=', ' ').replace('|', '/')}`" for entry in entries.split())
        rows.append(f"| {reason} | {flags} |\n")
    return "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(flag_reference())
