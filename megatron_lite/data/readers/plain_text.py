"""Reading plain text, with a document for each file, paragraph or line."""

from collections.abc import Iterator
from typing import TextIO

from megatron_lite.data.readers.record import MAX_RECORD_CHARACTERS, BadRecord, Record, too_long
from megatron_lite.data.readers.streams import bounded_lines


def read_plain_text(name: str, text: TextIO, unit: str) -> Iterator[Record | BadRecord]:
    """Yields the documents of a text file.

    Blank lines around a document and its last line end are left out, as they depend on how the file was saved.
    """
    origin = f"{name}, line"
    first, size = 1, 0  # the current document's first line, and its characters so far
    lines: list[str] = []
    for number, line in enumerate(bounded_lines(text), 1):
        is_blank = not line.strip()
        if not size:
            if is_blank:
                continue
            first = number
        if size <= MAX_RECORD_CHARACTERS:
            lines.append(line)
            size += len(line)
            if size > MAX_RECORD_CHARACTERS:
                lines = []
                yield too_long(f"{origin} {first}", "Split it, or choose a smaller --text-unit.")
        if unit == "line" or (unit == "paragraph" and is_blank):
            if lines:
                yield _document(origin, first, lines)
            lines, size = [], 0
    if lines:
        yield _document(origin, first, lines)


def _document(origin: str, number: int, lines: list[str]) -> Record:
    while not lines[-1].strip():
        lines.pop()
    return Record(origin, number, {"text": "".join(lines).removesuffix("\n")})
