"""Reading CSV and TSV. The header is the first row that names the wanted columns, which also settles the delimiter."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import TextIO

from megatron_lite.config.reading import ReadingConfig
from megatron_lite.data.readers.files import InputFile
from megatron_lite.data.readers.record import MAX_RECORD_CHARACTERS, BadRecord, Record, list_keys, too_long
from megatron_lite.data.readers.streams import bounded_lines
from megatron_lite.utils.console import Notify
from megatron_lite.utils.errors import UserError, require

_HEADER_WITHIN_LINES = 50


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells]

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    def columns_named(self, key: str) -> list[int]:
        exact = [column for column, name in enumerate(self.names) if name == key]
        return exact or [column for column, name in enumerate(self.names) if name.casefold() == key.casefold()]


def read_delimited(
    file: InputFile,
    text: TextIO,
    key_sets: Sequence[Sequence[str]],
    optional_keys: Sequence[str],
    flag: str,
    config: ReadingConfig,
    notify: Notify,
) -> Iterator[Record | BadRecord]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = _whole_lines(file, text)
    top = list(islice(lines, _HEADER_WITHIN_LINES))
    if not any(line.strip() for line in top):
        return
    rows_on_top = _readings(file, top, config)
    keys = next((keys for keys in key_sets if any(_widest_with(keys, row) for row in rows_on_top)), key_sets[0])
    header = _find_header(file, rows_on_top, keys, flag)
    if any(line.strip() for line in top[: header.line - 1]):
        notify(f"{file}: line {header.line} is the header, and the lines above it were left out.")
    names = _field_names(file, header, keys, optional_keys)
    header_names = header.names
    origin = f"{file}, line"
    rows = csv.reader(
        chain(top[header.line :], lines),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if config.csv_quotes else csv.QUOTE_NONE,
        skipinitialspace=len(names) > 1 and all(cell.startswith(" ") for cell in header.cells[1:]),
        strict=True,
    )
    has_joined_rows = False
    while True:
        number = header.line + rows.line_num + 1
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            yield BadRecord(
                f"{origin} {number} is not a valid row ({error}; read as far as line {header.line + rows.line_num}). "
                "Mend its quotes, or add --no-csv-quotes if quotes in this file are plain text."
            )
            continue
        last = header.line + rows.line_num
        if last > number and not has_joined_rows and _look_like_rows(cells, header):
            has_joined_rows = True
            notify(
                f"{file}: quotes join lines {number} to {last} into one row, though each looks like a row itself. "
                "If quotes in this file are plain text, rows are being lost: add --no-csv-quotes."
            )
        content = [cell.strip() for cell in cells]
        if any(content[len(names) :]):
            yield BadRecord(
                f"{origin} {number} has {len(cells)} cells, but the header has {len(names)}. Put quotes around text "
                f"that contains {header.delimiter!r}, or see --csv-delimiter."
            )
        # Joining files repeats their header.
        elif any(content) and not (content == header_names and header.width > 1):
            yield Record(origin, number, dict(zip(names, cells, strict=False)))


def _look_like_rows(cells: Sequence[str], header: _Header) -> bool:
    """Returns whether each of a row's lines has as many cells as the header.

    That does not count in a one-column CSV, where any line would.
    """
    lines = [line for line in header.delimiter.join(cells).splitlines() if line]
    is_telling = len(header.cells) > 1 or header.delimiter == "\t"
    return is_telling and all(line.count(header.delimiter) == len(header.cells) - 1 for line in lines)


def _whole_lines(file: InputFile, text: TextIO) -> Iterator[str]:
    for number, line in enumerate(bounded_lines(text), 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise UserError(str(too_long(f"{file}, line {number}")))
        yield line


def _readings(file: InputFile, top: list[str], config: ReadingConfig) -> list[list[_Header]]:
    """Returns each line that may be the header, parsed with each delimiter that the file may have."""
    delimiters = config.delimiter or ("\t,;|" if file.format == "tsv" else ",;\t|")
    return [
        [_Header(number, delimiter, next(csv.reader([line], delimiter=delimiter))) for delimiter in delimiters]
        for number, line in enumerate(top, 1)
        if line.strip()
    ]


def _find_header(file: InputFile, rows: list[list[_Header]], keys: Sequence[str], flag: str) -> _Header:
    matches = [_widest_with(keys, readings) for readings in rows]
    for header, following in zip(matches, [*matches[1:], None], strict=True):
        if header is None:
            continue
        if following and header.width == 1 and following.width > 1:
            raise UserError(
                f"{file}: either line {header.line} or line {following.line} may be the header. Delete the other."
            )
        return header
    likely = [max(readings, key=lambda reading: len(reading.cells)) for readings in rows]
    found = next((row for row in likely if row.width > 1), likely[0])
    missing = next((key for key in keys if not found.columns_named(key)), keys[0])
    raise UserError(
        f"{file} has no header with the column {missing!r} in its first {_HEADER_WITHIN_LINES} lines. Line "
        f"{found.line} has {list_keys(found.names)}. Choose a column with {flag}, or add a header."
    )


def _widest_with(keys: Sequence[str], readings: list[_Header]) -> _Header | None:
    fitting = [reading for reading in readings if all(map(reading.columns_named, keys))]
    return max(fitting, key=lambda reading: len(reading.cells), default=None)


def _field_names(file: InputFile, header: _Header, keys: Sequence[str], optional_keys: Sequence[str]) -> list[str]:
    """Returns the header's names, with the wanted ones spelled as the user did."""
    names = header.names
    for key in optional_keys:
        columns = header.columns_named(key)
        if len(columns) == 1:
            names[columns[0]] = key
    for key in keys:
        column, *others = header.columns_named(key)
        require(not others, f"{file}, line {header.line} has several columns named {key!r}. Rename all but one.")
        names[column] = key
    return names
