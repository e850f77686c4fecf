"""The results of the parts, kept as JSON for later invocations and written as Markdown for readers."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

PASSED, FAILED, TIMED_OUT, NOT_RUN = "passed", "FAILED", "TIMED OUT", "NOT RUN"
_SHOWN_LINES = 400  # of one check's output


@dataclass(frozen=True)
class Result:
    """What became of one check."""

    title: str
    command: str
    status: str
    seconds: float = 0.0
    headlines: list[str] = field(default_factory=list)
    output: str = ""


@dataclass(frozen=True)
class PartResult:
    device: str
    started: str
    results: list[Result]


def load_parts(folder: Path) -> dict[str, PartResult]:
    path = folder / "results.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    return {
        name: PartResult(part["device"], part["started"], [Result(**result) for result in part["results"]])
        for name, part in stored.items()
    }


def save_part(folder: Path, name: str, part: PartResult) -> Path:
    """Replaces that part in the folder's report, keeps the others, and returns the report's path."""
    folder.mkdir(parents=True, exist_ok=True)
    parts = load_parts(folder) | {name: part}
    _replace(folder / "results.json", json.dumps({name: asdict(part) for name, part in parts.items()}, indent=1))
    _replace(folder / "report.md", _markdown(parts))
    return folder / "report.md"


def _replace(path: Path, text: str) -> None:
    """A kill leaves either the old file or the new one."""
    draft = path.with_suffix(".partial")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def _markdown(parts: Mapping[str, PartResult]) -> str:
    statuses = [result.status for part in parts.values() for result in part.results]
    lines = ["# GPU report", "", f"{statuses.count(PASSED)} of {len(statuses)} checks passed.", ""]
    lines += ["| Part | Device | Check | Result | Seconds | Summary |", "|---|---|---|---|---|---|"]
    for name, part in parts.items():
        for result in part.results:
            summary = "<br>".join(result.headlines).replace("|", "\\|")
            cells = (f"[{name}](#{name})", part.device, result.title, result.status, f"{result.seconds:.0f}", summary)
            lines.append(f"| {' | '.join(cells)} |")
    for name, part in parts.items():
        lines += ["", f"## {name}", "", f"Started on {part.device} at {part.started}."]
        for result in part.results:
            lines += ["", f"### {result.title}: {result.status}", "", _transcript(result)]
    return "\n".join(lines) + "\n"


def _transcript(result: Result) -> str:
    lines, half = result.output.splitlines(), _SHOWN_LINES // 2
    if len(lines) > _SHOWN_LINES:
        lines = [*lines[:half], f"[{len(lines) - _SHOWN_LINES} more lines are in results.json]", *lines[-half:]]
    fence = max(["``", *re.findall("`+", result.output)], key=len) + "`"  # which nothing in the output can close
    return "\n".join([f"{fence}text", f"$ {result.command}", *lines, fence])
