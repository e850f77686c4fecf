"""Reading JSON Lines, and JSON whose records are not one to a line: an array, or indented objects."""

import json
import re
import reprlib
from collections.abc import Iterator
from typing import Any, TextIO

from megatron_lite.data.readers.record import MAX_RECORD_CHARACTERS, BadRecord, Record, too_long
from megatron_lite.data.readers.streams import bounded_lines
from megatron_lite.utils.errors import UserError, require

_CHUNK_CHARACTERS = 1 << 18
_EXPECTED = 'Each record must be an object such as {"text": "..."}. For other kinds of file, see --input-format.'
_TOO_DEEP = "is nested deeper than the limit of about 1,000 levels. Flatten the record."
_SEPARATORS = re.compile(r"[\s,\ufeff]*")


def read_json(name: str, text: TextIO) -> Iterator[Record | BadRecord]:
    # Only the start of a line, as a whole array may be on one.
    line, start = 1, text.readline(_CHUNK_CHARACTERS)
    while start.isspace():
        if start.endswith("\n"):
            line += 1
        start = text.readline(_CHUNK_CHARACTERS)
    opens_block = start.endswith("\n") and start.rstrip().endswith(("{", "["))
    if opens_block or start.lstrip().startswith("["):
        return _ValueStream(name, text, start, line).records()
    return _read_lines(f"{name}, line", bounded_lines(text, start), line)


def _read_lines(origin: str, lines: Iterator[str], first: int) -> Iterator[Record | BadRecord]:
    import orjson  # here, so that a job that reads no text runs without it

    for number, line in enumerate(lines, first):
        if len(line) > MAX_RECORD_CHARACTERS:
            yield too_long(f"{origin} {number}")
            continue
        try:
            value = orjson.loads(line)
        except orjson.JSONDecodeError:
            if line := line.strip():
                yield _parse_leniently(origin, number, line)
        else:
            yield _as_record(origin, number, value)


def _parse_leniently(origin: str, number: int, line: str) -> Record | BadRecord:
    """Parses a line that the fast parser refused. Python writes NaN, which is harmless beside the text."""
    try:
        return _as_record(origin, number, json.loads(line))
    except RecursionError:
        return BadRecord(f"{origin} {number} {_TOO_DEEP}")
    except ValueError as error:
        reason = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        return BadRecord(f"{origin} {number} is not valid JSON ({reason}); it starts {line[:30]!r}. {_EXPECTED}")


def _as_record(origin: str, number: int, value: Any) -> Record | BadRecord:
    if isinstance(value, dict):
        return Record(origin, number, value)
    return BadRecord(f"{origin} {number} is not a JSON object, but {reprlib.repr(value)}. {_EXPECTED}")


class _ValueStream:
    """Parses one value at a time from a sliding window. Nothing marks where a broken value ends, so that is fatal."""

    def __init__(self, name: str, text: TextIO, start: str, line: int) -> None:
        self._name, self._text = name, text
        self._window, self._at, self._line = start, 0, line
        self._decoder = json.JSONDecoder()

    def records(self) -> Iterator[Record | BadRecord]:
        count, in_array = 0, False
        while character := self._next_character():
            if character == ("]" if in_array else "["):
                in_array = not in_array
                self._advance(self._at + 1)
            else:
                count += 1
                yield _as_record(f"{self._name}, line {self._line}, record", count, self._value())
        require(not in_array, f"{self._name} is cut short: its array has no closing ]. Copy or export it again.")

    def _next_character(self) -> str:
        while True:
            gap = _SEPARATORS.match(self._window, self._at)
            assert gap is not None
            self._advance(gap.end())
            if self._at < len(self._window) or not self._read_more():
                return self._window[self._at : self._at + 1]

    def _value(self) -> Any:
        where = f"{self._name}, line {self._line}"
        while True:
            try:
                value, end = self._decoder.raw_decode(self._window, self._at)
            except json.JSONDecodeError as error:
                # The longest word that the window's end can cut is an escaped surrogate pair.
                may_be_cut = error.pos >= len(self._window) - 12 or error.msg.startswith("Unterminated string")
                if may_be_cut and len(self._window) - self._at > MAX_RECORD_CHARACTERS:
                    raise UserError(str(too_long(where))) from None
                if not (may_be_cut and self._read_more()):
                    line = self._line + self._window.count("\n", self._at, error.pos)
                    near = self._window[error.pos : error.pos + 30]
                    raise UserError(
                        f"{self._name}, line {line} is not valid JSON ({error.msg}: {near!r}). {_EXPECTED}"
                    ) from None
            except RecursionError:
                raise UserError(f"{where} {_TOO_DEEP}") from None
            except ValueError as error:
                raise UserError(f"{where} is not valid JSON ({error}). {_EXPECTED}") from None
            else:
                self._advance(end)
                return value

    def _advance(self, to: int) -> None:
        self._line += self._window.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles what is left of the window, so that a long value is parsed only a few times.

        Returns False at the end of the file.
        """
        rest = self._window[self._at :]
        if more := self._text.read(max(_CHUNK_CHARACTERS, len(rest))):
            self._window, self._at = rest + more, 0
        return bool(more)
