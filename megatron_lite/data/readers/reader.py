"""One stream of records from all the files of a flag."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from megatron_lite.config.reading import ReadingConfig
from megatron_lite.data.readers import parquet
from megatron_lite.data.readers.delimited import read_delimited
from megatron_lite.data.readers.files import InputFile, find_input_files
from megatron_lite.data.readers.json_records import read_json
from megatron_lite.data.readers.plain_text import read_plain_text
from megatron_lite.data.readers.record import BadRecord, Record
from megatron_lite.data.readers.streams import open_text
from megatron_lite.utils.errors import UserError

_MAX_SHOWN = 5

Item = TypeVar("Item")


@dataclass(frozen=True)
class Cursor:
    file: int = 0
    records: int = 0  # taken from that file, good or bad
    bad: int = 0  # skipped in all files so far


class RecordReader:
    """Reads the records of several files, in any formats, as one stream.

    `keys` are the fields that the caller needs. The two flags are those that gave `names` and `keys`, for messages. A
    table may have the columns of one of the `alternative_keys` instead. Of Parquet's other columns, only the
    `optional_keys` are read. Set `on_bytes_read` to follow progress.
    """

    def __init__(
        self,
        names: Sequence[str],
        flag: str,
        keys: Sequence[str],
        keys_flag: str,
        config: ReadingConfig,
        alternative_keys: Sequence[Sequence[str]] = (),
        optional_keys: Sequence[str] = (),
    ) -> None:
        self.files = find_input_files(names, flag, config.format)
        self.on_bytes_read: Callable[[int], object] = lambda count: None
        self.first_faults: list[str] = []
        self._keys, self._keys_flag, self._config = keys, keys_flag, config
        self._key_sets, self._optional_keys = [keys, *alternative_keys], optional_keys
        self._file = self._records = self._bad = 0
        self._parser_notices: list[str] = []
        for file in self.files:
            if file.format == "parquet":
                parquet.require_readable(file)

    @property
    def cursor(self) -> Cursor:
        """Returns the position just after the last record that was yielded."""
        return Cursor(self._file, self._records, self._bad)

    def texts(self, start: Cursor | None = None) -> Iterator[list[str]]:
        """Yields each record's text for every key."""
        return self.read(lambda record: [record.text(key, self._keys_flag) for key in self._keys], start)

    def read(self, convert: Callable[[Record], Item], start: Cursor | None = None) -> Iterator[Item]:
        """Yields `convert` of each record. It may raise `BadRecord`, which counts like a fault in the file."""
        start = start or Cursor()
        self._bad = start.bad
        for number, file in enumerate(self.files[start.file :], start.file):
            self._file = number
            self._records = start.records if number == start.file else 0
            for record in islice(self._parse(file), self._records, None):
                self._records += 1
                try:
                    if isinstance(record, BadRecord):
                        raise record
                    item = convert(record)
                except BadRecord as fault:
                    self._skip(fault)
                else:
                    yield item

    def notices(self) -> list[str]:
        """Returns what the user should know once the reading is done."""
        notices = self._config.notices({file.format for file in self.files}) + self._parser_notices
        if self._bad:
            notices.append(f"Skipped {self._bad:,} bad records.")
        return notices + [f"Skipped: {fault}" for fault in self.first_faults]

    def _parse(self, file: InputFile) -> Iterator[Record | BadRecord]:
        if file.format == "parquet":
            yield from parquet.read_parquet(
                file, self._key_sets, self._optional_keys, self._keys_flag, self.on_bytes_read
            )
            return
        with open_text(file, self._config.input_encoding, self.on_bytes_read) as text:
            if file.format == "json":
                yield from read_json(str(file), text)
            elif file.format == "text":
                yield from read_plain_text(str(file), text, self._config.text_unit or "file")
            else:
                yield from read_delimited(
                    file,
                    text,
                    self._key_sets,
                    self._optional_keys,
                    self._keys_flag,
                    self._config,
                    self._add_parser_notice,
                )

    def _skip(self, fault: BadRecord) -> None:
        if not self._config.skip_bad_records:
            raise UserError(f"{fault} --skip-bad-records passes over such records.") from None
        self._bad += 1
        if len(self.first_faults) < _MAX_SHOWN:
            self.first_faults.append(str(fault))

    def _add_parser_notice(self, notice: str) -> None:
        if len(self._parser_notices) < _MAX_SHOWN:
            self._parser_notices.append(notice)
