"""How files of text are read, by every command that reads them."""

from collections.abc import Collection
from dataclasses import dataclass

from megatron_lite.config.options import OptionGroup, option
from megatron_lite.utils.errors import UserError, require


@dataclass(frozen=True, kw_only=True)
class ReadingConfig(OptionGroup):
    """Reading text."""

    input_format: str | None = option(
        None,
        "The format of the files. json and jsonl both take lines and arrays. Default: by the extension, or else JSON.",
        choices=("jsonl", "json", "text", "csv", "tsv", "parquet"),
    )
    input_encoding: str | None = option(
        None, "The encoding of the files, such as cp1252. UTF-8, UTF-16 and UTF-32 are detected."
    )
    text_unit: str | None = option(
        None, "The unit of plain text that makes one document. Default: file.", choices=("file", "paragraph", "line")
    )
    csv_delimiter: str | None = option(
        None, "The character between cells, or the word tab. Default: whichever of , ; | and tab the header has."
    )
    csv_quotes: bool = option(
        True, "Let double quotes enclose cells of CSV and TSV. Without this, they are plain text."
    )
    skip_bad_records: bool = option(False, "Count and report records that cannot be read, and go on.")

    def check(self) -> None:
        super().check()
        require(
            self.delimiter is None or (len(self.delimiter) == 1 and self.delimiter not in '"\r\n'),
            f"--csv-delimiter is {self.csv_delimiter!r}, but must be tab or one character that is no quote.",
        )
        try:
            "a".encode("utf-8" if self.input_encoding is None else self.input_encoding)
        except (LookupError, ValueError):
            raise UserError(f"--input-encoding {self.input_encoding} is unknown. Try cp1252 or shift_jis.") from None

    @property
    def format(self) -> str | None:
        return "json" if self.input_format == "jsonl" else self.input_format

    @property
    def delimiter(self) -> str | None:
        return "\t" if self.csv_delimiter in ("tab", r"\t") else self.csv_delimiter

    def notices(self, formats: Collection[str]) -> list[str]:
        """Returns notices on the flags that do nothing to input of these formats, and on defaults."""
        has_text, has_table = "text" in formats, "csv" in formats or "tsv" in formats
        remarks = {
            "Each text file became one document. --text-unit splits them.": has_text and not self.text_unit,
            "--text-unit has no effect, as no input is plain text.": self.text_unit and not has_text,
            "--csv-delimiter has no effect, as no input is CSV or TSV.": self.csv_delimiter and not has_table,
            "--no-csv-quotes has no effect, as no input is CSV or TSV.": not self.csv_quotes and not has_table,
            "--input-encoding has no effect on Parquet.": self.input_encoding and "parquet" in formats,
        }
        return [remark for remark, applies in remarks.items() if applies]
