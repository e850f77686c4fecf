"""The records and faults that the reader of every format yields."""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from megatron_lite.utils.errors import UserError

# A record is held and tokenized in one piece. This is some twenty times the longest of novels.
MAX_RECORD_CHARACTERS = 1 << 26


class BadRecord(UserError):
    """A fault that spares the records after it. Readers yield it in the record's place, so that it can be skipped."""


@dataclass(slots=True)
class Record:
    origin: str  # all of `where` but the number, such as "a.jsonl, line"
    number: int
    fields: dict[str, Any]

    @property
    def where(self) -> str:
        return f"{self.origin} {self.number}"

    def text(self, key: str, flag: str) -> str:
        """Returns the text under a key, which the user chose with `flag`."""
        value = self.fields.get(key)
        if not isinstance(value, str):
            if key not in self.fields:
                raise BadRecord(
                    f"{self.where} has no key {key!r}. Keys found: {list_keys(self.fields)}. Choose one with {flag}."
                )
            shown = "null" if value is None else reprlib.repr(value)
            raise BadRecord(f"{self.where}: {key!r} holds {shown}, not text. Mend the record, or see {flag}.")
        if len(value) > MAX_RECORD_CHARACTERS:
            raise too_long(self.where)
        require_unicode(value, self.where)
        return value


def require_unicode(text: str, where: str) -> None:
    if text.isascii():
        return
    try:
        text.encode()
    except UnicodeError:
        raise BadRecord(
            f"{where} is not valid UTF-8, or holds half of a surrogate pair. Save the file as UTF-8, "
            "or name its encoding, as in --input-encoding cp1252."
        ) from None


def too_long(where: str, fix: str = "Split it into several.") -> BadRecord:
    return BadRecord(f"{where}: the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. {fix}")


def list_keys(keys: Iterable[str]) -> str:
    return ", ".join(repr(key[:40]) for key in islice(keys, 20)) or "none"
